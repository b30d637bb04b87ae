"""From products to weights and their gradients: soft cap, mask, ALiBi and dropout.

Scores stay in the unit of the products, or of their tanh, until the exponential. Vectors for
queries and keys only have to broadcast against the tile, so all this serves transposed tiles too.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...planning.spans import Block
from ..device import INF, KEY_SALT, QUERY_SALT, hashed, kept
from ..interface import Scoring
from ..tables import Tables
from ..triton.scores import features
from .pipes import fill, slot_of
from .tiles import LOADER_VECTOR, LOG2E, SHARED_VECTOR, along_rows, tanh
from .versions import sync_threads


def formula_arguments(scoring: Scoring, block: Block, tables: Tables) -> tuple[Any, ...]:
    """The first three of a `Formula`."""
    inner = scoring.scale / scoring.softcap if scoring.softcap else None
    return features(scoring, block, tables), (scoring.softcap or scoring.scale) * LOG2E.value, inner


class Formula(NamedTuple):
    """A weight is 2 ** (scale_log2 * x), where x is the product or tanh(inner * product)."""

    f: Any
    scale_log2: Any
    inner: Any
    seed: Any
    query_count: Any
    key_count: Any


class Marks(NamedTuple):
    """What ALiBi and dropout know of some tokens. What no feature reads is compiled out.

    A program finds those of its rows itself. The loader puts those of its columns in shared memory.
    """

    place: Any
    slope: Any
    word: Any


@gluon.jit
def load_seed(f):
    return 0 if f.seed is None else gl.load(f.seed)


@gluon.jit
def query_marks(formula, batch, head, rows):
    f, live = formula.f, rows < formula.query_count
    place, slope, word = rows, rows.to(gl.float32), rows.to(gl.uint32)
    if f.slopes is not None:
        first = (batch * f.all_heads + f.first_head + head).to(gl.int64) * formula.query_count
        place = gl.load(f.query_place + rows, live, 0)
        slope = gl.load(f.slopes + first + rows, live, 0.0) * (LOG2E / formula.scale_log2)
    if f.seed is not None:
        token = gl.load(f.query_index + rows, live, 0)
        word = hashed(formula.seed, QUERY_SALT, batch, f.first_head + head, token)
    return Marks(place, slope, word)


@gluon.jit
def key_places(formula, rows):
    if formula.f.key_index is not None:
        rows = gl.load(formula.f.key_index + rows, rows < formula.key_count, 0)
    return rows


@gluon.jit
def key_marks(formula, batch, head, places):
    word = places.to(gl.uint32)
    if formula.f.seed is not None:
        word = hashed(formula.seed, KEY_SALT, batch, formula.f.first_head + head, places)
    return Marks(places, places.to(gl.float32), word)


@gluon.jit
def make_mark_slots(f, CONFIG: gl.constexpr, OF_QUERIES: gl.constexpr):
    """Each field is a tuple of none or one. Keys' marks go by the barriers of K, with two slots
    more: they are written before K's slot is claimed, and read after it is released."""
    SHAPE: gl.constexpr = [CONFIG.stages + 2 * (not OF_QUERIES), CONFIG.columns]
    place, slope, word = (), (), ()
    if f.slopes is not None:
        place = (gl.allocate_shared_memory(gl.int32, SHAPE, SHARED_VECTOR),)
    if f.slopes is not None and OF_QUERIES:
        slope = (gl.allocate_shared_memory(gl.float32, SHAPE, SHARED_VECTOR),)
    if f.seed is not None:
        word = (gl.allocate_shared_memory(gl.uint32, SHAPE, SHARED_VECTOR),)
    return Marks(place, slope, word)


@gluon.jit
def store_marks(slots, step, marks):
    for n in gl.static_range(len(slots)):
        if len(slots[n]):
            slot_of(slots[n][0], step).store(marks[n])


@gluon.jit
def fill_keys(pipe, step, desc, formula, slots, batch, head, kv_head, key):
    """`fill`, with the keys' marks for that query head."""
    if formula.f.key_index is not None:
        places = key_places(formula, key + gl.arange(0, desc.block_shape[2], LOADER_VECTOR))
        store_marks(slots, step, key_marks(formula, batch, head, places))
        sync_threads()
    fill(pipe, step, desc, batch, kv_head, key)


@gluon.jit
def per_column(slots, step, s, N: gl.constexpr = 0):
    """Ready to broadcast against `s`, which has part N of the step's columns."""
    values = slot_of(slots, step).slice(N * s.shape[1], s.shape[1])
    return values.load(gl.SliceLayout(0, s.type.layout))[None, :]


@gluon.jit
def column_marks(slots, step, s):
    return Marks(*[per_column(x[0], step, s) if len(x) else 0 for x in slots])


@gluon.jit
def row_marks(marks, s):
    return Marks(*[along_rows(x, s) for x in marks])


@gluon.jit
def capped(s, formula):
    if formula.inner is not None:
        s = tanh(s * formula.inner)
    return s


@gluon.jit
def biased(s, formula, queries, keys):
    if formula.f.slopes is not None:
        s -= queries.slope * gl.abs((queries.place - keys.place).to(gl.float32))
    return s


@gluon.jit
def dropped(p, formula, queries, keys, other):
    if formula.f.seed is not None:
        p = gl.where(kept(queries.word, keys.word, formula.f.threshold), p, other)
    return p


@gluon.jit
def shift_of(lse):
    """In log2 units. +inf makes P zero, for queries past the end and for those that see no key."""
    return gl.where(lse == -INF, INF, lse * LOG2E)


@gluon.jit
def weights(s, formula, queries, keys, shift):
    """P, from capped and masked scores. Where dropout drops a weight, its sign says so."""
    p = gl.exp2(biased(s, formula, queries, keys) * formula.scale_log2 - shift)
    return dropped(p, formula, queries, keys, -p)


@gluon.jit
def unless_dropped(p, formula):
    if formula.f.seed is not None:
        p = gl.maximum(p, 0.0, tl.PropagateNan.ALL)
    return p


@gluon.jit
def times_derivative(p, s, formula):
    """That of tanh. The floor is for masked scores, where 0 * -inf would be NaN."""
    if formula.inner is not None:
        p *= gl.maximum(1.0 - s * s, 0.0)
    return p


@gluon.jit
def score_gradient(p, dp, delta, formula):
    if formula.f.seed is not None:
        ds = unless_dropped(p, formula) * dp * formula.f.boost - gl.abs(p) * delta
    else:
        ds = p * (dp - delta)
    return ds
