"""Ways to cut a pack, all written as bands.

A *band* is a row of runs of equal width whose owners count up, or down, modulo the world. A zigzag
document is at most six bands and a striped one is one, however many ranks there are. So a cut costs
memory for its documents, and a question about it costs time for its answer.

People shard in their data loaders, so the owner that a cut gives a token must never change.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .boundaries import Array
from .layers import Layer
from .runs import Ranges, Runs, by_rank, ranges, starts

_RUNS_AT_ONCE = 2**18  # Bounds the memory of a pass over the whole pack.


class Cut:
    """`counts` is the number of tokens on each rank. The other arguments describe each band."""

    def __init__(self, runs: Array, width: Array, owner: Array, step: Array, counts: Array) -> None:
        keep = runs * width > 0
        self.runs, self.width, self.owner, self.step = (
            x[keep].astype(np.int32) for x in (runs, width, owner, step)
        )
        self.edges = np.append(np.int32(0), (self.runs * self.width).cumsum(dtype=np.int32))
        self.counts, self.world_size = counts, len(counts)

    def indices(self, rank: int, team: int = 1) -> Array:
        """The global index of each token of `team` ranks from `rank` on, ascending."""
        return self.held(np.array([rank]), team).tokens().astype(np.int64)

    def held(self, ranks: Array, team: int = 1) -> Ranges:
        """The runs of the teams that begin at `ranks`, tagged with their place in `ranks`."""
        world, ranks = self.world_size, ranks.astype(np.int32)[:, None]
        # The run at which each band comes to the team. Negative if it begins inside the team.
        lead = self.step * (ranks - self.owner) + (team - 1) * (self.step > 0).astype(np.int32)
        lead = lead - lead // world * world - (team - 1)
        tag, band = np.nonzero(lead < self.runs)
        at = lead[tag, band].astype(np.int64)
        if (laps := (self.runs[band] - at + world - 1) // world).max(initial=1) > 1:
            at = at.repeat(laps) + world * ranges(np.zeros_like(laps), laps)
            tag, band = tag.repeat(laps), band.repeat(laps)
        start, width = self.edges[band], self.width[band]
        ends = np.maximum(at, 0), np.minimum(at + team, self.runs[band])
        first, stop = (start + x.astype(np.int32) * width for x in ends)
        return Ranges(first, stop, tag)

    def within(self, some: Ranges) -> Ranges:
        """The runs inside these non-empty ranges, tagged with their owners."""
        return self._runs(*self._pieces(some))

    def sample(self, some: Ranges, most: float = np.inf) -> tuple[Ranges, Array, Array]:
        """Like `within`, but where a band goes round the ranks many times, only its middle lap.

        Past `most` runs, it leaves out bands. Also returns how many laps each run stands for, and
        the tag of its range in `some`.
        """
        pieces, band, at, runs = self._pieces(some)
        world, listed = self.world_size, np.minimum(runs, self.world_size)
        if (total := listed.sum()) > most:
            # By the golden ratio, since every n-th band could be the same one of each document.
            nth = np.arange(len(band)) - np.searchsorted(pieces.tag, pieces.tag)
            listed *= nth * 40_503 % 2**16 * total < most * 2**16
        found = self._runs(pieces, band, at + (runs - listed) // (2 * world) * world, listed)
        laps = -(ranges(-runs, listed) // world)
        return found, laps, pieces.tag.repeat(listed)

    def gathered_rows(self) -> Array:
        """Where each token lands in an all-gather of shards that are padded to the longest."""
        runs = (self.within(part) for part in self._parts())
        owners = [np.zeros(0, np.int16), *(x.tag.astype(np.int16).repeat(x.length) for x in runs)]
        rows = np.empty(self.edges[-1], np.int64)
        padded = np.arange(self.world_size) * self.counts.max()
        rows[by_rank(np.concatenate(owners))] = ranges(padded, self.counts)
        return rows

    def hops(self, keys: "Cut", layers: Sequence[Layer], team: int, laps_alike: bool) -> Array:
        """How far each team's `keys` go round a ring: to the last team whose queries see one.

        It is too far for a few irregular cuts, where a ring then moves keys in vain. So it is where
        a band of keys laps the ranks, unless the mask treats all `laps_alike`.
        """
        world, teams = self.world_size, self.world_size // team
        # Reading the owners along the pack walks round the ring. A step back is nearly a lap.
        stride = self.step.astype(np.int64) % world
        inside = stride * (self.runs - 1)
        onward = (np.diff(self.owner, append=0) - inside) % world
        origin = self.owner[:1] + starts(inside + onward)

        def walked(token: Array) -> Array:
            band = np.searchsorted(self.edges, token, "right") - 1
            run = (token - self.edges[band]) // self.width[band]
            return (origin[band] + stride[band] * run) // team

        hops = np.zeros(teams, np.int64)
        for part in keys._parts():
            runs, laps, _ = keys.sample(part)
            hops[runs.tag[(laps > 1) & (not laps_alike)] // team] = teams
            for layer in layers:
                readers = layer.transposed.hull(runs).filled()
                owner, nearest = readers.tag // team, walked(readers.first)
                ahead = (nearest - owner) % teams + walked(readers.stop - 1) - nearest
                np.maximum.at(hops, owner, ahead)
            if hops.min() >= teams - 1:
                break
        return np.minimum(hops, teams - 1)

    def _parts(self) -> list[Ranges]:
        """The whole pack, in stretches of whole bands."""
        later = np.flatnonzero(np.diff(starts(self.runs) // _RUNS_AT_ONCE, prepend=-1))
        edges = self.edges[np.append(later, len(self.runs))]
        return [Ranges(*np.array([[a], [b], [0]])) for a, b in pairwise(edges)]

    def _pieces(self, some: Ranges) -> tuple[Ranges, Array, Array, Array]:
        """The ranges split between bands; each piece's band, first run, and number of runs."""
        low = np.searchsorted(self.edges, some.first, "right") - 1
        bands = np.searchsorted(self.edges, some.stop) - low
        band = ranges(low, bands)
        start, width = self.edges[band], self.width[band]
        first = np.maximum(some.first.astype(np.int32).repeat(bands), start)
        stop = np.minimum(some.stop.astype(np.int32).repeat(bands), self.edges[band + 1])
        at = (first - start) // width
        runs = (stop - 1 - start) // width + 1 - at
        return Ranges(first, stop, some.tag.repeat(bands)), band, at, runs

    def _runs(self, pieces: Ranges, band: Array, at: Array, runs: Array) -> Ranges:
        at, width = ranges(at, runs), self.width[band].repeat(runs)
        owner = self.owner[band].repeat(runs) + at * self.step[band].repeat(runs)
        owner -= owner // self.world_size * self.world_size
        first = self.edges[band].repeat(runs) + at * width
        stop = np.minimum(first + width, pieces.stop.repeat(runs))
        return Ranges(np.maximum(first, pieces.first.repeat(runs), out=first), stop, owner)


def listed(runs: Runs) -> Cut:
    ones = np.ones_like(runs.length)
    counts = np.bincount(runs.owner, runs.length, runs.world_size).astype(np.int64)
    return Cut(ones, runs.length, runs.owner, ones, counts)


def striped(boundaries: Array, world_size: int) -> Cut:
    lengths, turn = np.diff(boundaries), boundaries[:-1] % world_size
    ones = np.ones_like(lengths)
    return Cut(lengths, ones, turn, ones, _dealt(boundaries, world_size))


def contiguous(boundaries: Array, world_size: int) -> Cut:
    return per_document(boundaries[[0, -1]], world_size)


def per_document(boundaries: Array, world_size: int) -> Cut:
    edges, share = _shares(boundaries, world_size)
    ones = np.ones_like(share)
    return Cut(np.diff(edges), share, edges[:, :-1], ones, _dealt(boundaries, world_size))


def zigzag(boundaries: Array, world_size: int) -> Cut:
    """Out over the ranks and back again. An odd share has its extra token on the way out."""
    edges, share = _shares(boundaries, world_size)
    runs, ones = np.diff(edges), np.ones_like(share)
    out = runs, share - share // 2, edges[:, :-1], ones
    back = runs, share // 2, edges[:, 1:] - 1, -ones
    runs, width, owner, step = (np.hstack([a, b[:, ::-1]]) for a, b in zip(out, back, strict=True))
    return Cut(runs, width, owner, step, _dealt(boundaries, world_size))


def _shares(boundaries: Array, world_size: int) -> tuple[Array, Array]:
    """For each document, the edges of three ranges of ranks, and a rank's tokens in each range.

    Leftover tokens go round-robin over the ranks and carry on across documents, so a document's
    leftovers begin at rank `start % world_size`, and may wrap round.
    """
    each, leftover = np.divmod(np.diff(boundaries), world_size)
    turn = boundaries[:-1] % world_size
    wraps = turn + leftover > world_size
    end = turn + leftover - world_size * wraps
    inner = np.minimum(turn, end), np.maximum(turn, end)
    edges = np.stack([0 * turn, *inner, np.full_like(turn, world_size)], 1)
    return edges, each[:, None] + np.stack([wraps, ~wraps, wraps], 1)


def _dealt(boundaries: Array, world_size: int) -> Array:
    """The counts of dealing the tokens round the ranks."""
    return (boundaries[-1] - 1 - np.arange(world_size)) // world_size + 1
