"""Runs of consecutive tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .boundaries import Array


class Runs:
    """Non-empty runs that tile the pack, in global order. Pickled layouts name this class."""

    def __init__(self, length: Array, owner: Array, world_size: int) -> None:
        self.length, self.owner, self.world_size = length, owner, world_size


class Ranges(NamedTuple):
    """The tokens [first, stop), each range with a tag, such as the rank that holds it."""

    first: Array
    stop: Array
    tag: Array

    @property
    def length(self) -> Array:
        return self.stop - self.first

    def take(self, which: Array | slice) -> "Ranges":
        return Ranges(self.first[which], self.stop[which], self.tag[which])

    def tokens(self) -> Array:
        return ranges(self.first, self.length)

    def merged(self) -> "Ranges":
        """Joins neighbours that have one tag and no gap. Under a tag, neither end may fall."""
        opens = np.ones(len(self.tag) + 1, bool)
        opens[1:-1] = (self.tag[1:] != self.tag[:-1]) | (self.first[1:] > self.stop[:-1])
        return Ranges(self.first[opens[:-1]], self.stop[opens[1:]], self.tag[opens[:-1]])

    def filled(self) -> "Ranges":
        """Without the empty ones."""
        return self if (some := self.first < self.stop).all() else self.take(some)

    def inside(self, others: "Ranges") -> "Ranges":
        """The parts that lie in `others`, which are disjoint and ascend."""
        at = np.searchsorted(others.stop, self.first, "right")
        parts = np.searchsorted(others.first, self.stop) - at
        first, stop, _ = others.take(ranges(at, parts))
        mine = self.take(np.arange(len(at)).repeat(parts))
        return Ranges(np.maximum(mine.first, first), np.minimum(mine.stop, stop), mine.tag)

    @classmethod
    def chain(cls, parts: Sequence["Ranges"]) -> "Ranges":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def united(cls, parts: Sequence["Ranges"]) -> "Ranges":
        """Like each of the parts: in order of tags and tokens, and disjoint under a tag."""
        if len(parts) == 1:
            return parts[0]
        every = cls.chain(parts)
        first, stop, tag = every.take(np.lexsort((every.first, every.tag)))
        apart = tag.astype(np.int64) << 31
        stop = (np.maximum.accumulate(stop + apart) - apart).astype(stop.dtype)
        return cls(first, stop, tag).merged()


def ranges(start: Array, length: Array) -> Array:
    """The concatenation of `arange(s, s + n)` over the pairs of `start` and `length`."""
    offsets = (start - starts(length)).repeat(length)
    offsets += np.arange(len(offsets), dtype=offsets.dtype)
    return offsets


def starts(length: Array) -> Array:
    """Where each begins, if things of these lengths lie end to end."""
    return length.cumsum(dtype=length.dtype) - length


def by_rank(ranks: Array) -> Array:
    """The order that sorts them, stably."""
    return np.argsort(ranks.astype(np.int16), kind="stable")  # 16 bits: a radix sort.
