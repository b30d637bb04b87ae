"""The backward's warpgroups, where each has the registers for both dK and dV of 64 keys.

For dQ in the same pass, dS also goes to shared memory. From there each warpgroup computes part of a
dQ tile, and adds it to the fp32 sum by TMA. The order of those additions varies. A third compute
warpgroup for dQ would leave too few registers.

dQ needs both warpgroups' dS. It runs a step late, so that they need not keep in step. A new barrier
lets a wait for step -1 pass, and that dQ is dropped, which keeps the product out of branches. A
warpgroup announces its dS when it has finished the previous dQ. So one fence serves both, and
whoever has the previous dS knows that the other slot is free.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..device import Tile
from .keys import store_dk, store_dv, weigh
from .pipes import (
    Pipe,
    end_turn,
    make_barriers,
    make_slots,
    release,
    slot_of,
    take,
    take_turn,
    tile_of,
)
from .products import empty_sums, hold, part, rows_of, start_scores, start_sums
from .scores import key_places, score_gradient, unless_dropped
from .statistics import hold_ones, start_subtracting, still_to_subtract
from .tiles import ROWS, accumulator, resident, round_now, split, swizzled, uniform, zeros
from .versions import sync_threads, tma_add
from .walk import Walk, advance


@gluon.jit
def make_exchange(q_desc, dq_desc, CONFIG: gl.constexpr):
    """A pipe for dS, and for each warpgroup a slot for a piece of dQ."""
    found = ()
    if dq_desc is not None:
        # No swizzle may straddle the parts in which dS is written, or those in which it is read.
        LAYOUT: gl.constexpr = swizzled(dq_desc.block_shape[2] // CONFIG.substeps, 16)
        ds = gl.allocate_shared_memory(q_desc.dtype, [2, 2 * ROWS, CONFIG.columns], LAYOUT)
        dq = make_slots(dq_desc, ROWS, 2)[0]
        found = Pipe((ds,), make_barriers(2, 2), ()), dq
    return found


@gluon.jit
def compute(work, walk, shared, exchange, results, CONFIG: gl.constexpr, HALF: gl.constexpr):
    QUERIES: gl.constexpr = CONFIG.columns // CONFIG.substeps
    WITH_DQ: gl.constexpr = results.dq is not None
    DQ_FIRST: gl.constexpr = WITH_DQ and CONFIG.width <= 128  # Where registers allow.

    tile, formula = work.tile, work.formula
    if HALF == 1:
        tile, walk = Tile(*uniform(tile)), Walk(*uniform(walk))
    PER_KEY: gl.constexpr = gl.SliceLayout(1, accumulator(CONFIG.columns))
    keys = tile.row + HALF * ROWS + gl.arange(0, ROWS, PER_KEY)
    places = key_places(formula, keys)
    dk, dv = empty_sums(CONFIG.width), empty_sums(CONFIG.v_width)
    query, head = walk.first_query, walk.first_head
    # Not (query, head): Triton would take `before` for a constant of the loop.
    before = (gl.to_tensor(0), gl.to_tensor(0))

    mbarrier.wait(shared.kv_full, 0)
    held = hold(rows_of(tile_of(shared.k, 0), HALF, ROWS), CONFIG.held, CONFIG.columns)
    statistics, ones = shared.statistics, hold_ones(shared.statistics, CONFIG)
    for step in range(walk.steps):
        k = rows_of(resident(shared.k, step), HALF, ROWS)
        v = rows_of(resident(shared.v, step), HALF, ROWS)
        q, dout = take(shared.q, step), tile_of(shared.dout.slots, step)
        if CONFIG.takes_turns:
            take_turn(shared.baton, step, HALF)
        s = start_subtracting(start_scores(held, k, q), ones, statistics.shift, step)
        dp = start_scores((), v, rows_of(dout, 0, QUERIES))
        dp = start_subtracting(dp, ones, statistics.delta, step)
        if CONFIG.takes_turns:
            end_turn(shared.baton, HALF)
        s = warpgroup_mma_wait(len(v) + len(ones), deps=[s])
        at = (step, walk.batch, head, query)
        p, factor = weigh(s, None, work, tile, shared, keys, places, at)
        p, factor, operands = split(p, CONFIG.substeps), split(factor, CONFIG.substeps), ()
        for n in gl.static_range(CONFIG.columns // QUERIES):
            dp = warpgroup_mma_wait(0, deps=[dp])
            delta = still_to_subtract(statistics.delta, step, dp, n)
            # Rounding at once frees the registers for the next product.
            ds = round_now(score_gradient(factor[n], dp, delta, formula), q[0])
            weights = round_now(unless_dropped(p[n], formula), q[0])
            if n + 1 < CONFIG.substeps:
                dp = start_scores((), v, rows_of(dout, n + 1, QUERIES))
            if DQ_FIRST:
                dq = _start_dq(shared, exchange, step - 1, HALF)
            dv = start_sums(dv, weights, rows_of(dout, n, QUERIES))
            dk = start_sums(dk, ds, rows_of(q, n, QUERIES))
            dv, dk, operands = dv[:-1], dk[:-1], operands + dv[-1:] + dk[-1:]
            if WITH_DQ and not DQ_FIRST and n == 0:
                take(exchange[0], step - 1)  # Then this step's slot is free.
            if WITH_DQ:
                part(rows_of(tile_of(exchange[0].slots, step), HALF, ROWS), n, QUERIES).store(ds)
        if DQ_FIRST:
            dq = warpgroup_mma_wait(len(dv) + len(dk), deps=[dq])
            _add_dq(dq, results.dq, walk.batch, before, exchange, step - 1, HALF, CONFIG)
        done = warpgroup_mma_wait(0, deps=dv + dk + operands)
        dv, dk = done[:1], done[1 : 1 + len(dk)]
        release(shared.q, step)
        if WITH_DQ and not DQ_FIRST:
            _find_dq(shared, results.dq, walk.batch, before, exchange, step - 1, HALF, CONFIG)
        before = (query, head)
        query, head = advance(walk, query, head)

    if WITH_DQ and walk.steps > 0:
        _find_dq(shared, results.dq, walk.batch, before, exchange, walk.steps - 1, HALF, CONFIG)
    store_dk(dk, work, results, work.tile.row + HALF * ROWS, CONFIG)
    store_dv(dv, work, results, work.tile.row + HALF * ROWS, CONFIG)
    tma.store_wait(0)


@gluon.jit
def _find_dq(shared, desc, batch, place, exchange, step, HALF: gl.constexpr, CONFIG: gl.constexpr):
    """Every second piece, one after the other."""
    for n in gl.static_range(HALF, max(CONFIG.width // ROWS, 2), 2):
        dq = warpgroup_mma_wait(0, deps=[_start_dq(shared, exchange, step, n)])
        _add_dq(dq, desc, batch, place, exchange, step, n, CONFIG)


@gluon.jit
def _start_dq(shared, exchange, step, N: gl.constexpr):
    """A piece of dQ, transposed: that layout goes to shared memory without conflicts."""
    k, ds = resident(shared.k, step + 1), take(exchange[0], step)
    if len(k) * k[0].shape[1] == ROWS:  # A product cannot have fewer rows.
        left, right = k[0], part(ds, N, ds[0].shape[1] // 2)
    else:
        left, right = part(k, N, ROWS), ds[0]
    blank = zeros(ROWS, right.shape[1])
    return warpgroup_mma(left.permute((1, 0)), right, blank, use_acc=False, is_async=True)


@gluon.jit
def _add_dq(dq, desc, batch, place, exchange, step, N: gl.constexpr, CONFIG: gl.constexpr):
    """With its last piece, a warpgroup also announces the next step's dS."""
    query, head = place
    tile = exchange[1].index(N % 2)
    tma.store_wait(0)
    sync_threads()
    tile.store(dq.permute(1, 0))
    fence_async_shared()
    sync_threads()
    if CONFIG.width <= (N + 2) * ROWS:
        mbarrier.arrive(slot_of(exchange[0].full, step + 1))
    if step >= 0:
        if tile.shape[0] < CONFIG.columns:
            tma_add(desc, [batch, head, query + N * tile.shape[0], 0], tile)
        else:
            tma_add(desc, [batch, head, query, N * ROWS], tile)
