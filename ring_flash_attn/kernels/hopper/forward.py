"""The forward. A program owns 128 queries of one head: one warp loads, two warpgroups compute.

In bf16 each row's maximum is frozen as soon as every row has seen a key, which takes all rescaling
out of the loop; bf16 has the exponent range for the larger weights. This is exact, since the
frozen maximum is a real score and only overflow can hurt. A row that comes near overflow stores
nothing, and the same program sweeps again for it with the usual running maximum.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...planning.spans import Block
from ..device import INF, NO_MAX, find_work, merge
from ..interface import Scoring
from ..upload import work_table
from .pipes import fill, make_barriers, make_pipe, release, retire_barriers, retire_pipe, take
from .tiles import (
    COMPUTE_REGISTERS,
    LAUNCH_OPTIONS,
    LOADER_REGISTERS,
    LOG2E,
    ROWS,
    SHARED_VECTOR,
    accumulator,
    along_rows,
    as_operand,
    describe,
    left_operand,
    load_spans,
    masked,
    padded,
    row_addresses,
    store_rows,
    tanh,
    zeros,
)

# Below this, a sum of weights leaves `merge` the range that it needs.
SAFE_SUM = gl.constexpr(2.0**64)
# The kinds of sweep.
RUNNING, FROZEN, REDO = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block: Block,
    scoring: Scoring,
    out: Tensor,
    lse: Tensor,
    carry: bool,
) -> None:
    batch, queries, heads, size = q.shape
    width, v_width = padded(size), padded(v.shape[3])
    narrow = max(width, v_width) <= 128
    keys = 128 if narrow else 64
    table, edges, tiles = work_table(block.spans, 2 * ROWS.value, q.device, skip_idle=carry)
    _forward_kernel[(tiles * batch * heads,)](
        describe(q, ROWS.value, width),
        describe(k, keys, width),
        describe(v, keys, v_width),
        # Wide heads leave no shared memory for the old output, which is then read directly.
        describe(out, ROWS.value, v_width) if carry and narrow else None,
        out,
        lse,
        None if carry else scoring.sinks,
        (scoring.softcap or scoring.scale) * LOG2E.value,
        scoring.scale / scoring.softcap if scoring.softcap else None,
        table,
        edges,
        tiles,
        queries,
        heads,
        heads // k.shape[2],
        V_SIZE=v.shape[3],
        CARRY=carry,
        FREEZE=q.dtype == torch.bfloat16,
        **LAUNCH_OPTIONS,
    )


class Inputs(NamedTuple):
    """A descriptor, or a pipe, for each tensor that is loaded. `old` is the carried output."""

    q: Any
    k: Any
    v: Any
    old: Any


class Job(NamedTuple):
    """A weight is 2 ** (gain * x), where x is the product or, if capped, tanh(inner * product)."""

    tile: Any
    steps: Any
    batch: Any
    head: Any
    kv_head: Any
    gain: Any
    inner: Any
    edges: Any
    query_count: Any


class Results(NamedTuple):
    """`out` and `lse` point at query 0 of the job's head."""

    out: Any
    heads: Any
    lse: Any
    sinks: Any
    redo: Any


@gluon.jit(
    do_not_specialize=["tiles", "query_count", "heads", "group"],
    do_not_specialize_on_alignment=["sinks"],
)
def _forward_kernel(
    q_desc,
    k_desc,
    v_desc,
    old_desc,
    out,
    lse,
    sinks,
    gain,
    inner,
    table,
    edges,
    tiles,
    query_count,
    heads,
    group,
    V_SIZE: gl.constexpr,
    CARRY: gl.constexpr,
    FREEZE: gl.constexpr,
):
    tile, lane = find_work(table, tiles, gl.num_programs(0) // tiles, group)
    batch, head = lane // heads, lane % heads
    steps = gl.maximum(gl.cdiv(tile.stop - tile.start, k_desc.block_shape[2]), 1)
    job = Job(tile, steps, batch, head, head // group, gain, inner, edges, query_count)

    out += (batch.to(gl.int64) * query_count * heads + head) * V_SIZE
    lse += lane.to(gl.int64) * query_count
    redo = gl.allocate_shared_memory(gl.int32, [2, ROWS], SHARED_VECTOR)
    results = Results(out, heads, lse, sinks, redo)
    descs = Inputs(q_desc, k_desc, v_desc, old_desc)

    _sweep(job, descs, results, V_SIZE, CARRY, FROZEN if FREEZE else RUNNING)
    if FREEZE:
        FLAGS: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
        if gl.max(redo.index(0).load(FLAGS) | redo.index(1).load(FLAGS), 0) != 0:
            _sweep(job, descs, results, V_SIZE, CARRY, REDO)


@gluon.jit
def _sweep(job, descs, results, V_SIZE: gl.constexpr, CARRY: gl.constexpr, KIND: gl.constexpr):
    """One pass over the job's keys. The pipes of q and old hold one slot for each warpgroup."""
    old = None if descs.old is None else make_pipe(descs.old)
    pipes = Inputs(make_pipe(descs.q), make_pipe(descs.k), make_pipe(descs.v), old)
    turn = make_barriers(2, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_compute, (job, pipes, turn, results, gl.constexpr(0), V_SIZE, CARRY, KIND)),
            (_compute, (job, pipes, turn, results, gl.constexpr(1), V_SIZE, CARRY, KIND)),
            (_load, (job, pipes, descs)),
        ],
        [4, 1],
        [COMPUTE_REGISTERS, LOADER_REGISTERS],
    )
    for i in gl.static_range(3 if descs.old is None else 4):
        retire_pipe(pipes[i])
    retire_barriers(turn)


@gluon.jit
def _load(job, pipes, descs):
    for half in gl.static_range(2):
        fill(pipes.q, half, descs.q, job.batch, job.head, job.tile.row + half * ROWS)
    for step in range(job.steps):
        key = job.tile.start + step * descs.k.block_shape[2]
        fill(pipes.k, step, descs.k, job.batch, job.kv_head, key)
        fill(pipes.v, step, descs.v, job.batch, job.kv_head, key)
    if descs.old is not None:  # It arrives while the last tiles are computed.
        for half in gl.static_range(2):
            fill(pipes.old, half, descs.old, job.batch, job.head, job.tile.row + half * ROWS)


@gluon.jit
def _compute(
    job,
    pipes,
    turn,
    results,
    HALF: gl.constexpr,
    V_SIZE: gl.constexpr,
    CARRY: gl.constexpr,
    KIND: gl.constexpr,
):
    PER_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(pipes.k.slots.shape[1]))
    rows = job.tile.row + HALF * ROWS + gl.arange(0, ROWS, PER_ROW)
    live = rows < job.query_count
    old_lse = gl.full([ROWS], -INF, gl.float32, PER_ROW)
    if CARRY:
        old_lse = gl.load(results.lse + rows, live, -INF)
    elif results.sinks is not None:
        old_lse = gl.maximum(old_lse, gl.load(results.sinks + job.head))

    acc, top, total = _attend(job, pipes, turn, rows, HALF, KIND)

    # Every row is stored by exactly one sweep, so a failed try never reaches the carried state.
    if KIND == FROZEN:
        mass = gl.convert_layout(gl.sum(gl.abs(acc), 1), PER_ROW, assert_trivial=True)
        safe = (total < SAFE_SUM) & (mass < INF)  # False for NaN too.
        results.redo.index(HALF).store((live & ~safe).to(gl.int32))
        live &= safe
    elif KIND == REDO:
        live = results.redo.index(HALF).load(PER_ROW) != 0

    new_factor, old_factor, lse = merge(top * (1 / LOG2E), total, old_lse)
    gl.store(results.lse + rows, lse, live)
    starts = results.out + rows.to(gl.int64) * results.heads * V_SIZE
    acc *= along_rows(new_factor, acc)
    if CARRY:
        if pipes.old is None:
            addresses, mask = row_addresses(acc, starts, live, V_SIZE)
            old = gl.load(addresses, mask)
        else:
            old = take(pipes.old, HALF).load(acc.type.layout)
        acc += old * along_rows(old_factor, acc)
    store_rows(acc, starts, live, V_SIZE)


@gluon.jit
def _attend(job, pipes, turn, rows, HALF: gl.constexpr, KIND: gl.constexpr):
    """Per row: sum(p * v), top and sum(p), where p = 2 ** (score in log2 units - top)."""
    KEYS: gl.constexpr = pipes.k.slots.shape[1]
    V_WIDTH: gl.constexpr = pipes.v.slots.shape[2]
    tile = job.tile
    first, stop = load_spans(job.edges, rows)
    spans = (first - tile.start, stop - tile.start)
    q = take(pipes.q, HALF)
    if KEYS == 128:  # Wide heads need the registers for the output.
        q = q.load(left_operand(KEYS))

    s = _start_scores(q, take(pipes.k, 0))
    s = _finish_scores(warpgroup_mma_wait(0, deps=[s]), job, pipes, spans, 0, True)
    top = gl.maximum(gl.max(s, 1) * job.gain, NO_MAX)
    s = gl.exp2(s * job.gain - top[:, None])
    state = (zeros(ROWS, V_WIDTH), as_operand(s, q.dtype, V_WIDTH), top, _thread_sums(s))

    # After `lead` steps every span has begun, so every row that has keys has a real maximum.
    lead = (tile.clear_start - tile.start) // KEYS + 1 if KIND == FROZEN else job.steps
    for step in range(1, lead):
        state = _step(state, q, job, pipes, turn, spans, step, HALF, True)
    if KIND == FROZEN:
        for step in range(lead, job.steps):
            state = _step(state, q, job, pipes, turn, spans, step, HALF, False)

    acc, p, top, sums = state
    acc = warpgroup_mma(p, take(pipes.v, job.steps - 1), acc, is_async=True)
    total = gl.convert_layout(gl.sum(sums, 1), top.type.layout, assert_trivial=True)
    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    return acc, top, total


@gluon.jit
def _step(state, q, job, pipes, turn, spans, step, HALF: gl.constexpr, RESCALE: gl.constexpr):
    """This step's scores and softmax, beside the previous step's product with V."""
    acc, p, top, sums = state
    k = take(pipes.k, step)
    # The warpgroups take turns to issue, so that one's softmax meets the other's products.
    mbarrier.wait(turn.index(HALF), (step & 1) ^ HALF)
    s = _start_scores(q, k)
    acc = warpgroup_mma(p, take(pipes.v, step - 1), acc, is_async=True)
    mbarrier.arrive(turn.index(1 - HALF))
    s = _finish_scores(warpgroup_mma_wait(1, deps=[s]), job, pipes, spans, step, RESCALE)

    # Always true, which the compiler cannot know. Without a branch here, ptxas moves the wait for
    # P V above the softmax, and the two no longer overlap.
    old_top = top
    if job.tile.row >= 0:
        if RESCALE:
            top = gl.maximum(top, gl.max(s, 1) * job.gain)
            sums *= along_rows(gl.exp2(old_top - top), sums)
        s = gl.exp2(s * job.gain - top[:, None])
        sums += _thread_sums(s)

    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    release(pipes.v, step - 1)
    p = as_operand(s, p.dtype, acc.shape[1])
    if RESCALE:
        acc *= along_rows(gl.exp2(old_top - top), acc)
    return acc, p, top, sums


@gluon.jit
def _start_scores(q, k):
    blank = zeros(ROWS, k.shape[0])
    return warpgroup_mma(q, k.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def _finish_scores(s, job, pipes, spans, step, LEFT_EDGE: gl.constexpr):
    """Cap and mask. Without LEFT_EDGE, every span is known to have begun."""
    release(pipes.k, step)
    if job.inner is not None:
        s = tanh(s * job.inner)
    KEYS: gl.constexpr = s.shape[1]
    tile, done = job.tile, step * KEYS
    at_edge = done > tile.clear_stop - tile.start - KEYS
    if LEFT_EDGE:
        at_edge |= done < tile.clear_start - tile.start
    if at_edge:
        s = masked(s, spans[0] - done if LEFT_EDGE else None, spans[1] - done)
    return s


@gluon.jit
def _thread_sums(p):
    """Row sums, left split over the four threads that share a row: no shuffles in the loop."""
    return gl.sum(gl.sum(p.reshape(ROWS, p.shape[1] // 8, 4, 2), 1), 2)
