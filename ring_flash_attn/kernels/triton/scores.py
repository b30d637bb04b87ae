"""From products to scores: scale, soft cap, ALiBi and mask; and the dropout mask.

Index arguments only have to broadcast against the tile, so these serve transposed tiles too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...planning.spans import Block
from .. import dropout
from ..device import INF, KEY_SALT, QUERY_SALT, hashed, kept
from ..interface import Scoring
from ..tables import Tables


class Features(NamedTuple):
    """`Scoring` as a kernel argument. A feature that is None is compiled out."""

    scale: Any
    softcap: Any = None
    slopes: Any = None
    query_index: Any = None
    query_place: Any = None
    key_index: Any = None
    seed: Any = None
    threshold: Any = None
    boost: Any = None
    first_head: Any = None
    all_heads: Any = None


def features(scoring: Scoring, block: Block, tables: Tables) -> Features:
    result = Features(scoring.scale, scoring.softcap or None)
    if scoring.slopes is not None or scoring.seed is not None:
        queries, places, keys = tables.global_indices(block)
        result = result._replace(key_index=keys, first_head=scoring.first_head)
    if (slopes := scoring.slopes) is not None:
        result = result._replace(slopes=slopes, query_place=places, all_heads=slopes.shape[1])
    if scoring.seed is not None:
        threshold, boost = dropout.threshold(scoring.dropout_p), 1 / (1 - scoring.dropout_p)
        result = result._replace(
            query_index=queries, seed=scoring.seed, threshold=threshold, boost=boost
        )
    return result


class Place(NamedTuple):
    """Where a tile lies. `queries` and `keys` are local rows, and may run past their counts."""

    batch: Any
    head: Any
    heads: Any
    queries: Any
    query_count: Any
    keys: Any
    key_count: Any


@triton.jit
def scores_of(products, f, at):
    """The scores, and their derivative by `scale * products`."""
    scores, slope = products * f.scale, 1.0
    if f.softcap is not None:
        capped = _tanh(scores / f.softcap)
        scores, slope = capped * f.softcap, 1.0 - capped * capped
    if f.slopes is not None:
        query, key = _global_indices(f.query_place, f, at)
        skipped = (at.batch * (f.all_heads - at.heads) + f.first_head).to(tl.int64) * at.query_count
        scores -= per_query(f.slopes + skipped, at, 0.0) * tl.abs(query - key).to(tl.float32)
    return scores, slope


@triton.jit
def masked(scores, tile, start, WIDTH: tl.constexpr, columns, first, stop):
    """Minus infinity outside each row's span, for the WIDTH columns from `start`."""
    if (start < tile.clear_start) | (start > tile.clear_stop - WIDTH):
        scores = tl.where((columns >= first) & (columns < stop), scores, -INF)
    return scores


@triton.jit
def load_spans(edges, rows):
    at = edges + 2 * rows.to(tl.int64)
    return tl.load(at)[:, None], tl.load(at + 1)[:, None]


@triton.jit
def per_query(pointer, at, other):
    """From a tensor that is laid out like `lse`."""
    batch_head = (at.batch * at.heads + at.head).to(tl.int64)
    return tl.load(
        pointer + batch_head * at.query_count + at.queries, at.queries < at.query_count, other
    )


@triton.jit
def row_statistics(lse_ptr, delta_ptr, at):
    """An lse of +inf gives weights of 0 to rows past the end, and to those that see nothing."""
    lse = per_query(lse_ptr, at, INF)
    return tl.where(lse == -INF, INF, lse), per_query(delta_ptr, at, 0.0)


@triton.jit
def dropped(x, f, at):
    """`x` under the mask of `dropout.kept`."""
    if f.seed is not None:
        query, key = _global_indices(f.query_index, f, at)
        seed, head = tl.load(f.seed), at.head + f.first_head
        query_word = hashed(seed, QUERY_SALT, at.batch, head, query)
        key_word = hashed(seed, KEY_SALT, at.batch, head, key)
        x = tl.where(kept(query_word, key_word, f.threshold), x, 0.0)
    return x


@triton.jit
def boosted(x, f):
    """Dropout's factor. It goes on fp32 results, since on weights it would be rounded with them."""
    if f.seed is not None:
        x *= f.boost
    return x


@triton.jit
def _global_indices(queries, f, at):
    query = tl.load(queries + at.queries, at.queries < at.query_count, 0)
    return query, tl.load(f.key_index + at.keys, at.keys < at.key_count, 0)


@triton.jit
def _tanh(x):
    """Near 0 the exponential form cancels, and a large cap would magnify that: use the series."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))
