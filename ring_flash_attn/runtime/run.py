"""The forward and backward of a call: examine, agree, plan, and hand over to a strategy."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..comm import allgather, ring, ulysses
from ..comm.agreement import Fields, agreed
from ..comm.transport import Ranks
from ..kernels.interface import Kernels, Saved, accum_dtype, cast, out_dtype
from ..kernels.upload import capturing
from ..planning.plans import GatherPlan, Plan, RingPlan, UlyssesPlan
from .call import Call
from .examine import Shard, check_like, examine

ENGINES: dict[type, Any] = {RingPlan: ring, GatherPlan: allgather, UlyssesPlan: ulysses}


def result_shapes(q: Tensor, v: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of `out` and `lse`. Never raises, as it also runs on unchecked input under torch.compile."""
    return (*q.shape[:-1], *v.shape[-1:]), (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2])


def forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """`out` in `out_dtype`, `lse`, and the dropout seed that all ranks used."""
    with agreed_job(call, "attention") as job:
        seed = _shared_seed(call, job.ranks)
        q, k, v = map(job.tokens, call[:3])
        strategy = ENGINES[type(job.plan)]
        out, lse = strategy.forward(q, k, v, job.plan, job.ranks, job.seeded(seed))
        return job.like_input(out), job.like_input(lse, dim=2, fill=-torch.inf), seed


def backward(
    call: Call, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and sinks. `call.seed_tensor` is what `forward` returned."""
    with agreed_job(call, "attention's backward", out=out, dout=dout, lse=lse) as job:
        q, k, v = map(job.tokens, call[:3])
        out = job.tokens(cast(out, out_dtype(q.dtype, call.dropout_p)))
        dout = job.tokens(cast(dout, q.dtype))
        lse = cast(job.per_row(lse), accum_dtype(q.dtype)).contiguous()
        delta = job.kernels.backend.delta(out, dout)
        if dlse is not None:
            delta -= job.per_row(dlse)

        saved = Saved(dout, q, lse, delta, out if dlse is None else None)
        key_grads = any(call.needs_grad[1:3])
        strategy, kernels = ENGINES[type(job.plan)], job.seeded(call.seed_tensor)
        grads = strategy.backward(saved, k, v, job.plan, job.ranks, kernels, key_grads)
        dq, dk, dv = map(job.like_input, grads)

        if call.sinks is None or (sinks := job.kernels.scoring.sinks) is None:
            return dq, dk, dv, q.new_empty(0)
        # A sink is a key whose value is 0.
        weights = (sinks[:, None] - lse).exp().masked_fill(lse == -torch.inf, 0.0)
        return dq, dk, dv, -(weights * delta).sum((0, 2)).to(call.sinks.dtype)


class Job(NamedTuple):
    """An agreed call. Converts between the caller's shapes and the kernels'."""

    call: Call
    ranks: Ranks
    rows: int
    plan: Plan
    kernels: Kernels

    def tokens(self, x: Tensor) -> Tensor:
        x = x if x.dim() == 4 else x[None]
        return self.kernels.backend.readable(x if x.shape[1] == self.rows else x[:, : self.rows])

    def per_row(self, x: Tensor) -> Tensor:
        x = x if x.dim() == 3 else x[None]
        return x if x.shape[2] == self.rows else x[:, :, : self.rows]

    def like_input(self, x: Tensor, dim: int = 1, fill: float = 0.0) -> Tensor:
        if padding := self.call.q.shape[-3] - self.rows:
            x = F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, padding), value=fill)
        # Not a view: autograd would refuse in-place operations on it.
        return x if self.call.q.dim() == 4 else x[0].detach()

    def seeded(self, seed: Tensor | None) -> Kernels:
        if not self.call.dropout_p:
            return self.kernels
        return Kernels(self.kernels.backend, replace(self.kernels.scoring, seed=seed))


def agreed_job(call: Call, what: str, **results: Tensor) -> contextlib.AbstractContextManager[Job]:
    """Inside, q's device is the current one, which Triton launches on, and autocast is off."""
    device = call.q.device
    kind = device.type
    elsewhere = kind == "cuda" and device.index != torch.cuda.current_device()
    if elsewhere or torch.is_autocast_enabled(kind):
        return _switched(call, what, results)
    return contextlib.nullcontext(_agree(call, what, results))


@contextlib.contextmanager
def _switched(call: Call, what: str, results: dict[str, Tensor]) -> Iterator[Job]:
    with torch.cuda.device_of(call.q), torch.autocast(call.q.device.type, enabled=False):
        yield _agree(call, what, results)


def _agree(call: Call, what: str, results: dict[str, Tensor]) -> Job:
    ranks, device = Ranks.named(call.group), call.q.device

    def examine_all() -> tuple[tuple[Shard, Kernels], Fields]:
        found, fields = examine(call, ranks)
        for name, x in results.items():
            check_like(name, x, result_shapes(call.q, call.v)[name == "lse"], device)
        return found, {"the call": what, **fields}

    check = call.check and ranks.size > 1 and not capturing(device)
    shard, kernels = agreed(ranks, check, examine_all)
    ranks.connect(device)
    return Job(call, ranks, shard.rows, shard.plan(), kernels)


def _shared_seed(call: Call, ranks: Ranks) -> Tensor:
    if not call.dropout_p:
        return call.q.new_empty(0, dtype=torch.int64)
    if call.seed_tensor is None:
        return call.q.new_full((1,), call.seed, dtype=torch.int64)  # type: ignore[arg-type]
    seed = call.seed_tensor.to(call.q.device, non_blocking=call.q.is_cuda)
    return ranks.first_ranks(seed.reshape(1))
