"""The forward: a program owns a tile of queries of one head, and keeps a running softmax."""

import triton
import triton.language as tl
from torch import Tensor

from ...planning.spans import Block
from ..device import INF, NO_MAX, find_work, merge
from ..interface import Scoring
from ..upload import work_table
from .scores import Place, boosted, dropped, features, load_spans, masked, scores_of
from .tiles import configure, dot, load_tile, result_tile, view, zeros


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block: Block,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor,
    carry: bool,
) -> None:
    batch, queries, heads, _ = q.shape
    config, options = configure("forward", q, v)
    table, edges, tiles = work_table(block.spans, config.rows, q.device, skip_idle=carry)
    _forward_kernel[(tiles * batch * heads,)](
        *map(view, (q, k, v)),
        out,
        lse,
        None if carry else scoring.sinks,
        features(scoring, block, q.device),
        table,
        edges,
        tiles,
        queries,
        k.shape[1],
        heads,
        heads // k.shape[2],
        CARRY=carry,
        **options,
    )


@triton.jit(
    do_not_specialize=["tiles", "query_count", "key_count", "heads", "group"],
    do_not_specialize_on_alignment=["sinks"],
)
def _forward_kernel(
    q_view,
    k_view,
    v_view,
    out_ptr,
    lse_ptr,
    sinks,
    f,
    table,
    edges,
    tiles,
    query_count,
    key_count,
    heads,
    group,
    CARRY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    V_SIZE: tl.constexpr,
):
    tile, lane = find_work(table, tiles, tl.num_programs(0) // tiles, group)
    batch, head = lane // heads, lane % heads
    rows = tile.row + tl.arange(0, ROWS)
    first, stop = load_spans(edges, rows)
    q = load_tile(q_view, batch, head, rows, query_count, SIZE)

    top = tl.full([ROWS], NO_MAX, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = zeros(ROWS, V_SIZE)
    for start in range(tile.start, tile.stop, COLUMNS):
        keys = start + tl.arange(0, COLUMNS)
        at = Place(batch, head, heads, rows[:, None], query_count, keys[None, :], key_count)
        k = load_tile(k_view, batch, head // group, keys, tile.stop, SIZE)
        v = load_tile(v_view, batch, head // group, keys, tile.stop, V_SIZE)
        scores, _ = scores_of(dot(q, tl.trans(k)), f, at)
        scores = masked(scores, tile, start, COLUMNS, at.keys, first, stop)

        new_top = tl.maximum(top, tl.max(scores, 1))
        decay, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
        acc = dot(dropped(weights, f, at), v, acc * decay[:, None])

    lse_ptr += lane.to(tl.int64) * query_count + rows
    old_lse = tl.full([ROWS], -INF, tl.float32)
    if CARRY:
        old_lse = tl.load(lse_ptr, rows < query_count, -INF)
    elif sinks is not None:
        old_lse = tl.maximum(old_lse, tl.load(sinks + head))
    new_factor, old_factor, lse = merge(top, total, old_lse)

    out_ptr, live = result_tile(out_ptr, batch, head, rows, query_count, heads, V_SIZE)
    acc *= boosted(new_factor, f)[:, None]
    if CARRY:
        acc += tl.load(out_ptr, live) * old_factor[:, None]
    tl.store(out_ptr, acc, live)
    tl.store(lse_ptr, lse, rows < query_count)
