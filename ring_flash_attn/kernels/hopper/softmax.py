"""The forward's inner loop: one warpgroup's queries of one head, against all their keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..device import INF, NO_MAX
from .pipes import end_turn, release, take, take_turn
from .products import hold, rows_of, start_scores
from .scores import biased, capped, column_marks, dropped, row_marks
from .tiles import (
    ROWS,
    along_rows,
    as_operand,
    laid_out,
    masked,
    opaque_zero,
    resident,
    round_now,
    zeros,
)

# Below this, a sum of weights leaves `merge` the range that it needs.
SAFE_SUM = gl.constexpr(2.0**64)
# A weight of exactly 1 is not rounded, and in language models the large weights are on the first
# and the nearest keys. So over a tile's last _NEAREST keys, `row_max` follows each step's own
# maximum, even downwards, by at most _SLACK bits in all. The sums lose that much range.
_NEAREST, _SLACK = gl.constexpr(256), gl.constexpr(8)


@gluon.jit
def frozen_steps(work, CONFIG: gl.constexpr):
    """Their range. Before it every span has begun, so every row with keys has a real maximum.

    At least two steps follow it.
    """
    lead = (work.tile.clear_start - work.tile.start) // CONFIG.columns + 1
    return lead, work.steps - _NEAREST // CONFIG.columns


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
    held = hold(q, CONFIG.held, CONFIG.columns)
    s = warpgroup_mma_wait(0, deps=[start_scores(held, q, take(pipes.k, before))])
    if CONFIG.held == CONFIG.width:
        release(pipes.q, 2 * done + HALF)
    release(pipes.k, before)
    own, keys = row_marks(mine[1], s), column_marks(work.marks, before, s)
    s = biased(_cap_and_mask(s, work, mine[0], opaque_zero(done)), formula, own, keys)
    row_max = gl.maximum(gl.max(s, 1) * formula.scale_log2, NO_MAX)
    p = gl.exp2(s * formula.scale_log2 - row_max[:, None])
    # P stays in fp32 until its product. Carried in 16 bits, it would take a register for each half.
    row_sums, p = _thread_sums(p), dropped(p, formula, own, keys, 0.0)
    state = (zeros(ROWS, CONFIG.v_width), p, row_max, row_sums)

    given, last = (held, q, work, pipes, baton, mine, done), work.steps - 1
    # In short documents many steps are last ones, and half of those have few keys.
    FEW: gl.constexpr = CONFIG.columns // 2
    few = tile.stop - tile.start <= last * CONFIG.columns + FEW
    halved = (last > 0) & few if CONFIG.halves_last else False
    lead, tail = frozen_steps(work, CONFIG)
    step = 1
    while step < work.steps - halved:
        if FREEZE and CONFIG.frozen_loop and step >= lead:
            for frozen in range(step, tail):
                state = _step(state, given, frozen, False, CONFIG.columns, CONFIG, HALF, FREEZE)
            step = gl.maximum(step, tail)
        rescale = (step < lead) | (step >= tail) if FREEZE and not CONFIG.frozen_loop else True
        state = _step(state, given, step, rescale, CONFIG.columns, CONFIG, HALF, FREEZE)
        step += 1
    if halved:
        half = _step(state, given, last, True, FEW, CONFIG, HALF, FREEZE)
        found = _finish(half, given, CONFIG, HALF)
    else:
        found = _finish(state, given, CONFIG, HALF)
    return found


@gluon.jit
def _finish(state, given, CONFIG: gl.constexpr, HALF: gl.constexpr):
    """The last step's product with V."""
    acc, p, row_max, row_sums = state
    _, q, work, pipes, _, _, done = given
    if CONFIG.held < CONFIG.width:
        release(pipes.q, 2 * done + HALF)
    p, last = as_operand(p, q[0].dtype, CONFIG.v_width), (done + 1) * work.steps - 1
    acc = warpgroup_mma(p, take(pipes.v, last)[0].slice(0, p.shape[1]), acc, is_async=True)
    row_sum = laid_out(gl.sum(row_sums, 1), row_max)
    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    release(pipes.v, last)
    return acc, row_max, row_sum


@gluon.jit
def _step(
    state, given, step, rescale,
    KEYS: gl.constexpr, CONFIG: gl.constexpr, HALF: gl.constexpr, FREEZE: gl.constexpr,
):  # fmt: skip
    """The softmax of this step's first KEYS, beside the previous step's product with V."""
    acc, p, row_max, row_sums = state
    held, q, work, pipes, baton, mine, done = given
    formula = work.formula
    p, now = as_operand(round_now(p, q[0]), q[0].dtype, acc.shape[1]), done * work.steps + step
    if CONFIG.width > 256:  # Its many descriptors would take registers.
        q = resident(pipes.q.slots, step, HALF)
    k = take(pipes.k, now)
    if CONFIG.takes_turns:  # But not in a head's first step.
        take_turn(baton, now - done - 1, HALF)
    s = start_scores(held, q, rows_of(k, 0, KEYS))
    acc = warpgroup_mma(p, take(pipes.v, now - 1)[0], acc, is_async=True)
    if CONFIG.takes_turns:
        end_turn(baton, HALF)
    s = warpgroup_mma_wait(1, deps=[s])
    release(pipes.k, now)
    s = _cap_and_mask(s, work, mine[0], step * CONFIG.columns)

    # Always true, which the compiler cannot know. Without a branch here, ptxas moves the wait for
    # P V above the softmax, and the two no longer overlap.
    old_max = row_max
    if work.tile.row >= 0:
        own, keys = row_marks(mine[1], s), column_marks(work.marks, now, s)
        s = biased(s, formula, own, keys)
        if rescale:
            _, tail = frozen_steps(work, CONFIG)
            own_max = laid_out(gl.max(s, 1), row_max) * formula.scale_log2
            slack = gl.where(step >= tail, _SLACK * CONFIG.columns / _NEAREST, 0.0)
            row_max = gl.maximum(row_max - slack, own_max)
            if FREEZE:  # A factor that underflows must not hide that frozen weights were too large.
                row_sums = gl.where(row_sums >= SAFE_SUM, INF, row_sums)
            row_sums *= along_rows(gl.exp2(old_max - row_max), row_sums)
        s = gl.exp2(s * formula.scale_log2 - along_rows(row_max, s))
        row_sums += laid_out(_thread_sums(s), row_sums)
        s = dropped(s, formula, own, keys, 0.0)

    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    release(pipes.v, now - 1)
    if rescale:
        acc *= along_rows(gl.exp2(old_max - row_max), acc)
    return acc, s, row_max, row_sums


@gluon.jit
def _cap_and_mask(s, work, spans, key):
    s, tile = capped(s, work.formula), work.tile
    if (key < tile.clear_start - tile.start) | (key > tile.clear_stop - tile.start - s.shape[1]):
        s = masked(s, spans[0] - key, spans[1] - key)
    return s


@gluon.jit
def _thread_sums(p):
    """Row sums, left split over the four threads that share a row: no shuffles in the loop."""
    return gl.sum(gl.sum(p.reshape(ROWS, p.shape[1] // 8, 4, 2), 1), 2)
