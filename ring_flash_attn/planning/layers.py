"""A mask as the kernels need it: in disjoint layers, each of them monotone.

In a layer a query sees one range of keys, and neither end of that range ever falls from one query
to the next. So a key is seen by one range of queries too, which is what the backward walks.
"""

from bisect import bisect, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .boundaries import Array
from .runs import Ranges
from .trapezoids import Trapezoids, check_layers


@dataclass(frozen=True, eq=False)
class Layer:
    """None of the four sides of its trapezoids ever falls."""

    shapes: Trapezoids

    @cached_property
    def transposed(self) -> "Layer":
        """By which queries a key is seen."""
        return Layer(self.shapes.transposed())

    @cached_property
    def columns(self) -> Ranges:
        """Those that any row sees."""
        return Ranges(self.shapes.first, self.shapes.stop, np.zeros_like(self.shapes.row)).merged()

    @property
    def has_gaps(self) -> bool:
        return len(self.columns.tag) > 1

    def hull(self, rows: Ranges) -> Ranges:
        """For each range of rows, from the first column that it sees to the last. May be empty."""
        row, row_stop, first, stop, low, high = self.shapes
        if not len(row):
            return rows._replace(stop=rows.first)
        a, z = np.searchsorted(row_stop, rows.first, "right"), np.searchsorted(row, rows.stop) - 1
        start = np.maximum(first.take(a, mode="clip"), rows.first + low.take(a, mode="clip"))
        end = np.minimum(stop[z], rows.stop + (high[z] - 1))
        start, end = np.where(a <= z, (start, end), 0)
        return Ranges(start, end, rows.tag)

    def seen_by(self, rows: Ranges) -> Ranges:
        """Exactly what each tag's rows see. What a hull holds in vain, no row at all sees."""
        hulls = self.hull(rows).filled().merged()
        return hulls.inside(self.columns) if self.has_gaps else hulls

    def spans(self, token: Array) -> tuple[Array, Array]:
        """The first and stop column of these ascending rows, as int32. Neither ever falls."""
        if not len(self.shapes.row):
            return np.zeros_like(token), np.zeros_like(token)
        row, row_stop, first, stop, low, high = (x.astype(np.int32) for x in self.shapes)
        # A trapezoid stands for the rows down to the next, and the first also for those above it.
        starts = np.searchsorted(token, row)
        counts = np.diff(starts[1:], prepend=0, append=len(token))
        end = stop.repeat(counts)
        # Past the stop, token + high could overflow.
        spans = np.maximum(
            first.repeat(counts), token + np.minimum(low.repeat(counts), end - token)
        )
        spans = spans, token + np.minimum(high.repeat(counts), end - token)
        if (np.searchsorted(token, row_stop) - starts).sum() < len(token):
            blind = token >= row_stop.repeat(counts)
            for edge in spans:
                edge[blind], edge[: starts[0]] = end[blind], first[0]
        return spans


def seen_by(layers: Iterable[Layer], rows: Ranges) -> Ranges:
    return Ranges.united([layer.seen_by(rows) for layer in layers])


def layers_of(shapes: Trapezoids) -> list[Layer]:
    """Deals disjoint trapezoids, from the top down, each to the furthest layer that can take it."""
    if not len(shapes.row):
        return [Layer(shapes)]
    heads = np.stack([shapes.row, *shapes.at(shapes.row)])
    tails = np.stack([shapes.row_stop, *shapes.at(shapes.row_stop - 1)])
    # Most follow the one before them, and stay with it.
    follows = (heads[0, 1:] == tails[0, :-1]) & (heads[1:, 1:] >= tails[1:, :-1]).all(0)
    follows &= heads[1, 1:] <= tails[2, :-1]  # A leap would use up the layer.
    opens = np.flatnonzero(np.append(True, ~follows))
    sizes = np.diff(opens, append=len(shapes.row))
    order = np.lexsort(heads[1::-1, opens])
    heads, tails = heads[:, opens[order]], tails[:, (opens + sizes - 1)[order]]

    dealt = _deal(map(np.ndarray.tolist, np.vstack([heads, tails]).T))
    layer_of = np.array(list(dealt))[np.argsort(order)].repeat(sizes)
    parts = np.split(np.lexsort((shapes.row, layer_of)), np.bincount(layer_of).cumsum()[:-1])
    return [Layer(shapes.take(part)) for part in parts]


def _deal(chains: Iterable[list[int]]) -> Iterator[int]:
    """Each chain's layer. Its head and its tail are each a row, with a first and a stop column."""
    ends: list[tuple[int, int, int, int]] = []  # In order: each layer's stop, first, number, row.
    for row, first, stop, row_stop, last_first, last_stop in chains:
        for at in reversed(range(bisect(ends, (stop + 1,)))):
            end_stop, end_first, layer, end_row = ends[at]
            # No key is seen across a row that is blind.
            if (row == end_row and first >= end_first) or (row > end_row and first >= end_stop):
                del ends[at]
                break
        else:
            layer = len(ends)
            check_layers(layer + 1)
        insort(ends, (last_stop, last_first, layer, row_stop))
        yield layer
