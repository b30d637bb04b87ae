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
from .tiles import ROWS, accumulator, resident, uniform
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
        store_dv(dv, work, results, keys, CONFIG)
    else:
        dk = _find_dk(work, uniform((walk.steps,))[0], shared, exchange, CONFIG)
        store_dk(dk, work, results, keys, CONFIG)


@gluon.jit
def _find_dv(work, walk, shared, exchange, keys, CONFIG: gl.constexpr):
    held = hold(tile_of(shared.k, 0), CONFIG.held, CONFIG.columns)
    dv, places = empty_sums(CONFIG.v_width), key_places(work.formula, keys)
    query, head = walk.first_query, walk.first_head
    for step in range(walk.steps):
        k, q = resident(shared.k, step), take(shared.q, step)
        s = warpgroup_mma_wait(0, deps=[start_scores(held, k, q)])
        p, factor = weigh(s, work, work.tile, shared, keys, places, (step, walk.batch, head, query))
        claim(exchange, step)[0].store(factor)
        mbarrier.arrive(exchange.full.index(0))
        release(shared.q, step)
        dv = add_product(dv, unless_dropped(p, work.formula), take(shared.dout, step))
        release(shared.dout, step)
        query, head = advance(walk, query, head)
    return dv[0]


@gluon.jit
def _find_dk(work, steps, shared, exchange, CONFIG: gl.constexpr):
    held = hold(tile_of(shared.v, 0), CONFIG.v_held, CONFIG.columns)
    dk = empty_sums(CONFIG.width)
    for step in range(steps):
        v, dout = resident(shared.v, step), take(shared.dout, step)
        dp = start_scores(held, v, dout)
        dp = warpgroup_mma_wait(0, deps=[dp])
        release(shared.dout, step)
        q, factor = take(shared.q, step), take(exchange, step)[0].load(dp.type.layout)
        ds = score_gradient(factor, dp, per_column(shared.delta, step, dp), work.formula)
        release(exchange, step)
        dk = add_product(dk, ds, q)
        release(shared.q, step)
    return dk
