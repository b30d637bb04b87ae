"""The `triton` back end of decode: tile sizes, the rule that splits the keys, and the launches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interface import Scoring
from ..launch import card
from ..portable.scores import Features
from ..portable.tiles import padded, view
from . import Result, Share, new_parts
from .programs import Pages, Spans, attend_kernel, combine_kernel


class Config(NamedTuple):
    rows: int  # Of the query tile: the queries of the heads that share a K/V head.
    keys: int
    warps: int
    stages: int
    splits: int  # Programs that share a sequence's keys.


def configure(q: Tensor, share: Share) -> Config:
    """From shapes alone, since the lengths are on the device."""
    batch, queries, heads, size = q.shape
    kv_heads, gpu = share.k.shape[2], card(q.device)
    members = queries * heads // kv_heads
    width = max(padded(size), padded(share.v.shape[3]))
    if q.element_size() == 4:  # Without tensor cores, and so short of registers.
        rows, keys, warps = 16, 16 if width > 64 else 32, 4
    else:
        rows = min(padded(members), 64 if width <= 128 else 32)
        keys, warps = min(128, 8192 // width), 4
    # What shared memory is left beside the queries and the weights holds tiles of K and V.
    spare = gpu.shared_memory - 2 * rows * (width + keys) * q.element_size()
    buffers = max(1, min(3, spare // (2 * keys * width * q.element_size())))
    # Triton takes one stage to compute, and gives half of the rest to a block table.
    stages = 1 + buffers * (1 if share.block_table is None else 2)
    lanes = batch * kv_heads * -(-members // rows)
    splits = max(1, min(gpu.multiprocessors // lanes, share.capacity // 256))
    return Config(rows, keys, warps, stages, splits)


def attend(
    q: Tensor, share: Share, scoring: Scoring, result: Result, config: Config | None = None
) -> None:
    rows, keys, warps, stages, splits = config or configure(q, share)
    batch, queries, heads, size = q.shape
    pages, page_size, kv_heads, v_size = share.v.shape
    table, group = share.block_table, heads // kv_heads
    target, sinks = result, scoring.sinks
    if splits > 1:
        target, sinks = Result(new_parts(splits, q, v_size)), None
    tiles = -(-queries * group // rows)
    attend_kernel[batch * kv_heads * tiles, splits](
        *map(view, (q, share.k, share.v)),
        Spans(share.first, share.stop, share.stop.stride(0), share.stop.stride(-1)),
        None if table is None else Pages(table, table.stride(0), table.stride(1), pages),
        Features(scoring.scale, scoring.softcap or None),
        sinks,
        *target,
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
        num_warps=warps,
        num_stages=stages,
        **_options(q.device),
    )
    if splits > 1:
        combine(target.out, v_size, scoring.sinks, result)


def combine(parts: Tensor, size: int, sinks: Tensor | None, result: Result) -> None:
    count, batch, queries, heads, _ = parts.shape
    at_once, warps = (8, 1) if count <= 16 else (64, 4)
    combine_kernel[(batch * queries * heads,)](
        parts,
        sinks,
        *result,
        count,
        queries,
        heads,
        SIZE=size,
        PARTS=at_once,
        num_warps=warps,
        **_options(parts.device),
    )


def _options(device: torch.device) -> dict[str, Any]:
    # From sm_90 on, a kernel can be set up while the one before it still runs.
    early = card(device).capability >= (9, 0)
    return {"EARLY": early, "launch_pdl": early, "enable_fp_fusion": True}
