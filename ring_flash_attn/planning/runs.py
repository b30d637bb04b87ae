"""Ways to cut a pack, each written as runs of consecutive tokens with one owner.

People shard in their data loaders, so what these functions return must never change.
"""

from functools import cached_property

import numpy as np

from .boundaries import Array


class Runs:
    """Non-empty runs that tile the pack, in global order."""

    def __init__(self, length: Array, owner: Array, world_size: int) -> None:
        self.length, self.owner, self.world_size = length, owner, world_size

    @cached_property
    def start(self) -> Array:
        return np.cumsum(self.length) - self.length

    @cached_property
    def counts(self) -> Array:
        """The number of tokens on each rank."""
        return np.bincount(self.owner, self.length, self.world_size).astype(np.int64)

    @cached_property
    def order(self) -> Array:
        """The runs, sorted by rank."""
        return np.argsort(self.owner.astype(np.int16), kind="stable")  # 16 bits: a radix sort.

    @cached_property
    def by_rank(self) -> list[Array]:
        """For each rank, which runs are its own."""
        runs = np.bincount(self.owner, minlength=self.world_size)
        return np.split(self.order, np.cumsum(runs)[:-1])

    def indices(self, rank: int) -> Array:
        """The global index of each of the rank's tokens, ascending."""
        own = self.by_rank[rank]
        return ranges(self.start[own], self.length[own])

    def joint_indices(self, first: int, count: int) -> Array:
        """The same for `count` consecutive ranks together."""
        own = np.flatnonzero((self.owner >= first) & (self.owner < first + count))
        return ranges(self.start[own], self.length[own])


class Stripes(Runs):
    """Token t is on rank t % W. That is a run for each token, so they are listed only if asked."""

    def __init__(self, tokens: int, world_size: int) -> None:
        self.tokens, self.world_size = tokens, world_size

    @cached_property
    def length(self) -> Array:  # type: ignore[override]
        return np.ones(self.tokens, np.int64)

    @cached_property
    def owner(self) -> Array:  # type: ignore[override]
        return np.arange(self.tokens) % self.world_size

    @cached_property
    def counts(self) -> Array:
        return (self.tokens - 1 - np.arange(self.world_size)) // self.world_size + 1

    def indices(self, rank: int) -> Array:
        return np.arange(rank, self.tokens, self.world_size, dtype=np.int64)

    def joint_indices(self, first: int, count: int) -> Array:
        turns = np.arange(first, self.tokens, self.world_size, dtype=np.int64)
        return ranges(turns, np.minimum(count, self.tokens - turns))

    def shares(self, boundaries: Array) -> tuple[Array, Array, Array, Array]:
        """(rank, first token, last token, count) of each rank's part of each document, by rank."""
        document, rank, count = _shares(boundaries, self.world_size)
        order = Runs(count, rank, self.world_size).order
        start, rank, count = boundaries[document[order]], rank[order], count[order]
        first = start + (rank - start) % self.world_size
        return rank, first, first + (count - 1) * self.world_size, count


def ranges(start: Array, length: Array) -> Array:
    """The concatenation of `arange(s, s + n)` over the pairs of `start` and `length`."""
    offsets = (start - length.cumsum() + length).repeat(length)
    offsets += np.arange(len(offsets))
    return offsets


def from_owners(owner: Array, world_size: int) -> Runs:
    """From the owner of every token."""
    start = np.flatnonzero(np.diff(owner, prepend=-1))
    return Runs(np.diff(start, append=len(owner)), owner[start], world_size)


def striped(boundaries: Array, world_size: int) -> Runs:
    return Stripes(int(boundaries[-1]), world_size)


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
