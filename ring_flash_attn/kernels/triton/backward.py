"""The backward, as one kernel for dQ and one for dK and dV.

That computes the weights twice, but every result has one owner: no atomics, and the same bits on
every run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...planning.spans import Block
from ..device import INF, find_work
from ..interface import Saved, Scoring
from ..launch import key_gradients
from ..upload import tiling, work_table
from .scores import Place, boosted, dropped, features, load_spans, masked, per_query, scores_of
from .tiles import configure, dot, key_kernels, load_tile, result_tile, view, zeros

_DELTA_ROWS = 32
_COUNTS = ["tiles", "query_count", "key_count", "heads", "group", "owners"]


def delta(out: Tensor, dout: Tensor) -> Tensor:
    batch, queries, heads, head_dim = out.shape
    result = out.new_empty((batch, heads, queries), dtype=torch.float32)
    if result.numel():
        tiles = triton.cdiv(queries, _DELTA_ROWS)
        _delta_kernel[(tiles * batch * heads,)](
            view(out), view(dout), result, tiles, queries, heads, _DELTA_ROWS, head_dim
        )
    return result


def backward(
    saved: Saved,
    k: Tensor,
    v: Tensor,
    block: Block,
    scoring: Scoring,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> None:
    q, device = saved.q, saved.q.device
    (batch, queries, heads, _), group = q.shape, q.shape[2] // k.shape[2]
    views = map(view, (q, k, v, saved.dout))
    inputs = *views, saved.lse, saved.delta, features(scoring, block, device)
    counts = queries, k.shape[1], heads, group

    config, options = configure("dq", q, v)
    table, edges, tiles = work_table(block.spans, config.rows, device, skip_idle=True)
    _dq_kernel[(tiles * batch * heads,)](*inputs, dq, table, edges, tiles, *counts, **options)

    spans, kernels = block.spans.transposed, key_kernels(q, v)
    busy = tiling(spans, configure(kernels[0], q, v)[0].rows).busy
    with key_gradients(dk, dv, group, busy) as (dk, dv):
        owners = dk.shape[2]
        for kernel in kernels:
            config, options = configure(kernel, q, v)
            table, edges, tiles = work_table(spans, config.rows, device, skip_idle=False)
            results = dk if "dk" in kernel else None, dv if "dv" in kernel else None
            _dkdv_kernel[(tiles * batch * owners,)](
                *inputs, *results, table, edges, tiles, *counts, owners, **options
            )


@triton.jit(do_not_specialize=_COUNTS)
def _delta_kernel(
    out_view,
    dout_view,
    result,
    tiles,
    query_count,
    heads,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    head, rest = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, rows = rest // tiles, rest % tiles * ROWS + tl.arange(0, ROWS)
    out = load_tile(out_view, batch, head, rows, query_count, HEAD_DIM).to(tl.float32)
    dout = load_tile(dout_view, batch, head, rows, query_count, HEAD_DIM).to(tl.float32)
    result += (batch * heads + head).to(tl.int64) * query_count
    tl.store(result + rows, tl.sum(out * dout, 1), rows < query_count)


@triton.jit
def _row_statistics(lse_ptr, delta_ptr, at):
    """An lse of +inf gives weights of 0 to rows past the end, and to those that see nothing."""
    lse = per_query(lse_ptr, at, INF)
    return tl.where(lse == -INF, INF, lse), per_query(delta_ptr, at, 0.0)


@triton.jit(do_not_specialize=_COUNTS)
def _dq_kernel(
    q_view,
    k_view,
    v_view,
    dout_view,
    lse_ptr,
    delta_ptr,
    f,
    dq_ptr,
    table,
    edges,
    tiles,
    query_count,
    key_count,
    heads,
    group,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
):
    tile, batch_head = find_work(table, tiles, tl.num_programs(0) // tiles, group)
    batch, head = batch_head // heads, batch_head % heads
    rows = tile.row + tl.arange(0, ROWS)
    first, stop = load_spans(edges, rows)
    q = load_tile(q_view, batch, head, rows, query_count, HEAD_DIM)
    dout = load_tile(dout_view, batch, head, rows, query_count, V_HEAD_DIM)
    own = Place(batch, head, heads, rows[:, None], query_count, tile.start, key_count)
    lse, delta = _row_statistics(lse_ptr, delta_ptr, own)

    dq = zeros(ROWS, HEAD_DIM)
    for start in range(tile.start, tile.stop, COLUMNS):
        keys = start + tl.arange(0, COLUMNS)
        at = Place(batch, head, heads, rows[:, None], query_count, keys[None, :], key_count)
        k = load_tile(k_view, batch, head // group, keys, tile.stop, HEAD_DIM)
        v = load_tile(v_view, batch, head // group, keys, tile.stop, V_HEAD_DIM)
        scores, slope = scores_of(dot(q, tl.trans(k)), f, at)
        weights = tl.exp(masked(scores, tile, start, COLUMNS, at.keys, first, stop) - lse)
        dweights = boosted(dropped(dot(dout, tl.trans(v)), f, at), f)
        dscores = weights * (dweights - delta) * slope
        dq = dot(dscores, k, dq)

    dq_ptr, live = result_tile(dq_ptr, batch, head, rows, query_count, heads, HEAD_DIM)
    tl.store(dq_ptr, tl.load(dq_ptr, live) + dq, live)


@triton.jit(do_not_specialize=_COUNTS)
def _dkdv_kernel(
    q_view,
    k_view,
    v_view,
    dout_view,
    lse_ptr,
    delta_ptr,
    f,
    dk_ptr,
    dv_ptr,
    table,
    edges,
    tiles,
    query_count,
    key_count,
    heads,
    group,
    owners,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
):
    """Works on transposed tiles: its rows are keys, and its columns queries.

    A result that is None is compiled out, with the products that only it needs.
    """
    tile, batch_head = find_work(table, tiles, tl.num_programs(0) // tiles, 8)
    batch, owner, share = batch_head // owners, batch_head % owners, heads // owners
    rows = tile.row + tl.arange(0, ROWS)
    first, stop = load_spans(edges, rows)
    k = load_tile(k_view, batch, owner * share // group, rows, key_count, HEAD_DIM)
    v = load_tile(v_view, batch, owner * share // group, rows, key_count, V_HEAD_DIM)

    dk, dv = zeros(ROWS, HEAD_DIM), zeros(ROWS, V_HEAD_DIM)
    for head in range(owner * share, (owner + 1) * share):
        for start in range(tile.start, tile.stop, COLUMNS):
            queries = start + tl.arange(0, COLUMNS)
            at = Place(batch, head, heads, queries[None, :], query_count, rows[:, None], key_count)
            q = load_tile(q_view, batch, at.head, queries, tile.stop, HEAD_DIM)
            dout = load_tile(dout_view, batch, at.head, queries, tile.stop, V_HEAD_DIM)
            lse, delta = _row_statistics(lse_ptr, delta_ptr, at)
            scores, slope = scores_of(dot(k, tl.trans(q)), f, at)
            weights = tl.exp(masked(scores, tile, start, COLUMNS, at.queries, first, stop) - lse)
            dweights = boosted(dropped(dot(v, tl.trans(dout)), f, at), f)
            dscores = weights * (dweights - delta) * slope
            dv = dot(dropped(weights, f, at), dout, dv)
            dk = dot(dscores, q, dk)

    if dk_ptr is not None:
        dk_tile, dk_live = result_tile(dk_ptr, batch, owner, rows, key_count, owners, HEAD_DIM)
        tl.store(dk_tile, dk * f.scale, dk_live)
    if dv_ptr is not None:
        dv_tile, dv_live = result_tile(dv_ptr, batch, owner, rows, key_count, owners, V_HEAD_DIM)
        tl.store(dv_tile, boosted(dv, f), dv_live)
