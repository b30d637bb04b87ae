"""What `check` says of each rank before it computes anything, and which ranks stand out."""

import os
import socket
import statistics
import time
from collections import Counter
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist

from .. import __version__
from ..comm import agreement
from ..comm.transport import Transfer, Transport, transport_of
from .check_calls import backend_name
from .check_inputs import Problem

Record = dict[str, Any]

_ALIKE = "card", "versions", "backend", "channel"
_SLOW = 3  # Times the median. Links inside a machine and between two have a median each.


def describe(problem: Problem, device: torch.device) -> list[Record]:
    """A record of each rank, as in the JSON's "ranks". Every rank must call it."""
    transport, on_gpu = transport_of(None), device.type == "cuda"
    settings: list[Any] = [None] * transport.size
    dist.all_gather_object(settings, os.environ.get(agreement.CHECK_VARIABLE) or "1")
    if len(set(settings)) > 1:
        raise ValueError(f"{agreement.CHECK_VARIABLE} is {settings}, by rank; set it alike on all")
    state = agreement.state(transport) if transport.peers else "one rank"
    size = 2**26 if on_gpu else 2**22
    mine = {
        "host": socket.gethostname(),
        "card": torch.cuda.get_device_name(device) if on_gpu else "CPU",
        "versions": _versions(on_gpu),
        "backend": backend_name("auto", problem, device),
        "channel": f"off ({state})" if isinstance(state, str) else "connected",
        "transfer_bytes": size,
        "transfer_ms": _transfer_ms(transport, device, size) if transport.peers else None,
    }
    ranks: list[Any] = [None] * transport.size
    dist.all_gather_object(ranks, mine)
    return [x | {"differs": odd} for x, odd in zip(ranks, oddities(ranks), strict=True)]


def _versions(on_gpu: bool) -> str:
    found = [f"ring-flash-attn {__version__}", f"torch {torch.__version__}"]
    owners = metadata.packages_distributions().get("triton", ())  # Vendors rename it.
    found += [f"{name} {metadata.version(name)}" for name in dict.fromkeys(owners)]
    if on_gpu:
        found.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    return ", ".join(found)


def _transfer_ms(transport: Transport, device: torch.device, size: int) -> float:
    """The best of three sends to the next rank. Neighbours take turns, to time one link alone."""
    rank, world, best = transport.rank, transport.size, float("inf")
    transport.connect(device)
    buffer = torch.zeros(size, dtype=torch.uint8, device=device)

    def turn_of(sender: int) -> int:  # In an odd world, the last rank and the first are both even.
        return 2 if world % 2 and sender == world - 1 else sender % 2

    for turn in [0, 1, 2] * 3:
        to = {(rank + 1) % world: size} if turn == turn_of(rank) else {}
        source = {(rank - 1) % world: size} if turn == turn_of((rank - 1) % world) else {}
        transport.all_reduce(together := buffer.new_zeros(1))
        together.item()  # A barrier, so that both ends start at once.
        start = time.perf_counter()
        ends = buffer[: size * len(to)], buffer[: size * len(source)]
        for work in transport.exchange([Transfer("send", *ends, to, source)]):
            work.wait()
        buffer[0].item()  # Waits for a GPU.
        best = min(best, time.perf_counter() - start) if to else best
    return 1e3 * best


def oddities(ranks: list[Record]) -> list[list[str]]:
    """For each rank, the keys in which it is unlike most."""
    usual = {key: Counter(x[key] for x in ranks).most_common(1)[0][0] for key in _ALIKE}
    found = [[key for key in _ALIKE if x[key] != usual[key]] for x in ranks]
    near = [x["host"] == after["host"] for x, after in zip(ranks, ranks[1:] + ranks, strict=False)]
    for kind in set(near) if len(ranks) > 1 else ():
        times = {n: x["transfer_ms"] for n, x in enumerate(ranks) if near[n] == kind}
        most = _SLOW * statistics.median_low(times.values())
        for rank in (rank for rank, ms in times.items() if ms > most):
            found[rank].append("transfer_ms")
    return found


def as_text(ranks: list[Record]) -> str:
    lines = []
    for rank, x in enumerate(ranks):
        lines.append(f"rank {rank} on {x['host']}: {x['card']}, back end {x['backend']}")
        lines.append(f"     {x['versions']}")
        lines.append(f"     host channel {x['channel']}")
        if ms := x["transfer_ms"]:
            size, after = x["transfer_bytes"], (rank + 1) % len(ranks)
            lines[-1] += f"; {size >> 20} MiB to rank {after} in {ms:.2f} ms"
            lines[-1] += f", {size / ms / 1e6:.1f} GB/s"
        if x["differs"]:
            lines.append(f"     DIFFERS from the others in {', '.join(x['differs'])}")
    return "\n".join(lines)
