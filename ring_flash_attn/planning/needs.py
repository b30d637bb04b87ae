"""What each rank needs of the others' keys, found from runs of tokens rather than from tokens."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from .boundaries import Array
from .cache import Cache
from .layout import Layout
from .runs import Runs, Stripes, ranges
from .spans import Window

_cache: "Cache[Demand]" = Cache()


class Views(NamedTuple):
    """The global ranges [first, stop) that each rank sees: disjoint, by rank and then ascending."""

    rank: Array
    first: Array
    stop: Array


class Demand:
    """A layout under a mask. The same on every rank."""

    def __init__(self, runs: Runs, boundaries: Array, window: Window) -> None:
        self.runs, self.boundaries, self.window = runs, boundaries, window

    @staticmethod
    def of(layout: Layout, window: Window) -> "Demand":
        def build() -> Demand:
            return Demand(layout._runs, layout._boundaries, window)

        return _cache.get((layout, window), build, weight=layout.num_tokens)

    @cached_property
    def views(self) -> Views:
        rank, first, last, _ = self._groups
        edges = self.boundaries
        first = self.window.first(first, edges[np.searchsorted(edges, first, "right") - 1])
        stop = self.window.stop(last, edges[np.searchsorted(edges, last, "right")])
        opens = np.ones(len(rank) + 1, bool)
        opens[1:-1] = (rank[1:] != rank[:-1]) | (first[1:] > stop[:-1])
        return Views(rank[opens[:-1]], first[opens[:-1]], stop[opens[1:]])

    @cached_property
    def needs(self) -> Array:
        """A bool matrix: [r, o] says whether any query of rank r sees a key of rank o.

        A view covers a range of runs, so its needs are the union of that range's owners. With
        owners as bits, that is a range-OR. The cost grows with the runs, not with pairs of ranks.
        """
        world, (rank, first, stop) = self.runs.world_size, self.views
        if isinstance(self.runs, Stripes):  # Two turns of the stripes stand for all of them.
            owner, low = np.arange(2 * world) % world, first % world
            high = low + np.minimum(stop - first, world)
        else:
            owner, start = self.runs.owner, self.runs.start
            low, high = np.searchsorted(start, first, "right") - 1, np.searchsorted(start, stop)

        words = np.zeros((world, -(-world // 64)), "<u8")
        bit = np.uint64(1) << (owner & 63).astype(np.uint64)
        for word in range(words.shape[1]):
            owners = np.where(owner >> 6 == word, bit, np.uint64(0))
            np.bitwise_or.at(words[:, word], rank, _range_or(owners, low, high))
        bits = np.unpackbits(words.view(np.uint8), axis=1, count=world, bitorder="little")
        return bits.astype(bool)

    @cached_property
    def foreign_rows(self) -> Array:
        """How many keys of other ranks each rank sees."""
        rank, first, stop = self.views
        seen = np.bincount(rank, stop - first, self.runs.world_size).astype(np.int64)
        return seen - self.runs.counts

    @cached_property
    def work(self) -> Array:
        """Each rank's visible pairs, as floats. Close, but not exact, for stripes."""
        rank, first, last, count = self._groups
        lengths = np.diff(self.boundaries)
        whole = self.window.pairs(lengths, lengths)
        earlier = np.cumsum(whole) - whole

        def before(token: Array, extra: int) -> Array:
            document = np.searchsorted(self.boundaries, token, "right") - 1
            queries = token - self.boundaries[document] + extra
            return earlier[document] + self.window.pairs(queries, lengths[document])

        pairs = (before(last, 1) - before(first, 0)) * (count / (last - first + 1))
        return np.bincount(rank, pairs, self.runs.world_size)

    def seen_by(self, rank: int, keys: Array) -> Array:
        """The rows of `keys`, which are ascending global indices, that the rank sees."""
        own = slice(*np.searchsorted(self.views.rank, [rank, rank + 1]))
        low, high = (np.searchsorted(keys, edge[own]) for edge in self.views[1:])
        return ranges(low, high - low)

    @cached_property
    def _groups(self) -> tuple[Array, Array, Array, Array]:
        """(rank, first, last, count) of groups of tokens whose joint view has no gap, by rank."""
        runs = self.runs
        if isinstance(runs, Stripes) and sum(self.window) + 1 >= runs.world_size:
            return runs.shares(self.boundaries)
        first, count = runs.start[runs.order], runs.length[runs.order]
        return runs.owner[runs.order], first, first + count - 1, count


def between_teams(needs: Array, size: int) -> Array:
    """The needs of teams of `size` consecutive ranks."""
    teams = len(needs) // size
    return np.asarray(needs.reshape(teams, size, teams, size).any((1, 3)))


def ring_hops(needs: Array) -> Array:
    """How far each rank's keys go round the ring: to the last rank that needs them."""
    rank = np.arange(len(needs), dtype=np.int16)
    return (needs * ((rank[:, None] - rank) % len(needs))).max(0).astype(np.int64)


def direct_visits(needs: Array) -> Array:
    """[s, r] is the rank whose keys visit rank r at step s of "direct", or -1.

    Visits keep the ring's order, but each comes as early as both of its ranks are free. So the
    ranks that share a document form a small ring of their own, and do not wait out the large one.
    """
    world = len(needs)
    rank = np.arange(world)
    visits = np.full((world - 1, world), -1, np.int16)
    reader_free, owner_free = np.zeros((2, world), np.int64)
    for distance in range(1, world):
        reader = rank[needs[rank, rank - distance]]
        owner = (reader - distance) % world
        step = np.maximum(reader_free[reader], owner_free[owner])
        visits[step, reader] = owner
        reader_free[reader] = owner_free[owner] = step + 1
    return visits[: reader_free.max()]


def _range_or(values: Array, low: Array, high: Array) -> Array:
    """The OR of each non-empty range `values[low:high]`, as two overlapping powers of two."""
    result = np.empty(len(low), values.dtype)
    levels = np.frexp(high - low)[1] - 1
    for level in range(levels.max(initial=-1) + 1):
        width, at = 1 << level, np.flatnonzero(levels == level)
        result[at] = values[low[at]] | values[high[at] - width]
        values = values[:-width] | values[width:]
    return result
