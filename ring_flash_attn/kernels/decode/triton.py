"""The `triton` back end of decode: tile sizes, the rule that splits the keys, and the launches."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..interface import Scoring
from ..launch import card
from ..triton.binding import FUSED
from ..triton.scores import Features
from ..triton.tiles import View, padded, view
from . import Result, Share, new_parts
from .programs import Pages, Spans, Target, attend_kernel, combine_kernel


class Config(NamedTuple):
    rows: int  # Of the query tile: the queries of the heads that share a K/V head.
    keys: int
    warps: int
    stages: int
    splits: int  # Programs that share a sequence's keys.


def configure(q: Tensor, share: Share) -> Config:
    """From shapes alone, since the lengths are on the device. The figures are an H200's."""
    batch, queries, heads, head_dim = q.shape
    kv_heads, gpu, single = share.k.shape[2], card(q.device), q.element_size() == 4
    members, width = queries * heads // kv_heads, padded(max(head_dim, share.v.shape[3], 64))
    rows = 16 if single else min(padded(members), 64 if width <= 128 else 32)
    batch_heads = batch * kv_heads * -(-members // rows)
    # A tile of K and V has 32 KiB, except in fp32, which would run out of registers.
    keys = (16 if width > 64 else 32) if single else 8192 // width
    fitting = max(1, gpu.shared_memory // 1024 // (112 if rows == 64 else 72))  # Side by side.

    # One multiprocessor reads about 50 GB/s, so nearly all are needed. Each gets one program or,
    # where that would leave many idle or waiting for large products, as many as fit. A few more
    # than that would make a second wave, and cost up to 15%.
    splits = gpu.multiprocessors // batch_heads
    if splits * batch_heads < 0.85 * gpu.multiprocessors or rows == 64:
        splits = fitting * gpu.multiprocessors // batch_heads
    splits = max(1, min(splits, share.capacity // keys))
    if share.capacity - share.capacity // splits < 2 * keys:  # Combining costs about one tile.
        splits = 1

    # A long program that is alone has no other to hide its waits: a double tile halves them.
    alone = splits * batch_heads <= gpu.multiprocessors and fitting >= 3
    if alone and share.capacity >= 8 * keys * splits and keys < 128 and not single:
        keys *= 2
    # Two tiles are on their way; more gain nothing. A block table takes two stages of its own.
    return Config(rows, keys, 4, 3 if share.block_table is None else 5, splits)


def attend(
    q: Tensor, share: Share, scoring: Scoring, result: Result, config: Config | None = None
) -> None:
    rows, keys, warps, stages, splits = config or configure(q, share)
    batch, queries, heads, head_dim = q.shape
    pages, page_size, kv_heads, v_head_dim = share.v.shape
    table, group = share.block_table, heads // kv_heads
    target, sinks = result, scoring.sinks
    if splits > 1:
        target, sinks = Result(new_parts(splits, q, v_head_dim)), None
    tiles = -(-queries * group // rows)
    attend_kernel[batch * kv_heads * tiles, splits](
        view(q),
        _cache_view(share.k),
        _cache_view(share.v),
        Spans(share.first, share.stop, share.stop.stride(0), share.stop.stride(-1)),
        None if table is None else Pages(table, table.stride(0), table.stride(1), pages),
        Features(scoring.scale, scoring.softcap or None),
        sinks,
        _target(target),
        batch,
        queries,
        share.capacity,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        V_HEAD_DIM=v_head_dim,
        # Pages of no rows are never read, but a division by 0 would compile to a trap.
        PAGE_SIZE=None if table is None else max(page_size, 1),
        TILES=tiles,
        ROWS=rows,
        KEYS=keys,
        num_warps=warps,
        num_stages=stages,
        **_options(q.device),
    )
    if splits > 1:
        combine(target.out, v_head_dim, scoring.sinks, result)


def combine(parts: Tensor, head_dim: int, sinks: Tensor | None, result: Result) -> None:
    count, batch, queries, heads, _ = parts.shape
    few = count <= 8  # Each small count is worth a kernel of its own.
    combine_kernel[batch, queries, heads](
        parts, sinks, _target(result), count, batch * queries * heads, HEAD_DIM=head_dim,
        PARTS=count if few else 16, ONE_STEP=few, num_warps=1 if few else 4,
        **_options(parts.device),
    )  # fmt: skip


def launches_early(device: torch.device) -> bool:
    """From sm_90 on, a kernel can be set up while the one before it still runs."""
    return card(device).capability >= (9, 0)


def _options(device: torch.device) -> dict[str, Any]:
    early = launches_early(device)
    return {"EARLY": early, "launch_pdl": early, **FUSED}


def _cache_view(x: Tensor) -> View:
    """The distance between rows is compiled in. It stays the same as a cache grows."""
    pointer, batch, row, head = view(x)
    return View(pointer, batch, tl.constexpr(row), head)


def _target(result: Result) -> Target:
    return Target(result.out, result.lse, tl.constexpr(result.out.shape[-1]))
