"""The backward for heads wider than 256, whose gradients outgrow the registers.

Here a pair costs so many FLOP that its P and dS may as well go through memory. One kernel stores
them for a square of queries and keys, and three plain matrix products follow. Squares run one after
another, so every sum has a fixed order.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl

from ...planning.limits import MAX_NARROW_HEAD_DIM
from ...planning.spans import Block, Spans
from ..interface import Operands, Scoring, Sum, Term, for_one_member
from ..launch import Launch, Memory, Number, Ref, in_turn, with_scratch
from ..tables import Tables
from .binding import bind
from .move import move
from .scores import Place, boosted, dropped, features, load_spans, row_statistics, scores_of
from .tiles import configure, dot, vectors_of, view

_DEPTH = tl.constexpr(64)  # Of one step of a product.
_PAIRS = 2**26  # Of all heads, in a square. Each takes four bytes.
_UNIT = tl.constexpr(128)  # It divides a square's corners and sides, and a tile's sides divide it.


def is_needed(x: Operands) -> bool:
    return max(x.q.shape[3], x.v.shape[3]) > MAX_NARROW_HEAD_DIM


def backward(x: Operands, block: Block, scoring: Scoring, tables: Tables) -> Launch:
    (batch, queries, heads, _), (_, keys, kv_heads, _), unit = x.q.shape, x.k.shape, _UNIT.value
    side = max(math.isqrt(_PAIRS // (batch * heads)) // unit, 1) * unit
    # The squares are quadratic in number, so launches are bound only for their few shapes.
    squares, f = partial(_squares, block.spans, side), features(scoring, block, tables)
    shapes = {(rows, columns) for _, rows, _, columns in squares()}
    query, key = Number("first query"), Number("first key")
    height, width = map(max, zip(*shapes, strict=True))
    sizes = heads, heads // kv_heads, height, width // unit
    edges = [tables.work(s, unit, False)[1] for s in (block.spans, block.spans.transposed)]
    tile, options = configure("weights", x.q, x.v, tables.device)
    piece, product_options = configure("product", x.q, x.v, tables.device)

    def launches(p: Ref, ds: Ref, dk: Ref, dv: Ref, rows: int, columns: int) -> Iterator[Launch]:
        down, across = rows // tile.rows, columns // tile.columns
        given = *map(view, (x.q, x.k, x.v, x.dout)), x.lse, x.delta, f, p, ds, edges[0]
        place = query, key, down, across, queries, keys
        yield bind(
            _weights_kernel, batch * heads * down * across, *given, *place, *sizes, **options
        )
        for stored, other, total in ((ds, x.k, x.dq), (ds, x.q, dk), (p, x.dout, dv)):
            by_key, (_, count, own_heads, dim) = total is not x.dq, total.shape
            square = (key, columns, query, rows) if by_key else (query, rows, key, columns)
            tiles = (columns if by_key else rows) // piece.rows * triton.cdiv(dim, piece.columns)
            yield bind(
                _product_kernel,
                batch * own_heads * tiles,
                *(stored, view(other), total, edges[by_key]),
                *(*square, count, other.shape[1], own_heads, *sizes),
                **product_options | {"HEAD_DIM": dim, "BY_KEY": by_key},
            )

    def in_squares(p: Ref, ds: Ref, dk: Ref, dv: Ref) -> Launch:
        bound = {shape: in_turn(*launches(p, ds, dk, dv, *shape)) for shape in shapes}

        def run(memory: Memory) -> None:
            for top, rows, left, columns in squares():
                bound[rows, columns](memory | {query.name: top, key.name: left})

        return run

    def add_up(dk: Ref, dv: Ref) -> Launch:
        boost, sums = 1 / (1 - scoring.dropout_p), [for_one_member(y) for y in (dk, dv)]
        ends = zip((x.dk, x.dv), sums, (scoring.scale, boost), strict=True)
        clear = move(tuple(map(Sum, sums)))
        finish = move(tuple(Sum(for_one_member(y), (Term(total),), n) for y, total, n in ends))
        stored = [(batch, heads, height, width)] * 2
        work = with_scratch("P and dS", x.q.dtype, stored, partial(in_squares, dk=dk, dv=dv))
        return in_turn(clear, work, finish)

    return with_scratch("dk and dv in fp32", torch.float32, [x.dk.shape, x.dv.shape], add_up)


def _squares(spans: Spans, side: int) -> Iterator[tuple[int, int, int, int]]:
    """The first query, the queries, the first key and the keys, cropped to what is visible."""
    unit = _UNIT.value
    for query in range(0, len(spans.first), side):
        first, stop = spans.first[query : query + side], spans.stop[query : query + side]
        if (live := first < stop).any():
            rows, end = (-(-int(n) // unit) * unit for n in (len(first), stop[live][-1]))
            for key in range(first[live][0] // unit * unit, end, side):
                yield query, rows, key, min(side, end - key)


@triton.jit
def _hull(first, stop):
    """The columns that any of these rows sees lie between these two."""
    return tl.min(tl.where(first < stop, first, 2**31 - 1)), tl.max(stop)


@triton.jit
def _load(x, batch, head, tokens, count, columns, HEAD_DIM: tl.constexpr):
    return tl.load(
        vectors_of(x, batch, head, tokens)[:, None] + columns[None, :],
        (tokens < count)[:, None] & (columns < HEAD_DIM)[None, :],
        0.0,
    )


@triton.jit
def _products(left, right, at, kv_head, rows, keys, depth, HEAD_DIM: tl.constexpr):
    total = tl.zeros([rows.shape[0], keys.shape[0]], tl.float32)
    for start in range(0, depth, _DEPTH):
        columns = start + tl.arange(0, _DEPTH)
        a = _load(left, at.batch, at.head, rows, at.query_count, columns, HEAD_DIM)
        b = _load(right, at.batch, kv_head, keys, at.key_count, columns, HEAD_DIM)
        total = dot(a, tl.trans(b), total)
    return total


@triton.jit
def _weights_kernel(
    q_view, k_view, v_view, dout_view, lse_ptr, delta_ptr, f, p_ptr, ds_ptr, edges, query, key,
    down, across, query_count, key_count, heads, group, height, units,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """A hidden tile takes no products, and is stored as zeros."""
    batch_head, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    row, column = tile // across * ROWS, tile % across * COLUMNS
    rows, keys = query + row + tl.arange(0, ROWS), key + column + tl.arange(0, COLUMNS)
    batch, head = batch_head // heads, batch_head % heads
    at = Place(batch, head, heads, rows[:, None], query_count, keys[None, :], key_count)
    first, stop = load_spans(edges, rows)
    low, high = _hull(first, stop)
    lse, delta = row_statistics(lse_ptr, delta_ptr, at)
    seen = ((low < key + column + COLUMNS) & (high > key + column)).to(tl.int32)
    offsets = (batch_head.to(tl.int64) * height + row + tl.arange(0, ROWS)) * units * _UNIT
    offsets = offsets[:, None] + column + tl.arange(0, COLUMNS)[None, :]

    products = _products(q_view, k_view, at, head // group, rows, keys, seen * HEAD_DIM, HEAD_DIM)
    scores, slope = scores_of(products, f, at)
    weights = tl.where((at.keys >= first) & (at.keys < stop), tl.exp(scores - lse), 0.0)
    tl.store(p_ptr + offsets, dropped(weights, f, at))
    weights *= slope
    dweights = _products(
        dout_view, v_view, at, head // group, rows, keys, seen * V_HEAD_DIM, V_HEAD_DIM
    )
    tl.store(ds_ptr + offsets, weights * (boosted(dropped(dweights, f, at), f) - delta))


@triton.jit
def _product_kernel(
    stored, other_view, total_ptr, edges, row, rows, column, columns, count, other_count, own_heads,
    heads, group, height, units,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
    BY_KEY: tl.constexpr,
):  # fmt: skip
    """Adds the stored square, transposed if BY_KEY, times the other tokens' vectors to `total`."""
    PARTS: tl.constexpr = (HEAD_DIM + COLUMNS - 1) // COLUMNS
    part, tile = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    batch_head, local = tile // (rows // ROWS), tile % (rows // ROWS) * ROWS + tl.arange(0, ROWS)
    batch, head = batch_head // own_heads, batch_head % own_heads
    tokens, dims = row + local, part * COLUMNS + tl.arange(0, COLUMNS)
    low, high = _hull(*load_spans(edges, tokens))
    low = tl.minimum(tl.maximum(low - column, 0), columns) // _DEPTH
    high = tl.minimum(high - column, columns)
    steps = tl.maximum(tl.cdiv(high, _DEPTH) - low, 0)

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    period = tl.maximum(steps, 1)  # From a division by `steps`, LLVM would infer that it is not 0.
    for step in range(steps * group if BY_KEY else steps):
        others = (low + step % period) * _DEPTH + tl.arange(0, _DEPTH)
        query_head = head * group + step // period if BY_KEY else head
        first = (batch * heads + query_head).to(tl.int64) * height
        if BY_KEY:
            a = tl.load(stored + (first + others[None, :]) * units * _UNIT + local[:, None])
        else:
            a = tl.load(stored + (first + local[:, None]) * units * _UNIT + others[None, :])
        other_head = query_head if BY_KEY else head // group
        b = _load(other_view, batch, other_head, column + others, other_count, dims, HEAD_DIM)
        total = dot(a, b, total)

    if steps > 0:  # Atomic only so as not to wait for the old value: nobody else adds to it now.
        vectors = (batch.to(tl.int64) * count + tokens[:, None]) * own_heads + head
        live = (tokens < count)[:, None] & (dims < HEAD_DIM)[None, :]
        tl.atomic_add(total_ptr + vectors * HEAD_DIM + dims[None, :], total, live, "relaxed")
