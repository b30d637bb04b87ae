"""Cutting a pack into equal shares of tokens and of work, with few cuts.

Documents are lined up by work per token, so as a rule by length. Each rank in turn takes short
documents from one end of the line and part of a long one from the other, in the mix that leaves
the later ranks their due. A document that must be cut is peeled from both of its ends, as in
zigzag, so that its holders are neighbours and have about equal work at every step between them.

Under a `Mask`, a long document's stretches of even work stand in the line in its place.

All arithmetic is in integers or exactly rounded, so every machine finds the same cut.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np

from .boundaries import Array
from .mask import Mask, Window
from .runs import Runs
from .work import Parts, parts_of

T = TypeVar("T")

_SLACK = 100  # A rank may miss its work by one part in this many, if that saves a cut.
_DETOUR = 4  # To keep a document whole, it may swap one in this many of its tokens.
_SLIVER = 8  # A piece of under one part in this many, of a document and of a share, is a sliver.


class _Rest(NamedTuple):
    """What is not dealt yet: a stretch of the line, and where its end documents' tokens lie."""

    low: int
    high: int
    ends: dict[int, range]  # Positions inside the document, by its place in the line.
    work: int


def balanced(boundaries: Array, world_size: int, mask: Mask | Window) -> Runs:
    parts = parts_of(boundaries, world_size, mask)
    if isinstance(mask, Mask) and len(boundaries) == 2:  # Work may be even, as under a window.
        edges = np.arange(world_size + 1) * boundaries[-1] // world_size
        work = np.diff([parts.before(0, 0, edge) for edge in edges])
        if np.diff(edges).all() and work.max() <= work.mean() * (1 + 1 / _SLACK):
            return Runs(np.diff(edges), np.arange(world_size), world_size)
    line = _Line(parts)
    rest = _Rest(0, line.edges[-1], {}, line.work[-1])
    pieces = []
    for rank in range(world_size):
        if rest.low < rest.high:
            after = line.shrink(rest, ranks=world_size - rank)
            pieces += [(start, rank) for start in line.starts_between(rest, after)]
            rest = after

    start, owner = np.array(sorted(pieces), np.int64).reshape(-1, 2).T
    new = np.diff(owner, prepend=-1) != 0
    return Runs(np.diff(start[new], append=boundaries[-1]), owner[new], world_size)


def _near(point: int, reach: int, others: list[int]) -> list[int]:
    return sorted((x for x in others if abs(x - point) <= reach), key=lambda x: abs(x - point))


def _first_within(slack: int, options: Iterable[T], error: Callable[[T], int]) -> T:
    """The first option that is near enough, or else the nearest."""
    misses = []
    for option in options:
        if (miss := abs(error(option))) <= slack:
            return option
        misses.append((miss, option))
    return min(misses, key=lambda pair: pair[0])[1]


class _Line:
    """The documents, lightest first, with running totals of tokens and work."""

    def __init__(self, parts: Parts) -> None:
        order, self.before = np.argsort(parts.weight, kind="stable"), parts.before
        self.starts, self.lengths = parts.start[order].tolist(), parts.length[order].tolist()
        self.edges = [0, *accumulate(self.lengths)]
        self.work = [0, *accumulate(parts.pairs[order].tolist())]

    def shrink(self, rest: _Rest, ranks: int) -> _Rest:
        """What remains once the first of `ranks` ranks has taken its share."""
        tokens = (rest.high - rest.low) * (ranks - 1) // ranks
        if not tokens:
            return _Rest(rest.low, rest.low, {}, 0)
        due = rest.work * (ranks - 1) // ranks
        slack = rest.work // ranks // _SLACK

        def spread(low: int) -> int:
            return self._centred(rest, low, low + tokens).work

        lows = range(rest.low, rest.high - tokens + 1)
        ideal = lows[bisect_left(lows, due, hi=len(lows) - 1, key=spread)]
        short, long = self._place(ideal), self._place(ideal + tokens - 1)
        # Better than the ideal: to leave no sliver of the long document, or not to cut the short.
        sliver = min(len(lows), self.lengths[long]) // _SLIVER
        flush = _near(ideal, sliver, [edge - tokens for edge in self.edges[long : long + 2]])
        whole = _near(ideal, len(lows) // _DETOUR, self.edges[short : short + 2])
        options = (
            self._settle(rest, low, low + tokens, due, slack)
            for low in (*flush, *whole, ideal)
            if low in lows
        )
        return _first_within(slack, options, lambda option: option.work - due)

    def starts_between(self, rest: _Rest, after: _Rest) -> Iterator[int]:
        """The first token of each piece that is in `rest` but not in `after`."""
        places, kept = self._places(rest.low, rest.high), self._places(after.low, after.high)
        for at in (*range(places.start, kept.start), *range(kept.stop, places.stop)):
            yield self.starts[at] + self._held(rest, at).start
        for at, inner in after.ends.items():
            outer = self._held(rest, at)
            if outer.start < inner.start:
                yield self.starts[at] + outer.start
            if inner.stop < outer.stop:
                yield self.starts[at] + inner.stop

    def _centred(self, rest: _Rest, low: int, high: int) -> _Rest:
        """`rest`, cut down to [low, high), with the middle of each end document remaining."""
        first, last = self._place(low), self._place(high - 1)
        ends, work = {}, max(self.work[last] - self.work[first + 1], 0)
        for at in (last, first) if first < last else (last,):
            outer = self._held(rest, at)
            size = min(high, self.edges[at + 1]) - max(low, self.edges[at])
            start = outer.start + (len(outer) - size) // 2
            ends[at] = inner = range(start, start + size)
            work += self._pairs(at, inner)
        return _Rest(low, high, ends, work)

    def _settle(self, rest: _Rest, low: int, high: int, due: int, slack: int) -> _Rest:
        """Choose which tokens of the two end documents remain, to leave `due` work."""
        *_, ends, work = self._centred(rest, low, high)
        for at, inner in ends.items():
            work -= self._pairs(at, inner)
            ends[at] = self._slide(at, self._held(rest, at), inner, due - work, slack)
            work += self._pairs(at, ends[at])
        return _Rest(low, high, ends, work)

    def _slide(self, at: int, outer: range, inner: range, due: int, slack: int) -> range:
        """Move `inner` inside `outer` until its work is `due`: to an end if that is near enough."""
        size, room = len(inner), len(outer) - len(inner)

        def excess(shift: int) -> int:
            return self._pairs(at, outer[shift : shift + size]) - due

        def shifts() -> Iterator[int]:
            yield from (room, 0)
            sign = 1 if excess(room) >= excess(0) else -1
            yield bisect_left(range(room), 0, key=lambda shift: sign * excess(shift))
            yield inner.start - outer.start  # Under a two-sided window, work peaks in the middle.

        return outer[_first_within(slack, shifts(), excess) :][:size]

    def _held(self, rest: _Rest, at: int) -> range:
        return rest.ends.get(at, range(self.lengths[at]))

    def _pairs(self, at: int, positions: range) -> int:
        before, start, length = self.before, self.starts[at], self.lengths[at]
        return before(start, length, positions.stop) - before(start, length, positions.start)

    def _place(self, point: int) -> int:
        return bisect_right(self.edges, point, hi=len(self.lengths)) - 1

    def _places(self, low: int, high: int) -> range:
        first = self._place(low)
        return range(first, self._place(high - 1) + 1 if low < high else first)
