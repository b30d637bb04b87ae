"""Masks as shapes on the attention matrix, with their unions and intersections.

Everything here takes time and memory for a mask's corners, however many tokens lie between them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .boundaries import Array
from .limits import MAX_MASK_LAYERS, MAX_MASK_PIECES, MAX_TOKENS
from .runs import ranges


class Trapezoids(NamedTuple):
    """Row i of [row, row_stop) sees the columns j of [first, stop) with low <= j - i < high.

    They are *tight*: every row sees a column, every column is seen, and no bound has any slack.
    """

    row: Array
    row_stop: Array
    first: Array
    stop: Array
    low: Array
    high: Array

    @classmethod
    def tightened(
        cls, row: Array, row_stop: Array, first: Array, stop: Array, low: Any = -MAX_TOKENS,
        high: Any = MAX_TOKENS,
    ) -> "Trapezoids":  # fmt: skip
        """Without the empty ones. With no `low` and `high`, they are rectangles."""
        row, row_stop = np.maximum(row, first - high + 1), np.minimum(row_stop, stop - low)
        first, stop = np.maximum(first, row + low), np.minimum(stop, row_stop - 1 + high)
        low, high = np.maximum(low, first - row_stop + 1), np.minimum(high, stop - row)
        found, live = cls(row, row_stop, first, stop, low, high), (row < row_stop) & (first < stop)
        return found if live.all() else found.take(live)

    @classmethod
    def chain(cls, parts: Sequence["Trapezoids"]) -> "Trapezoids":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, which: Array | slice) -> "Trapezoids":
        return Trapezoids(*(x[which] for x in self))

    def transposed(self) -> "Trapezoids":
        return Trapezoids(
            self.first, self.stop, self.row, self.row_stop, 1 - self.high, 1 - self.low
        )

    def at(self, row: Array) -> Array:
        """[2, trapezoids]: the first and stop column of one row of each."""
        return np.stack(
            [np.maximum(self.first, row + self.low), np.minimum(self.stop, row + self.high)]
        )

    def corners(self) -> Array:
        """The rows at which an edge begins, ends or turns, in order."""
        turns = np.stack([self.first - self.low, self.stop - self.high]).clip(
            self.row, self.row_stop
        )
        return _distinct(self.row, self.row_stop, *turns)

    def cut(self, cuts: Array) -> "Pieces":
        """At these rows, among which are the `corners`."""
        slab, slabs = np.searchsorted(cuts, self.row), np.searchsorted(cuts, self.row_stop)
        slabs -= slab
        check_pieces(int(slabs.sum()))
        slab, each = ranges(slab, slabs), Trapezoids(*(x.repeat(slabs) for x in self))
        top, bottom = cuts[slab], cuts[slab + 1] - 1
        return Pieces(top, bottom, each.at(top), each.at(bottom))


class Pieces(NamedTuple):
    """Trapezoids whose edges do not turn: each is upright, or climbs by one column a row."""

    top: Array
    bottom: Array  # The last row.
    upper: Array  # [2, pieces]: the first and stop column of the top row,
    lower: Array  # and of the bottom one.

    def take(self, which: Array) -> "Pieces":
        return Pieces(*(x[..., which] for x in self))


class TooRagged(ValueError):
    def __init__(self, found: str) -> None:
        super().__init__(
            f"the mask is too ragged: {found}; use coarser blocks, or order the tokens so that "
            "those that see the same keys lie together"
        )


def check_pieces(count: int) -> None:
    if count > MAX_MASK_PIECES:
        raise TooRagged(
            f"it has {count} or more pieces, past the limit of {MAX_MASK_PIECES} (2^22)"
        )


def check_layers(count: int) -> None:
    if count > MAX_MASK_LAYERS:
        raise TooRagged(f"it needs {count} or more layers, past the limit of {MAX_MASK_LAYERS}")


def covered(shapes: Trapezoids, times: int = 1) -> Trapezoids:
    """The pairs that lie in so many of the shapes: 1 for a union, and 2 for an intersection."""
    cuts = shapes.corners()
    pieces = shapes.cut(cuts)
    # Once the rows are also cut where edges cross, the edges of a slab keep their order.
    if len(crossings := _crossings(pieces)):
        pieces = shapes.cut(_distinct(cuts, crossings, crossings + 1))
    top, bottom = np.tile(pieces.top, 2), np.tile(pieces.bottom, 2)
    upper, lower = pieces.upper.ravel(), pieces.lower.ravel()
    order = np.argsort(top << 31 | upper, kind="stable")  # Of equal edges, the opening come first.
    opens = order < len(pieces.top)
    depth = np.where(opens, 1, -1).cumsum()
    edges = np.stack([order[opens & (depth == times)], order[~opens & (depth == times - 1)]])
    edges = edges[:, upper[edges[0]] < upper[edges[1]]]
    return canonical(Pieces(top[edges[0]], bottom[edges[0]], upper[edges], lower[edges]))


def union(shapes: Trapezoids) -> Trapezoids:
    """By halves, where they overlap so much that they would make far more pieces together."""
    spent = 0

    def of(some: Trapezoids) -> Trapezoids:
        nonlocal spent
        if _count_pieces(some) > max(2**16, 8 * len(some.row)):
            halves = np.array_split(np.lexsort((some.row, some.first)), 2)
            some = Trapezoids.chain([of(some.take(half)) for half in halves])
        check_pieces(spent := spent + _count_pieces(some))
        return covered(some)

    return of(shapes)


def _count_pieces(shapes: Trapezoids) -> int:
    cuts = shapes.corners()
    return int((cuts.searchsorted(shapes.row_stop) - cuts.searchsorted(shapes.row)).sum())


def of_spans(row: Array, first: Array, stop: Array) -> Trapezoids:
    """From one range of columns at a time: non-empty, apart, and in reading order."""
    edges = np.stack([first, stop]).astype(np.int64)
    return canonical(Pieces(row.astype(np.int64), row.astype(np.int64), edges, edges))


def canonical(pieces: Pieces) -> Trapezoids:
    """Joins pieces that are apart and in reading order. The same pairs give the same result.

    Follow the n-th range of each row downward. A trapezoid begins where its edges jump, and where
    they take another step than they did a row before.
    """
    nth = np.arange(len(pieces.top)) - np.searchsorted(pieces.top, pieces.top)
    check_layers(int(nth.max(initial=0)) + 1)
    top, bottom, upper, lower = pieces.take(order := np.argsort(nth, kind="stable"))
    # Each piece is two stretches that have one step: its top row, and any further rows.
    slope, jump = (lower > upper).astype(np.int64), upper - np.roll(lower, 1, 1)
    follows = (np.diff(nth[order], prepend=-1) == 0) & (top == np.roll(bottom, 1) + 1)
    follows &= ((jump == 0) | (jump == 1)).all(0)
    exists = np.stack([np.ones_like(follows), top < bottom], -1)

    def stretches(head: Array, rest: Array) -> Array:
        return np.stack([head, rest], -1)[..., exists]

    step = stretches(np.where(follows, 2 * jump[0] + jump[1], -1), 2 * slope[0] + slope[1])
    before = np.roll(step, 1)
    begins = (step < 0) | ((before >= 0) & (step != before))
    ends = np.roll(begins, -1)
    top, bottom = stretches(top, top + 1)[begins], stretches(top, bottom)[ends]
    upper, lower = stretches(upper, upper + slope)[:, begins], stretches(upper, lower)[:, ends]
    return Trapezoids(top, bottom + 1, upper[0], lower[1], lower[0] - bottom, upper[1] - top)


def _crossings(pieces: Pieces) -> Array:
    """The rows at which a climbing edge meets an upright one."""
    slab = np.tile(pieces.top, 2)
    upper, lower = (slab << 31 | x.ravel() for x in (pieces.upper, pieces.lower))
    climbs = lower > upper
    upright = _distinct(upper[~climbs])
    slab, upper, lower = slab[climbs], upper[climbs], lower[climbs]
    first = np.searchsorted(upright, upper)
    met = np.searchsorted(upright, lower, "right") - first
    check_pieces(int(met.sum()))
    return upright[ranges(first, met)] + (slab - upper).repeat(met)


def _distinct(*parts: Array) -> Array:
    """In order. From NumPy 2.3 on, `unique` hashes, which takes many times as long."""
    values = np.sort(np.concatenate(parts))
    return values[np.diff(values, prepend=values[:1] - 1) > 0]
