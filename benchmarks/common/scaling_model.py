"""For `scaling.py`: the links' speeds as measured, and what the model predicts from them."""

from collections.abc import Sequence
from typing import Any

import torch

from ring_flash_attn.comm.transport import Transfer, transport_of
from ring_flash_attn.planning import routes
from ring_flash_attn.planning.cluster import RATES_VARIABLE, Cluster, Rates
from ring_flash_attn.planning.mask import Window
from ring_flash_attn.planning.simulate import Simulator
from ring_flash_attn.planning.spec import Shape, Spec
from ring_flash_attn.planning.traffic import Survey

from . import timing
from .scaling_steps import Contestant, Job, layout_of

_MOST_PEERS = 7


def measure(group: Any, device: torch.device) -> dict[str, float]:
    """Collective. GB/s each way, on the slowest rank, for those `Rates` that the group shows."""
    transport = transport_of(group)
    transport.connect(device)
    rank, world, machines = transport.rank, transport.size, len(set(transport.hosts))
    each = world // machines
    if transport.hosts != tuple(n // each for n in range(world)):
        return {}  # The patterns below need machines of equally many consecutive ranks.

    def rate(shifts: Sequence[int], among: int) -> float:
        """Every rank sends to those so far on, among its `among` neighbours, all at once."""
        size, first = (
            (2**26 if device.type == "cuda" else 2**20) // len(shifts),
            rank - rank % among,
        )
        to, source = (sorted(first + (rank + n * way) % among for n in shifts) for way in (1, -1))
        buffers = torch.zeros(2, size * len(shifts), dtype=torch.uint8, device=device)
        transfer = Transfer("send", *buffers, dict.fromkeys(to, size), dict.fromkeys(source, size))

        def step() -> None:
            for work in transport.exchange([transfer]):
                work.wait()

        step()  # Connects.
        return size * len(shifts) / timing.milliseconds(step, 0.02, 0.1, group) / 1e6

    found = {"link": rate(range(1, each)[:_MOST_PEERS], each)} if each > 1 else {}
    if machines > 1:
        found["network"] = rate(range(each, world, each)[:_MOST_PEERS], world)
        found["peer"] = rate([1], world)
    return found


def describe(measured: dict[str, float], world: int) -> str:
    assumed = Rates.stated()._asdict() | {"peer": Rates.stated().to_one_peer(world)}
    lines = [
        f"{name}: measured {x:.3g} GB/s; the model assumes {assumed[name]:g}"
        for name, x in measured.items()
    ]
    stated = ",".join(f"{name}={x:.3g}" for name, x in measured.items())
    return "\n".join(
        [*lines, f'To give "auto" these speeds, set {RATES_VARIABLE}={stated}'] if lines else []
    )


def milliseconds(
    who: Contestant, job: Job, hosts: Sequence[int], measured: dict[str, float]
) -> float:
    """Of the route that the call took, on links of the `measured` speeds."""
    shape = Shape(job.heads, job.kv_heads, job.head_size, job.head_size)
    spec = Spec(layout_of(who, job), Window.of(True), shape, who.strategy)
    route = routes.choose(spec, Cluster(hosts, Rates.stated()))
    cluster = Cluster(hosts, Rates.stated()._replace(**measured))
    return 1e3 * Simulator(Survey(spec, route.team), route, cluster).run(job.backward).seconds
