"""Spans against a dense mask."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_flash_attn.planning.cache import Cache
from ring_flash_attn.planning.share import Share
from ring_flash_attn.planning.spans import Spans, count_below
from ring_flash_attn.planning.spec import Route
from tests.support.problems import dense, problems


@given(problems(worlds=(1, 2, 3)), st.sampled_from([1, 4, 16]))
def test_transposes_splits_and_tilings_hold_the_same_pairs(problem, size):
    spec, _ = problem
    layers = Share(spec, Route("ring"), 0).layers
    spans = layers[size % len(layers)].among(
        spec.key_layout.indices(spec.layout.world_size - 1).numpy()
    )
    assert spans.pairs == dense(spans).sum()
    assert np.array_equal(dense(spans.transposed), dense(spans).T)
    early, late = (dense(x).astype(int) for x in spans.split(0.3))
    late[:, : early.shape[1]] += early
    assert np.array_equal(late, dense(spans)) and early[:, -1:].any() == bool(early.shape[1])

    for some in (spans, spans.transposed, *spans.split(0.3)):
        assert (np.diff(some.first) >= 0).all() and (np.diff(some.stop) >= 0).all()
        table, busy, edges = some.tiled(size)
        mask = np.pad(dense(some), ((0, -len(some.first) % size), (0, 0)))
        column = np.arange(some.columns)
        assert np.array_equal((edges[:, :1] <= column) & (column < edges[:, 1:]), mask)
        assert sorted(table[:, 0]) == list(range(0, len(mask), size))
        assert (np.diff(table[:, 2] - table[:, 1]) <= 0).all()
        for line, (row, start, stop, clear_start, clear_stop) in enumerate(table):
            seen = np.flatnonzero(mask[row : row + size].any(0))
            assert (line < busy) == bool(len(seen))
            assert (start, stop) == ((seen[0], seen[-1] + 1) if len(seen) else (0, 0))
            assert mask[row : row + size, clear_start:clear_stop].all()


def causal_spans(lengths):
    stop = np.arange(sum(lengths), dtype=np.int32) + 1
    first = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths).astype(np.int32)
    return Spans(first, stop, len(stop))


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=12), st.floats(0.01, 132))
def test_bands_only_reorder_the_busy_tiles(lengths, at_once):
    for spans in causal_spans(lengths).split(0.3):  # Each part has idle rows.
        tiling = spans.tiled(128)
        table, busy = tiling.in_bands(at_once), tiling.busy
        assert sorted(table[:busy].tolist()) == sorted(tiling.table[:busy].tolist())
        assert np.array_equal(table[busy:], tiling.table[busy:])


def test_bands_keep_short_documents_together_and_a_long_one_longest_first():
    table = causal_spans([2048] * 8).tiled(256).in_bands(3)
    assert (table[:, 0] // 2048).tolist() == [*np.arange(8).repeat([8, 8, *[7] * 6]), *range(2, 8)]
    long = causal_spans([20_000]).tiled(128)
    assert np.array_equal(long.in_bands(1.5), long.table)


def test_the_cache_drops_the_least_recently_used_by_count_and_by_weight():
    cache, built = Cache(max_entries=3, max_weight=10), []
    for key in "abcadab":
        cache.get(key, lambda key=key: built.append(key), weight=1)
    assert "".join(built) == "abcdb"
    for key in "xyz":
        cache.get(key, list, weight=100)
    assert len(cache) == 2


@pytest.mark.parametrize("repeats", [1, 30])
@given(st.sets(st.integers(0, 20)), st.lists(st.integers(0, 22)))
def test_counting_below_is_a_search_whether_or_not_limits_repeat(repeats, tokens, limits):
    tokens, limits = (np.array(sorted(x), np.int64) for x in (tokens, limits * repeats))
    (found,) = count_below(tokens, limits)
    assert found.dtype == np.int32 and found.tolist() == np.searchsorted(tokens, limits).tolist()
