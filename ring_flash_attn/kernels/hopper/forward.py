"""The forward. A program owns 128 queries: one warp loads, and two warpgroups compute.

It does those queries for several heads in turn, so that one head's loads hide behind the end of the
head before. `bundles.py` says for how many.

In bf16 each row's maximum is frozen as soon as every row has seen a key, which takes all rescaling
out of the loop; bf16 has the exponent range for the larger weights. The frozen maximum is a
real score, so nothing underflows, though a row's largest weight is then rounded like the others. A
row that comes near overflow stores nothing, and the same program sweeps again for it with the usual
running maximum.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...planning.spans import Block
from ..device import INF, find_work, merge
from ..interface import Operands, Scoring
from ..launch import Launch, card
from ..tables import Tables
from ..triton.binding import bind
from .bundles import bundles
from .pipes import fill, make_barriers, make_pipe, release, retire_barriers, retire_pipe, take
from .softmax import attend
from .tiles import (
    COMPUTE_REGISTERS,
    LAUNCH_OPTIONS,
    LOADER_REGISTERS,
    LOG2E,
    ROWS,
    SHARED_VECTOR,
    accumulator,
    along_rows,
    describe,
    load_spans,
    padded,
    row_addresses,
    store_rows,
)

_ROWS = ROWS.value
# Below this, a sum of weights leaves `merge` the range that it needs.
SAFE_SUM = gl.constexpr(2.0**64)
# The kinds of sweep.
RUNNING, FROZEN, REDO = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


def forward(x: Operands, block: Block, scoring: Scoring, tables: Tables, carry: bool) -> Launch:
    (batch, queries, heads, head_dim), (*_, kv_heads, v_head_dim) = x.q.shape, x.v.shape
    width, v_width = padded(head_dim), padded(v_head_dim)
    narrow = max(width, v_width) <= 128
    keys, batch_heads, group = 128 if narrow else 64, batch * heads, heads // kv_heads
    table, edges, tiles = tables.work(block.spans, 2 * _ROWS, skip_idle=carry)
    lines, slots = tables.tiling(block.spans, 2 * _ROWS).table, card(tables.device).multiprocessors
    bundle, side_by_side = bundles(lines[:tiles], keys, batch_heads, group, slots)
    return bind(
        _forward_kernel,
        tiles * -(-batch_heads // bundle),
        describe(x.q, _ROWS, width),
        describe(x.k, keys, width),
        describe(x.v, keys, v_width),
        # Wide heads leave no shared memory for the old output, which is then read directly.
        describe(x.out, _ROWS, v_width) if carry and narrow else None,
        x.out,
        x.lse,
        None if carry else scoring.sinks,
        (scoring.softcap or scoring.scale) * LOG2E.value,
        scoring.scale / scoring.softcap if scoring.softcap else None,
        table,
        edges,
        tiles,
        queries,
        heads,
        group,
        batch_heads,
        bundle,
        side_by_side,
        V_HEAD_DIM=v_head_dim,
        CARRY=carry,
        FREEZE=x.q.dtype == torch.bfloat16,
        **LAUNCH_OPTIONS,
    )


class Inputs(NamedTuple):
    """A descriptor, or a pipe, for each tensor that is loaded. `old` is the carried output."""

    q: Any
    k: Any
    v: Any
    old: Any


class QueryTile(NamedTuple):
    """A weight is 2 ** (scale_log2 * x), where x is the product or tanh(inner * product)."""

    tile: Any
    steps: Any  # For each head.
    first: Any
    heads: Any
    group: Any
    scale_log2: Any
    inner: Any
    edges: Any
    query_count: Any


class Results(NamedTuple):
    out: Any
    lse: Any
    sinks: Any
    failed: Any  # For each row, the heads in which the frozen sweep stored nothing.


@gluon.jit(do_not_specialize_on_alignment=["sinks"])
def _forward_kernel(
    q_desc, k_desc, v_desc, old_desc, out, lse, sinks, scale_log2, inner, table, edges, tiles,
    query_count, heads, group, batch_heads, bundle, side_by_side,
    V_HEAD_DIM: gl.constexpr, CARRY: gl.constexpr, FREEZE: gl.constexpr,
):  # fmt: skip
    tile, number = find_work(table, tiles, gl.num_programs(0) // tiles, side_by_side)
    steps = gl.maximum(gl.cdiv(tile.stop - tile.start, k_desc.block_shape[2]), 1)
    work = QueryTile(
        tile, steps, number * bundle, heads, group, scale_log2, inner, edges, query_count
    )
    # A set of heads is a word, whose lowest bit stands for the program's first.
    todo = (1 << gl.minimum(bundle, batch_heads - work.first)) - 1

    failed = gl.allocate_shared_memory(gl.int32, [2, ROWS], SHARED_VECTOR)
    descs, results = Inputs(q_desc, k_desc, v_desc, old_desc), Results(out, lse, sinks, failed)
    _sweep(work, todo, descs, results, V_HEAD_DIM, CARRY, FROZEN if FREEZE else RUNNING)
    if FREEZE:
        FLAGS: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
        todo = gl.reduce(failed.index(0).load(FLAGS) | failed.index(1).load(FLAGS), 0, _union)
        if todo != 0:
            _sweep(work, todo, descs, results, V_HEAD_DIM, CARRY, REDO)


@gluon.jit
def _union(a, b):
    return a | b


@gluon.jit
def _first_of(work, todo):
    bit = gl.inline_asm_elementwise("bfind.u32 $0, $1;", "=r,r", [todo & -todo], gl.int32, True, 1)
    return work.first + bit


@gluon.jit
def _sweep(
    work, todo, descs, results, V_HEAD_DIM: gl.constexpr, CARRY: gl.constexpr, KIND: gl.constexpr
):
    """One pass over the keys of some heads. The pipes of q and old have a slot for each half."""
    old = None if descs.old is None else make_pipe(descs.old, 1)
    pipes = Inputs(make_pipe(descs.q, 1), make_pipe(descs.k, 2), make_pipe(descs.v, 2), old)
    turn = make_barriers(2, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (
                _compute,
                (work, todo, pipes, turn, results, gl.constexpr(0), V_HEAD_DIM, CARRY, KIND),
            ),
            (
                _compute,
                (work, todo, pipes, turn, results, gl.constexpr(1), V_HEAD_DIM, CARRY, KIND),
            ),
            (_load, (work, todo, pipes, descs)),
        ],
        [4, 1],
        [COMPUTE_REGISTERS, LOADER_REGISTERS],
    )
    for i in gl.static_range(3 if descs.old is None else 4):
        retire_pipe(pipes[i])
    retire_barriers(turn)


@gluon.jit
def _load(work, todo, pipes, descs):
    done = 0
    while todo != 0:
        batch_head = _first_of(work, todo)
        batch, head = batch_head // work.heads, batch_head % work.heads
        for half in gl.static_range(2):
            fill(pipes.q, 2 * done + half, descs.q, batch, head, work.tile.row + half * ROWS)
        for step in range(work.steps):
            key = work.tile.start + step * descs.k.block_shape[2]
            fill(pipes.k, done * work.steps + step, descs.k, batch, head // work.group, key)
            fill(pipes.v, done * work.steps + step, descs.v, batch, head // work.group, key)
        if descs.old is not None:  # It arrives while the last tiles are computed.
            for half in gl.static_range(2):
                fill(
                    pipes.old, 2 * done + half, descs.old, batch, head, work.tile.row + half * ROWS
                )
        todo &= todo - 1
        done += 1


@gluon.jit
def _compute(
    work, todo, pipes, turn, results,
    HALF: gl.constexpr, V_HEAD_DIM: gl.constexpr, CARRY: gl.constexpr, KIND: gl.constexpr,
):  # fmt: skip
    PER_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(pipes.k.slots.shape[1]))
    rows = work.tile.row + HALF * ROWS + gl.arange(0, ROWS, PER_ROW)
    first, stop = load_spans(work.edges, rows)
    spans = (first - work.tile.start, stop - work.tile.start)
    failed = gl.zeros([ROWS], gl.int32, PER_ROW)
    if KIND == REDO:
        failed = results.failed.index(HALF).load(PER_ROW)

    done = 0
    while todo != 0:
        batch_head, live = _first_of(work, todo), rows < work.query_count
        lse_ptr = results.lse + batch_head.to(gl.int64) * work.query_count + rows
        old_lse = gl.full([ROWS], -INF, gl.float32, PER_ROW)
        if CARRY:
            old_lse = gl.load(lse_ptr, live, -INF)
        elif results.sinks is not None:
            old_lse = gl.maximum(old_lse, gl.load(results.sinks + batch_head % work.heads))

        acc, row_max, row_sum = attend(work, pipes, turn, spans, done, HALF, KIND == FROZEN)

        # Exactly one sweep stores each row, so a failed try never reaches the carried state.
        if KIND == FROZEN:
            mass = gl.convert_layout(gl.sum(gl.abs(acc), 1), PER_ROW, assert_trivial=True)
            safe = (row_sum < SAFE_SUM) & (mass < INF)  # False for NaN too.
            failed |= gl.where(live & ~safe, todo & -todo, 0)
            live &= safe
        elif KIND == REDO:
            live = (failed & todo & -todo) != 0

        new_factor, old_factor, lse = merge(row_max * (1 / LOG2E), row_sum, old_lse)
        gl.store(lse_ptr, lse, live)
        tokens = (batch_head // work.heads).to(gl.int64) * work.query_count + rows
        starts = results.out + (tokens * work.heads + batch_head % work.heads) * V_HEAD_DIM
        acc *= along_rows(new_factor, acc)
        if CARRY:
            if pipes.old is None:
                addresses, mask = row_addresses(acc, starts, live, V_HEAD_DIM)
                acc += gl.load(addresses, mask) * along_rows(old_factor, acc)
            else:
                old = take(pipes.old, 2 * done + HALF).load(acc.type.layout)
                acc += old * along_rows(old_factor, acc)
                release(pipes.old, 2 * done + HALF)
        store_rows(acc, starts, live, V_HEAD_DIM)
        todo &= todo - 1
        done += 1
    if KIND == FROZEN:
        results.failed.index(HALF).store(failed)
