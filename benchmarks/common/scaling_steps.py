"""What `scaling.py` measures on each rank.

The package is imported late, because the process that runs its namesake imports this file too.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from . import peers, timing, workloads
from .links import Links
from .workloads import CONTEXT_PARALLEL, PEER

OURS = "ours"
_groups: dict[int, Any] = {}


class Contestant(NamedTuple):
    library: str
    layout: str = "zigzag"
    strategy: str = "ring"
    folder: Path | None = None  # Of ring-flash-attn.

    @property
    def name(self) -> str:
        return f"{self.layout}, {self.strategy}" if self.library == OURS else self.library


class Job(NamedTuple):
    """A causal call on the first `world` ranks."""

    world: int
    lengths: tuple[int, ...]
    backward: bool
    heads: int
    kv_heads: int
    head_size: int
    device: torch.device

    @property
    def flop(self) -> float:
        forward = workloads.forward_flop(self.lengths, self.heads, self.head_size)
        return forward * (3.5 if self.backward else 1)


def make_groups(worlds: Sequence[int]) -> None:
    """Every rank calls it."""
    _groups.update({world: dist.new_group(list(range(world))) for world in worlds})


def join_as_peer(rank: int, size: int, device: torch.device, worlds: Sequence[int]) -> None:
    """The ranks' second processes form a world of their own, through torchrun's store."""
    store: dist.Store = dist.HashStore()
    if size > 1:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.PrefixStore("peer", dist.TCPStore(*address, is_master=False))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
    make_groups(worlds)


def milliseconds(seconds: float, transfers: bool, who: Contestant, job: Job) -> float:
    with _warm_step(who, job, transfers) as step:
        return timing.milliseconds(step, seconds / 2, seconds, _groups[job.world])


def mebibytes(who: Contestant, job: Job) -> float | None:
    if job.device.type != "cuda":
        return None
    with _warm_step(who, job) as step:
        return timing.largest(timing.extra_mebibytes(step), _groups[job.world])


def trace(path: Path, who: Contestant, job: Job) -> None:
    with _warm_step(who, job) as step:
        timing.trace(path, step)


def gradients(tensors: Sequence[Tensor], who: Contestant, job: Job) -> list[Tensor]:
    """For this rank's q, k, v and dout, all on the CPU. On one rank, a peer gives only dq."""
    given = [x.to(job.device) for x in tensors]
    with _warm_step(who, job._replace(backward=True), tensors=given) as step:
        found: Any = step()
    return [x.cpu() for x in found[: 3 if job.world > 1 or who.library == OURS else 1]]


def hosts(job: Job) -> tuple[int, ...]:
    from ring_flash_attn.comm.transport import transport_of

    return transport_of(_groups[job.world]).hosts


def layout_of(who: Contestant, job: Job) -> Any:
    from ring_flash_attn import Layout

    return getattr(Layout, who.layout)([0, *accumulate(job.lengths)], job.world)


@contextlib.contextmanager
def _warm_step(
    who: Contestant, job: Job, transfers: bool = True, tensors: Sequence[Tensor] = ()
) -> Iterator[timing.Step]:
    lead = 1, sum(job.lengths) // job.world
    tensors = tensors or [
        torch.randn(*lead, heads, job.head_size, device=job.device, dtype=torch.bfloat16)
        for heads in (job.heads, job.kv_heads, job.kv_heads, job.heads)
    ]
    # On one rank, the peers would send their gradients to themselves.
    real, group = transfers and (job.world > 1 or who.library == OURS), _groups[job.world]
    with contextlib.nullcontext(group) if real else _without_transfers(who, job) as group:
        step = _build(who, job, group, *tensors)
        step()  # Compiles and plans.
        yield step


def _build(
    who: Contestant, job: Job, group: Any, q: Tensor, k: Tensor, v: Tensor, dout: Tensor
) -> timing.Step:
    attend: Callable[..., Tensor] | None = None
    if who.library == OURS:
        from ring_flash_attn import attention

        layout = layout_of(who, job)
        attend = partial(attention, layout=layout, group=group, causal=True, strategy=who.strategy)
    elif who.library == PEER:
        attend = workloads.zigzag(who.folder, job.lengths, job.world, group=group)

    if attend is None:
        return partial(peers.context_parallel_step, q, k, v, dout if job.backward else None, group)
    if not job.backward:
        return partial(attend, q, k, v)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    return lambda: torch.autograd.grad(attend(q, k, v), leaves, dout)


@contextlib.contextmanager
def _without_transfers(who: Contestant, job: Job) -> Iterator[Any]:
    """Yields a group that sends nothing. What would arrive is made on the spot, at once."""
    links, group = Links(rate=0), _groups[job.world]
    if who.library == OURS:
        from .transport import Replay

        yield Replay(dist.get_rank(group), job.world, links, hosts(job))
    elif who.library == CONTEXT_PARALLEL:
        module, rotater = (
            peers.pytorch_context_parallel(),
            lambda *_, **__: workloads.Rotater(links),
        )
        with mock.patch.object(module, "_create_rotater", rotater):
            yield group
    else:
        with mock.patch.object(dist, "batch_isend_irecv", links.stand_in()):
            yield group
