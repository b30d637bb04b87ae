"""The forward's inner loop: one warpgroup's queries of one head, against all their keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..device import NO_MAX
from .pipes import release, take
from .tiles import ROWS, along_rows, as_operand, left_operand, masked, opaque_zero, tanh, zeros


@gluon.jit
def attend(work, pipes, turn, spans, done, HALF: gl.constexpr, FREEZE: gl.constexpr):
    """Per row: sum(p * v), row_max and sum(p), where p = 2 ** (score in log2 units - row_max).

    `done` heads have gone through the pipes before. `spans` count from the tile's first key.
    """
    KEYS: gl.constexpr = pipes.k.slots.shape[1]
    V_WIDTH: gl.constexpr = pipes.v.slots.shape[2]
    HOLD_Q: gl.constexpr = KEYS == 128  # Wide heads need the registers for the output.
    tile, before = work.tile, done * work.steps
    q = take(pipes.q, 2 * done + HALF)
    if HOLD_Q:
        q = q.load(left_operand(KEYS))

    s = warpgroup_mma_wait(0, deps=[_start_scores(q, take(pipes.k, before))])
    if HOLD_Q:
        release(pipes.q, 2 * done + HALF)
    release(pipes.k, before)
    s = _cap_and_mask(s, work, spans, opaque_zero(done))
    row_max = gl.maximum(gl.max(s, 1) * work.scale_log2, NO_MAX)
    p = gl.exp2(s * work.scale_log2 - row_max[:, None])
    # P stays in fp32 until its product. Carried in 16 bits, it would take a register for each half.
    state = (zeros(ROWS, V_WIDTH), p, row_max, _thread_sums(p))

    # After `lead` steps every span has begun, so every row that has keys has a real maximum.
    lead = (tile.clear_start - tile.start) // KEYS + 1 if FREEZE else work.steps
    for step in range(1, lead):
        state = _step(state, q, work, pipes, turn, spans, done, step, HALF, True)
    if FREEZE:
        for step in range(lead, work.steps):
            state = _step(state, q, work, pipes, turn, spans, done, step, HALF, False)
    if not HOLD_Q:
        release(pipes.q, 2 * done + HALF)

    acc, p, row_max, row_sums = state
    p, last = as_operand(p, q.dtype, V_WIDTH), before + work.steps - 1
    acc = warpgroup_mma(p, take(pipes.v, last), acc, is_async=True)
    row_sum = gl.convert_layout(gl.sum(row_sums, 1), row_max.type.layout, assert_trivial=True)
    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    release(pipes.v, last)
    return acc, row_max, row_sum


@gluon.jit
def _step(
    state, q, work, pipes, turn, spans, done, step, HALF: gl.constexpr, RESCALE: gl.constexpr
):
    """This step's scores and softmax, beside the previous step's product with V."""
    acc, p, row_max, row_sums = state
    p, now = as_operand(_round_now(p, q), q.dtype, acc.shape[1]), done * work.steps + step
    k = take(pipes.k, now)
    # The warpgroups take turns to issue, so that one's softmax meets the other's products. A head's
    # first step takes no turn.
    mbarrier.wait(turn.index(HALF), ((now - done) & 1) ^ HALF)
    s = _start_scores(q, k)
    acc = warpgroup_mma(p, take(pipes.v, now - 1), acc, is_async=True)
    mbarrier.arrive(turn.index(1 - HALF))
    s = warpgroup_mma_wait(1, deps=[s])
    release(pipes.k, now)
    s = _cap_and_mask(s, work, spans, step)

    # Always true, which the compiler cannot know. Without a branch here, ptxas moves the wait for
    # P V above the softmax, and the two no longer overlap.
    old_max = row_max
    if work.tile.row >= 0:
        if RESCALE:
            row_max = gl.maximum(row_max, gl.max(s, 1) * work.scale_log2)
            row_sums *= along_rows(gl.exp2(old_max - row_max), row_sums)
        s = gl.exp2(s * work.scale_log2 - row_max[:, None])
        row_sums += _thread_sums(s)

    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    release(pipes.v, now - 1)
    if RESCALE:
        acc *= along_rows(gl.exp2(old_max - row_max), acc)
    return acc, s, row_max, row_sums


@gluon.jit
def _round_now(p, q):
    """`p.to(q.dtype)`. The compiler may put that off until the next scores need p's registers."""
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32" if q.dtype == gl.bfloat16 else "cvt.rn.f16x2.f32"
    return gl.inline_asm_elementwise(CONVERT + " $0, $2, $1;", "=r,f,f", [p], q.dtype, False, 2)


@gluon.jit
def _start_scores(q, k):
    blank = zeros(ROWS, k.shape[0])
    return warpgroup_mma(q, k.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def _cap_and_mask(s, work, spans, step):
    if work.inner is not None:
        s = tanh(s * work.inner)
    tile, key = work.tile, step * s.shape[1]
    if (key < tile.clear_start - tile.start) | (key > tile.clear_stop - tile.start - s.shape[1]):
        s = masked(s, spans[0] - key, spans[1] - key)
    return s


@gluon.jit
def _thread_sums(p):
    """Row sums, left split over the four threads that share a row: no shuffles in the loop."""
    return gl.sum(gl.sum(p.reshape(ROWS, p.shape[1] // 8, 4, 2), 1), 2)
