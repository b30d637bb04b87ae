"""The backward, as one kernel for dQ and one for dK and dV.

dQ goes slot by slot, like the forward. For dK and dV a program owns a tile of a chunk's keys, and
walks a stretch of the chunk's readers.
"""

import triton
import triton.language as tl

from ...interface import Operands
from ...triton.tiles import dot, load_tile, result_tile, view, zeros
from ..interface import Task
from .work import COUNTS, configure, cut, grid, inside_piece, load_queries, load_stretch

_STRETCH = 4096


def backward(saved: Operands, task: Task) -> None:
    k, v, dq, dk, dv = saved.k, saved.v, saved.dq, saved.dk, saved.dv
    (batch, tokens, heads, _), listed = dq.shape, task.readers.queries
    views, group = [view(x) for x in (saved.q, k, v, saved.dout)], heads // k.shape[2]
    counts = listed.shape[2], batch, tokens, heads
    # lse and delta in the lists' order. The first kernel gathers them anyway, and leaves them for
    # the second, which would take half as long again to gather them for each tile of keys.
    statistics = [saved.lse.new_empty(listed.shape) for _ in range(2)]

    config, options = configure("dq", saved.q, v)
    work = cut(task, config.rows, by_slot=True)
    inputs = *views, *statistics, task.scale, saved.lse, saved.delta, dq, *work
    for slot in range(task.readers.slots):
        _dq_kernel[grid(work)](*inputs, slot, work.lines.shape[1], *counts, group, **options)

    config, options = configure("dkdv", saved.q, v)
    # Several stretches add to the same keys, in an order that varies.
    work = cut(task, listed.shape[2] if task.deterministic else _STRETCH, by_slot=False)
    inputs = *views, *statistics, task.scale, dk, dv, *work
    key_tiles = triton.cdiv(task.pieces.longest, config.rows)
    _dkdv_kernel[grid(work, key_tiles)](*inputs, key_tiles, k.shape[1], *counts, group, **options)


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["queries"])
def _dq_kernel(
    q_view, k_view, v_view, dout_view, listed_lse, listed_delta, scale, lse_ptr, delta_ptr, dq_ptr,
    lines, counts, queries, table, capacity, entries, batches, tokens, heads,
    GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HEAD_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
):  # fmt: skip
    lines += table.to(tl.int64) * capacity * 5
    for number in tl.range(
        tl.program_id(0), tl.load(counts + table), tl.num_programs(0), disable_licm=True
    ):
        stretch = load_stretch(lines, number, entries, batches)
        token, head = load_queries(queries, stretch, stretch.start, tokens, ROWS, GROUP)
        q = load_tile(q_view, stretch.batch, head, token, tokens, HEAD_DIM)
        dout = load_tile(dout_view, stretch.batch, head, token, tokens, V_HEAD_DIM)
        row = (stretch.batch * heads + head).to(tl.int64) * tokens + token
        lse, delta = _pair(lse_ptr, delta_ptr, row, token < tokens)
        entry = stretch.base + stretch.start + tl.arange(0, ROWS)
        tl.store(listed_lse + entry, lse, token < tokens)
        tl.store(listed_delta + entry, delta, token < tokens)

        at, live = result_tile(dq_ptr, stretch.batch, head[:, None], token, tokens, heads, HEAD_DIM)
        dq = tl.load(at, live, 0.0)
        for start in range(stretch.key_start, stretch.key_stop, COLUMNS):
            keys = start + tl.arange(0, COLUMNS)
            k = load_tile(k_view, stretch.batch, stretch.kv_head, keys, stretch.key_stop, HEAD_DIM)
            v = load_tile(
                v_view, stretch.batch, stretch.kv_head, keys, stretch.key_stop, V_HEAD_DIM
            )
            scores = inside_piece(dot(q, tl.trans(k)) * scale, stretch, start, COLUMNS)
            weights = tl.exp(scores - lse[:, None])
            dq = dot(weights * (dot(dout, tl.trans(v)) - delta[:, None]), k, dq)
        tl.store(at, dq, live)


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["queries"])
def _dkdv_kernel(
    q_view, k_view, v_view, dout_view, listed_lse, listed_delta, scale, dk_ptr, dv_ptr, lines,
    counts, queries, key_tiles, key_count, entries, batches, tokens, heads,
    GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HEAD_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """Works on transposed tiles. Neighbouring programs share a stretch's queries in L2."""
    for number in tl.range(
        tl.program_id(0), tl.load(counts) * key_tiles, tl.num_programs(0), disable_licm=True
    ):
        stretch = load_stretch(lines, number // key_tiles, entries, batches)
        first = stretch.key_start + number % key_tiles * ROWS
        keys = first + tl.arange(0, ROWS)
        k = load_tile(k_view, stretch.batch, stretch.kv_head, keys, stretch.key_stop, HEAD_DIM)
        v = load_tile(v_view, stretch.batch, stretch.kv_head, keys, stretch.key_stop, V_HEAD_DIM)

        dk, dv = zeros(ROWS, HEAD_DIM), zeros(ROWS, V_HEAD_DIM)
        for start in range(
            stretch.start, tl.where(first < stretch.key_stop, stretch.stop, 0), COLUMNS
        ):
            token, head = load_queries(queries, stretch, start, tokens, COLUMNS, GROUP)
            q = load_tile(q_view, stretch.batch, head, token, tokens, HEAD_DIM)
            dout = load_tile(dout_view, stretch.batch, head, token, tokens, V_HEAD_DIM)
            entry = start + tl.arange(0, COLUMNS)
            lse, delta = _pair(listed_lse, listed_delta, stretch.base + entry, entry < stretch.stop)
            # No mask: queries past the end are zeros, and keys past the end are not stored.
            weights = tl.exp(dot(k, tl.trans(q)) * scale - lse[None, :])
            dscores = weights * (dot(v, tl.trans(dout)) - delta[None, :])
            dv = dot(weights, dout, dv)
            dk = dot(dscores, q, dk)

        _add_rows(dk_ptr, dk * scale, stretch, keys, key_count, heads // GROUP, HEAD_DIM)
        _add_rows(dv_ptr, dv, stretch, keys, key_count, heads // GROUP, V_HEAD_DIM)


@triton.jit
def _pair(lse_ptr, delta_ptr, at, live):
    return tl.load(lse_ptr + at, live, 0.0), tl.load(delta_ptr + at, live, 0.0)


@triton.jit
def _add_rows(pointer, tile, stretch, keys, key_count, kv_heads, HEAD_DIM: tl.constexpr):
    at, live = result_tile(
        pointer, stretch.batch, stretch.kv_head, keys, key_count, kv_heads, HEAD_DIM
    )
    tl.atomic_add(at, tile, live & (keys < stretch.key_stop)[:, None], sem="relaxed")
