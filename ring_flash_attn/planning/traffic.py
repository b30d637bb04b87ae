"""The numbers that a Schedule leaves open: how many rows each rank holds, sends and receives."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from .boundaries import Array
from .fields import Link, Rows
from .layers import seen_by
from .mask import Window
from .runs import Ranges, ranges, starts
from .spans import EARLY_SHARE
from .spec import Spec

TILE = 128  # Kernels compute whole tiles of this many queries and keys.
_SAMPLE_RANKS, _SAMPLE_RUNS = 8, 2**13  # What an estimate looks at: teams, and runs for each.


@lru_cache(2)  # The choice of a route asks, and then the plan.
def hops(spec: Spec, team: int) -> Array:
    if team == spec.layout.world_size:
        return np.zeros(1, np.int64)
    causal = isinstance(spec.mask, Window) and spec.by_document and not spec.mask.right
    return spec.layout._cut.hops(spec.key_layout._cut, spec.layers, team, laps_alike=causal)


class Flows(NamedTuple):
    """One direction of a link. Both are [ranks, peers]."""

    peers: Array
    rows: Array


class Traffic:
    """For some `ranks` of the group. `received` and `sent` are rows by distance, for "direct"."""

    received: Array
    sent: Array

    def __init__(self, spec: Spec, team: int, ranks: Array) -> None:
        self.spec, self.team, self.ranks = spec, team, ranks
        self.cut, self.key_cut = spec.layout._cut, spec.key_layout._cut
        self.world, self.teams = spec.layout.world_size, spec.layout.world_size // team
        self.team_keys = self.key_cut.counts.reshape(-1, team).sum(1)
        self._counts: dict[tuple[Rows, int], Array] = {}

    @cached_property
    def hops(self) -> Array:
        return hops(self.spec, self.team)

    def flows(self, link: Link, stages: int) -> tuple[Flows, Flows]:
        """What each rank sends, and what it receives."""
        rank, world = self.ranks[:, None], self.world
        counts = (self.cut if link.kind == "team" else self.key_cut).counts
        if link.kind == "direct":  # Every stage has near and far owners.
            some = slice(link.step + 1, None, stages)
            distance = np.arange(world)[some]
            to, source = (rank + distance) % world, (rank - distance) % world
            return Flows(to, self.sent[:, some]), Flows(source, self.received[:, some])
        if link.kind in ("team", "key team"):
            peers = rank - rank % self.team + np.arange(self.team)
            return Flows(peers, counts[rank].repeat(self.team, 1)), Flows(peers, counts[peers])
        if link.kind == "gather":
            peers = 0 * rank + np.arange(world)
            return (Flows(peers, np.full_like(peers, counts.max())),) * 2

        # Keys stop at their last reader. Their sums go on to the ring's last step, and then home.
        keys = link.kind == "ring"
        shift = 1 if keys or link.step < stages else -stages
        arriving = (rank // self.team - link.step - (0 if keys else shift)) % self.teams
        owners = (arriving + shift) % self.teams, arriving
        sent, received = (
            self.team_keys[x] * (self.hops[x] >= (link.step if keys else 1)) for x in owners
        )
        shift *= self.team
        return Flows((rank + shift) % world, sent), Flows((rank - shift) % world, received)

    def count(self, rows: Rows, stages: int) -> Array:
        if (found := self._counts.get((rows, stages))) is None:
            found = self._counts[rows, stages] = self._count(*rows, stages)
        return found

    def _count(self, which: str, link: Link | None, stages: int) -> Array:
        if link is None:
            counts = (self.cut if which in ("local", "own") else self.key_cut).counts
            team = 1 if which in ("local", "local keys") else self.team
            return counts.reshape(-1, team).sum(1)[self.ranks // team]
        rows = self.flows(link, stages)[which != "sent"].rows
        # An all-gather sends everyone the same rows.
        return rows[:, 0] if (which, link.kind) == ("sent", "gather") else rows.sum(1)


class Survey(Traffic):
    """Traffic and work of every rank or, as an estimate, of a few that stand for the others.

    All sums are of integers, so every machine finds the same.
    """

    def __init__(self, spec: Spec, team: int = 1, exact: bool = False) -> None:
        world, teams = spec.layout.world_size, spec.layout.world_size // team
        runs = sum(int(x._cut.runs.sum()) for x in (spec.layout, spec.key_layout))
        # Where a rank has many runs, the ranks are much alike.
        few = min(_SAMPLE_RANKS, max(2, _SAMPLE_RUNS * teams // (1 + runs)))
        few = teams if exact else min(few, teams)
        looked = np.arange(few) * (teams - 1) // max(few - 1, 1)
        super().__init__(spec, team, np.arange(world) if exact else looked * team)
        # For each rank of the group, the line of these tables that stands for it.
        self.line = np.searchsorted(self.ranks[:-1] + self.ranks[1:], 2 * np.arange(world))
        parts = [self._look(looked[at : at + 8], exact) for at in range(0, len(looked), 8)]
        # `area` is the pairs that the kernels compute, by distance, and `extent` the keys from
        # the first that a rank sees to the last.
        found = map(np.concatenate, zip(*parts, strict=True))
        self.received, self.area, self.extent = (x.repeat(team if exact else 1, 0) for x in found)
        distance = np.arange(teams)
        self.sent = self.received[self.line[(self.ranks[:, None] + distance) % world], distance]

    def _count(self, which: str, link: Link | None, stages: int) -> Array:
        if (which, link) == ("ordered", Link("gather")):
            return self.extent * 1.0
        # Under a causal mask, the early share of the keys is the root of that of the pairs.
        return super()._count(which, link, stages) * (EARLY_SHARE**0.5 if which == "early" else 1.0)

    @cached_property
    def pairs(self) -> Array:
        """Visible ones. A share of the heads counts as that share of a pair."""
        teams = self.ranks - self.ranks % self.team
        tokens = (self.cut.indices(first, self.team) for first in np.unique(teams))
        spans = ((layer.spans(x.astype(np.int32)) for layer in self.spec.layers) for x in tokens)
        pairs = np.array([sum((stop - first).sum() for first, stop in x) for x in spans])
        return pairs[np.unique(teams, return_inverse=True)[1]] / self.team

    def work(self, keys: Rows, stages: int) -> Array:
        if keys.link is None:
            shares = {"own keys": 1, "early": EARLY_SHARE, "late": 1 - EARLY_SHARE}
            return self.area[:, 0] * shares[keys.which]
        if keys.link.kind == "ring":
            return self.area[:, keys.link.step]
        return self.area[:, keys.link.step + 1 :: stages].sum(1) if stages else self.area.sum(1)

    def _look(self, looked: Array, exact: bool) -> tuple[Array, Array, Array]:
        layers, teams = self.spec.layers, self.teams
        held = self.cut.held(looked * self.team, self.team)
        rows = _tiles(held, self.cut.counts.reshape(teams, -1).sum(1)[looked])
        tiles = Ranges.chain([layer.hull(rows) for layer in layers])
        if teams == 1:
            return self.team_keys[None], np.array([[TILE * tiles.length.sum()]]), self.team_keys
        seen = seen_by(layers, held)
        first, stop = np.full(len(looked), self.team_keys.sum()), np.zeros(len(looked), np.int64)
        np.minimum.at(first, seen.tag, seen.first)
        np.maximum.at(stop, seen.tag, seen.stop)

        # An estimate takes some of what a team sees, and scales up what it finds there.
        most = np.inf if exact else len(looked) * (_SAMPLE_RUNS + 8 * self.world)
        runs, laps, line = self.key_cut.sample(seen, most)
        cell = line * teams + (looked[line] - runs.tag // self.team) % teams
        found = []
        for measure in (lambda x: x.length, lambda x: TILE * _overlap(x, tiles)):
            weights = laps * measure(runs._replace(tag=line))
            table = np.bincount(cell, weights, len(looked) * teams).reshape(-1, teams)
            due = np.bincount(seen.tag, measure(seen), len(looked))
            factor = due / np.maximum(table.sum(1), 1)
            found.append(np.rint(table * factor[:, None]).astype(np.int64))
        return found[0], found[1], np.maximum(stop - first, 0)


def _tiles(held: Ranges, counts: Array) -> Ranges:
    """From the first token of each tile of each team's queries to its last."""
    tiles = -(-counts // TILE)
    tag = np.arange(len(counts)).repeat(tiles)
    row = starts(counts)[tag] + TILE * ranges(np.zeros_like(tiles), tiles)
    rows = np.stack([row, np.minimum(row + TILE, counts.cumsum()[tag]) - 1])
    before = starts(held.length)
    run = np.searchsorted(before, rows, "right") - 1
    first, last = held.first[run] + rows - before[run]
    return Ranges(first, last + 1, tag)


def _overlap(keys: Ranges, tiles: Ranges) -> Array:
    """For each range of keys, its overlaps with all the tiles' ranges of its tag, summed."""
    points = np.stack([keys.first, keys.stop]) + (keys.tag << 31)
    total = 0
    for sign, edges in ((1, tiles.first), (-1, tiles.stop)):
        edges = np.sort(edges + (tiles.tag << 31))
        below = np.searchsorted(edges, points)
        total += sign * (points * below - np.append(0, edges.cumsum())[below])
    return np.diff(total, axis=0)[0]
