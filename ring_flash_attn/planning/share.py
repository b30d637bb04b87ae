"""One rank's share of a call: which rows it sends, where those that arrive go, and its blocks.

Everything here takes time and memory for the rows that the rank sends and receives, and no more.
"""

from functools import cached_property

import numpy as np

from .boundaries import Array
from .cuts import Cut
from .fields import LOCAL, OWN, OWN_KEYS, Index, Link, Rows
from .layers import Layer, seen_by
from .runs import Ranges, by_rank, ranges, starts
from .spans import Block, Queries, blocks_of, count_below, split
from .spec import Route, Spec
from .traffic import Traffic

_RANGES_AT_ONCE = 2**19  # In tokens. Bounds the memory while their runs are listed.


class Share(Traffic):
    """`stated` queries stand in for the layout's, where a caller has brought its own."""

    def __init__(self, spec: Spec, route: Route, rank: int, stated: Queries | None = None) -> None:
        super().__init__(spec, route.team, np.array([rank]))
        self.route, self.rank, self.member = route, rank, rank % route.team
        self.held = self.held_keys = self.cut.held(self.ranks - self.member, route.team).merged()
        boundaries = spec.layout._boundaries, spec.key_layout._boundaries
        self.layers = (
            [stated] if stated else Queries.of(self.held.tokens(), *boundaries, spec.layers)
        )
        self.queries, self.keys = self.layers[0], self.layers[0].token
        if spec.kv_layout:
            self.held_keys = self.key_cut.held(self.ranks - self.member, route.team).merged()
            self.keys = self.held_keys.tokens()
        self._blocks: dict[Rows, list[Block]] = {}
        if route.strategy == "direct":
            remote = self._remote(seen_by(spec.layers, self.held), self.key_cut)
            self._incoming, self.received = self._by_stage(remote, -1)
            wanted = Ranges.united([self._wanted(layer) for layer in spec.layers])
            self._outgoing, self.sent = self._by_stage([wanted], 1)

    def rows(self, rows: Rows) -> int:
        if rows.which == "early" or rows == Rows("ordered", Link("gather")):
            return len(self.blocks(rows)[0].keys)
        if rows.link is None and self.team == 1:
            return len(self.queries.token if rows in (LOCAL, OWN) else self.keys)
        return int(self.count(rows, self.route.stages)[0])

    def blocks(self, keys: Rows) -> list[Block]:
        """The mask's layers over these keys."""
        if keys not in self._blocks:
            if keys.which in ("early", "late"):
                early, late = split(self.blocks(OWN_KEYS))
                self._blocks |= {Rows("early"): early, Rows("late"): late}
            else:
                self._blocks[keys] = blocks_of(self.layers, self._keys(keys.link))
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
            table = np.full((reader.max(initial=-1) + 1, len(self.keys)), -1, np.int32)
            table[reader.repeat(runs.length), rows] = np.arange(len(rows), dtype=np.int32)
            return table
        if link.kind != "gather":  # Rows arrive by owner.
            runs = self._incoming[link.step] if link.kind == "direct" else self._team_runs(link)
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
        if link is None:
            return self.keys
        if link.kind == "gather":
            spans = Ranges.chain([Ranges(x.first, x.stop, x.token).filled() for x in self.layers])
            return np.arange(spans.first.min(), spans.stop.max()) if len(spans.tag) else spans.tag
        if link.kind == "direct":
            return self._incoming[link.step].tokens()
        owner = (self.rank // self.team - link.step) % self.teams
        arrive = self.hops[owner] >= link.step
        return self.key_cut.indices(owner * self.team, self.team) if arrive else self.keys[:0]

    def _team_runs(self, link: Link) -> Ranges:
        if link.kind == "team":
            return self.cut.within(self.held)
        return self.key_cut.within(self.held_keys)

    @cached_property
    def _gathered(self) -> Array:
        keys = self.blocks(Rows("ordered", Link("gather")))[0].keys
        return self.key_cut.gathered_rows()[keys].astype(np.int32)

    def _remote(self, tokens: Ranges, cut: Cut) -> list[Ranges]:
        """Other ranks' runs among these tokens, tagged with their ranks."""
        parts = np.flatnonzero(np.diff(starts(tokens.length) // _RANGES_AT_ONCE)) + 1
        found = []
        for some in zip([0, *parts], [*parts, None], strict=True):
            runs = cut.within(tokens.take(slice(*some)))
            found.append(runs.take(runs.tag != self.rank))
        return found

    def _wanted(self, layer: Layer) -> Ranges:
        """Ranges of this rank's keys, tagged with a rank that sees them, by rank and disjoint."""
        found = []
        for readers in self._remote(layer.transposed.seen_by(self.held_keys), self.cut):
            found.append(self._rows(layer.hull(readers)).take(by_rank(readers.tag)).merged())
        rows = Ranges.chain(found)
        rows = rows.take(by_rank(rows.tag)).merged()
        return rows.inside(self._rows(layer.columns).filled()).merged() if layer.has_gaps else rows

    def _rows(self, keys: Ranges) -> Ranges:
        """Where they lie among this rank's."""
        return Ranges(*count_below(self.keys, keys.first, keys.stop), keys.tag)  # type: ignore[call-arg]

    def _by_stage(self, parts: list[Ranges], direction: int) -> tuple[list[Ranges], Array]:
        """Deals ranges to the stages by their tags' distance. Also counts rows at each distance."""
        runs = Ranges.chain(parts)
        parts.clear()
        distance = direction * (np.arange(self.world) - self.rank) % self.world
        counts = np.zeros((1, self.world), np.int64)
        counts[0, distance] = np.bincount(runs.tag, runs.length, self.world)
        stages = self.route.stages
        stage = ((distance - 1) % stages).astype(np.int16)[runs.tag]
        order = np.split(by_rank(stage), np.bincount(stage, minlength=stages).cumsum()[:-1])
        return [runs.take(some) for some in order], counts
