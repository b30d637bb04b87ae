"""What `narrow.py` and `wide.py` both do with 64 keys: find their weights, and store results."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..triton.scores import boosted
from .scores import (
    capped,
    column_marks,
    key_marks,
    per_column,
    row_marks,
    times_derivative,
    weights,
)
from .tiles import load_spans, masked, opaque_zero, store_rows


@gluon.jit
def weigh(s, work, tile, shared, keys, places, at):
    """P transposed, and the factor of dP in dS: P times the cap's derivative."""
    formula = work.formula
    step, batch, head, query = at
    s = capped(s, formula)
    if (query < tile.clear_start) | (query > tile.clear_stop - s.shape[1]):
        first, stop = load_spans(work.edges, keys + opaque_zero(step))
        s = masked(s, first - query, stop - query)
    # As in `softmax._step`, a branch keeps the wait for dP behind the exponentials. With a cap it
    # would spill, and is compiled out.
    p = s
    if tile.row >= 0 if formula.inner is None else True:
        own = row_marks(key_marks(formula, batch, head, places), s)
        shift = per_column(shared.shift, step, s)
        p = weights(s, formula, column_marks(shared.marks, step, s), own, shift)
    return p, times_derivative(p, s, formula)


@gluon.jit
def store_dk(sums, work, results, keys, CONFIG: gl.constexpr):
    starts, live = _rows_in(results.dk, work, results, keys, CONFIG.head_dim)
    WIDTH: gl.constexpr = sums[0].shape[1]
    for n in gl.static_range(len(sums)):
        dk = sums[n] * work.formula.f.scale
        store_rows(dk, starts + n * WIDTH, live, CONFIG.head_dim - n * WIDTH, CONFIG)


@gluon.jit
def store_dv(dv, work, results, keys, CONFIG: gl.constexpr):
    starts, live = _rows_in(results.dv, work, results, keys, CONFIG.v_head_dim)
    store_rows(boosted(dv, work.formula.f), starts, live, CONFIG.v_head_dim, CONFIG)


@gluon.jit
def _rows_in(result, work, results, keys, DIM: gl.constexpr):
    vectors = results.first + keys.to(gl.int64) * results.owners
    return result + vectors * DIM, keys < work.formula.key_count
