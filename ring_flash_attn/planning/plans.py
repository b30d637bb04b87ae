"""One rank's plan for a call: what it computes at each step, and what it sends and receives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .boundaries import Array
from .cache import Cache
from .layout import Layout
from .needs import Demand, between_teams, direct_visits, ring_hops
from .runs import Runs
from .spans import Block, Sight, Window


@dataclass(frozen=True, eq=False)
class Rows:
    """A choice of rows from a tensor, in order."""

    index: Array
    derived: dict[object, Any] = field(default_factory=dict, repr=False)  # As in `Spans`.

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def as_slice(self) -> slice | None:
        """The same rows as a slice, if they are consecutive."""
        first = int(self.index[0]) if len(self) else 0
        return slice(first, first + len(self)) if (np.diff(self.index) == 1).all() else None


class Own(NamedTuple):
    """Some of this rank's own keys, and the peer at the other end of their transfer."""

    peer: int
    rows: Rows


class Step(NamedTuple):
    """A visit by another rank's keys, and this rank's part in the other visits of that step.

    Keys travel during the step before; their gradients leave during the step after.
    """

    block: Block | None = None  # The visiting keys.
    keys_from: int | None = None
    lend: Own | None = None  # Own keys that set out for this step.
    relay_to: int | None = None  # Where the previous step's visitors go on to.
    sums_from: int | None = None  # Who has the visitors' gradients so far.
    sums_to: int | None = None  # Who gets them once this rank has added its part.
    collect: Own | None = None  # Gradients of own keys that come home after this step.


class RingPlan(NamedTuple):
    """For "ring" and "direct"."""

    own: Block
    steps: tuple[Step, ...]


class GatherPlan(NamedTuple):
    """For "allgather": every rank contributes `padded` rows, and one block covers them."""

    block: Block
    padded: int
    keys: Rows  # The block's keys among the gathered rows.
    heads: int  # How many K/V heads are gathered at a time.


class UlyssesPlan(NamedTuple):
    """For "ulysses": a team trades tokens for heads, then a ring runs between the teams."""

    counts: tuple[int, ...]  # Of each member's tokens.
    member: int
    to_order: Rows  # Takes the team's tokens from member after member into global order,
    to_members: Rows  # and this takes them back.
    ring: RingPlan


Plan: TypeAlias = RingPlan | GatherPlan | UlyssesPlan

cache: Cache[Plan] = Cache()


def plan(layout: Layout, rank: int, window: Window, strategy: str, degree: int = 1) -> Plan:
    """`degree` is the heads gathered at a time for "allgather", and the team size for "ulysses"."""

    def build() -> Plan:
        demand = Demand.of(layout, window)
        if strategy == "allgather":
            return _allgather(demand, rank, degree)
        if strategy == "ulysses":
            return _ulysses(demand, rank, degree)
        if strategy == "direct":
            return _direct(demand, rank)
        return _ring(demand, demand.needs, demand.runs.indices, rank)

    return cache.get((layout, rank, window, strategy, degree), build, weight=layout.num_tokens)


def _ring(demand: Demand, needs: Array, indices: Callable[[int], Array], rank: int) -> RingPlan:
    world, hops = len(needs), ring_hops(needs)
    before, after = (rank - 1) % world, (rank + 1) % world
    queries = Sight.of(indices(rank), demand.boundaries, demand.window)
    everything = Rows(np.arange(len(queries.token)))

    steps = []
    for distance in range(1, hops.max() + 1):
        owner, step = (rank - distance) % world, Step()
        if hops[owner] >= distance:
            step = Step(
                Block.of(queries, indices(owner)),
                keys_from=before,
                sums_from=before if distance > 1 else None,
                sums_to=after if hops[owner] > distance else owner,
            )
        if distance == 1 and hops[rank]:
            step = step._replace(lend=Own(after, everything))
        elif hops[(owner + 1) % world] >= distance:
            step = step._replace(relay_to=after)
        if hops[rank] == distance:
            step = step._replace(collect=Own((rank + distance) % world, everything))
        steps.append(step)
    return RingPlan(Block.of(queries, queries.token), tuple(steps))


def _direct(demand: Demand, rank: int) -> RingPlan:
    queries = Sight.of(demand.runs.indices(rank), demand.boundaries, demand.window)
    steps = []
    for visitors in direct_visits(demand.needs).tolist():
        step = Step()
        if (owner := visitors[rank]) >= 0:
            keys = demand.runs.indices(owner)
            block = Block.of(queries, keys[demand.seen_by(rank, keys)])
            step = Step(block, keys_from=owner, sums_to=owner)
        if rank in visitors:
            reader = visitors.index(rank)
            lent = Own(reader, Rows(demand.seen_by(reader, queries.token)))
            step = step._replace(lend=lent, collect=lent)
        steps.append(step)
    return RingPlan(Block.of(queries, queries.token), tuple(steps))


def _allgather(demand: Demand, rank: int, heads: int) -> GatherPlan:
    runs = demand.runs
    queries = Sight.of(runs.indices(rank), demand.boundaries, demand.window)
    keys = np.arange(queries.first[0], queries.stop[-1]) if runs.counts[rank] else queries.token
    rows = Rows(gathered_rows(runs)[keys])
    return GatherPlan(Block.of(queries, keys), int(runs.counts.max()), rows, heads)


def gathered_rows(runs: Runs) -> Array:
    """Where each token lands in an all-gather of shards that are padded to the longest."""
    rows, padded = np.empty(runs.counts.sum(), np.int64), runs.counts.max()
    for rank, count in enumerate(runs.counts):
        rows[runs.indices(rank)] = rank * padded + np.arange(count)
    return rows


def _ulysses(demand: Demand, rank: int, size: int) -> UlyssesPlan:
    runs, needs, (team, member) = demand.runs, between_teams(demand.needs, size), divmod(rank, size)
    ring = _ring(demand, needs, lambda team: runs.joint_indices(team * size, size), team)
    shards = [runs.indices(peer) for peer in range(team * size, (team + 1) * size)]
    to_order = np.argsort(np.concatenate(shards), kind="stable")
    to_members = np.empty_like(to_order)
    to_members[to_order] = np.arange(len(to_order))
    return UlyssesPlan(tuple(map(len, shards)), member, Rows(to_order), Rows(to_members), ring)
