"""The backward's warpgroups, where each has the registers for both dK and dV of 64 keys.

For dQ in the same pass, dS also goes to shared memory. From there each warpgroup computes part of a
dQ tile, and adds it to the fp32 sum by TMA. The order of those additions varies.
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
from .pipes import Pipe, claim, make_barriers, make_slots, release, slot_of, take, tile_of
from .products import empty_sums, hold, part, parts, rows_of, start_scores, start_sums
from .scores import key_places, per_column, score_gradient, unless_dropped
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
        dq = make_slots(dq_desc, 2, ROWS)[0]
        found = Pipe((ds,), make_barriers(2, 2), make_barriers(2, 2)), dq
    return found


@gluon.jit
def compute(work, walk, shared, exchange, results, CONFIG: gl.constexpr, HALF: gl.constexpr):
    QUERIES: gl.constexpr = CONFIG.columns // CONFIG.substeps
    WITH_DQ: gl.constexpr = results.dq is not None
    BESIDE_DK: gl.constexpr = WITH_DQ and CONFIG.width <= 128  # Where registers allow.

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
    held = hold(rows_of(tile_of(shared.v, 0), HALF, ROWS), CONFIG.v_held, QUERIES)
    for step in range(walk.steps):
        k = rows_of(resident(shared.k, step), HALF, ROWS)
        v = rows_of(resident(shared.v, step), HALF, ROWS)
        q, dout = take(shared.q, step), tile_of(shared.dout.slots, step)
        s = start_scores((), k, q)
        dp = start_scores(held, v, rows_of(dout, 0, QUERIES))
        s = warpgroup_mma_wait(parts(CONFIG.v_width, CONFIG.v_held), deps=[s])
        p, factor = weigh(s, work, tile, shared, keys, places, (step, walk.batch, head, query))
        p, factor, operands = split(p, CONFIG.substeps), split(factor, CONFIG.substeps), ()
        for n in gl.static_range(CONFIG.columns // QUERIES):
            dp = warpgroup_mma_wait(0, deps=[dp])
            delta = per_column(shared.delta, step, dp, n)
            ds = score_gradient(factor[n], dp, delta, formula)
            weights = unless_dropped(p[n], formula)
            if n + 1 < CONFIG.substeps:  # Rounding frees the registers for the next dP.
                ds, weights = round_now(ds, q[0]), round_now(weights, q[0])
                dp = start_scores(held, v, rows_of(dout, n + 1, QUERIES))
            ds = ds.to(q[0].dtype)
            dv = start_sums(dv, weights, rows_of(dout, n, QUERIES))
            if WITH_DQ:
                _hand_over(ds, exchange[0], step, n, HALF)
            # dQ needs both warpgroups' dS. It runs a step late, so that they need not keep in
            # step; step 0 computes one and drops it, which keeps the product out of branches.
            if BESIDE_DK:
                dq = _start_dq(shared, exchange, gl.maximum(step - 1, 0), HALF)
            dk = start_sums(dk, ds, rows_of(q, n, QUERIES))
            dv, dk, operands = dv[:-1], dk[:-1], operands + dv[-1:] + dk[-1:]
        if BESIDE_DK:
            dq = warpgroup_mma_wait(len(dk), deps=[dq])
            if step > 0:
                _add_dq(dq, results.dq, walk.batch, before, exchange, step - 1, HALF, CONFIG)
        done = warpgroup_mma_wait(0, deps=dv + dk + operands)
        dv, dk = done[:1], done[1 : 1 + len(dk)]
        release(shared.q, step)
        if WITH_DQ and not BESIDE_DK and step > 0:
            _find_dq(shared, results.dq, walk.batch, before, exchange, step - 1, HALF, CONFIG)
        before = (query, head)
        query, head = advance(walk, query, head)

    if WITH_DQ and walk.steps > 0:
        _find_dq(shared, results.dq, walk.batch, before, exchange, walk.steps - 1, HALF, CONFIG)
    store_dk(dk, work, results, keys, CONFIG)
    store_dv(dv[0], work, results, keys, CONFIG)
    tma.store_wait(0)


@gluon.jit
def _hand_over(ds, pipe, step, N: gl.constexpr, HALF: gl.constexpr):
    """Substep N of this warpgroup's dS."""
    tile = claim(pipe, step) if N == 0 else tile_of(pipe.slots, step)
    part(rows_of(tile, HALF, ROWS), N, ds.shape[1]).store(ds)
    if (N + 1) * ds.shape[1] == tile[0].shape[1]:
        fence_async_shared()
        mbarrier.arrive(slot_of(pipe.full, step))


@gluon.jit
def _find_dq(shared, desc, batch, place, exchange, step, HALF: gl.constexpr, CONFIG: gl.constexpr):
    """Every second piece, one after the other."""
    for n in gl.static_range(HALF, max(CONFIG.width // ROWS, 2), 2):
        dq = warpgroup_mma_wait(0, deps=[_start_dq(shared, exchange, step, n)])
        _add_dq(dq, desc, batch, place, exchange, step, n, CONFIG)


@gluon.jit
def _start_dq(shared, exchange, step, N: gl.constexpr):
    """A piece of dQ, transposed: that layout goes to shared memory without conflicts."""
    k, ds = resident(shared.k, step), take(exchange[0], step)
    if len(k) * k[0].shape[1] == ROWS:  # A product cannot have fewer rows.
        left, right = k[0], part(ds, N, ds[0].shape[1] // 2)
    else:
        left, right = part(k, N, ROWS), ds[0]
    blank = zeros(ROWS, right.shape[1])
    return warpgroup_mma(left.permute((1, 0)), right, blank, use_acc=False, is_async=True)


@gluon.jit
def _add_dq(dq, desc, batch, place, exchange, step, N: gl.constexpr, CONFIG: gl.constexpr):
    if CONFIG.width <= (N + 2) * ROWS:
        release(exchange[0], step)
    query, head = place
    tile = exchange[1].index(N % 2)
    tma.store_wait(0)
    sync_threads()
    tile.store(dq.permute(1, 0))
    fence_async_shared()
    sync_threads()
    if tile.shape[0] < CONFIG.columns:
        tma_add(desc, [batch, head, query + N * tile.shape[0], 0], tile)
    else:
        tma_add(desc, [batch, head, query, N * ROWS], tile)
