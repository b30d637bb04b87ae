"""The `triton` back end of decode: tile sizes, the rule that splits the keys, and the launches."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..interface import Scoring
from ..launch import card
from ..portable.scores import Features
from ..portable.tiles import View, padded, view
from . import Result, Share, new_parts
from .programs import Pages, Spans, Target, attend_kernel, combine_kernel

_SHARED_MEMORY = 72 * 1024  # About what a program takes, unless its tile of keys is doubled.


class Config(NamedTuple):
    rows: int  # Of the query tile: the queries of the heads that share a K/V head.
    keys: int
    warps: int
    stages: int
    splits: int  # Programs that share a sequence's keys.
    prefetch: int = 0


def configure(q: Tensor, share: Share) -> Config:
    """From shapes alone, since the lengths are on the device. The figures are an H200's."""
    batch, queries, heads, size = q.shape
    kv_heads, gpu, single = share.k.shape[2], card(q.device), q.element_size() == 4
    members, width = queries * heads // kv_heads, padded(max(size, share.v.shape[3], 64))
    rows = 16 if single else min(padded(members), 64 if width <= 128 else 32)
    lanes = batch * kv_heads * -(-members // rows)
    # Keys in a tile of 32 KiB. fp32 has no tensor cores, and would run out of registers.
    keys = (16 if width > 64 else 32) if single else 8192 // width

    # One multiprocessor reads about 50 GB/s, so nearly all are needed: each with one program or,
    # where that would leave many idle, with as many as fit. A second wave would cost up to 15%.
    splits, fitting = gpu.multiprocessors // lanes, max(1, gpu.shared_memory // _SHARED_MEMORY)
    if splits * lanes < 0.85 * gpu.multiprocessors:
        splits = fitting * gpu.multiprocessors // lanes
    splits = max(1, min(splits, share.capacity // keys))
    # Combining takes about as long as a program needs for four tiles.
    if share.capacity - share.capacity // splits <= 4 * keys:
        splits = 1
    # A program that is alone has no other to hide its waits, and halves them with a double tile.
    alone = splits * lanes <= gpu.multiprocessors and share.capacity >= 2 * keys * splits
    if alone and fitting >= 3 and not single and (rows == 16 or keys < 128):
        keys *= 2
    # Two tiles are on their way; more gain nothing. A block table takes two stages of its own.
    return Config(rows, keys, 4, 3 if share.block_table is None else 5, splits)


def attend(
    q: Tensor, share: Share, scoring: Scoring, result: Result, config: Config | None = None
) -> None:
    rows, keys, warps, stages, splits, prefetch = config or configure(q, share)
    batch, queries, heads, size = q.shape
    pages, page_size, kv_heads, v_size = share.v.shape
    table, group = share.block_table, heads // kv_heads
    target, sinks = result, scoring.sinks
    if splits > 1:
        target, sinks = Result(new_parts(splits, q, v_size)), None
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
        SIZE=size,
        V_SIZE=v_size,
        PAGE_SIZE=None if table is None else page_size,
        TILES=tiles,
        ROWS=rows,
        KEYS=keys,
        PREFETCH=prefetch,
        num_warps=warps,
        num_stages=stages,
        **_options(q.device),
    )
    if splits > 1:
        combine(target.out, v_size, scoring.sinks, result)


def combine(parts: Tensor, size: int, sinks: Tensor | None, result: Result) -> None:
    count, batch, queries, heads, _ = parts.shape
    few = count <= 8  # Each small count is worth a kernel of its own.
    combine_kernel[batch, queries, heads](
        parts,
        sinks,
        _target(result),
        count,
        batch * queries * heads,
        SIZE=size,
        PARTS=count if few else 16,
        ONE_STEP=few,
        num_warps=1 if few else 4,
        **_options(parts.device),
    )


def launches_early(device: torch.device) -> bool:
    """From sm_90 on, a kernel can be set up while the one before it still runs."""
    return card(device).capability >= (9, 0)


def _options(device: torch.device) -> dict[str, Any]:
    early = launches_early(device)
    return {"EARLY": early, "launch_pdl": early, "enable_fp_fusion": True}


def _cache_view(x: Tensor) -> View:
    """The distance between rows is compiled in. It stays the same as a cache grows."""
    pointer, batch, row, head = view(x)
    return View(pointer, batch, tl.constexpr(row), head)


def _target(result: Result) -> Target:
    return Target(result.out, result.lse, tl.constexpr(result.out.shape[-1]))
