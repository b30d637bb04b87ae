"""The `torch` back end of decode, for any device."""

import torch
from torch import Tensor

from ...planning.spec import accum_dtype
from ..interface import Scoring
from ..merge import merge_rows
from ..torch import exponentiate, product
from . import Result, Share

_ELEMENTS = 2**22  # Of K in one step, which bounds the memory.


def attend(q: Tensor, share: Share, scoring: Scoring, result: Result) -> None:
    head_dim, stop = share.v.shape[3], share.stop.reshape(len(q), -1)
    first = torch.zeros_like(stop) if share.first is None else share.first
    broken = ((stop < 0) | (stop > share.capacity)).any(1)
    start, end = 0, share.capacity
    if q.device.type == "cpu":  # Elsewhere, reading them would wait for the device.
        start, end = int(first.min()), min(end, int(stop.max()))

    queries = q.transpose(1, 2).to(accum_dtype(q.dtype))
    lse = torch.full_like(queries[..., :1], -torch.inf)
    out = queries.new_zeros((*queries.shape[:3], head_dim))
    step = max(128, _ELEMENTS // (len(q) * share.k.shape[2] * q.shape[3]))
    for at in range(start, end, step):
        rows = torch.arange(at, min(at + step, end), device=q.device)
        seen = (rows >= first[..., None]) & (rows < stop[..., None])
        k, v, missing = _read(share, rows, seen.any(1), queries.dtype)
        broken |= missing

        with torch.autocast(q.device.type, enabled=False):
            scores = product(queries, k.mT).mul_(scoring.scale)
            if scoring.softcap:
                scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
            scores.masked_fill_(~seen[:, None], -torch.inf)
            weights, row_sum, part_lse = exponentiate(scores)
            out, lse = merge_rows(out, lse, product(weights, v) / row_sum, part_lse)
    lse.masked_fill_(broken[:, None, None, None], torch.nan)
    out.masked_fill_(broken[:, None, None, None], torch.nan)
    _finish(out.transpose(1, 2), lse.transpose(1, 2), scoring.sinks, result)


def combine(parts: Tensor, head_dim: int, sinks: Tensor | None, result: Result) -> None:
    out, lse = parts[0, ..., :head_dim], parts[0, ..., head_dim, None]
    for part in parts[1:]:
        out, lse = merge_rows(out, lse, part[..., :head_dim], part[..., head_dim, None])
    _finish(out, lse, sinks, result)


def _read(
    share: Share, rows: Tensor, used: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """K and V as [batch, heads, rows, head_dim], and which sequences lack a page that they use."""
    pages, page_size = share.k.shape[:2]
    if share.block_table is None:
        page = torch.arange(pages, device=rows.device)[:, None]
    else:
        page = share.block_table[:, rows // page_size]
    missing = used & ((page < 0) | (page >= pages))
    # A weight of 0 would not hide the NaN that an unused row may hold.
    k, v = (
        x[page.clamp(0, pages - 1), rows % page_size].masked_fill_(~used[..., None, None], 0)
        for x in (share.k, share.v)
    )
    return k.transpose(1, 2).to(dtype), v.transpose(1, 2).to(dtype), missing.any(1)


def _finish(out: Tensor, lse: Tensor, sinks: Tensor | None, result: Result) -> None:
    """`out` and `lse` are [batch, queries, heads, head_dim or 1]."""
    if sinks is not None:
        out, lse = merge_rows(out, lse, out.new_zeros(()), sinks[:, None])
    head_dim = out.shape[3]
    result.out[..., :head_dim] = out
    if result.out.shape[3] > head_dim:
        result.out[..., head_dim] = lse[..., 0]
    elif result.lse is not None:
        result.lse.mT.copy_(lse[..., 0])
