"""The backward, as one kernel for dQ and one for dK and dV.

dQ goes slot by slot, like the forward. For dK and dV a program owns a tile of a chunk's keys, and
walks a stretch of the chunk's readers.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....planning.chunks import Pieces
from ...interface import Saved
from ...portable.backward import row_statistics
from ...portable.scores import Place
from ...portable.tiles import dot, load_tile, result_tile, view, zeros
from ..interface import Readers
from . import work as W
from .forward import COUNTS
from .work import configure, cut, grid, inside_piece, load_job, load_queries

STRETCH = 2048


def backward(
    saved: Saved,
    k: Tensor,
    v: Tensor,
    pieces: Pieces,
    readers: Readers,
    scale: float,
    deterministic: bool,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    inputs = *map(view, (saved.q, k, v, saved.dout)), saved.lse, saved.delta, scale
    entries, group = readers.queries.shape[2], dq.shape[2] // k.shape[2]
    counts = entries, *dq.shape[:3]

    config, options = configure("dq", saved.q, v)
    work = cut(pieces, readers, config.rows, by_slot=True)
    for slot in range(readers.slots):
        _dq_kernel[grid(work)](
            *inputs,
            dq,
            *work,
            slot,
            work.lines.shape[1],
            *counts,
            GROUP=group,
            EARLY=W.EARLY,
            **options,
        )

    config, options = configure("dkdv", saved.q, v)
    # Several stretches add to the same keys, in an order that varies.
    work = cut(pieces, readers, entries if deterministic else STRETCH, by_slot=False)
    key_tiles = triton.cdiv(pieces.longest, config.rows)
    _dkdv_kernel[grid(work, key_tiles)](
        *inputs, dk, dv, *work, key_tiles, k.shape[1], *counts, GROUP=group, **options
    )


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["queries"])
def _dq_kernel(
    q_view,
    k_view,
    v_view,
    dout_view,
    lse_ptr,
    delta_ptr,
    scale,
    dq_ptr,
    lines,
    counts,
    queries,
    table,
    capacity,
    entries,
    batches,
    tokens,
    heads,
    GROUP: tl.constexpr,
    EARLY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    V_SIZE: tl.constexpr,
):
    lines += table.to(tl.int64) * capacity * 5
    for number in tl.range(
        tl.program_id(0), tl.load(counts + table), tl.num_programs(0), disable_licm=True
    ):
        job = load_job(lines, number, queries, entries, batches)
        token, head = load_queries(job, job.start, tokens, ROWS, GROUP)
        q = load_tile(q_view, job.batch, head, token, tokens, SIZE)
        dout = load_tile(dout_view, job.batch, head, token, tokens, V_SIZE)
        at = Place(job.batch, head[:, None], heads, token[:, None], tokens, 0, 0)
        lse, delta = row_statistics(lse_ptr, delta_ptr, at)

        dq = zeros(ROWS, SIZE)
        if EARLY == 1:
            at0, live0 = result_tile(dq_ptr, job.batch, head[:, None], token, tokens, heads, SIZE)
            dq = tl.load(at0, live0, 0.0)
        for start in range(job.key_start, job.key_stop, COLUMNS):
            keys = start + tl.arange(0, COLUMNS)
            k = load_tile(k_view, job.batch, job.kv_head, keys, job.key_stop, SIZE)
            v = load_tile(v_view, job.batch, job.kv_head, keys, job.key_stop, V_SIZE)
            scores = inside_piece(dot(q, tl.trans(k)) * scale, job, start, COLUMNS)
            dq = dot(tl.exp(scores - lse) * (dot(dout, tl.trans(v)) - delta), k, dq)

        dq_at, live = result_tile(dq_ptr, job.batch, head[:, None], token, tokens, heads, SIZE)
        if EARLY == 2:
            tl.atomic_add(dq_at, dq, live, sem="relaxed")
        else:
            if not EARLY:
                dq += tl.load(dq_at, live)
            tl.store(dq_at, dq, live)


@triton.jit(do_not_specialize=[*COUNTS, "key_count"], do_not_specialize_on_alignment=["queries"])
def _dkdv_kernel(
    q_view,
    k_view,
    v_view,
    dout_view,
    lse_ptr,
    delta_ptr,
    scale,
    dk_ptr,
    dv_ptr,
    lines,
    counts,
    queries,
    key_tiles,
    key_count,
    entries,
    batches,
    tokens,
    heads,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    V_SIZE: tl.constexpr,
):
    """Works on transposed tiles. Neighbouring programs share a job, and so its queries in L2."""
    for number in tl.range(
        tl.program_id(0), tl.load(counts) * key_tiles, tl.num_programs(0), disable_licm=True
    ):
        job = load_job(lines, number // key_tiles, queries, entries, batches)
        first = job.key_start + number % key_tiles * ROWS
        keys = first + tl.arange(0, ROWS)
        k = load_tile(k_view, job.batch, job.kv_head, keys, job.key_stop, SIZE)
        v = load_tile(v_view, job.batch, job.kv_head, keys, job.key_stop, V_SIZE)

        dk, dv = zeros(ROWS, SIZE), zeros(ROWS, V_SIZE)
        for start in range(job.start, tl.where(first < job.key_stop, job.stop, 0), COLUMNS):
            token, head = load_queries(job, start, tokens, COLUMNS, GROUP)
            q = load_tile(q_view, job.batch, head, token, tokens, SIZE)
            dout = load_tile(dout_view, job.batch, head, token, tokens, V_SIZE)
            at = Place(job.batch, head[None, :], heads, token[None, :], tokens, 0, 0)
            lse, delta = row_statistics(lse_ptr, delta_ptr, at)
            # Rows past the piece's end need no mask: they are not stored.
            weights = tl.exp(dot(k, tl.trans(q)) * scale - lse)
            dscores = weights * (dot(v, tl.trans(dout)) - delta)
            dv = dot(weights, dout, dv)
            dk = dot(dscores, q, dk)

        _add_rows(dk_ptr, dk * scale, job, keys, key_count, heads // GROUP, SIZE)
        _add_rows(dv_ptr, dv, job, keys, key_count, heads // GROUP, V_SIZE)


@triton.jit
def _add_rows(pointer, tile, job, keys, key_count, kv_heads, SIZE: tl.constexpr):
    at, live = result_tile(pointer, job.batch, job.kv_head, keys, key_count, kv_heads, SIZE)
    tl.atomic_add(at, tile, live & (keys < job.key_stop)[:, None], sem="relaxed")
