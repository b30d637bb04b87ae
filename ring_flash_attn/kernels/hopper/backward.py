"""The backward, in one pass. A program owns a tile of keys, and steps through tiles of queries.

One warp loads. Two warpgroups keep dK and dV in registers and work on transposed scores, so that
P and dS feed the next products straight from registers. Each has 64 of 128 keys; or, where a head
is wider than 128, half the columns of the same 64 keys.

dS also goes to shared memory, from which each warpgroup computes half of a dQ tile and adds it to
the fp32 sum by TMA. The order of those additions varies, so dQ is not bitwise repeatable.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...planning.spans import Block
from ..device import INF, Tile, find_work
from ..interface import Operands, Scoring
from ..launch import Launch, card
from ..tables import Tables
from ..triton.binding import bind
from ..triton.owners import with_owners
from .pipes import Pipe, claim, load, make_barriers, make_pipe, make_slots, release, take
from .tiles import (
    COMPUTE_REGISTERS,
    LAUNCH_OPTIONS,
    LOADER_REGISTERS,
    LOG2E,
    ROWS,
    SHARED_VECTOR,
    accumulator,
    as_operand,
    describe,
    left_operand,
    load_spans,
    masked,
    opaque_zero,
    padded,
    store_rows,
    swizzled,
    tanh,
    zeros,
)
from .versions import sync_threads, tma_add
from .walk import Walk, advance, plan_walk


def backward(x: Operands, block: Block, scoring: Scoring, tables: Tables) -> Launch:
    batch, query_count, heads, head_dim = x.q.shape
    _, key_count, kv_heads, v_head_dim = x.v.shape
    width, v_width, keys, queries = max(padded(head_dim), 64), padded(v_head_dim), 128, 64
    if max(width, v_width) > 128:
        width, v_width, keys, queries = max(width, 128), max(v_width, 128), 64, 32
    elif max(width, v_width) == 64 and not scoring.softcap:  # The cap needs the registers.
        queries = 128
    dq_tile = (queries // 2, width) if width == 64 else (queries, width // 2)

    table, edges, tiles = tables.work(block.spans.transposed, keys, skip_idle=False)
    lines = tables.tiling(block.spans.transposed, keys)
    # Owners that go through the table together. One shares the L2 best, but uneven tiles need more
    # of them, so that the longest start first.
    side_by_side = 1 if lines.even else 8

    def launch(x: Operands) -> Launch:
        owners = x.dk.shape[2]
        return bind(
            _backward_kernel,
            tiles * batch * owners,
            describe(x.q, queries, width),
            describe(x.dout, queries, v_width),
            describe(x.k, keys, width),
            describe(x.v, keys, v_width),
            describe(x.dq, *dq_tile),
            *(x.dk, x.dv, x.lse, x.delta),
            scoring.scale,
            (scoring.softcap or scoring.scale) * LOG2E.value,
            scoring.scale / scoring.softcap if scoring.softcap else None,
            table,
            edges,
            tiles,
            query_count,
            key_count,
            heads,
            heads // kv_heads,
            owners,
            side_by_side,
            card(tables.device).multiprocessors,
            HEAD_DIM=head_dim,
            V_HEAD_DIM=v_head_dim,
            **LAUNCH_OPTIONS,
        )

    return with_owners(x, lines, tables.device, launch)


class KeyTile(NamedTuple):
    """`scale_log2` and `inner` are as in the forward."""

    tile: Any
    edges: Any
    scale: Any
    scale_log2: Any
    inner: Any


class Shared(NamedTuple):
    """Shared memory. The slots of dout, lse and delta go by the barriers of q."""

    k: Any
    v: Any
    kv_full: Any
    q: Any
    dout: Any
    lse: Any
    delta: Any
    ds: Any
    dq: Any


class Results(NamedTuple):
    """`first` is the number of this owner's vector for key 0, in dk and dv."""

    dq: Any
    dk: Any
    dv: Any
    first: Any
    owners: Any
    key_count: Any


@gluon.jit
def _backward_kernel(
    q_desc, dout_desc, k_desc, v_desc, dq_desc, dk, dv, lse, delta, scale, scale_log2, inner, table,
    edges, tiles, query_count, key_count, heads, group, owners, side_by_side, wave,
    HEAD_DIM: gl.constexpr, V_HEAD_DIM: gl.constexpr,
):  # fmt: skip
    QUERIES: gl.constexpr = q_desc.block_shape[2]
    tile, batch_head = find_work(table, tiles, gl.num_programs(0) // tiles, side_by_side)
    batch, owner, share = batch_head // owners, batch_head % owners, heads // owners
    walk = plan_walk(tile, batch, owner * share, share, wave, QUERIES)

    # With 64 columns, the warpgroups split dQ by queries, and no swizzle may straddle the halves.
    DS_LAYOUT: gl.constexpr = swizzled(dq_desc.block_shape[2], 16)
    ds_slots = gl.allocate_shared_memory(q_desc.dtype, [2, 2 * ROWS, QUERIES], DS_LAYOUT)
    shared = Shared(
        k=make_slots(k_desc, 1),
        v=make_slots(v_desc, 1),
        kv_full=make_barriers(1, 1).index(0),
        q=make_pipe(q_desc, 2),
        dout=make_slots(dout_desc, 2),
        lse=gl.allocate_shared_memory(gl.float32, [2, QUERIES], SHARED_VECTOR),
        delta=gl.allocate_shared_memory(gl.float32, [2, QUERIES], SHARED_VECTOR),
        ds=Pipe(ds_slots, make_barriers(2, 2), make_barriers(2, 2)),
        dq=make_slots(dq_desc, 2),
    )
    work = KeyTile(tile, edges, scale, scale_log2, inner)
    first = batch.to(gl.int64) * key_count * owners + owner
    results = Results(dq_desc, dk, dv, first, owners, key_count)
    descs = (q_desc, dout_desc, k_desc, v_desc)
    this_row = batch.to(gl.int64) * heads * query_count
    statistics = (lse + this_row, delta + this_row, query_count)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_compute, (work, walk, shared, results, gl.constexpr(0), HEAD_DIM, V_HEAD_DIM)),
            (_compute, (work, walk, shared, results, gl.constexpr(1), HEAD_DIM, V_HEAD_DIM)),
            (_load, (tile.row, walk.first_head // group, walk, shared, descs, statistics)),
        ],
        [4, 1],
        [COMPUTE_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def _load(key, kv_head, walk, shared, descs, statistics):
    q_desc, dout_desc, k_desc, v_desc = descs
    lse_ptr, delta_ptr, query_count = statistics
    mbarrier.expect(shared.kv_full, k_desc.block_type.nbytes + v_desc.block_type.nbytes)
    load(k_desc, walk.batch, kv_head, key, shared.kv_full, shared.k.index(0))
    load(v_desc, walk.batch, kv_head, key, shared.kv_full, shared.v.index(0))

    query, head = walk.first_query, walk.first_head
    for step in range(walk.steps):
        rows = query + gl.arange(0, shared.lse.shape[1], gl.BlockedLayout([1], [32], [1], [0]))
        at = head.to(gl.int64) * query_count + rows
        lse = gl.load(lse_ptr + at, rows < query_count, -INF)
        delta = gl.load(delta_ptr + at, rows < query_count, 0.0)

        q_slot = claim(shared.q, step)
        # An lse of +inf makes P zero, for queries past the end and for those that see no key.
        shared.lse.index(step & 1).store(gl.where(lse == -INF, INF, lse * LOG2E))
        shared.delta.index(step & 1).store(delta)
        sync_threads()
        full = shared.q.full.index(step & 1)
        mbarrier.expect(full, q_desc.block_type.nbytes + dout_desc.block_type.nbytes)
        load(q_desc, walk.batch, head, query, full, q_slot)
        load(dout_desc, walk.batch, head, query, full, shared.dout.index(step & 1))
        query, head = advance(walk, query, head)


@gluon.jit
def _compute(
    work, walk, shared, results,
    HALF: gl.constexpr, HEAD_DIM: gl.constexpr, V_HEAD_DIM: gl.constexpr,
):  # fmt: skip
    QUERIES: gl.constexpr = shared.lse.shape[1]
    DTYPE: gl.constexpr = shared.k.dtype
    PER_QUERY: gl.constexpr = gl.SliceLayout(0, accumulator(QUERIES))
    # This warpgroup's share: which keys, and which part of the columns.
    PARTS: gl.constexpr = 2 * ROWS // shared.k.shape[1]
    PART: gl.constexpr = HALF % PARTS
    FIRST_KEY: gl.constexpr = HALF // PARTS * ROWS

    # Shared memory is the busiest unit, so half of V stays in what registers are left.
    HOLD_V: gl.constexpr = PARTS == 1 and shared.v.shape[2] == 128 and work.inner is None

    tile = work.tile
    if HALF == 1:
        tile, walk = Tile(*_uniform(tile)), Walk(*_uniform(walk))
    keys = tile.row + FIRST_KEY + gl.arange(0, ROWS, gl.SliceLayout(1, accumulator(QUERIES)))
    blank = zeros(ROWS, QUERIES)
    dk, dv = zeros(ROWS, shared.k.shape[2] // PARTS), zeros(ROWS, shared.v.shape[2] // PARTS)
    query, head = walk.first_query, walk.first_head
    # Not (query, head): Triton would take `before` for a constant of the loop.
    before = (gl.to_tensor(0), gl.to_tensor(0))

    mbarrier.wait(shared.kv_full, 0)
    if HOLD_V:
        held = _columns(shared.v.index(0).slice(FIRST_KEY, ROWS), 0, 2).load(left_operand(QUERIES))
    for step in range(walk.steps):
        k = _resident(shared.k, step).slice(FIRST_KEY, ROWS)
        v = _resident(shared.v, step).slice(FIRST_KEY, ROWS)
        q, dout = take(shared.q, step), shared.dout.index(step & 1)
        s = warpgroup_mma(k, q.permute((1, 0)), blank, use_acc=False, is_async=True)
        if HOLD_V:
            left, right = _columns(dout, 0, 2).permute((1, 0)), _columns(dout, 1, 2).permute((1, 0))
            dp = warpgroup_mma(held, left, blank, use_acc=False, is_async=True)
            dp = warpgroup_mma(_columns(v, 1, 2), right, dp, is_async=True)
        else:
            dp = warpgroup_mma(v, dout.permute((1, 0)), blank, use_acc=False, is_async=True)
        s = warpgroup_mma_wait(2 if HOLD_V else 1, deps=[s])
        if work.inner is not None:
            s = tanh(s * work.inner)
        if (query < tile.clear_start) | (query > tile.clear_stop - QUERIES):
            first, stop = load_spans(work.edges, keys + opaque_zero(step))
            s = masked(s, first - query, stop - query)
        # As in `softmax._step`, a branch keeps the wait for dP behind the exponentials. With a cap
        # it would spill, and is compiled out.
        p = s
        if tile.row >= 0 if work.inner is None else True:
            p = gl.exp2(s * work.scale_log2 - shared.lse.index(step & 1).load(PER_QUERY)[None, :])
        # The derivative of tanh. The floor is for masked scores, where 0 * -inf would be NaN.
        slope = p if work.inner is None else p * gl.maximum(1.0 - s * s, 0.0)
        dp = warpgroup_mma_wait(0, deps=[dp])
        delta = shared.delta.index(step & 1).load(PER_QUERY)
        ds = (slope * (dp - delta[None, :])).to(DTYPE)

        p = as_operand(p, DTYPE, dv.shape[1])
        dv = warpgroup_mma(p, _columns(dout, PART, PARTS), dv, is_async=True)
        claim(shared.ds, step).slice(HALF * ROWS, ROWS).store(ds)
        fence_async_shared()
        mbarrier.arrive(shared.ds.full.index(step & 1))

        # dQ needs both warpgroups' dS. It runs a step late, so that they need not keep in step;
        # step 0 computes one and drops it, which keeps the products out of branches.
        dq = _start_dq(shared, gl.maximum(step - 1, 0), HALF)
        ds = as_operand(ds, DTYPE, dk.shape[1])
        dk = warpgroup_mma(ds, _columns(q, PART, PARTS), dk, is_async=True)
        dq = warpgroup_mma_wait(1, deps=[dq])
        if step > 0:
            _add_dq(dq, results.dq, walk.batch, before, shared, step - 1, HALF)
        dk, dv, p, ds = warpgroup_mma_wait(0, deps=[dk, dv, p, ds])
        release(shared.q, step)
        before = (query, head)
        query, head = advance(walk, query, head)

    if walk.steps > 0:
        last = warpgroup_mma_wait(0, deps=[_start_dq(shared, walk.steps - 1, HALF)])
        _add_dq(last, results.dq, walk.batch, before, shared, walk.steps - 1, HALF)

    vectors, live = results.first + keys.to(gl.int64) * results.owners, keys < results.key_count
    K_SKIP: gl.constexpr = PART * dk.shape[1]
    V_SKIP: gl.constexpr = PART * dv.shape[1]
    store_rows(dk * work.scale, results.dk + vectors * HEAD_DIM + K_SKIP, live, HEAD_DIM - K_SKIP)
    store_rows(dv, results.dv + vectors * V_HEAD_DIM + V_SKIP, live, V_HEAD_DIM - V_SKIP)
    tma.store_wait(0)


@gluon.jit
def _uniform(values):
    """A worker gets its arguments through shared memory. After a shuffle ptxas knows that all
    threads hold the same, and keeps them in uniform registers."""
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return [gl.inline_asm_elementwise(SHUFFLE, "=r,r", [x], gl.int32, False, 1) for x in values]


@gluon.jit
def _resident(slots, step):
    """K or V, with its wgmma descriptors made anew in each step."""
    return slots.index(opaque_zero(step))


@gluon.jit
def _columns(tile, PART: gl.constexpr, PARTS: gl.constexpr):
    return tile.slice(tile.shape[1] // PARTS * PART, tile.shape[1] // PARTS, 1)


@gluon.jit
def _start_dq(shared, step, HALF: gl.constexpr):
    """dQ transposed, because that layout goes to shared memory without bank conflicts."""
    k, ds = _resident(shared.k, step), take(shared.ds, step).slice(0, shared.k.shape[1])
    if k.shape[1] == ROWS:  # A product cannot have fewer rows.
        ds = _columns(ds, HALF, 2)
    else:
        k = _columns(k, HALF, 2)
    blank = zeros(k.shape[1], ds.shape[1])
    return warpgroup_mma(k.permute((1, 0)), ds, blank, use_acc=False, is_async=True)


@gluon.jit
def _add_dq(dq, desc, batch, place, shared, step, HALF: gl.constexpr):
    release(shared.ds, step)
    query, head = place
    tile = shared.dq.index(HALF)
    tma.store_wait(0)
    sync_threads()
    tile.store(dq.permute(1, 0))
    fence_async_shared()
    sync_threads()
    if shared.k.shape[2] == ROWS:
        tma_add(desc, [batch, head, query + HALF * tile.shape[0], 0], tile)
    else:
        tma_add(desc, [batch, head, query, HALF * tile.shape[1]], tile)
