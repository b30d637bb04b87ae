"""The forward: a stretch gathers a tile of queries that chose one chunk, and merges it into them.

A launch takes one slot, in which no query appears twice. So results are merged in place, and no
memory is needed for each choice's own.
"""

import triton
import triton.language as tl

from ...device import INF, NO_MAX, merge, softmax_step
from ...interface import Operands
from ...triton.tiles import dot, load_tile, result_tile, view
from ..interface import Task
from .work import COUNTS, configure, cut, grid, inside_piece, load_queries, load_stretch


def forward(x: Operands, task: Task) -> None:
    q, k, v, out, lse = x[:5]
    config, options = configure("forward", q, v)
    work, group = cut(task, config.rows, by_slot=True), q.shape[2] // k.shape[2]
    inputs = *map(view, (q, k, v)), out, lse, task.scale, *work
    counts = work.lines.shape[1], work.queries.shape[2], *q.shape[:3]
    for slot in range(task.readers.slots):
        _forward_kernel[grid(work)](*inputs, slot, *counts, group, **options)


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["queries"])
def _forward_kernel(
    q_view, k_view, v_view, out_ptr, lse_ptr, scale, lines, counts, queries, table, capacity,
    entries, batches, tokens, heads,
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
        lse_at = lse_ptr + (stretch.batch * heads + head).to(tl.int64) * tokens + token
        old_lse = tl.load(lse_at, token < tokens, -INF)

        # The running softmax resumes from the results so far. Their loads then wait beside q's.
        at, live = result_tile(
            out_ptr, stretch.batch, head[:, None], token, tokens, heads, V_HEAD_DIM
        )
        row_max = tl.maximum(old_lse.to(tl.float32), NO_MAX)
        row_sum = tl.exp((old_lse - row_max).to(tl.float32))
        acc = tl.load(at, live, 0.0) * row_sum[:, None]
        for start in range(stretch.key_start, stretch.key_stop, COLUMNS):
            keys = start + tl.arange(0, COLUMNS)
            k = load_tile(k_view, stretch.batch, stretch.kv_head, keys, stretch.key_stop, HEAD_DIM)
            v = load_tile(
                v_view, stretch.batch, stretch.kv_head, keys, stretch.key_stop, V_HEAD_DIM
            )
            scores = inside_piece(dot(q, tl.trans(k)) * scale, stretch, start, COLUMNS)
            row_max, decay, weights = softmax_step(scores, row_max)
            row_sum = row_sum * decay + tl.sum(weights, 1)
            acc = dot(weights, v, acc * decay[:, None])

        factor, _, lse = merge(row_max, row_sum, tl.full([ROWS], -INF, old_lse.dtype))
        tl.store(at, acc * factor[:, None], live)
        tl.store(lse_at, lse, token < tokens)
