"""The backward. A program owns a tile of keys, and steps through tiles of queries.

One warp loads. Two warpgroups keep dK and dV in registers and work on transposed scores, so that
P and dS feed the next products straight from registers. `narrow.py` and `wide.py` divide the work
between them in two ways. The first can find dQ in the same pass. Else `dq.py` does, in a second.
Heads above 256 take the portable kernels of `triton/stored.py`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ...planning.spans import Block
from ...planning.spec import Shape
from ..device import INF, find_work
from ..interface import Operands, Scoring
from ..launch import Launch, card, in_turn
from ..tables import Tables
from ..triton import stored
from ..triton.owners import with_owners
from . import narrow, wide
from .binding import bind, describe
from .config import Config, configure
from .dealing import deal
from .dq import query_gradients
from .pipes import Pipe, claim, fill, load, make_barriers, make_pipe, make_slots, slot_of, tile_of
from .scores import Formula, formula_arguments, load_seed, make_mark_slots, query_marks, store_marks
from .statistics import LOADED, make_statistics, store_statistics
from .tiles import COMPUTE_REGISTERS, LOADER_REGISTERS, ROWS
from .versions import sync_threads
from .walk import advance, plan_walk


def _in_one_pass(config: Config, scoring: Scoring) -> bool:
    return not (config.shares_keys or scoring.deterministic)


def finishes_dq(shape: Shape, scoring: Scoring) -> bool:
    config = configure("backward", shape.head_dim, shape.v_head_dim, scoring)
    return not (shape.wide or _in_one_pass(config, scoring))


def backward(x: Operands, block: Block, scoring: Scoring, tables: Tables) -> Launch:
    if stored.is_needed(x):
        return stored.backward(x, block, scoring, tables)
    (batch, query_count, heads, _), (_, key_count, kv_heads, _) = x.q.shape, x.k.shape
    config = configure("backward", x.q.shape[3], x.v.shape[3], scoring)
    keys, queries, width, v_width = config.rows, config.columns, config.width, config.v_width
    one_pass = _in_one_pass(config, scoring)
    dq_tile = queries // 2 if width == 64 else queries, ROWS.value
    spans = block.spans.transposed

    def launch(x: Operands) -> Launch:
        owners = x.dk.shape[2]
        table, edges, tiles, side_by_side = deal(tables, spans, keys, False, batch * owners)
        return bind(
            _backward_kernel,
            tiles * batch * owners,
            describe(x.q, queries, width),
            describe(x.dout, queries, v_width),
            describe(x.k, keys, width),
            describe(x.v, keys, v_width),
            describe(x.dq, *dq_tile) if one_pass else None,
            *(x.dk, x.dv, x.lse, x.delta),
            *formula_arguments(scoring, block, tables),
            *(table, edges, tiles, query_count, key_count, heads, heads // kv_heads, owners),
            side_by_side,
            card(tables.device).multiprocessors,
            CONFIG=config,
        )

    second = None if one_pass else query_gradients(x, block, scoring, tables)
    return in_turn(with_owners(x, tables.tiling(spans, keys), tables.device, launch), second)


class KeyTile(NamedTuple):
    tile: Any
    edges: Any
    formula: Any


class Shared(NamedTuple):
    """Shared memory. The slots of marks go by the barriers of q."""

    k: Any
    v: Any
    kv_full: Any
    q: Any
    dout: Any
    statistics: Any
    marks: Any
    baton: Any


class Results(NamedTuple):
    """`first` is the number of this owner's vector for key 0, in dk and dv."""

    dq: Any
    dk: Any
    dv: Any
    first: Any
    owners: Any


@gluon.jit
def _backward_kernel(
    q_desc, dout_desc, k_desc, v_desc, dq_desc, dk, dv, lse, delta, f, scale_log2, inner, table,
    edges, tiles, query_count, key_count, heads, group, owners, side_by_side, wave,
    CONFIG: gl.constexpr,
):  # fmt: skip
    tile, batch_head = find_work(table, tiles, gl.num_programs(0) // tiles, side_by_side)
    batch, owner, share = batch_head // owners, batch_head % owners, heads // owners
    walk = plan_walk(tile, batch, owner * share, share, wave, CONFIG.columns)

    q = make_pipe(q_desc, CONFIG.width, 2, CONFIG.stages)
    if CONFIG.shares_keys:  # Its tiles take long to arrive, and dout is free before q.
        dout = make_pipe(dout_desc, CONFIG.v_width, 2, CONFIG.stages)
        exchange = wide.make_exchange(CONFIG.columns)
    else:  # Barriers that nobody waits for would lose their memory while the card still has them.
        dout = Pipe(make_slots(dout_desc, CONFIG.v_width, CONFIG.stages), q.full, q.free)
        exchange = narrow.make_exchange(q_desc, dq_desc, CONFIG)
    shared = Shared(
        k=make_slots(k_desc, CONFIG.width, 1),
        v=make_slots(v_desc, CONFIG.v_width, 1),
        kv_full=make_barriers(1, 1).index(0),
        q=q,
        dout=dout,
        statistics=make_statistics(CONFIG),
        marks=make_mark_slots(f, CONFIG, True),
        baton=make_barriers(2, 1) if CONFIG.takes_turns else (),
    )
    formula = Formula(f, scale_log2, inner, load_seed(f), query_count, key_count)
    work = KeyTile(tile, edges, formula)
    results = Results(dq_desc, dk, dv, batch.to(gl.int64) * key_count * owners + owner, owners)
    descs = (q_desc, dout_desc, k_desc, v_desc)
    this_row = batch.to(gl.int64) * heads * query_count
    statistics = (lse + this_row, delta + this_row)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_compute, (work, walk, shared, exchange, results, CONFIG, gl.constexpr(0))),
            (_compute, (work, walk, shared, exchange, results, CONFIG, gl.constexpr(1))),
            (_load, (work, walk.first_head // group, walk, shared, descs, statistics, CONFIG)),
        ],
        [4, 1],
        [COMPUTE_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def _compute(work, walk, shared, exchange, results, CONFIG: gl.constexpr, HALF: gl.constexpr):
    if CONFIG.shares_keys:
        wide.compute(work, walk, shared, exchange, results, CONFIG, HALF)
    else:
        narrow.compute(work, walk, shared, exchange, results, CONFIG, HALF)


@gluon.jit
def _load(work, kv_head, walk, shared, descs, statistics, CONFIG: gl.constexpr):
    q_desc, dout_desc, k_desc, v_desc = descs
    lse_ptr, delta_ptr = statistics
    WITH_Q: gl.constexpr = 0 if CONFIG.shares_keys else dout_desc.block_type.nbytes
    mbarrier.expect(shared.kv_full, 2 * CONFIG.rows * (CONFIG.width + CONFIG.v_width))
    load(k_desc, walk.batch, kv_head, work.tile.row, shared.kv_full, tile_of(shared.k, 0))
    load(v_desc, walk.batch, kv_head, work.tile.row, shared.kv_full, tile_of(shared.v, 0))

    query, head, count = walk.first_query, walk.first_head, work.formula.query_count
    for step in range(walk.steps):
        rows = query + gl.arange(0, CONFIG.columns, LOADED)
        at = head.to(gl.int64) * count + rows
        lse = gl.load(lse_ptr + at, rows < count, -INF)
        delta = gl.load(delta_ptr + at, rows < count, 0.0)
        marks = query_marks(work.formula, walk.batch, head, rows)

        if CONFIG.shares_keys:
            fill(shared.dout, step, dout_desc, walk.batch, head, query)
        q_slot = claim(shared.q, step)
        store_statistics(shared.statistics, step, lse, delta, work.formula)
        store_marks(shared.marks, step, marks)
        sync_threads()
        full = slot_of(shared.q.full, step)
        mbarrier.expect(full, len(q_slot) * q_desc.block_type.nbytes + WITH_Q)
        load(q_desc, walk.batch, head, query, full, q_slot)
        if not CONFIG.shares_keys:
            load(dout_desc, walk.batch, head, query, full, tile_of(shared.dout.slots, step))
        query, head = advance(walk, query, head)
