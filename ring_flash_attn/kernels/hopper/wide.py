"""The backward's warpgroups for the widest heads, where each has registers for dK or for dV.

Both have the same 64 keys. The first finds P and dV, and hands P to the second, which finds dP and
dK. So no product is made twice, and each one's arithmetic meets the other's products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

from .keys import store_dk, store_dv, weigh
from .pipes import Pipe, claim, make_barriers, release, take, tile_of
from .products import add_product, empty_sums, hold, start_scores
from .scores import key_places, per_column, score_gradient, unless_dropped
from .tiles import ROWS, accumulator, resident, uniform, zeros
from .walk import advance


@gluon.jit
def make_exchange(QUERIES: gl.constexpr):
    """A pipe for P, swizzled so that an accumulator's rows miss each other's banks."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    slots = gl.allocate_shared_memory(gl.float32, [1, ROWS, QUERIES], LAYOUT)
    return Pipe((slots,), make_barriers(1, 1), make_barriers(1, 1))


@gluon.jit
def compute(work, walk, shared, exchange, results, CONFIG: gl.constexpr, HALF: gl.constexpr):
    keys = work.tile.row + gl.arange(0, ROWS, gl.SliceLayout(1, accumulator(CONFIG.columns)))
    mbarrier.wait(shared.kv_full, 0)
    if HALF == 0:
        dv = _find_dv(work, walk, shared, exchange, keys, CONFIG)
        store_dv(dv, work, results, work.tile.row, CONFIG)
    else:
        dk = _find_dk(work, uniform((walk.steps,))[0], shared, exchange, CONFIG)
        store_dk(dk, work, results, work.tile.row, CONFIG)


@gluon.jit
def _load_early(slots, step):
    """There are registers enough to load lse or delta while their product runs."""
    return per_column(slots, step, zeros(ROWS, slots.shape[1]))


@gluon.jit
def _find_dv(work, walk, shared, exchange, keys, CONFIG: gl.constexpr):
    held = hold(tile_of(shared.k, 0), CONFIG.held, CONFIG.columns)
    dv, places = empty_sums(CONFIG.v_width), key_places(work.formula, keys)
    query, head = walk.first_query, walk.first_head
    for step in range(walk.steps):
        k, q = resident(shared.k, step), take(shared.q, step)
        s, shift = start_scores(held, k, q), _load_early(shared.statistics.shift, step)
        s, at = warpgroup_mma_wait(0, deps=[s]), (step, walk.batch, head, query)
        p, factor = weigh(s, shift, work, work.tile, shared, keys, places, at)
        claim(exchange, step)[0].store(factor)
        mbarrier.arrive(exchange.full.index(0))
        release(shared.q, step)
        dv = add_product(dv, unless_dropped(p, work.formula), take(shared.dout, step))
        release(shared.dout, step)
        query, head = advance(walk, query, head)
    return dv


@gluon.jit
def _find_dk(work, steps, shared, exchange, CONFIG: gl.constexpr):
    held = hold(tile_of(shared.v, 0), CONFIG.v_held, CONFIG.columns)
    dk = empty_sums(CONFIG.width)
    for step in range(steps):
        v, dout, q = resident(shared.v, step), take(shared.dout, step), take(shared.q, step)
        dp, delta = start_scores(held, v, dout), _load_early(shared.statistics.delta, step)
        dp = warpgroup_mma_wait(0, deps=[dp])
        release(shared.dout, step)
        factor = take(exchange, step)[0].load(dp.type.layout)
        ds = score_gradient(factor, dp, delta, work.formula)
        release(exchange, step)
        dk = add_product(dk, ds, q)
        release(shared.q, step)
    return dk
