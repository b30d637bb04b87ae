"""What `scaling.py` measures on each rank.

The package is imported late, because the process that runs its namesake imports this file too.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import fake_ring
import torch
import torch.distributed as dist
from torch import Tensor

from . import peers, timing, workloads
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
    with contextlib.nullcontext() if transfers and job.world > 1 else _without_transfers(who):
        step = _build(who, job, _groups[job.world], *tensors)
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
def _without_transfers(who: Contestant) -> Iterator[None]:
    """Nothing is sent, and what would arrive is made on the spot, as in `replay.py`."""

    def receive(targets: Sequence[Tensor], keep_alive: object) -> Any:
        if any(target.is_cuda for target in targets):
            return fake_ring.Receive(targets, keep_alive)
        for target in targets:
            target.zero_()
        return SimpleNamespace(wait=lambda: None)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(dist, create=True, **fake_ring.stand_ins(receive)))
        if who.library == CONTEXT_PARALLEL:
            module, rotater = peers.pytorch_context_parallel(), lambda *_, **__: workloads.Rotater()
            stack.enter_context(mock.patch.object(module, "_create_rotater", rotater))
        yield
