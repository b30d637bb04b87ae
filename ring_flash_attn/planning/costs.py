"""What a call costs every rank, without running it.

Tokens, pairs and bytes are exact. Memory and time are a model, whose assumptions are listed in
docs/strategies.md. It follows the engines in `parallel` phase by phase, for all ranks at once.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .boundaries import Array
from .needs import Demand, between_teams, direct_visits, ring_hops
from .spans import EARLY_SHARE, Sight
from .strategies import Rates, Route, Shape

TILE = 128  # Kernels compute whole tiles of this many rows and columns.


class Phase(NamedTuple):
    """When each rank's kernel and transfers start and stop, as [ranks, 2] seconds."""

    backward: bool
    kernel: Array
    transfers: Array


class Cost(NamedTuple):
    """Of a forward and a backward. Arrays are by rank."""

    pairs: Array  # Visible pairs computed. A share of the heads counts as that share of a pair.
    sent: Array  # [2, ranks]: bytes in the forward, and in the backward.
    memory: Array  # Peak bytes beyond q, k, v, out and dout.
    seconds: float
    timeline: list[Phase]


class _Survey(NamedTuple):
    """By team, where a team is one rank unless the strategy is "ulysses"."""

    tokens: Array
    pairs: Array
    rows: Array  # [r, o]: keys of o that r sees.
    area: Array  # [r, o]: pairs in the tiles that r computes against o's keys.
    joint_area: Array  # The same against all keys in one block.


class _Messages(NamedTuple):
    source: Array
    target: Array
    size: Array
    rate: float | None = None  # By default, that of the link between the two.


class _Step(NamedTuple):
    """A `plans.Step` of every rank."""

    area: Array
    rows: Array
    keys_from: Array
    sums_to: Array


class Model:
    """One layout and mask on one cluster. `hosts` gives each rank's machine."""

    def __init__(self, demand: Demand, shape: Shape, hosts: Sequence[int], rates: Rates) -> None:
        self._demand, self._shape, self._hosts, self._rates = demand, shape, np.array(hosts), rates
        self._rank, self._tokens = np.arange(len(hosts)), demand.runs.counts
        self._surveys: dict[int, _Survey] = {}

    def cost(self, route: Route, timeline: bool = False) -> Cost:
        size = route.degree if route.strategy == "ulysses" else 1
        if size not in self._surveys:
            self._surveys[size] = _survey(self._demand, size)
        survey, clock = self._surveys[size], _Clock(self._hosts, self._rates, timeline)
        if route.strategy == "allgather":
            memory = self._allgather(clock, survey, route.degree)
        else:
            memory = self._ring(clock, survey, size, direct=route.strategy == "direct")
        pairs = np.repeat(survey.pairs, size) / size
        return Cost(pairs, clock.sent, memory, float(clock.now.max()), clock.timeline)

    def _ring(self, clock: "_Clock", survey: _Survey, size: int, direct: bool) -> Array:
        """Runs the ring engine between teams of `size`, and returns the memory."""
        shape, rank, team = self._shape, self._rank, self._rank // size
        steps = self._direct_steps(survey) if direct else self._ring_steps(survey, size)
        keys, sums = shape.key_bytes() // size, shape.key_bytes(wide=True) // size
        own, traded = survey.area[team, team], shape.traded_bytes()

        for backward, flops in enumerate(shape.flops()):
            clock.backward = bool(backward)
            clock.phase(0, self._all_to_all(size, traded[2 * backward], homeward=False))
            areas = [own, *(step.area for step in steps)]
            if backward and steps:
                areas = [own * EARLY_SHARE, *areas[1:], own * (1 - EARLY_SHARE)]
            for phase, area in enumerate(areas):
                coming = steps[phase : phase + 1]
                leaving = steps[phase - 2 : phase - 1] if backward and phase >= 2 else []
                messages = [_Messages(step.keys_from, rank, step.rows * keys) for step in coming]
                messages += [_Messages(rank, step.sums_to, step.rows * sums) for step in leaving]
                clock.phase(area * (flops / size), messages)
            clock.phase(0, self._all_to_all(size, traded[2 * backward + 1], homeward=True))

        held = survey.tokens[team]
        dq = shape.batch * shape.heads * shape.head_size * shape.wide_itemsize // size
        buffers = _buffer_bytes(steps, direct, keys, sums)
        capacity = np.max([held, *(step.rows for step in steps)], axis=0)
        grads = traded[3] // size
        peak = held * dq + np.maximum(capacity * buffers, held * grads)
        return peak + (held * traded[2] // size if size > 1 else 0)

    def _ring_steps(self, survey: _Survey, size: int) -> list[_Step]:
        rank, world, team = self._rank, len(self._rank), self._rank // size
        hops = ring_hops(between_teams(self._demand.needs, size))[team]
        before, after, steps = (rank - size) % world, (rank + size) % world, []
        for distance in range(1, hops.max() + 1):
            owner = (rank - distance * size) % world
            rows = survey.tokens[team[owner]] * (hops[owner] >= distance)
            sums_to = np.where(hops[owner] > distance, after, owner)
            steps.append(_Step(survey.area[team, team[owner]], rows, before, sums_to))
        return steps

    def _direct_steps(self, survey: _Survey) -> list[_Step]:
        steps = []
        for owner in direct_visits(self._demand.needs):
            area, rows = (x[self._rank, owner] * (owner >= 0) for x in (survey.area, survey.rows))
            steps.append(_Step(area, rows, owner, owner))
        return steps

    def _all_to_all(self, size: int, token_bytes: int, homeward: bool) -> list[_Messages]:
        rank, messages = self._rank, []
        for shift in range(1, size):
            peer = rank - rank % size + (rank + shift) % size
            tokens = self._tokens[peer if homeward else rank]
            messages.append(_Messages(rank, peer, tokens * (token_bytes // size)))
        return messages

    def _allgather(self, clock: "_Clock", survey: _Survey, heads: int) -> Array:
        shape, rank, world, rates = self._shape, self._rank, len(self._rank), self._rates
        groups = [min(heads, shape.kv_heads - at) for at in range(0, shape.kv_heads, heads)]
        padded, machines = int(self._tokens.max()), np.bincount(self._hosts)
        keys, sums = (shape.key_bytes(wide) // shape.kv_heads for wide in (False, True))
        # A collective uses the network links of all of a machine's GPUs together.
        rate = min(rates.link, rates.network * machines.min() if len(machines) > 1 else np.inf)

        def collective(group: int, head_bytes: int) -> list[_Messages]:
            count = groups[group] if 0 <= group < len(groups) else 0
            size = np.full(world, (world - 1) * padded * count * head_bytes)
            return [_Messages(rank, (rank + 1) % world, size, rate)]

        for backward, flops in enumerate(shape.flops()):
            clock.backward = bool(backward)
            for group, count in enumerate([0, *groups, 0], -1):
                clock.now[:] = clock.now.max()
                messages = collective(group + 1, keys) + collective(group - 1, sums * backward)
                clock.phase(survey.joint_area * (flops * count / shape.kv_heads), messages)

        gathered = world * padded * heads * (3 * keys + 3 * sums)
        return gathered + padded * shape.key_bytes(True) + self._tokens * shape.traded_bytes()[3]


class _Clock:
    """In a phase, each rank posts its transfers, runs a kernel, and waits for both."""

    def __init__(self, hosts: Array, rates: Rates, record: bool) -> None:
        self._hosts, self._rates, self._record = hosts, rates, record
        self.now, self.sent = np.zeros(len(hosts)), np.zeros((2, len(hosts)), np.int64)
        self.backward = False
        self.timeline: list[Phase] = []

    def phase(self, flops: Array | float, messages: Iterable[_Messages]) -> None:
        rates, now = self._rates, self.now
        outgoing, incoming, flights = np.zeros_like(now), np.zeros_like(now), []
        for source, target, size, rate in messages:
            source, target, size = (x[size > 0] for x in (source, target, size))
            near = self._hosts[source] == self._hosts[target]
            seconds = size / (rate or np.where(near, rates.link, rates.network))
            self.sent[int(self.backward), source] += size  # No rank is a source twice in one list.
            outgoing[source] += seconds
            incoming[target] += seconds
            flights.append((source, target))

        begun, arrived = np.full_like(now, np.inf), now.copy()
        for source, target in flights:
            # A message starts once both ends have posted it, and shares their links with others.
            start = np.maximum(now[source], now[target])
            stop = start + rates.latency + np.maximum(outgoing[source], incoming[target])
            for end in (source, target):
                begun[end] = np.minimum(begun[end], start)
                arrived[end] = np.maximum(arrived[end], stop)

        computed = now + flops / rates.kernel + rates.latency * (flops > 0)
        if self._record:
            spans = np.stack([now, computed], 1), np.stack([np.minimum(begun, arrived), arrived], 1)
            self.timeline.append(Phase(self.backward, *spans))
        self.now = np.maximum(computed, arrived)


def _buffer_bytes(steps: list[_Step], direct: bool, keys: int, sums: int) -> int:
    """For each row, in the ring engine's backward on the rank that needs most."""
    if not steps:
        return 0
    # Two buffers of keys and two of sums take turns, and one receives. The early block's sums wait
    # beside them: under a causal mask, its share of the keys is the root of its share of the pairs.
    total = 2 * keys + round((3 + EARLY_SHARE**0.5) * sums)
    uneven = np.count_nonzero(steps[-1].rows) < np.count_nonzero(steps[0].rows)
    if uneven or (direct and len(steps) > 1):
        # Sums that come home early wait too, and one more buffer lends keys or receives.
        total += sums + (keys if direct else sums)
    return total


def _survey(demand: Demand, size: int) -> _Survey:
    teams = demand.runs.world_size // size
    held = [demand.runs.joint_indices(team * size, size) for team in range(teams)]
    tokens, pairs = np.array([len(x) for x in held]), np.zeros(teams, np.int64)
    tiles = -(-tokens // TILE)

    # A stretch is as many rows of one tile as see one range of keys between them.
    stretches = []
    for team, first_tile in enumerate(np.cumsum(tiles) - tiles):
        _, _, first, stop = Sight.of(held[team], demand.boundaries, demand.window)
        pairs[team] = (stop - first).sum()
        opens = np.ones(len(first) + 1, bool)
        opens[1:-1] = first[1:] > stop[:-1]
        opens[::TILE] = True
        row = np.flatnonzero(opens[:-1])
        stretches.append([first_tile + row // TILE, first[row], stop[opens[1:]]])
    tile, first, stop = np.concatenate(stretches, axis=1)
    tile_owner, views = np.repeat(np.arange(teams), tiles), demand.views

    def area(columns: Array) -> Array:
        whole_tiles = np.ceil(np.bincount(tile, columns, len(tile_owner)) / TILE)
        return np.bincount(tile_owner, whole_tiles * TILE**2, teams)

    rows, areas = np.zeros((teams, teams), np.int64), np.zeros((teams, teams))
    for owner, keys in enumerate(held):
        areas[:, owner] = area(np.searchsorted(keys, stop) - np.searchsorted(keys, first))
        if size == 1:  # Only "direct" asks.
            seen = np.searchsorted(keys, views.stop) - np.searchsorted(keys, views.first)
            rows[:, owner] = np.bincount(views.rank, seen, teams)
    return _Survey(tokens, pairs, rows, areas, area(stop - first))
