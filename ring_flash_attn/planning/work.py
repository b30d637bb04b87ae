"""How a mask's visible pairs are spread over the queries, in closed form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .boundaries import Array
from .mask import Mask, Window

_SHORT = 4  # A document is short if it has at most one part in this many of a rank's share.


class Parts(NamedTuple):
    """Non-empty stretches of queries that tile the pack."""

    start: Array
    length: Array
    pairs: Array
    weight: Array  # Grows with a part's pairs for each token.
    # Given a part's start and length and a position in it: the pairs above, up to a constant.
    before: Callable[[Any, Any, Any], Any]


def parts_of(boundaries: Array, world_size: int, mask: Mask | Window) -> Parts:
    """The documents. Under a Mask, long ones are cut wherever their rows' work jumps or turns."""
    if isinstance(mask, Window):
        lengths = np.diff(boundaries)
        start, length, before = boundaries[:-1][lengths > 0], lengths[lengths > 0], _window(mask)
        return Parts(start, length, before(start, length, length), length, before)

    boundaries = np.union1d(boundaries, _seams(mask))
    cuts, lengths = np.union1d(mask._shapes.corners(), boundaries[[0, -1]]), np.diff(boundaries)
    before = _profile(mask, cuts)
    work = np.diff(before(boundaries, 0, 0))
    shares = _SHORT * world_size
    long = (lengths > boundaries[-1] // shares) | (work > work.sum() // shares)
    inner = cuts[:-1][long[np.searchsorted(boundaries, cuts[:-1], "right") - 1]]
    # Only the outer two of cuts that lie close, or each rank would hold slivers from everywhere.
    bucket = np.diff(inner * shares // max(boundaries[-1], 1), prepend=-1, append=-1) != 0
    edges = np.union1d(boundaries, inner[bucket[:-1] | bucket[1:]])
    length, pairs = np.diff(edges), np.diff(before(edges, 0, 0))
    return Parts(edges[:-1], length, pairs, pairs / length, lambda *place: int(before(*place)))


def _seams(mask: Mask) -> Array:
    """Points that no pair reaches across. What lies between them is as good as a document."""
    row, row_stop, first, stop, _, _ = mask._shapes
    start, end = np.sort(np.minimum(row, first)), np.sort(np.maximum(row_stop, stop))
    return start[1:][(start[1:] >= end[:-1]) & (mask.shape[0] == mask.shape[1])]


def _window(window: Window) -> Callable[[Any, Any, Any], Any]:
    if window == Window.of(causal=True):  # The GPU waits for hundreds of these calls in most steps.
        return lambda start, length, position: position * (position + 1) // 2

    def before(start: Any, length: Any, position: Any) -> Any:
        left, right = window
        ahead = right and _ramp(length, right) - _ramp(length - position, right)
        return _ramp(position, left) + position + ahead

    return before


def _ramp(count: Any, cap: int) -> Any:
    """The sum of `min(i, cap)` over `range(count)`."""
    over = (count - cap) * (count > cap)
    return (count * (count - 1) - over * (over - 1)) // 2


def _profile(mask: Mask, cuts: Array) -> Callable[[Any, Any, Any], Any]:
    """Between two cuts, each row sees the same number of keys more than the row before."""
    top, _, upper, lower = mask._shapes.cut(cuts)
    slab, (keys, growth) = np.searchsorted(cuts, top), np.zeros((2, len(cuts)), np.int64)
    np.add.at(keys, slab, upper[1] - upper[0])
    np.add.at(growth, slab, np.diff(np.sign(lower - upper), axis=0)[0])

    def within(slab: Any, rows: Any) -> Any:
        return rows * keys[slab] + growth[slab] * (rows * (rows - 1) // 2)

    above = np.append(0, within(slice(-1), np.diff(cuts)).cumsum())

    def before(start: Any, length: Any, position: Any) -> Any:
        slab = cuts.searchsorted(start + position, "right") - 1
        return above[slab] + within(slab, start + position - cuts[slab])

    return before
