"""One rank's share of a call: which rows it sends, where those that arrive go, and its blocks.

Everything here takes time and memory for the rows that the rank sends and receives, and no more.
"""

from functools import cached_property

import numpy as np

from .boundaries import Array
from .fields import Index, Link, Rows
from .runs import Ranges, by_rank, ranges, starts
from .spans import Block, Queries, Window, count_below
from .spec import Route, Spec
from .traffic import Traffic

_RANGES_AT_ONCE = 2**19  # In tokens. Bounds the memory while their runs are listed.


class Share(Traffic):
    """`queries` stand in for the layout's, where a caller has stated its own."""

    def __init__(self, spec: Spec, route: Route, rank: int, queries: Queries | None = None) -> None:
        super().__init__(spec, route.team, np.array([rank]))
        self.route, self.rank, self.member = route, rank, rank % route.team
        self.boundaries = spec.layout._boundaries
        self.held = self.cut.held(self.ranks - self.member, route.team).merged()
        self.queries = queries or Queries.of(self.held.tokens(), self.boundaries, spec.window)
        self._blocks: dict[Rows, Block] = {}
        if route.strategy == "direct":
            self._incoming, self.received = self._by_stage(self._remote(spec.window), -1)
            self._outgoing, self.sent = self._by_stage(self._wanted(), 1)

    def rows(self, rows: Rows) -> int:
        if rows.which == "early" or rows == Rows("ordered", Link("gather")):
            return len(self.block(rows).keys)
        if rows.link is None and self.team == 1:
            return len(self.queries.token)
        return int(self.count(rows, self.route.stages)[0])

    def block(self, keys: Rows) -> Block:
        if keys not in self._blocks:
            if keys.which in ("early", "late"):
                early, late = self.block(Rows("own")).split()
                self._blocks |= {Rows("early"): early, Rows("late"): late}
            else:
                self._blocks[keys] = Block.of(self.queries, self._keys(keys.link))
        return self._blocks[keys]

    def index(self, index: Index) -> Array:
        """[depth, the target's rows], as int32: the source's rows to add up, or -1."""
        kind, link = index
        if kind in ("pick", "collect"):
            runs = self._outgoing[link.step]
            rows = runs.tokens()
            if kind == "pick":
                return rows[None]
            reader = (np.diff(runs.tag, prepend=runs.tag[:1]) > 0).cumsum()
            table = np.full((reader.max(initial=-1) + 1, len(self.queries.token)), -1, np.int32)
            table[reader.repeat(runs.length), rows] = np.arange(len(rows), dtype=np.int32)
            return table
        if link.kind != "gather":  # Rows arrive by owner.
            runs = self._incoming[link.step] if link.kind == "direct" else self._team_runs
            length, owners, place = runs.length, by_rank(runs.tag), np.empty_like(runs.first)
            if kind == "unorder":
                return ranges(starts(length)[owners], length[owners])[None]
            place[owners] = starts(length[owners])
            return ranges(place, length)[None]
        if kind == "order":
            return self._gathered[None]
        inverse = np.full(self.rows(Rows("received", link)), -1, np.int32)
        inverse[self._gathered] = np.arange(len(self._gathered), dtype=np.int32)
        return inverse[None]

    def _keys(self, link: Link | None) -> Array:
        """Their global indices, ascending."""
        token, _, first, stop = self.queries
        if link is None or (link.kind == "gather" and not len(token)):
            return token
        if link.kind == "gather":
            return np.arange(first[0], stop[-1])
        if link.kind == "direct":
            return self._incoming[link.step].tokens()
        owner = (self.rank // self.team - link.step) % len(self.tokens)
        arrive = self.hops[owner] >= link.step
        return self.cut.indices(owner * self.team, self.team) if arrive else token[:0]

    @cached_property
    def _team_runs(self) -> Ranges:
        return self.cut.within(self.held)

    @cached_property
    def _gathered(self) -> Array:
        keys = self.block(Rows("ordered", Link("gather"))).keys
        return self.cut.gathered_rows()[keys].astype(np.int32)

    def _remote(self, window: Window) -> list[Ranges]:
        """Other ranks' runs that this rank's tokens see under `window`, tagged with their ranks."""
        seen = window.seen_by(self.held, self.boundaries).merged()
        parts = np.flatnonzero(np.diff(starts(seen.length) // _RANGES_AT_ONCE)) + 1
        found = []
        for some in zip([0, *parts], [*parts, None], strict=True):
            runs = self.cut.within(seen.take(slice(*some)))
            found.append(runs.take(runs.tag != self.rank))
        return found

    def _wanted(self) -> list[Ranges]:
        """Ranges of this rank's rows, tagged with a rank that sees them, by rank and disjoint."""
        window, found = self.spec.window, []
        for readers in self._remote(window.mirrored):
            *edges, reader = window.seen_by(readers, self.boundaries)
            first, stop = count_below(self.queries.token, *edges)
            found.append(Ranges(first, stop, reader).take(by_rank(reader)).merged())
        rows = Ranges(*map(np.concatenate, zip(*found, strict=True)))
        return [rows.take(by_rank(rows.tag)).merged()]

    def _by_stage(self, parts: list[Ranges], direction: int) -> tuple[list[Ranges], Array]:
        """Deals ranges to the stages by their tags' distance. Also counts rows at each distance."""
        runs = Ranges(*map(np.concatenate, zip(*parts, strict=True)))
        parts.clear()
        distance = direction * (np.arange(self.world) - self.rank) % self.world
        counts = np.zeros((1, self.world), np.int64)
        counts[0, distance] = np.bincount(runs.tag, runs.length, self.world)
        stages = self.route.stages
        stage = ((distance - 1) % stages).astype(np.int16)[runs.tag]
        order = np.split(by_rank(stage), np.bincount(stage, minlength=stages).cumsum()[:-1])
        return [runs.take(some) for some in order], counts
