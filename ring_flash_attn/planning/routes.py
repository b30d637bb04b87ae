"""Makes a strategy's free choices, and that of "auto", by simulating them.

It uses only what all ranks know alike, so all choose alike. Training brings a new pack each step,
and simulating takes milliseconds. So packs that are much alike share one choice, which is made for
a pack that is typical of them, and never depends on which of them came first.
"""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .balance import balanced
from .cache import Cache
from .cluster import Cluster
from .fields import Link
from .layout import Layout
from .limits import MAX_TOKENS
from .mask import Mask, Window
from .simulate import Simulator, link_cost
from .spec import Route, Spec, accum_dtype
from .traffic import Survey, hops

log = logging.getLogger("ring_flash_attn")

# The memory that a route may take: so many bytes, or so many times a rank's q, k and v.
_ROOM, _ROOM_IN_INPUTS = 1.25 * 2**30, 8
# A route is charged more than its time: this share of it if it fills the room, and this share of
# the host's time, which the rest of a model needs too.
_FOR_MEMORY, _FOR_HOST = 0.04, 0.25
_HOPELESS = 1.1  # More stages will not catch up with a rival that is so much faster.
_EVERYWHERE = "zigzag", "striped", "contiguous per document"  # Each document is on all ranks.


class _Option(NamedTuple):
    excess: float  # Memory beyond the room.
    charge: float
    seconds: float
    route: Route


_simulated: Cache[list[_Option]] = Cache(1024)  # By digests, so that it keeps no pack alive.


class _Kind(NamedTuple):
    """A layout in round figures."""

    cut: str
    world: int
    tokens: int
    longest: int
    others: int  # The length of the document that a token outside the longest is in, on average.

    @classmethod
    def of(cls, layout: Layout) -> "_Kind":
        lengths, total = np.diff(layout._boundaries), layout.num_tokens
        tokens, longest = min(_rounded(total, 4), MAX_TOKENS), int(lengths.max())
        others = (int(lengths @ lengths) - longest**2) // max(total - longest, 1)
        longest = 8 * tokens // _rounded(8 * total // longest, 3) if total else 0
        others = _rounded(others, 2) if longest < tokens else tokens
        return cls(layout._kind, layout.world_size, tokens, longest, others)

    def typical(self, mask: Mask | Window) -> Layout:
        boundaries = np.r_[0, self.longest : self.tokens : max(self.others, 1), self.tokens]
        given = balanced(boundaries, self.world, mask) if self.cut == "balanced" else None
        return Layout(self.cut, boundaries, self.world, given)


def _rounded(n: int, bits: int) -> int:
    unit = 1 << max(n.bit_length() - bits, 0)
    return (n + unit // 2) // unit * unit


def choose(spec: Spec, cluster: Cluster) -> Route:
    layout, shape, name, world = spec.layout, spec.shape, spec.strategy, spec.layout.world_size
    if name == "allgather" and (world > 1 or spec.gathered_heads):
        # By default, about as many bytes at a time as a rank's own K/V.
        kv_heads = spec.gathered_heads or max(1, shape.kv_heads // world)
        return Route(name, heads=shape.heads // shape.kv_heads * kv_heads)
    if world == 1 or name == "ring" or (name == "ulysses" and cluster.team(shape.kv_heads) == 1):
        return _ring(spec)

    # Where documents stay together on many ranks, it matters just where the long ones fall.
    few = world <= 8 and not cluster.hosts.any() and layout._kind != "from_indices"
    pack = _Kind.of(layout) if spec.by_document and (few or layout._kind in _EVERYWHERE) else layout
    call = (x._digest if isinstance(x, Layout | Mask) else x for x in (pack, *spec[1:]))
    key = *call, cluster.hosts.tobytes(), cluster.rates
    options = _simulated.get(key, lambda: _options(pack, spec, cluster))
    if (route := options[0].route).strategy != "direct":  # How far keys go is this very pack's.
        route = route._replace(stages=int(hops(spec, route.team).max()))
    if name == "auto":
        times = ", ".join(f"{x.route.strategy} {x.seconds * 1e3:.2f} ms" for x in options)
        log.debug('"auto" takes %s for %s; modelled: %s', route, layout, times)
    return route


def _options(pack: _Kind | Layout, spec: Spec, cluster: Cluster) -> list[_Option]:
    """The best of each strategy that has a chance, in order."""
    if isinstance(pack, _Kind):
        spec = spec._replace(layout=pack.typical(spec.mask))
    shape, options = spec.shape, []
    group, team = shape.heads // shape.kv_heads, cluster.team(shape.kv_heads)
    if spec.strategy != "direct" and team > 1:
        steps, heads = int(hops(spec, team).max()), shape.heads // team
        # A slice is whole groups, or half of a lone one.
        sizes = {-(-heads // group // n) * group for n in (1, 2, 4)}
        sizes |= {group // 2} if heads == group and group % 2 == 0 else set()
        routes = [Route("ulysses", steps, size, team) for size in sorted(sizes, reverse=True)]
        options.append(_best(routes, Survey(spec, team), cluster))
    if spec.strategy != "ulysses":
        options += _in_place(Survey(spec), cluster, options[0].charge if options else np.inf)
    return sorted(options)


def _in_place(survey: Survey, cluster: Cluster, rival: float) -> Iterator[_Option]:
    """The best of "direct", and a ring. Long schedules are built only if they have a chance."""
    spec, world, rows = survey.spec, survey.world, survey.received[:, 1:]
    shape, needed = spec.shape, rows.sum(1)
    # A row of keys travels twice, and its gradients once. A stage holds each of them twice.
    row = shape.batch * shape.kv_heads * (shape.head_dim + shape.v_head_dim)
    keys, sums = row * shape.dtype.itemsize, row * accum_dtype(shape.dtype).itemsize
    _, a_byte, _ = link_cost(survey, Route("direct", 1), cluster, Link("direct"))
    if a_byte.max() * (2 * keys + sums) > rival:
        return
    fewest = min(needed.max() * 2 * (keys + sums) / _room(spec), world - 1)
    stages = {min(n, world - 1) for power in range(13) for n in (2**power, 3 * 2**power)}
    routes = [Route("direct", n) for n in sorted(stages) if n >= fewest]
    yield (direct := _best(routes, survey, cluster, rival))

    # A ring computes what "direct" does. It can win unless it moves far more rows.
    moved = (np.flatnonzero(rows.any(0)).max(initial=-1) + 1) * survey.team_keys.sum() / world
    if spec.strategy == "auto" and moved <= 2 * needed.mean():
        if direct.charge < _HOPELESS * rival or direct.excess or cluster.hosts.any():
            yield _best([_ring(spec)], survey, cluster)


def _room(spec: Spec) -> float:
    shape = spec.shape
    queries, keys = (int(x._cut.counts.max()) for x in (spec.layout, spec.key_layout))
    elements = queries * shape.heads * shape.head_dim
    elements += keys * shape.kv_heads * (shape.head_dim + shape.v_head_dim)
    return max(_ROOM, _ROOM_IN_INPUTS * shape.batch * shape.dtype.itemsize * elements)


def _ring(spec: Spec) -> Route:
    return Route("ring", int(hops(spec, 1).max()))


def _best(routes: list[Route], survey: Survey, cluster: Cluster, rival: float = np.inf) -> _Option:
    """More stages need less memory and hide more, until they cost more than that saves."""
    found, room = _Option(math.inf, math.inf, math.inf, routes[0]), _room(survey.spec)
    for route in routes:
        simulator = Simulator(survey, route, cluster)
        filled = simulator.memory().max() / room
        option = _Option(filled, math.inf, math.inf, route)
        if filled <= 1:
            seconds, host, _ = simulator.run()
            charge = seconds * (1 + _FOR_MEMORY * filled) + _FOR_HOST * host
            option = _Option(0, charge, seconds, route)
        if option >= found and not found.excess:
            break
        found = min(found, option)
        if _HOPELESS * rival < found.charge < math.inf:
            break
    return found
