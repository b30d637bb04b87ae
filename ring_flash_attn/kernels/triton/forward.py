"""The forward: a program owns a tile of queries of one head, and keeps a running softmax."""

import triton
import triton.language as tl

from ...planning.spans import Block
from ..device import INF, NO_MAX, find_work, merge, softmax_step
from ..interface import Operands, Scoring
from ..launch import Launch
from ..tables import Tables
from .binding import bind
from .scores import Place, boosted, dropped, features, load_spans, masked, scores_of
from .tiles import configure, dot, load_tile, result_tile, view, zeros


def forward(x: Operands, block: Block, scoring: Scoring, tables: Tables, carry: bool) -> Launch:
    (batch, queries, heads, _), (_, keys, kv_heads, _) = x.q.shape, x.k.shape
    config, options = configure("forward", x.q, x.v, tables.device)
    table, edges, tiles = tables.work(block.spans, config.rows, skip_idle=carry)
    tensors = *map(view, (x.q, x.k, x.v)), x.out, x.lse, None if carry else scoring.sinks
    sizes = tiles, queries, keys, heads, heads // kv_heads
    work = features(scoring, block, tables), table, edges, *sizes
    return bind(_forward_kernel, tiles * batch * heads, *tensors, *work, CARRY=carry, **options)


@triton.jit(do_not_specialize_on_alignment=["sinks"])
def _forward_kernel(
    q_view, k_view, v_view, out_ptr, lse_ptr, sinks, f, table, edges, tiles, query_count, key_count,
    heads, group,
    CARRY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HEAD_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
):  # fmt: skip
    tile, batch_head = find_work(table, tiles, tl.num_programs(0) // tiles, group)
    batch, head = batch_head // heads, batch_head % heads
    rows = tile.row + tl.arange(0, ROWS)
    first, stop = load_spans(edges, rows)
    q = load_tile(q_view, batch, head, rows, query_count, HEAD_DIM)

    row_max = tl.full([ROWS], NO_MAX, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    acc = zeros(ROWS, V_HEAD_DIM)
    for start in range(tile.start, tile.stop, COLUMNS):
        keys = start + tl.arange(0, COLUMNS)
        at = Place(batch, head, heads, rows[:, None], query_count, keys[None, :], key_count)
        k = load_tile(k_view, batch, head // group, keys, tile.stop, HEAD_DIM)
        v = load_tile(v_view, batch, head // group, keys, tile.stop, V_HEAD_DIM)
        scores, _ = scores_of(dot(q, tl.trans(k)), f, at)
        scores = masked(scores, tile, start, COLUMNS, at.keys, first, stop)

        row_max, decay, weights = softmax_step(scores, row_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        acc = dot(dropped(weights, f, at), v, acc * decay[:, None])

    lse_ptr += batch_head.to(tl.int64) * query_count + rows
    old_lse = tl.full([ROWS], -INF, tl.float32)
    if CARRY:
        old_lse = tl.load(lse_ptr, rows < query_count, -INF)
    elif sinks is not None:
        old_lse = tl.maximum(old_lse, tl.load(sinks + head))
    new_factor, old_factor, lse = merge(row_max, row_sum, old_lse)

    out_ptr, live = result_tile(out_ptr, batch, head, rows, query_count, heads, V_HEAD_DIM)
    acc *= boosted(new_factor, f)[:, None]
    if CARRY:
        acc += tl.load(out_ptr, live) * old_factor[:, None]
    tl.store(out_ptr, acc, live)
    tl.store(lse_ptr, lse, rows < query_count)
