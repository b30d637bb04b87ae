"""The backward, as one kernel for dQ and one for dK and dV.

That computes the weights twice, but every result has one owner: no atomics, and the same bits on
every run. Heads above 256 go to `stored.py` instead.
"""

import triton
import triton.language as tl

from ...planning.spans import Block
from ..device import find_work
from ..interface import Operands, Scoring
from ..launch import Launch, in_turn
from ..tables import Tables
from . import stored
from .binding import bind
from .owners import with_owners
from .scores import Place, boosted, dropped, features, load_spans, masked, row_statistics, scores_of
from .tiles import configure, dot, key_kernels, load_tile, result_tile, view, zeros

_DELTA_ROWS = tl.constexpr(32)


def delta(x: Operands) -> Launch:
    batch, queries, heads, v_head_dim = x.out.shape
    tiles, head_dim = triton.cdiv(queries, _DELTA_ROWS.value), x.dq and x.dq.shape[3]
    given = view(x.out), view(x.dout), x.dlse, x.delta, x.dq, tiles, queries, heads
    return bind(_delta_kernel, tiles * batch * heads, *given, DIM=head_dim, V_DIM=v_head_dim)


def backward(x: Operands, block: Block, scoring: Scoring, tables: Tables) -> Launch:
    if stored.is_needed(x):
        return stored.backward(x, block, scoring, tables)
    (batch, queries, heads, _), (_, keys, kv_heads, _), device = x.q.shape, x.k.shape, tables.device
    inputs = *map(view, (x.q, x.k, x.v, x.dout)), x.lse, x.delta, features(scoring, block, tables)
    counts = queries, keys, heads, heads // kv_heads
    config, options = configure("dq", x.q, x.v, device)
    work = tables.work(block.spans, config.rows, skip_idle=True)
    dq = bind(_dq_kernel, work[2] * batch * heads, *inputs, x.dq, *work, *counts, **options)

    spans = block.spans.transposed
    kernels = {name: configure(name, x.q, x.v, device) for name in key_kernels(x.q, x.v, device)}

    def key_gradients(x: Operands) -> Launch:
        owners, launches = x.dk.shape[2], []
        for name, (config, options) in kernels.items():
            work = tables.work(spans, config.rows, skip_idle=False)
            given = *inputs, x.dk if "dk" in name else None, x.dv if "dv" in name else None, *work
            programs = work[2] * batch * owners
            launches.append(bind(_dkdv_kernel, programs, *given, *counts, owners, **options))
        return in_turn(*launches)

    tiles = tables.tiling(spans, next(iter(kernels.values()))[0].rows)
    return in_turn(dq, with_owners(x, tiles, device, key_gradients))


@triton.jit
def _delta_kernel(
    out_view, dout_view, dlse, result, dq, tiles, queries, heads,
    DIM: tl.constexpr, V_DIM: tl.constexpr,
):  # fmt: skip
    head, rest = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, rows = rest // tiles, rest % tiles * _DELTA_ROWS + tl.arange(0, _DELTA_ROWS)
    out = load_tile(out_view, batch, head, rows, queries, V_DIM).to(tl.float32)
    dout = load_tile(dout_view, batch, head, rows, queries, V_DIM).to(tl.float32)
    at, delta = (batch * heads + head).to(tl.int64) * queries + rows, tl.sum(out * dout, 1)
    if dlse is not None:
        delta -= tl.load(dlse + at, rows < queries)
    tl.store(result + at, delta, rows < queries)
    if dq is not None:
        tile, live = result_tile(dq, batch, head, rows, queries, heads, DIM)
        tl.store(tile, zeros(_DELTA_ROWS, DIM), live)


@triton.jit
def _dq_kernel(
    q_view, k_view, v_view, dout_view, lse_ptr, delta_ptr, f, dq_ptr, table, edges, tiles,
    query_count, key_count, heads, group,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
):  # fmt: skip
    tile, batch_head = find_work(table, tiles, tl.num_programs(0) // tiles, group)
    batch, head = batch_head // heads, batch_head % heads
    rows = tile.row + tl.arange(0, ROWS)
    first, stop = load_spans(edges, rows)
    q = load_tile(q_view, batch, head, rows, query_count, HEAD_DIM)
    dout = load_tile(dout_view, batch, head, rows, query_count, V_HEAD_DIM)
    own = Place(batch, head, heads, rows[:, None], query_count, tile.start, key_count)
    lse, delta = row_statistics(lse_ptr, delta_ptr, own)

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


@triton.jit
def _dkdv_kernel(
    q_view, k_view, v_view, dout_view, lse_ptr, delta_ptr, f, dk_ptr, dv_ptr, table, edges, tiles,
    query_count, key_count, heads, group, owners,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, HEAD_DIM: tl.constexpr, V_HEAD_DIM: tl.constexpr,
):  # fmt: skip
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
            lse, delta = row_statistics(lse_ptr, delta_ptr, at)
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
