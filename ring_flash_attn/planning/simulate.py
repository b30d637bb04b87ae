"""Plays a Schedule on paper. Bytes are exact; time and memory are a model.

docs/strategies.md lists its assumptions. A rank has three clocks: its host's, its compute stream's
and its transfers'. Arrays have a line for each rank of the Survey.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from .boundaries import Array
from .cluster import Cluster
from .fields import OWN, Link
from .schedule import Attend, Exchange, Schedule, Wait, fields, is_collective
from .spec import Route
from .strategies import Pass, schedule
from .traffic import TILE, Survey

# Seconds, and bytes a second: round figures from an H200 and its host.
_HOST_CALL, _HOST_LAUNCH, _HOST_EXCHANGE, _HOST_MESSAGE = 250e-6, 40e-6, 80e-6, 40e-6
_LAUNCH, _LATENCY, _MEMORY = 3e-6, 20e-6, 3.5e12
_START = 2.4  # A program's start and end take as long as this many of its steps.
_PROGRAMS = 132  # That run at once.


class Span(NamedTuple):
    kind: str  # "forward", "backward" or "transfer"
    start: Array
    stop: Array


class Cost(NamedTuple):
    seconds: float  # Of the slowest rank's device or host.
    host: float
    timeline: list[Span]


class _Ledger(NamedTuple):
    """A Schedule's bytes, for any numbers of rows. An entry is a line of its `rows`, and bytes."""

    held: tuple[Array, Array]  # An entry for each allocation and release, in order.
    moved: tuple[Array, Array, Array]  # The step too, for each tensor that is read or written.


@functools.lru_cache(256)
def _ledger(plan: Schedule, batch: int) -> _Ledger:
    lines = {rows: line for line, rows in enumerate(plan.rows)}
    held, moved = [], []
    for place, (op, allocate, free) in enumerate(plan.steps):
        for sign, names in ((1, allocate), (-1, free)):
            held += [(lines[x.rows], sign * x.row_bytes) for x in (plan.buffers[n] for n in names)]
        for x in fields(op):
            size = batch * x.members * len(x.heads) * x.dim * x.dtype.itemsize
            moved.append((lines[x.rows], size, place))
    return _Ledger(tuple(np.array(held).T), tuple(np.array(moved).T))


class Simulator:
    def __init__(self, survey: Survey, route: Route, cluster: Cluster) -> None:
        self.survey, self.route, self.cluster, spec = survey, route, cluster, survey.spec
        tasks = (Pass(backward).under(spec) for backward in (False, True))
        self.passes = [schedule(route, spec.shape, task) for task in tasks]
        self._ledgers = [_ledger(plan, spec.shape.batch) for plan in self.passes]
        count = functools.partial(survey.count, stages=route.stages)
        self._counts = [np.array([*map(count, plan.rows)]) for plan in self.passes]

    def memory(self) -> Array:
        """The backward's peak, in bytes beyond q, k, v, out and dout."""
        line, size = self._ledgers[1].held
        return (self._counts[1][line] * size[:, None]).cumsum(0).max(0)

    def sent(self) -> Array:
        """[2, ranks]: bytes for other ranks, in the forward and in the backward."""
        total, ranks = np.zeros((2, len(self.survey.ranks)), np.int64), self.survey.ranks
        for line, plan in zip(total, self.passes, strict=True):
            for op, _, _ in plan.steps:
                for message in op.messages if type(op) is Exchange else ():
                    peers, rows = self.survey.flows(message.link, self.route.stages)[message.back]
                    line += message.width * (rows * (peers != ranks[:, None])).sum(1)
        return total

    def run(self, with_backward: bool = True) -> Cost:
        compute = wire = np.zeros(len(self.survey.ranks))
        link = functools.cache(functools.partial(link_cost, self.survey, self.route, self.cluster))
        host, timeline = 0.0, []
        for backward, plan in enumerate(self.passes[: 1 + with_backward]):
            host, seconds = host + _HOST_CALL, self._launches(backward)
            arrivals: dict[int, Array] = {}
            for place, (op, _, _) in enumerate(plan.steps):
                if type(op) is Wait:
                    compute = np.maximum(compute, arrivals[op.place])
                elif type(op) is Exchange:
                    # It starts once its peers have posted it too. Its messages share the links.
                    start = posted = np.maximum(compute, wire)
                    busy: Any = _LATENCY
                    for message in op.messages:
                        peers, a_byte, host_seconds = link(message.link)
                        start = np.maximum(start, posted[peers].max(1))
                        busy, host = busy + message.width * a_byte, host + host_seconds
                    wire = arrivals[place] = start + busy
                    timeline.append(Span("transfer", start, wire))
                else:
                    start, compute, host = compute, compute + seconds[place], host + _HOST_LAUNCH
                    if type(op) is Attend:  # The backward adds up its further layers' results.
                        host += _HOST_LAUNCH * (1 + backward) * (len(self.survey.spec.layers) - 1)
                        timeline.append(Span(("forward", "backward")[backward], start, compute))
        return Cost(max(float(compute.max()), host), host, timeline)

    def _launches(self, backward: int) -> Array:
        """Seconds by step: for its bytes or, if it is an attention kernel, for its tiles."""
        survey, shape, stages = self.survey, self.survey.spec.shape, self.route.stages
        steps, (line, size, place) = self.passes[backward].steps, self._ledgers[backward].moved
        seconds = np.zeros((len(steps), len(survey.ranks)))
        np.add.at(seconds, place, self._counts[backward][line] * (size / _MEMORY)[:, None])

        kernels = {place: op for place, (op, _, _) in enumerate(steps) if type(op) is Attend}
        heads = np.array([[max(shape.batch, 1) * len(op.heads)] for op in kernels.values()])
        area = np.array([survey.work(op.keys, stages) for op in kernels.values()])
        # A program owns a tile of queries in the forward, and of keys in the backward.
        rows = [survey.count(x.keys if backward else OWN, stages) for x in kernels.values()]
        programs = np.maximum(np.array(rows) / TILE, 1) * heads
        tiles = area * heads / TILE**2 + (area > 0) * programs * _START
        # The longest program takes about twice the mean, and the last ones leave idle room.
        tiles *= np.maximum(2 * _PROGRAMS, programs + _PROGRAMS / 8) / programs
        flop = (5 if backward else 2) * (shape.head_dim + shape.v_head_dim) * TILE**2
        seconds[list(kernels)] = tiles * (flop / self.cluster.rates.tflops / 1e12)
        return seconds + _LAUNCH


def link_cost(
    survey: Survey, route: Route, cluster: Cluster, link: Link
) -> tuple[Array, Array, float]:
    """The lines of a rank's peers; its seconds for a byte of each row; and the host's."""
    rates, hosts = cluster.rates, cluster.hosts
    peers, rows = map(np.array, zip(*survey.flows(link, route.stages), strict=True))
    me, collective = survey.ranks[:, None], is_collective(link, route, len(hosts))
    rows *= peers != me
    seconds = rows.sum(2) / rates.link
    if hosts.any() and link.kind == "gather":  # It uses all of a machine's network links.
        seconds *= max(1, rates.link / rates.network / np.bincount(hosts).min())
    elif hosts.any():
        far = (rows * (hosts[peers] != hosts[me])).sum(2)
        seconds = np.maximum(seconds - far / rates.link, far / rates.network)
        seconds = np.maximum(seconds, rows.max(2) / rates.to_one_peer(len(hosts)))
    if collective:
        return survey.line[None], seconds.max(0) / 1e9, _HOST_EXCHANGE
    lines, messages = survey.line[np.where(rows > 0, peers, me)], (rows > 0).sum((0, 2)).max()
    return np.hstack(lines), seconds.max(0) / 1e9, _HOST_EXCHANGE + _HOST_MESSAGE * messages
