"""Plays a Schedule on paper. Bytes are exact; time and memory are a model.

docs/strategies.md lists its assumptions. A rank has three clocks: its host's, its compute stream's
and its transfers'. Arrays have a line for each rank of the Survey.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from .boundaries import Array
from .cluster import Cluster
from .fields import OWN, Link, Rows
from .schedule import Attend, Exchange, Wait
from .spec import Route
from .strategies import Pass, schedule
from .traffic import TILE, Survey

# Seconds and bytes a second, as measured on an H200 with the slower of two hosts.
_HOST_CALL, _HOST_LAUNCH, _HOST_EXCHANGE, _HOST_MESSAGE = 300e-6, 25e-6, 70e-6, 40e-6
_LAUNCH, _LATENCY, _MEMORY = 5e-6, 20e-6, 3e12
_START = 2.4  # A program's start and end take as long as this many of its steps.
_PROGRAMS = 132  # That run at once.
MOST_FOR_ALL_TO_ALL = 16  # On more ranks, a collective would connect too many that send nothing.


class Span(NamedTuple):
    kind: str  # "forward", "backward" or "transfer"
    start: Array
    stop: Array


class Cost(NamedTuple):
    """Of a forward and a backward."""

    seconds: float  # Of the slowest rank's device or host.
    host: float
    timeline: list[Span]


def is_collective(link: Link, route: Route, world: int) -> bool:
    """Whether all ranks make one call for it. That is less work for the host than many sends."""
    if link.kind == "direct":
        return world <= MOST_FOR_ALL_TO_ALL
    return link.kind == "gather" or (link.kind == "team" and route.team == world)


class Simulator:
    def __init__(self, survey: Survey, route: Route, cluster: Cluster) -> None:
        self.survey, self.route, self.cluster, spec = survey, route, cluster, survey.spec
        tasks = (Pass(backward, accumulate=spec.accumulate) for backward in (False, True))
        self.passes = [schedule(route, spec.shape, task) for task in tasks]
        self._kernels: dict[tuple[Rows, int, bool], Array] = {}

    def memory(self) -> Array:
        """The backward's peak, in bytes beyond q, k, v, out and dout."""
        backward, count, stages = self.passes[1], self.survey.count, self.route.stages
        sizes: dict[str, Array] = {}
        held = peak = np.zeros(len(self.survey.ranks))
        for _, allocate, free in backward.steps:
            for name in allocate:
                needs = [count(x, stages) * width for x, width in backward.buffers[name].items()]
                sizes[name] = functools.reduce(np.maximum, needs)
                held = held + sizes[name]
            peak = np.maximum(peak, held) if allocate else peak
            for name in free:
                held = held - sizes[name]
        return peak

    def sent(self) -> Array:
        """[2, ranks]: bytes for other ranks, in the forward and in the backward."""
        total, ranks = np.zeros((2, len(self.survey.ranks)), np.int64), self.survey.ranks
        for line, plan in zip(total, self.passes, strict=True):
            for op, _, _ in plan.steps:
                for message in op.messages if type(op) is Exchange else ():
                    peers, rows = self.survey.flows(message.link, self.route.stages)[message.back]
                    line += message.width * (rows * (peers != ranks[:, None])).sum(1)
        return total

    def run(self) -> Cost:
        compute = wire = np.zeros(len(self.survey.ranks))
        host, timeline, count, stages = 0.0, [], self.survey.count, self.route.stages
        link, batch = functools.cache(self._link), self.survey.spec.shape.batch
        for name, plan in zip(("forward", "backward"), self.passes, strict=True):
            host += _HOST_CALL
            arrivals: dict[int, Array] = {}
            for place, (op, _, _) in enumerate(plan.steps):
                if type(op) is Wait:
                    compute = np.maximum(compute, arrivals[op.place])
                elif type(op) is Exchange:
                    # It starts once its peers have posted it too. Its messages share the links.
                    start = posted = np.maximum(compute, wire)
                    seconds: Any = _LATENCY
                    for message in op.messages:
                        peers, a_byte, host_seconds = link(message.link)
                        start = np.maximum(start, posted[peers].max(1))
                        seconds, host = seconds + message.width * a_byte, host + host_seconds
                    wire = arrivals[place] = start + seconds
                    timeline.append(Span("transfer", start, wire))
                elif type(op) is Attend:
                    start, compute = compute, compute + self._kernel(op, name == "backward")
                    timeline.append(Span(name, start, compute))
                    host += _HOST_LAUNCH
                else:
                    compute, host = compute + _LAUNCH, host + _HOST_LAUNCH
                    for rows, width in plan.moved[place].items():
                        compute += count(rows, stages) * (width * batch / _MEMORY)
        return Cost(max(float(compute.max()), host), host, timeline)

    def _kernel(self, op: Attend, backward: bool) -> Array:
        if (found := self._kernels.get((op.keys, len(op.heads), backward))) is not None:
            return found
        survey, shape, stages = self.survey, self.survey.spec.shape, self.route.stages
        heads, area = shape.batch * len(op.heads), survey.work(op.keys, stages)
        # A program owns a tile of queries in the forward, and of keys in the backward.
        programs = (survey.count(op.keys if backward else OWN, stages) + 1) * (heads / TILE)
        steps = area * (heads / TILE**2) + (area > 0) * programs * _START
        # The longest program takes about twice the mean, and the last ones leave idle room.
        waves = programs / _PROGRAMS
        steps *= np.maximum(2, waves + 1 / 8) / np.maximum(waves, 1 / _PROGRAMS)
        flop = (5 if backward else 2) * (shape.head_dim + shape.v_head_dim) * TILE**2
        found = _LAUNCH + steps * (flop / self.cluster.rates.tflops / 1e12)
        return self._kernels.setdefault((op.keys, len(op.heads), backward), found)

    def _link(self, link: Link) -> tuple[Array, Array, float]:
        """The lines of a rank's peers; its seconds for a byte of each row; and the host's."""
        survey, rates, hosts = self.survey, self.cluster.rates, np.array(self.cluster.hosts)
        peers, rows = map(np.array, zip(*survey.flows(link, self.route.stages), strict=True))
        me, collective = survey.ranks[:, None], is_collective(link, self.route, len(hosts))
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
