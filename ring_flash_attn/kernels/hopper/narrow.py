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
from .keys import per_query, store_dk, store_dv, weigh
from .pipes import Pipe, claim, make_barriers, make_slots, release, slot_of, take
from .products import empty_sums, hold, part, pieces, start_scores, start_sums, wait_for
from .scores import key_places, score_gradient, unless_dropped
from .tiles import ROWS, accumulator, as_operand, resident, swizzled, uniform, zeros
from .versions import sync_threads, tma_add
from .walk import Walk, advance


@gluon.jit
def make_exchange(q_desc, dq_desc, CONFIG: gl.constexpr):
    """A pipe for dS, and a slot for each piece of dQ."""
    found = ()
    if dq_desc is not None:
        # Where the warpgroups split dQ by queries, no swizzle may straddle the halves.
        LAYOUT: gl.constexpr = swizzled(dq_desc.block_shape[2], 16)
        ds = gl.allocate_shared_memory(q_desc.dtype, [2, 2 * ROWS, CONFIG.columns], LAYOUT)
        dq = make_slots(dq_desc, max(CONFIG.used // ROWS, 2))
        found = Pipe(ds, make_barriers(2, 2), make_barriers(2, 2)), dq
    return found


@gluon.jit
def compute(work, walk, shared, exchange, results, CONFIG: gl.constexpr, HALF: gl.constexpr):
    DTYPE: gl.constexpr = shared.k.dtype
    WITH_DQ: gl.constexpr = results.dq is not None

    tile, formula = work.tile, work.formula
    if HALF == 1:
        tile, walk = Tile(*uniform(tile)), Walk(*uniform(walk))
    PER_KEY: gl.constexpr = gl.SliceLayout(1, accumulator(CONFIG.columns))
    keys = tile.row + HALF * ROWS + gl.arange(0, ROWS, PER_KEY)
    places = key_places(formula, keys)
    dk, dv = empty_sums(CONFIG.used), zeros(ROWS, CONFIG.v_width)
    query, head = walk.first_query, walk.first_head
    # Not (query, head): Triton would take `before` for a constant of the loop.
    before = (gl.to_tensor(0), gl.to_tensor(0))

    mbarrier.wait(shared.kv_full, 0)
    held = shared.v.index(0).slice(HALF * ROWS, ROWS)
    held = hold(held, CONFIG.v_width, CONFIG.v_held, CONFIG.columns)
    for step in range(walk.steps):
        k = resident(shared.k, step).slice(HALF * ROWS, ROWS)
        v = resident(shared.v, step).slice(HALF * ROWS, ROWS)
        q, dout = take(shared.q, step), slot_of(shared.dout.slots, step)
        s = start_scores((), k, q, CONFIG.used, 0)
        dp = start_scores(held, v, dout, CONFIG.v_width, CONFIG.v_held)
        s = warpgroup_mma_wait(pieces(CONFIG.v_width, CONFIG.v_held), deps=[s])
        p, factor = weigh(s, work, tile, shared, keys, places, (step, walk.batch, head, query))
        dp = warpgroup_mma_wait(0, deps=[dp])
        ds = score_gradient(factor, dp, per_query(shared.delta, step, dp), formula).to(DTYPE)

        p = as_operand(unless_dropped(p, formula), DTYPE, CONFIG.v_width)
        dv = warpgroup_mma(p, dout, dv, is_async=True)
        if WITH_DQ:
            claim(exchange[0], step).slice(HALF * ROWS, ROWS).store(ds)
            fence_async_shared()
            mbarrier.arrive(slot_of(exchange[0].full, step))
            # dQ needs both warpgroups' dS. It runs a step late, so that they need not keep in
            # step; step 0 computes one and drops it, which keeps the products out of branches.
            dq = _start_dq(shared, exchange, gl.maximum(step - 1, 0), HALF)
        started = start_sums(dk, ds, q)
        if WITH_DQ:
            dq = wait_for(dq, len(dk))
            if step > 0:
                _add_dq(dq, results.dq, walk.batch, before, exchange, step - 1, HALF)
        done = warpgroup_mma_wait(0, deps=(dv, p) + started)  # noqa: RUF005
        dv, dk = done[0], done[2:-1]
        release(shared.q, step)
        before = (query, head)
        query, head = advance(walk, query, head)

    if WITH_DQ and walk.steps > 0:
        last = wait_for(_start_dq(shared, exchange, walk.steps - 1, HALF), 0)
        _add_dq(last, results.dq, walk.batch, before, exchange, walk.steps - 1, HALF)
    store_dk(dk, work, results, keys, CONFIG)
    store_dv(dv, work, results, keys, CONFIG)
    tma.store_wait(0)


@gluon.jit
def _start_dq(shared, exchange, step, HALF: gl.constexpr):
    """Every second piece of dQ, transposed: that layout goes to shared memory without conflicts."""
    PIECES: gl.constexpr = exchange[1].shape[0]
    k, ds, started = resident(shared.k, step), take(exchange[0], step), ()
    for n in gl.static_range(HALF, PIECES, 2):
        if k.shape[1] == ROWS:  # A product cannot have fewer rows.
            left, right = k, part(ds, n, ds.shape[1] // 2)
        else:
            left, right = part(k, n, ROWS), ds
        blank = zeros(ROWS, right.shape[1])
        dq = warpgroup_mma(left.permute((1, 0)), right, blank, use_acc=False, is_async=True)
        started += (dq,)
    return started


@gluon.jit
def _add_dq(dq, desc, batch, place, exchange, step, HALF: gl.constexpr):
    release(exchange[0], step)
    query, head = place
    tiles = exchange[1]
    PIECES: gl.constexpr = tiles.shape[0]
    tma.store_wait(0)
    sync_threads()
    for n in gl.static_range(HALF, PIECES, 2):
        tiles.index(n).store(dq[n // 2].permute(1, 0))
    fence_async_shared()
    sync_threads()
    for n in gl.static_range(HALF, PIECES, 2):
        if tiles.shape[1] < exchange[0].slots.shape[2]:
            tma_add(desc, [batch, head, query + n * tiles.shape[1], 0], tiles.index(n))
        else:
            tma_add(desc, [batch, head, query, n * ROWS], tiles.index(n))
