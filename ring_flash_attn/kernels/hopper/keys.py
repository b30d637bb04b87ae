"""What `narrow.py` and `wide.py` both do with 64 keys: find their weights, and store results."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..triton.scores import boosted
from .scores import capped, column_marks, key_marks, row_marks, times_derivative, weights
from .statistics import still_to_subtract
from .tiles import ROWS, load_spans, masked, opaque_zero, store_rows


@gluon.jit
def weigh(s, shift, work, tile, shared, keys, places, at):
    """P transposed, and the factor of dP in dS: P times the cap's derivative.

    `shift` is None if it has not been loaded yet.
    """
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
        lse = still_to_subtract(shared.statistics.shift, step, s) if shift is None else shift
        p = weights(s, formula, column_marks(shared.marks, step, s), own, lse)
    return p, times_derivative(p, s, formula)


@gluon.jit
def store_dk(sums, work, results, key, CONFIG: gl.constexpr):
    sums = [x * work.formula.f.scale for x in sums]
    _store(sums, results.dk, work, results, key, CONFIG.head_dim, CONFIG)


@gluon.jit
def store_dv(sums, work, results, key, CONFIG: gl.constexpr):
    sums = [boosted(x, work.formula.f) for x in sums]
    _store(sums, results.dv, work, results, key, CONFIG.v_head_dim, CONFIG)


@gluon.jit
def _store(sums, target, work, results, key, DIM: gl.constexpr, CONFIG: gl.constexpr):
    """`key` is that of the first row."""
    WIDTH: gl.constexpr = sums[0].shape[1]
    first = target + (results.first + key.to(gl.int64) * results.owners) * DIM
    live = key + gl.arange(0, ROWS, gl.SliceLayout(1, sums[0].type.layout)) < work.formula.key_count
    for n in gl.static_range(len(sums)):
        store_rows(sums[n], first + n * WIDTH, results.owners * DIM, live, DIM - n * WIDTH, CONFIG)
