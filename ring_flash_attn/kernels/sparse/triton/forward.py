"""The forward: a job gathers a tile of queries that chose one chunk, and merges it into them.

A launch takes one slot, in which no query appears twice. So results are merged in place, and no
memory is needed for each choice's own.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...device import INF, NO_MAX, merge
from ...triton.tiles import dot, load_tile, result_tile, view
from ..interface import Task
from .work import COUNTS, configure, cut, grid, inside_piece, load_job, load_queries


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task, out: Tensor, lse: Tensor) -> None:
    config, options = configure("forward", q, v)
    work, group = cut(task, config.rows, by_slot=True), q.shape[2] // k.shape[2]
    inputs = *map(view, (q, k, v)), out, lse, task.scale, *work
    counts = work.lines.shape[1], work.queries.shape[2], *q.shape[:3]
    for slot in range(task.readers.slots):
        _forward_kernel[grid(work)](*inputs, slot, *counts, group, **options)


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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
):
    lines += table.to(tl.int64) * capacity * 5
    for number in tl.range(
        tl.program_id(0), tl.load(counts + table), tl.num_programs(0), disable_licm=True
    ):
        job = load_job(lines, number, entries, batches)
        token, head = load_queries(queries, job, job.start, tokens, ROWS, GROUP)
        q = load_tile(q_view, job.batch, head, token, tokens, HEAD_DIM)
        lse_at = lse_ptr + (job.batch * heads + head).to(tl.int64) * tokens + token
        old_lse = tl.load(lse_at, token < tokens, -INF)

        # The running softmax resumes from the results so far. Their loads then wait beside q's.
        at, live = result_tile(out_ptr, job.batch, head[:, None], token, tokens, heads, V_HEAD_DIM)
        row_max = tl.maximum(old_lse.to(tl.float32), NO_MAX)
        row_sum = tl.exp((old_lse - row_max).to(tl.float32))
        acc = tl.load(at, live, 0.0) * row_sum[:, None]
        for start in range(job.key_start, job.key_stop, COLUMNS):
            keys = start + tl.arange(0, COLUMNS)
            k = load_tile(k_view, job.batch, job.kv_head, keys, job.key_stop, HEAD_DIM)
            v = load_tile(v_view, job.batch, job.kv_head, keys, job.key_stop, V_HEAD_DIM)
            scores = inside_piece(dot(q, tl.trans(k)) * scale, job, start, COLUMNS)
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            decay, weights = tl.exp(row_max - new_max), tl.exp(scores - new_max[:, None])
            row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
            acc = dot(weights, v, acc * decay[:, None])

        factor, _, lse = merge(row_max, row_sum, tl.full([ROWS], -INF, old_lse.dtype))
        tl.store(at, acc * factor[:, None], live)
        tl.store(lse_at, lse, token < tokens)
