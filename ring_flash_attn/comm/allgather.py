"""The "allgather" strategy: gather all ranks' K/V, a few heads at a time to bound the memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Saved, accum_dtype, out_dtype
from ..planning.plans import GatherPlan
from . import rows
from .profiling import profiled
from .transport import Ranks, Transfers


def forward(
    q: Tensor, k: Tensor, v: Tensor, plan: GatherPlan, ranks: Ranks, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = q.shape
    dtype = out_dtype(q.dtype, kernels.scoring.dropout_p)
    out = q.new_empty((batch, tokens, heads, v.shape[3]), dtype=dtype)
    lse = q.new_empty((batch, heads, tokens), dtype=accum_dtype(q.dtype))
    for some, _, keys, values in _gathered(heads, k, v, plan, ranks):
        part, part_lse = (x.new_empty(x.shape) for x in (out[:, :, some], lse[:, some]))
        mine = q[:, :, some]
        kernels.for_heads(some).forward(mine, keys, values, plan.block, part, part_lse, carry=False)
        out[:, :, some], lse[:, some] = part, part_lse
    return out, lse


def backward(
    saved: Saved,
    k: Tensor,
    v: Tensor,
    plan: GatherPlan,
    ranks: Ranks,
    kernels: Kernels,
    key_grads: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (x.new_empty(x.shape) for x in (saved.q, k, v))
    (batch, tokens, kv_heads, size), dtype = k.shape, accum_dtype(k.dtype)
    # Head-major, so that each group of heads is one contiguous target for its reduction.
    sums = k.new_empty((kv_heads, plan.padded, batch, size + v.shape[3]), dtype=dtype)
    transfers = Transfers()

    for some, kv_some, keys, values in _gathered(dq.shape[2], k, v, plan, ranks):
        mine = saved.for_heads(some)
        dq_sum = mine.q.new_zeros(mine.q.shape, dtype=dtype)
        parts = [x.new_empty(x.shape, dtype=dtype) for x in (keys, values)]
        kernels.for_heads(some).backward(mine, keys, values, plan.block, dq_sum, *parts)
        kernels.finish_dq(dq_sum, dq[:, :, some])
        if key_grads:
            transfers.wait()
            whole = sums.new_zeros((ranks.size * plan.padded, batch, keys.shape[2], sums.shape[3]))
            for target, part in zip(_unpack(whole, size), parts, strict=True):
                rows.put(target, plan.keys, part)
            transfers = ranks.reduce_scatter(_token_major(sums[kv_some]), whole)
    transfers.wait()

    for kv_some in _head_groups(kv_heads, plan) if key_grads else ():
        dk[:, :, kv_some], dv[:, :, kv_some] = _unpack(_token_major(sums[kv_some])[:tokens], size)
    return dq, dk, dv


def _gathered(
    heads: int, k: Tensor, v: Tensor, plan: GatherPlan, ranks: Ranks
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Query heads, their K/V heads, and the block's K and V, with the next ones under way."""
    (batch, tokens, kv_heads, size), group = k.shape, heads // k.shape[2]

    def start(some: slice) -> tuple[Tensor, Transfers]:
        shape = batch, some.stop - some.start, size + v.shape[3]
        part, whole = (k.new_empty((n * plan.padded, *shape)) for n in (1, ranks.size))
        torch.cat([x[:, :, some].transpose(0, 1) for x in (k, v)], 3, out=part[:tokens])
        part[tokens:] = 0  # Another rank's tile may reach into these rows.
        return whole, ranks.all_gather(whole, part)

    groups = _head_groups(kv_heads, plan)
    ahead = start(groups[0])
    for number, some in enumerate(groups):
        with profiled("allgather step", number):
            whole, transfers = ahead
            transfers.wait()
            if number + 1 < len(groups):
                ahead = start(groups[number + 1])
            keys, values = _unpack(rows.take(whole, plan.keys, dim=0), size)
            yield slice(some.start * group, some.stop * group), some, keys, values


def _head_groups(kv_heads: int, plan: GatherPlan) -> list[slice]:
    return [slice(at, min(at + plan.heads, kv_heads)) for at in range(0, kv_heads, plan.heads)]


def _unpack(x: Tensor, k_size: int) -> tuple[Tensor, Tensor]:
    """On the wire, tokens come first and V lies behind K in the last dimension."""
    return x[..., :k_size].transpose(0, 1), x[..., k_size:].transpose(0, 1)


def _token_major(x: Tensor) -> Tensor:
    """The memory of some heads of `sums`, in the wire's shape."""
    heads, tokens, batch, size = x.shape
    return x.view(tokens, batch, heads, size)
