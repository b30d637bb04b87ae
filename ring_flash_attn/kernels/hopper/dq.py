"""dQ in a pass of its own. As in the forward, a program owns 128 queries, of one head.

That computes P and dP a second time, but every result has one owner: the bits are the same on every
run, and no program waits for another. For wide heads it is also faster than adding up dQ in L2.
Where no other launch adds to it, dQ is scaled and rounded here, and needs no fp32 sum.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from ...planning.spans import Block
from ...planning.spec import is_sum
from ..device import INF, Tile, find_work
from ..interface import Operands, Scoring
from ..launch import Launch
from ..tables import Tables
from .binding import bind, describe
from .config import configure
from .dealing import deal
from .pipes import fill, make_pipe, release, take
from .products import add_product, empty_sums, hold, start_scores
from .scores import (
    Formula,
    capped,
    column_marks,
    fill_keys,
    formula_arguments,
    load_seed,
    make_mark_slots,
    query_marks,
    row_marks,
    score_gradient,
    shift_of,
    times_derivative,
    weights,
)
from .tiles import (
    COMPUTE_REGISTERS,
    LOADER_REGISTERS,
    ROWS,
    accumulator,
    load_spans,
    masked,
    resident,
    row_addresses,
    store_rows,
    uniform,
)


def query_gradients(x: Operands, block: Block, scoring: Scoring, tables: Tables) -> Launch:
    (batch, query_count, heads, _), (_, key_count, kv_heads, _) = x.q.shape, x.k.shape
    config = configure("dq", x.q.shape[3], x.v.shape[3], scoring)
    queries, keys, width, v_width = config.rows, config.columns, config.width, config.v_width
    group, copies, adds = heads // kv_heads, batch * heads, is_sum(x.dq.dtype)
    table, edges, tiles, side_by_side = deal(tables, block.spans, queries, adds, copies, group)
    return bind(
        _dq_kernel,
        tiles * copies,
        describe(x.q, ROWS.value, width),
        describe(x.dout, ROWS.value, v_width),
        describe(x.k, keys, width),
        describe(x.v, keys, v_width),
        *(x.dq, x.lse, x.delta),
        *formula_arguments(scoring, block, tables),
        *(table, edges, tiles, query_count, key_count, heads, group, side_by_side),
        CONFIG=config,
    )


class Inputs(NamedTuple):
    """A descriptor, or a pipe, for each. Those of q and dout have a slot for each half."""

    q: Any
    dout: Any
    k: Any
    v: Any


class QueryTile(NamedTuple):
    tile: Any
    edges: Any
    formula: Any
    marks: Any
    batch: Any
    head: Any
    heads: Any


@gluon.jit
def _dq_kernel(
    q_desc, dout_desc, k_desc, v_desc, dq, lse, delta, f, scale_log2, inner, table, edges, tiles,
    query_count, key_count, heads, group, side_by_side,
    CONFIG: gl.constexpr,
):  # fmt: skip
    tile, batch_head = find_work(table, tiles, gl.num_programs(0) // tiles, side_by_side)
    formula = Formula(f, scale_log2, inner, load_seed(f), query_count, key_count)
    marks = make_mark_slots(f, CONFIG, False)
    batch, head = batch_head // heads, batch_head % heads
    work = QueryTile(tile, edges, formula, marks, batch, head, heads)
    # V is free early in a step, so at the widest one slot has to do.
    V_SLOTS: gl.constexpr = 1 if CONFIG.width + CONFIG.v_width > 384 else 2
    pipes = Inputs(
        make_pipe(q_desc, CONFIG.width, 1),
        make_pipe(dout_desc, CONFIG.v_width, 1),
        make_pipe(k_desc, CONFIG.width, 2, CONFIG.stages),
        make_pipe(v_desc, CONFIG.v_width, 2, V_SLOTS),
    )
    descs = Inputs(q_desc, dout_desc, k_desc, v_desc)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_compute, (work, pipes, dq, lse, delta, CONFIG, gl.constexpr(0))),
            (_compute, (work, pipes, dq, lse, delta, CONFIG, gl.constexpr(1))),
            (_load, (work, head // group, pipes, descs, CONFIG)),
        ],
        [4, 1],
        [COMPUTE_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def _load(work, kv_head, pipes, descs, CONFIG: gl.constexpr):
    tile, batch, head = work.tile, work.batch, work.head
    for half in gl.static_range(2):
        fill(pipes.q, half, descs.q, batch, head, tile.row + half * ROWS)
        fill(pipes.dout, half, descs.dout, batch, head, tile.row + half * ROWS)
    for step in range(gl.cdiv(tile.stop - tile.start, CONFIG.columns)):
        key = tile.start + step * CONFIG.columns
        fill_keys(pipes.k, step, descs.k, work.formula, work.marks, batch, head, kv_head, key)
        fill(pipes.v, step, descs.v, batch, kv_head, key)


@gluon.jit
def _compute(work, pipes, dq_ptr, lse_ptr, delta_ptr, CONFIG: gl.constexpr, HALF: gl.constexpr):
    tile, formula = Tile(*uniform(work.tile)), work.formula
    PER_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(CONFIG.columns))
    rows = tile.row + HALF * ROWS + gl.arange(0, ROWS, PER_ROW)
    first, stop = load_spans(work.edges, rows)
    live = rows < formula.query_count
    at = (work.batch * work.heads + work.head).to(gl.int64) * formula.query_count + rows
    shift = shift_of(gl.load(lse_ptr + at, live, -INF))[:, None]
    delta = gl.load(delta_ptr + at, live, 0.0)[:, None]
    own = query_marks(formula, work.batch, work.head, rows)

    held = hold(take(pipes.q, HALF), CONFIG.held, CONFIG.columns)
    take(pipes.dout, HALF)
    dq = empty_sums(CONFIG.width)
    for step in range(gl.cdiv(tile.stop - tile.start, CONFIG.columns)):
        q, dout = resident(pipes.q.slots, step, HALF), resident(pipes.dout.slots, step, HALF)
        k, key = take(pipes.k, step), tile.start + step * CONFIG.columns
        s = start_scores(held, q, k)
        dp = start_scores((), dout, take(pipes.v, step))
        s = capped(warpgroup_mma_wait(1, deps=[s]), formula)
        if (key < tile.clear_start) | (key > tile.clear_stop - CONFIG.columns):
            s = masked(s, first - key, stop - key)
        if tile.row >= 0:  # See `softmax._step`.
            p = weights(s, formula, row_marks(own, s), column_marks(work.marks, step, s), shift)
            s = times_derivative(p, s, formula)
        dp = warpgroup_mma_wait(0, deps=[dp])
        release(pipes.v, step)
        dq = add_product(dq, score_gradient(s, dp, delta, formula), k)
        release(pipes.k, step)

    WIDTH: gl.constexpr = dq[0].shape[1]
    token = work.batch.to(gl.int64) * formula.query_count + tile.row + HALF * ROWS
    first_row = dq_ptr + (token * work.heads + work.head) * CONFIG.head_dim
    pitch = work.heads * CONFIG.head_dim
    for n in gl.static_range(len(dq)):
        corner = first_row + n * WIDTH
        if dq_ptr.dtype.element_ty == gl.float32:  # Atomic only so as not to wait for the old sum.
            addresses, mask = row_addresses(dq[n], corner, pitch, live, CONFIG.head_dim - n * WIDTH)
            gl.atomic_add(addresses, dq[n], mask, "relaxed")
        else:
            result = dq[n] * formula.f.scale
            store_rows(result, corner, pitch, live, CONFIG.head_dim - n * WIDTH, CONFIG)
