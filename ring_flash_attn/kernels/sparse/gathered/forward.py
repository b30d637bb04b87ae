"""The forward: a job gathers a tile of queries that chose one chunk, and merges it into them.

A launch takes one slot, in which no query appears twice. So results are merged in place, and no
memory is needed for each choice's own.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....planning.chunks import Pieces
from ...device import INF, NO_MAX, merge
from ...portable.tiles import dot, load_tile, result_tile, view, zeros
from ..interface import Readers
from . import work as W
from .work import configure, cut, grid, inside_piece, load_job, load_queries

COUNTS = ["table", "capacity", "entries", "batches", "tokens", "heads", "key_tiles"]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pieces: Pieces,
    readers: Readers,
    scale: float,
    out: Tensor,
    lse: Tensor,
) -> None:
    config, options = configure("forward", q, v)
    work, group = cut(pieces, readers, config.rows, by_slot=True), q.shape[2] // k.shape[2]
    inputs = *map(view, (q, k, v)), out, lse, scale, *work
    counts = work.lines.shape[1], work.queries.shape[2], *q.shape[:3]
    for slot in range(readers.slots):
        _forward_kernel[grid(work)](*inputs, slot, *counts, GROUP=group, EARLY=W.EARLY, **options)


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["queries"])
def _forward_kernel(
    q_view,
    k_view,
    v_view,
    out_ptr,
    lse_ptr,
    scale,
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
        lse_at = lse_ptr + (job.batch * heads + head).to(tl.int64) * tokens + token
        old_lse = tl.load(lse_at, token < tokens, -INF)

        top = tl.full([ROWS], NO_MAX, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        acc = zeros(ROWS, V_SIZE)
        if EARLY:
            at0, live0 = result_tile(
                out_ptr, job.batch, head[:, None], token, tokens, heads, V_SIZE
            )
            top = tl.maximum(top, old_lse.to(tl.float32))
            total = tl.exp((old_lse - top).to(tl.float32))
            acc = tl.load(at0, live0, 0.0) * total[:, None]
            old_lse = tl.full([ROWS], -INF, old_lse.dtype)
        for start in range(job.key_start, job.key_stop, COLUMNS):
            keys = start + tl.arange(0, COLUMNS)
            k = load_tile(k_view, job.batch, job.kv_head, keys, job.key_stop, SIZE)
            v = load_tile(v_view, job.batch, job.kv_head, keys, job.key_stop, V_SIZE)
            scores = inside_piece(dot(q, tl.trans(k)) * scale, job, start, COLUMNS)
            new_top = tl.maximum(top, tl.max(scores, 1))
            decay, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
            top, total = new_top, total * decay + tl.sum(weights, 1)
            acc = dot(weights, v, acc * decay[:, None])

        new_factor, old_factor, lse = merge(top, total, old_lse)
        out_at, live = result_tile(out_ptr, job.batch, head[:, None], token, tokens, heads, V_SIZE)
        acc *= new_factor[:, None]
        if not EARLY:
            acc += tl.load(out_at, live) * old_factor[:, None]
        tl.store(out_at, acc, live)
        tl.store(lse_at, lse, token < tokens)
