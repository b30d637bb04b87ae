"""The decode kernels. One attends to a split of a sequence's keys; the other combines parts."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..device import INF, NO_MAX, merge, softmax_step
from ..triton.scores import scores_of
from ..triton.tiles import View, dot, load_tile, padded, zeros
from . import part_width

_padded, _part_width = map(triton.constexpr_function, (padded, part_width))


class Spans(NamedTuple):
    """`Share.first` and `Share.stop`, and their strides."""

    first: Any
    stop: Any
    batch: Any
    query: Any


class Pages(NamedTuple):
    """A block table, its strides, and the number of pages that exist."""

    table: Any
    batch: Any
    entry: Any
    total: Any


class Target(NamedTuple):
    """A `Result`, and the last dimension of its `out` as a constexpr."""

    out: Any
    lse: Any
    width: Any


@triton.jit(
    do_not_specialize=["batches", "queries", "capacity"], do_not_specialize_on_alignment=["sinks"]
)
def attend_kernel(
    q_view, k_view, v_view, spans, pages, f, sinks, result, batches, queries, capacity,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr, TILES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    # Programs that read the same rows of the cache are neighbours.
    split, splits = tl.program_id(1), tl.num_programs(1)
    batch_head = tl.program_id(0) // TILES
    members = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    batch, kv_head = (batch_head // KV_HEADS).to(tl.int64), batch_head % KV_HEADS
    query, head = members // GROUP, kv_head * GROUP + members % GROUP
    _take_turn(EARLY)

    first, stop, start, end, broken = _load_spans(spans, batch, query, queries, capacity)
    q = load_tile(q_view, batch, head, query, queries, HEAD_DIM)

    row_max = tl.full([ROWS], NO_MAX, tl.float32)
    # The warps of a small tile share its rows, and would have to meet for every sum along one.
    row_sums = tl.zeros([ROWS, KEYS if ROWS == 16 else 1], tl.float32)
    acc = zeros(ROWS, V_HEAD_DIM)
    # The splits take tiles of keys in turn, which shares out any length evenly.
    for at in range(start + split * KEYS, end, splits * KEYS):
        keys = at + tl.arange(0, KEYS)
        if pages is None:
            k = load_tile(_from(k_view, at), batch, kv_head, tl.arange(0, KEYS), end - at, HEAD_DIM)
            v = load_tile(
                _from(v_view, at), batch, kv_head, tl.arange(0, KEYS), end - at, V_HEAD_DIM
            )
        else:
            page, exists = _load_pages(pages, batch, keys // PAGE_SIZE, keys < end)
            valid = tl.where(exists & (keys < end), PAGE_SIZE, 0)
            k = load_tile(k_view, page, kv_head, keys % PAGE_SIZE, valid, HEAD_DIM)
            v = load_tile(v_view, page, kv_head, keys % PAGE_SIZE, valid, V_HEAD_DIM)
        scores, _ = scores_of(dot(q, tl.trans(k)), f, None)
        seen = (keys < end)[None, :]
        if spans.first is not None:
            seen &= (keys[None, :] >= first[:, None]) & (keys[None, :] < stop[:, None])
        scores = tl.where(seen, scores, -INF)

        row_max, decay, weights = softmax_step(scores, row_max)
        added = weights if ROWS == 16 else tl.sum(weights, 1, keep_dims=True)
        row_sums, acc = row_sums * decay[:, None] + added, dot(weights, v, acc * decay[:, None])

    if pages is not None:
        broken |= _lacks_a_page(pages, batch, tl.cdiv(end, PAGE_SIZE))
    row_sum = tl.where(broken, float("nan"), tl.sum(row_sums, 1))
    rows = _Rows(split * batches + batch, query, queries, head, KV_HEADS * GROUP)
    _finish(acc, row_max, row_sum, sinks, result, rows, V_HEAD_DIM)


@triton.jit(do_not_specialize=["count", "rows"], do_not_specialize_on_alignment=["sinks"])
def combine_kernel(
    parts, sinks, result, count, rows,
    HEAD_DIM: tl.constexpr, PARTS: tl.constexpr, ONE_STEP: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program owns one query of one head. A part counts as a key whose score is its lse.

    Only latency matters here. So all of a step's loads start at once, and threads never meet.
    """
    batch, query, head = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    queries, heads, zero = tl.num_programs(1), tl.num_programs(2), tl.zeros([1], tl.int32)
    columns = tl.arange(0, _padded(HEAD_DIM))[None, :]
    parts += ((batch * queries + query) * heads + head) * _part_width(HEAD_DIM)
    if ONE_STEP:
        count = tl.full([], PARTS, tl.int32)
    _take_turn(EARLY)

    row_max, row_sum = tl.full([], NO_MAX, tl.float32), tl.full([], 0, tl.float32)
    acc = zeros(1, HEAD_DIM)
    for at in range(0, count, PARTS):
        outs, lses, new_max = (), (), row_max
        for n in tl.static_range(PARTS):
            head_dim = tl.where(at + n < count, HEAD_DIM, 0)
            outs += (tl.load(parts + columns, columns < head_dim, 0.0),)  # type: ignore[assignment]
            lses += (tl.load(parts + HEAD_DIM, at + n < count, -INF),)  # type: ignore[assignment]
            new_max = tl.maximum(new_max, lses[n])
            parts += rows.to(tl.int64) * _part_width(HEAD_DIM)
        decay = tl.exp(row_max - new_max)
        row_max, row_sum, acc = new_max, row_sum * decay, acc * decay
        for n in tl.static_range(PARTS):
            weight = tl.exp(lses[n] - row_max)
            row_sum, acc = row_sum + weight, acc + outs[n] * weight
    place = _Rows(batch, zero + query, queries, zero + head, heads)
    _finish(acc, row_max[None], row_sum[None], sinks, result, place, HEAD_DIM)


class _Rows(NamedTuple):
    """Where a tile's rows lie in a result. `query` and `head` are vectors."""

    batch: Any
    query: Any
    queries: Any
    head: Any
    heads: Any


@triton.jit
def _take_turn(EARLY: tl.constexpr):
    """Wait for the kernel before, then let the next be set up. No memory is touched until then."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _from(x, row):
    """A view that starts at `row`, so that the offsets within a tile are constants."""
    start = x.pointer.to(tl.pointer_type(tl.int8)) + tl.cast(row, tl.int64) * x.token
    return View(start.to(x.pointer.dtype), x.batch, x.token, x.head)


@triton.jit
def _load_spans(spans, batch, query, queries, capacity):
    """Each query's span, their union, and whether one is out of range, which empties the union."""
    if spans.first is None:
        first, stop = 0, tl.load(spans.stop + batch * spans.batch)
        start, end = first, stop
    else:
        at = batch * spans.batch + tl.minimum(query, queries - 1) * spans.query
        first, stop = tl.load(spans.first + at), tl.load(spans.stop + at)
        start, end = tl.min(first), tl.max(stop)
    broken = (end < 0) | (end > capacity)
    return first, stop, start, tl.where(broken, start, end).to(tl.int32), broken


@triton.jit
def _load_pages(pages, batch, entries, used):
    page = tl.load(pages.table + batch * pages.batch + entries.to(tl.int64) * pages.entry, used, 0)
    return page, (page >= 0) & (page < pages.total)


@triton.jit
def _lacks_a_page(pages, batch, stop):
    """A pass of its own, as in the main loop the answer would have to change layouts each time."""
    lacks = tl.zeros([256], tl.int32)
    for at in range(tl.program_id(1) * 256, stop, tl.num_programs(1) * 256):
        entries = at + tl.arange(0, 256)
        _, exists = _load_pages(pages, batch, entries, entries < stop)
        lacks |= (entries < stop) & ~exists
    return tl.max(lacks) > 0


@triton.jit
def _finish(acc, row_max, row_sum, sinks, result, at, HEAD_DIM: tl.constexpr):
    """Count the sinks, normalise, and store."""
    sink = tl.full(row_max.shape, -INF, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + at.head).to(tl.float32)
    factor, _, lse = merge(row_max, row_sum, sink)

    rows, live = (at.batch * at.queries + at.query) * at.heads + at.head, at.query < at.queries
    starts, columns = result.out + rows * result.width, tl.arange(0, _padded(HEAD_DIM))[None, :]
    tl.store(starts[:, None] + columns, acc * factor[:, None], live[:, None] & (columns < HEAD_DIM))
    if result.width > HEAD_DIM:
        tl.store(starts + HEAD_DIM, lse, live)
    elif result.lse is not None:
        tl.store(result.lse + (at.batch * at.heads + at.head) * at.queries + at.query, lse, live)
