"""The forward's inner loop: one warpgroup's queries of one head, against all their keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..device import INF, NO_MAX
from .pipes import release, take
from .products import hold, start_scores
from .scores import biased, capped, column_marks, dropped
from .tiles import ROWS, along_rows, as_operand, masked, opaque_zero, round_now, zeros

# Below this, a sum of weights leaves `merge` the range that it needs.
SAFE_SUM = gl.constexpr(2.0**64)
# The keys at a tile's end that get the running maximum. Under it a row's largest weight is exactly
# 1, and is not rounded. In language models that weight is mostly on the first or the nearest keys.
_NEAREST = gl.constexpr(256)


@gluon.jit
def attend(
    work, pipes, baton, mine, done, CONFIG: gl.constexpr, HALF: gl.constexpr, FREEZE: gl.constexpr
):
    """Per row: sum(p * v), row_max and sum(p), where p = 2 ** (score in log2 units - row_max).

    `done` heads have gone through the pipes before. `mine` are the rows' spans, counted from the
    tile's first key, and their marks.
    """
    tile, formula, before = work.tile, work.formula, done * work.steps
    q = take(pipes.q, 2 * done + HALF)
    held = hold(q, CONFIG.used, CONFIG.held, CONFIG.columns)

    s = start_scores(held, q, take(pipes.k, before), CONFIG.used, CONFIG.held)
    s = warpgroup_mma_wait(0, deps=[s])
    if CONFIG.held == CONFIG.used:
        release(pipes.q, 2 * done + HALF)
    release(pipes.k, before)
    keys = column_marks(work.marks, before, s)
    s = biased(_cap_and_mask(s, work, mine[0], opaque_zero(done)), formula, mine[1], keys)
    row_max = gl.maximum(gl.max(s, 1) * formula.scale_log2, NO_MAX)
    p = gl.exp2(s * formula.scale_log2 - row_max[:, None])
    # P stays in fp32 until its product. Carried in 16 bits, it would take a register for each half.
    row_sums, p = _thread_sums(p), dropped(p, formula, mine[1], keys, 0.0)
    state = (zeros(ROWS, CONFIG.v_width), p, row_max, row_sums)

    # After `lead` steps every span has begun, so every row that has keys has a real maximum.
    lead = (tile.clear_start - tile.start) // CONFIG.columns + 1
    tail = work.steps - _NEAREST // CONFIG.columns
    for step in range(1, work.steps):
        rescale = (step < lead) | (step >= tail) if FREEZE else True
        state = _step(state, held, q, work, pipes, baton, mine, done, step, rescale, CONFIG, HALF)
    if CONFIG.held < CONFIG.used:
        release(pipes.q, 2 * done + HALF)

    acc, p, row_max, row_sums = state
    p, last = as_operand(p, q.dtype, CONFIG.v_width), before + work.steps - 1
    acc = warpgroup_mma(p, take(pipes.v, last), acc, is_async=True)
    row_sum = gl.convert_layout(gl.sum(row_sums, 1), row_max.type.layout, assert_trivial=True)
    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    release(pipes.v, last)
    return acc, row_max, row_sum


@gluon.jit
def _step(
    state, held, q, work, pipes, baton, mine, done, step, rescale,
    CONFIG: gl.constexpr, HALF: gl.constexpr,
):  # fmt: skip
    """This step's scores and softmax, beside the previous step's product with V."""
    acc, p, row_max, row_sums = state
    formula = work.formula
    p, now = as_operand(round_now(p, q), q.dtype, acc.shape[1]), done * work.steps + step
    k = take(pipes.k, now)
    # The warpgroups take turns to issue, so that one's softmax meets the other's products. A head's
    # first step takes no turn.
    mbarrier.wait(baton.index(HALF), ((now - done) & 1) ^ HALF)
    s = start_scores(held, q, k, CONFIG.used, CONFIG.held)
    acc = warpgroup_mma(p, take(pipes.v, now - 1), acc, is_async=True)
    mbarrier.arrive(baton.index(1 - HALF))
    s = warpgroup_mma_wait(1, deps=[s])
    release(pipes.k, now)
    s = _cap_and_mask(s, work, mine[0], step)

    # Always true, which the compiler cannot know. Without a branch here, ptxas moves the wait for
    # P V above the softmax, and the two no longer overlap.
    old_max = row_max
    if work.tile.row >= 0:
        keys = column_marks(work.marks, now, s)
        s = biased(s, formula, mine[1], keys)
        if rescale:
            row_max = gl.maximum(row_max, gl.max(s, 1) * formula.scale_log2)
            # A factor that underflows must not hide that frozen weights were too large.
            row_sums = gl.where(row_sums >= SAFE_SUM, INF, row_sums)
            row_sums *= along_rows(gl.exp2(old_max - row_max), row_sums)
        s = gl.exp2(s * formula.scale_log2 - row_max[:, None])
        row_sums += _thread_sums(s)
        s = dropped(s, formula, mine[1], keys, 0.0)

    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    release(pipes.v, now - 1)
    if rescale:
        acc *= along_rows(gl.exp2(old_max - row_max), acc)
    return acc, s, row_max, row_sums


@gluon.jit
def _cap_and_mask(s, work, spans, step):
    s, tile, key = capped(s, work.formula), work.tile, step * s.shape[1]
    if (key < tile.clear_start - tile.start) | (key > tile.clear_stop - tile.start - s.shape[1]):
        s = masked(s, spans[0] - key, spans[1] - key)
    return s


@gluon.jit
def _thread_sums(p):
    """Row sums, left split over the four threads that share a row: no shuffles in the loop."""
    return gl.sum(gl.sum(p.reshape(ROWS, p.shape[1] // 8, 4, 2), 1), 2)
