"""Ways to cut a pack, each written as runs of consecutive tokens with one owner.

People shard in their data loaders, so what these functions return must never change.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .boundaries import Array


@dataclass(frozen=True, eq=False)
class Runs:
    """Non-empty runs that tile the pack, in global order."""

    length: Array
    owner: Array
    world_size: int

    @cached_property
    def start(self) -> Array:
        return np.cumsum(self.length) - self.length

    @cached_property
    def counts(self) -> Array:
        """The number of tokens on each rank."""
        return np.bincount(self.owner, self.length, self.world_size).astype(np.int64)

    @cached_property
    def by_rank(self) -> list[Array]:
        """For each rank, which runs are its own."""
        order = np.argsort(self.owner.astype(np.int16), kind="stable")  # 16 bits: a radix sort.
        return np.split(order, np.cumsum(np.bincount(self.owner, minlength=self.world_size))[:-1])

    def indices(self, rank: int) -> Array:
        """The global index of each of the rank's tokens, ascending."""
        own = self.by_rank[rank]
        return ranges(self.start[own], self.length[own])


def ranges(start: Array, length: Array) -> Array:
    """The concatenation of `arange(s, s + n)` over the pairs of `start` and `length`."""
    return np.repeat(start - (np.cumsum(length) - length), length) + np.arange(length.sum())


def from_owners(owner: Array, world_size: int) -> Runs:
    """From the owner of every token."""
    start = np.flatnonzero(np.diff(owner, prepend=-1))
    return Runs(np.diff(start, append=len(owner)), owner[start], world_size)


def striped(boundaries: Array, world_size: int) -> Runs:
    return from_owners(np.arange(boundaries[-1]) % world_size, world_size)


def contiguous(boundaries: Array, world_size: int) -> Runs:
    return per_document(boundaries[[0, -1]], world_size)


def per_document(boundaries: Array, world_size: int) -> Runs:
    _, rank, count = _shares(boundaries, world_size)
    return Runs(count, rank, world_size)


def zigzag(boundaries: Array, world_size: int) -> Runs:
    """Out over the ranks and back again. An odd share has its extra token on the way out."""
    document, rank, count = _shares(boundaries, world_size)
    shares = np.bincount(document, minlength=len(boundaries) - 1)
    first, at = (np.cumsum(shares) - shares)[document], np.arange(len(document))
    out, back = first + at, 3 * first + 2 * shares[document] - 1 - at

    length, owner = np.empty((2, 2 * len(document)), np.int64)
    length[out], length[back] = count - count // 2, count // 2
    owner[out] = owner[back] = rank
    return Runs(length[length > 0], owner[length > 0], world_size)


def _shares(boundaries: Array, world_size: int) -> tuple[Array, Array, Array]:
    """(document, rank, token count) of every non-empty share, by document and then by rank.

    Leftover tokens go round-robin over the ranks and carry on across documents, so a document's
    leftovers begin at rank `start % world_size`.
    """
    each, leftover = np.divmod(np.diff(boundaries), world_size)
    turn = boundaries[:-1] % world_size
    holders = np.where(each > 0, world_size, leftover)
    document = np.repeat(np.arange(len(holders)), holders)
    nth = ranges(np.zeros_like(holders), holders)

    # A document shorter than the world skips the ranks between its wrapped end and its turn.
    wrapped = np.maximum(turn + leftover - world_size, 0)
    skipped = np.where(each > 0, 0, turn - wrapped)
    rank = nth + np.where(nth >= wrapped[document], skipped[document], 0)
    count = each[document] + ((rank - turn[document]) % world_size < leftover[document])
    return document, rank, count
