"""The forward. One warp loads, and two warpgroups compute, each for 64 queries.

With even groups of heads, both have the same queries of two heads. A tile is then half as high,
and wastes half as much at a mask's edges. A program takes several heads in turn, so that one's
loads hide behind the end of the one before. `dealing.py` says how many.

In bf16 each row's maximum is frozen between its first and last keys, which takes all rescaling out
of most steps; bf16 has the exponent range for the larger weights. The frozen maximum is a real
score, so nothing underflows. A row that comes near overflow stores nothing, and the same program
sweeps again for it with a running maximum.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...planning.spans import Block
from ..device import INF, find_work, merge
from ..interface import Operands, Scoring
from ..launch import Launch, Ref, in_turn
from ..tables import Tables
from ..triton.scores import boosted
from .binding import bind, describe
from .config import MOST_V, configure
from .dealing import choose_bundle, deal
from .pipes import (
    fill,
    make_barriers,
    make_pipe,
    release,
    retire_barriers,
    retire_pipe,
    take,
)
from .scores import (
    Formula,
    fill_keys,
    formula_arguments,
    load_seed,
    make_mark_slots,
    query_marks,
)
from .softmax import SAFE_SUM, attend, frozen_steps
from .tiles import (
    COMPUTE_REGISTERS,
    LOADER_REGISTERS,
    LOG2E,
    ROWS,
    SHARED_VECTOR,
    accumulator,
    along_rows,
    laid_out,
    load_spans,
    log2,
    opaque_zero,
    row_addresses,
    store_rows,
)

# The kinds of sweep.
RUNNING, FROZEN, REDO = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


def forward(x: Operands, block: Block, scoring: Scoring, tables: Tables, carry: bool) -> Launch:
    """Registers hold MOST_V columns of the output. Those after them take a launch of their own."""
    firsts = range(0, x.v.shape[3], MOST_V)
    return in_turn(*(_bind(x, first, block, scoring, tables, carry) for first in firsts))


def _columns(x: Ref, first: int) -> Ref:
    shape = *x.shape[:3], min(MOST_V, x.shape[3] - first)
    return replace(x, shape=shape, offset=x.offset + first)


def _bind(
    x: Operands, first: int, block: Block, scoring: Scoring, tables: Tables, carry: bool
) -> Launch:
    pitch = x.v.shape[3]
    x = x._replace(v=_columns(x.v, first), out=_columns(x.out, first))
    (batch, query_count, heads, _), (_, key_count, kv_heads, _) = x.q.shape, x.k.shape
    config = configure("forward", x.q.shape[3], x.v.shape[3], scoring)
    keys, width, v_width, group = config.columns, config.width, config.v_width, heads // kv_heads
    # Dropout's marks of the keys are for one head.
    together = 2 if group % 2 == 0 and not scoring.dropout_p else 1
    queries, turns = config.rows // together, batch * heads // together
    bundle = choose_bundle(tables, block.spans, queries, carry, keys, turns)
    copies, sharing = -(-turns // bundle), group // (together * bundle)
    table, edges, tiles, side_by_side = deal(tables, block.spans, queries, carry, copies, sharing)
    # Wide heads and marks leave no shared memory for the old output, which is then read directly.
    room = not (max(width, v_width) > 128 or scoring.slopes or scoring.seed)
    return bind(
        _forward_kernel,
        tiles * copies,
        describe(x.q, ROWS.value, width),
        describe(x.k, keys, width),
        describe(x.v, keys, v_width),
        describe(x.out, ROWS.value, v_width) if carry and room else None,
        *(
            x.out,
            x.lse,
            x.lse if first + MOST_V >= pitch else None,
            None if carry else scoring.sinks,
        ),
        *formula_arguments(scoring, block, tables),
        *(table, edges, tiles, query_count, key_count, heads, group, together, turns),
        *(bundle, side_by_side),
        PITCH=pitch,
        CARRY=carry,
        FREEZE=x.q.dtype == torch.bfloat16 and not scoring.slopes,  # ALiBi's scores keep rising.
        CONFIG=config,
    )


class Inputs(NamedTuple):
    """A descriptor, or a pipe, for each tensor that is loaded. `old` is the carried output."""

    q: Any
    k: Any
    v: Any
    old: Any


class QueryTile(NamedTuple):
    tile: Any
    steps: Any  # For each head.
    first: Any
    heads: Any
    group: Any
    together: Any  # The heads of one turn.
    edges: Any
    formula: Any
    marks: Any


class Results(NamedTuple):
    out: Any
    pitch: Any  # From one head's vector in `out` to the next.
    old_lse: Any
    lse: Any  # None if a later launch needs the old one.
    sinks: Any
    failed: Any  # For each row, the turns in which the frozen sweep stored nothing.


@gluon.jit(do_not_specialize_on_alignment=["sinks"])
def _forward_kernel(
    q_desc, k_desc, v_desc, old_desc, out, old_lse, lse, sinks, f, scale_log2, inner, table, edges,
    tiles, query_count, key_count, heads, group, together, turns, bundle, side_by_side,
    PITCH: gl.constexpr, CARRY: gl.constexpr, FREEZE: gl.constexpr, CONFIG: gl.constexpr,
):  # fmt: skip
    tile, number = find_work(table, tiles, gl.num_programs(0) // tiles, side_by_side)
    steps = gl.maximum(gl.cdiv(tile.stop - tile.start, k_desc.block_shape[2]), 1)
    formula = Formula(f, scale_log2, inner, load_seed(f), query_count, key_count)
    marks = make_mark_slots(f, CONFIG, False)
    work = QueryTile(tile, steps, number * bundle, heads, group, together, edges, formula, marks)
    # A set of turns is a word, whose lowest bit stands for the program's first.
    todo = (1 << gl.minimum(bundle, turns - work.first)) - 1

    failed = gl.allocate_shared_memory(gl.int32, [2, ROWS], SHARED_VECTOR)
    descs = Inputs(q_desc, k_desc, v_desc, old_desc)
    results = Results(out, PITCH, old_lse, lse, sinks, failed)
    _sweep(work, todo, descs, results, CONFIG, CARRY, FROZEN if FREEZE else RUNNING)
    if FREEZE:
        FLAGS: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
        todo = gl.reduce(failed.index(0).load(FLAGS) | failed.index(1).load(FLAGS), 0, _union)
        if todo != 0:
            _sweep(work, todo, descs, results, CONFIG, CARRY, REDO)


@gluon.jit
def _union(a, b):
    return a | b


@gluon.jit
def _head_of(work, todo, HALF: gl.constexpr):
    """In the first turn that is left, counted through all batch rows."""
    bit = gl.inline_asm_elementwise("bfind.u32 $0, $1;", "=r,r", [todo & -todo], gl.int32, True, 1)
    return (work.first + bit) * work.together + HALF * (work.together - 1)


@gluon.jit
def _row_of(work, HALF: gl.constexpr):
    return work.tile.row + HALF * ROWS * (2 - work.together)


@gluon.jit
def _sweep(
    work, todo, descs, results, CONFIG: gl.constexpr, CARRY: gl.constexpr, KIND: gl.constexpr
):
    """One pass over the keys of some heads. The pipes of q and old have a slot for each half."""
    old = None if descs.old is None else make_pipe(descs.old, CONFIG.v_width, 1)
    k = make_pipe(descs.k, CONFIG.width, 2, CONFIG.stages)
    v = make_pipe(descs.v, CONFIG.v_width, 2, CONFIG.stages)
    pipes = Inputs(make_pipe(descs.q, CONFIG.width, 1), k, v, old)
    baton = make_barriers(2, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_compute, (work, todo, pipes, baton, results, CONFIG, gl.constexpr(0), CARRY, KIND)),
            (_compute, (work, todo, pipes, baton, results, CONFIG, gl.constexpr(1), CARRY, KIND)),
            (_load, (work, todo, pipes, descs)),
        ],
        [4, 1],
        [COMPUTE_REGISTERS, LOADER_REGISTERS],
    )
    for i in gl.static_range(3 if descs.old is None else 4):
        retire_pipe(pipes[i])
    retire_barriers(baton)


@gluon.jit
def _load(work, todo, pipes, descs):
    done = 0
    while todo != 0:
        batch_head = _head_of(work, todo, 0)
        batch, head = batch_head // work.heads, batch_head % work.heads
        _fill_halves(pipes.q, done, descs.q, work, batch, head)
        for step in range(work.steps):
            key = work.tile.start + step * descs.k.block_shape[2]
            now, kv_head = done * work.steps + step, head // work.group
            fill_keys(pipes.k, now, descs.k, work.formula, work.marks, batch, head, kv_head, key)
            fill(pipes.v, now, descs.v, batch, kv_head, key)
        if descs.old is not None:  # It arrives while the last tiles are computed.
            _fill_halves(pipes.old, done, descs.old, work, batch, head)
        todo &= todo - 1
        done += 1


@gluon.jit
def _fill_halves(pipe, done, desc, work, batch, head):
    for half in gl.static_range(2):
        own = head + half * (work.together - 1)
        fill(pipe, 2 * done + half, desc, batch, own, _row_of(work, half))


@gluon.jit
def _compute(
    work, todo, pipes, baton, results,
    CONFIG: gl.constexpr, HALF: gl.constexpr, CARRY: gl.constexpr, KIND: gl.constexpr,
):  # fmt: skip
    PER_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(CONFIG.columns))
    rows = _row_of(work, HALF) + gl.arange(0, ROWS, PER_ROW)
    first, stop = load_spans(work.edges, rows)
    spans = (first - work.tile.start, stop - work.tile.start)
    failed = gl.zeros([ROWS], gl.int32, PER_ROW)
    if KIND == REDO:
        failed = results.failed.index(HALF).load(PER_ROW)

    done, query_count = 0, work.formula.query_count
    while todo != 0:
        batch_head, live = _head_of(work, todo, HALF), rows < query_count
        places = batch_head.to(gl.int64) * query_count + rows
        old_lse = gl.full([ROWS], -INF, gl.float32, PER_ROW)
        if CARRY:
            old_lse = gl.load(results.old_lse + places, live, -INF)
        elif results.sinks is not None:
            old_lse = gl.maximum(old_lse, gl.load(results.sinks + batch_head % work.heads))

        own = query_marks(work.formula, batch_head // work.heads, batch_head % work.heads, rows)
        acc, row_max, row_sum = attend(
            work, pipes, baton, (spans, own), done, CONFIG, HALF, KIND == FROZEN
        )

        # Exactly one sweep stores each row, so a failed try never reaches the carried state.
        if KIND == FROZEN:
            lead, tail = frozen_steps(work, CONFIG)
            if lead < tail:
                mass = laid_out(gl.sum(gl.abs(acc), 1), row_sum)
                safe = (row_sum < SAFE_SUM) & (mass < INF)  # False for NaN too.
                failed |= gl.where(live & ~safe, todo & -todo, 0)
                live &= safe
        elif KIND == REDO:
            live = (failed & todo & -todo) != 0

        if CARRY or results.sinks is not None:
            new_factor, old_factor, lse = merge(row_max * (1 / LOG2E), row_sum, old_lse)
        else:  # The exponentials and the exact logarithm would delay a short tile by 2%.
            new_factor = 1 / gl.where(row_sum == 0, 1.0, row_sum)
            lse = (row_max + log2(row_sum)) * (1 / LOG2E)
        if results.lse is not None:
            gl.store(results.lse + places, lse, live)
        token = (batch_head // work.heads).to(gl.int64) * query_count + _row_of(work, HALF)
        out = results.out + (token * work.heads + batch_head % work.heads) * results.pitch
        pitch = (work.heads + opaque_zero(done)) * results.pitch
        acc *= along_rows(boosted(new_factor, work.formula.f), acc)
        if CARRY:
            if pipes.old is None:
                addresses, mask = row_addresses(acc, out, pitch, live, CONFIG.v_head_dim)
                acc += gl.load(addresses, mask) * along_rows(old_factor, acc)
            else:
                old = take(pipes.old, 2 * done + HALF)[0].load(acc.type.layout)
                acc += old * along_rows(old_factor, acc)
                fence_async_shared()  # Or TMA could overtake the loads.
                release(pipes.old, 2 * done + HALF)
        store_rows(acc, out, pitch, live, CONFIG.v_head_dim, CONFIG)
        todo &= todo - 1
        done += 1
    if KIND == FROZEN:
        results.failed.index(HALF).store(failed)
