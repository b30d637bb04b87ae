"""Which ranks need keys from which others."""

import numpy as np

from .boundaries import Array
from .runs import Runs
from .spans import Sight, Window


def needs(runs: Runs, boundaries: Array, window: Window) -> Array:
    """A bool matrix: [r, o] says whether any query of rank r sees a key of rank o.

    A run of tokens sees a range of runs, so its needs are the union of that range's owners. With
    owners as bits, that is a range-OR. The cost grows with the runs, not with pairs of ranks.
    """
    first = Sight.of(runs.start, boundaries, window).first
    stop = Sight.of(runs.start + runs.length - 1, boundaries, window).stop
    low = np.searchsorted(runs.start, first, side="right") - 1
    high = np.searchsorted(runs.start, stop)

    words = np.zeros((runs.world_size, -(-runs.world_size // 64)), "<u8")
    bit = np.uint64(1) << (runs.owner % 64).astype(np.uint64)
    for word in range(words.shape[1]):
        owners = np.where(runs.owner // 64 == word, bit, np.uint64(0))
        np.bitwise_or.at(words[:, word], runs.owner, _range_or(owners, low, high))
    bits = np.unpackbits(words.view(np.uint8), axis=1, count=runs.world_size, bitorder="little")
    return bits.astype(bool)


def _range_or(values: Array, low: Array, high: Array) -> Array:
    """The OR of each non-empty range `values[low:high]`, as two overlapping powers of two."""
    result = np.empty(len(low), values.dtype)
    levels = np.frexp(high - low)[1] - 1
    for level in range(levels.max(initial=-1) + 1):
        width, at = 1 << level, np.flatnonzero(levels == level)
        result[at] = values[low[at]] | values[high[at] - width]
        values = values[:-width] | values[width:]
    return result
