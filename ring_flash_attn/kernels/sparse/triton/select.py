"""Chunk sums, and the choice: scores exist a tile at a time, and the best stay in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....planning.chunks import Pieces
from ....planning.spans import Spans
from ...device import find_work
from ...tables import Tables
from ...triton.binding import FUSED
from ...triton.scores import load_spans
from ...triton.tiles import dot, load_tile, result_tile, view, zeros
from .work import configure

_SUM_ROWS = 32
_MOST_AT_ONCE = 16  # More slots than this are filled in several rounds.
_LAST = tl.constexpr(2**31 - 1)
_NOTHING = tl.constexpr(-(2**63))


def add_up(k: Tensor, pieces: Pieces, sums: Tensor, tables: Tables) -> None:
    batch, chunks, heads, head_dim = sums.shape
    table = tables.upload(pieces, lambda: pieces.table)
    _sum_kernel[(len(pieces) * batch * heads,)](
        view(k), sums, table, len(pieces), chunks, heads, _SUM_ROWS, head_dim, **FUSED
    )


def select(q: Tensor, means: Tensor, candidates: Spans, slots: int, tables: Tables) -> Tensor:
    (batch, tokens, heads, _), (chunks, kv_heads) = q.shape, means.shape[1:3]
    chosen = q.new_empty((kv_heads, batch, tokens, heads // kv_heads, slots), dtype=torch.int32)
    config, options = configure("select", q, q)
    table, edges, tiles = tables.work(candidates, config.rows, skip_idle=False)
    digits, base = _digits(means, q.dtype)
    _select_kernel[(tiles * batch * heads,)](
        view(q), view(digits.flatten(2, 3)), chosen, table, edges, tiles, tokens, heads,
        heads // kv_heads, chunks, slots, DIGITS=digits.shape[3], BASE=base,
        KEPT=8 if slots <= 8 else _MOST_AT_ONCE, **options,
    )  # fmt: skip
    return chosen


def _digits(means: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    """An fp32 number as three 16-bit ones, each worth `base` times the next.

    Their products with a 16-bit query are exact, so tensor cores can compute fp32 scores.
    """
    base = 2 / torch.finfo(dtype).eps
    digits = [means.to(dtype)]
    for _ in range(2 if dtype.itemsize == 2 else 0):
        means = (means - digits[-1]) * base
        digits.append(means.to(dtype))
    return torch.stack(digits, 3), base


@triton.jit(do_not_specialize=["pieces", "chunks", "heads"])
def _sum_kernel(
    k_view, sums, table, pieces, chunks, heads, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr
):
    head, rest = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, line = rest // pieces, table + rest % pieces * 3
    stop = tl.load(line + 2)
    total = zeros(ROWS, HEAD_DIM).to(tl.float64)
    for start in range(tl.load(line + 1), stop, ROWS):
        keys = load_tile(k_view, batch, head, start + tl.arange(0, ROWS), stop, HEAD_DIM)
        total += keys.to(tl.float32).to(tl.float64)
    chunk = tl.load(line) + tl.arange(0, 1)
    sums, live = result_tile(sums, batch, head, chunk, chunks, heads, HEAD_DIM)
    tl.store(sums, tl.sum(total, 0, keep_dims=True), live)


@triton.jit(do_not_specialize=["tiles", "tokens", "heads", "group", "chunks", "slots"])
def _select_kernel(
    q_view, means_view, chosen, table, edges, tiles, tokens, heads, group, chunks, slots,
    DIGITS: tl.constexpr, BASE: tl.constexpr, KEPT: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
):  # fmt: skip
    batch_heads = tl.num_programs(0) // tiles
    tile, batch_head = find_work(table, tiles, batch_heads, group)
    batch, head = batch_head // heads, batch_head % heads
    rows = tile.row + tl.arange(0, ROWS)
    first, stop = load_spans(edges, rows)
    q = load_tile(q_view, batch, head, rows, tokens, HEAD_DIM)
    vectors = (head // group * (batch_heads // heads) + batch).to(tl.int64) * tokens + rows[:, None]
    chosen += (vectors * group + head % group) * slots

    place = tl.arange(0, KEPT)[None, :]
    ceiling = tl.full([ROWS], 2**63 - 1, tl.int64)  # What earlier rounds have not taken lies below.
    for filled in range(0, slots, KEPT):
        # Empty places differ, so that one at a time is the worst. Spare ones are never the worst.
        wanted = place < slots - filled
        best = tl.where(wanted, place.to(tl.int64) + _NOTHING, ceiling[:, None])
        worst = tl.min(best, 1)
        for start in range(tile.start, tile.stop, COLUMNS):
            chunk = start + tl.arange(0, COLUMNS)
            scores = tl.zeros([ROWS, COLUMNS], tl.float32)
            for digit in tl.static_range(DIGITS - 1, -1, -1):
                mean = head // group * DIGITS + digit
                means = load_tile(means_view, batch, mean, chunk, tile.stop, HEAD_DIM)
                scores = dot(q, tl.trans(means), scores * (1 / BASE))
            allowed = (chunk[None, :] >= first) & (chunk[None, :] < stop)
            merits = tl.where(allowed, _merit(scores, chunk[None, :]), _NOTHING)

            # Late in a long past, a tile seldom has more than one or two chunks worth keeping.
            top = _best_below(merits, ceiling)
            while tl.max((top > worst).to(tl.int32), 0) > 0:
                best = tl.where(best == worst[:, None], tl.maximum(top, worst)[:, None], best)
                top, worst = _best_below(merits, top), tl.min(best, 1)

        names = tl.where(wanted & (best > _NOTHING + KEPT), best.to(tl.int32) ^ _LAST, chunks)
        # In order, a slot's choices crowd into part of the past, and so fill fewer tiles.
        tl.store(chosen + filled + place, tl.sort(names, 1), wanted & (rows < tokens)[:, None])
        ceiling = worst


@triton.jit
def _merit(scores, chunk):
    """One integer that orders chunks by their score, and on a tie puts the earlier first."""
    bits = scores.to(tl.int32, bitcast=True)
    signed = tl.where(bits < 0, -(bits & _LAST), bits)
    return signed.to(tl.int64) << 32 | (chunk ^ _LAST).to(tl.uint32).to(tl.int64)


@triton.jit
def _best_below(merits, ceiling):
    return tl.max(tl.where(merits < ceiling[:, None], merits, _NOTHING), 1)
