"""Makes a strategy's free choices, and that of "auto", by simulating them.

It uses only what all ranks know alike, so all choose alike.
"""

import logging
import math
from typing import NamedTuple

import numpy as np

from .cluster import Cluster
from .simulate import Simulator
from .spec import Route, Spec
from .traffic import Survey, hops

log = logging.getLogger("ring_flash_attn")

# The memory that a route may take: so many bytes, or so many times a rank's q, k and v.
_ROOM, _ROOM_IN_INPUTS = 1.25 * 2**30, 8
# A route is charged more than its time: this share of it if it fills the room, and this share of
# the host's time, which the rest of a model needs too.
_FOR_MEMORY, _FOR_HOST = 0.04, 0.25
_HOPELESS = 1.15  # More stages will not catch up with a rival that is so much faster.


class _Option(NamedTuple):
    excess: float  # Memory beyond the room.
    charge: float
    seconds: float
    route: Route


def choose(spec: Spec, cluster: Cluster) -> Route:
    layout, shape, name = spec.layout, spec.shape, spec.strategy
    world, group, team = (
        layout.world_size,
        shape.heads // shape.kv_heads,
        cluster.team(shape.kv_heads),
    )
    if name == "allgather" and (world > 1 or spec.gathered_heads):
        # By default, about as many bytes at a time as a rank's own K/V.
        return Route(name, heads=group * (spec.gathered_heads or max(1, shape.kv_heads // world)))
    if world == 1 or name == "ring" or (name == "ulysses" and team == 1):
        return _ring(spec)

    options = []
    if name != "direct" and team > 1:
        steps, heads = int(hops(layout, spec.window, team).max()), shape.heads // team
        # At most four slices. Each is whole groups, or divides one.
        sizes = {-(-heads // group // n) * group for n in (1, 2, 4)}
        sizes |= {group // n for n in (2, 4) if group % n == 0 and heads * n <= 4 * group}
        routes = [Route("ulysses", steps, size, team) for size in sorted(sizes, reverse=True)]
        options.append(_best(routes, Survey(spec, team), cluster))
    if name != "ulysses":
        survey, rival = Survey(spec), min((x.charge for x in options), default=math.inf)
        stages = {min(n, world - 1) for power in range(13) for n in (2**power, 3 * 2**power)}
        options.append(_best([Route("direct", n) for n in sorted(stages)], survey, cluster, rival))
    if name == "auto":
        # A ring computes what "direct" does. It can win unless it moves far more rows.
        rows = survey.received[:, 1:]
        moved = (np.flatnonzero(rows.any(0)).max(initial=-1) + 1) * layout.num_tokens / world
        if moved <= 2 * rows.sum(1).mean() and (
            options[-1].charge < _HOPELESS * rival or any(cluster.hosts)
        ):
            options.append(_best([_ring(spec)], survey, cluster))
        if log.isEnabledFor(logging.DEBUG):
            times = ", ".join(
                f"{x.route.strategy} {x.seconds * 1e3:.2f} ms" for x in sorted(options)
            )
            log.debug('"auto" takes %s for %s; modelled: %s', min(options).route, layout, times)
    return min(options).route


def _ring(spec: Spec) -> Route:
    return Route("ring", int(hops(spec.layout, spec.window, 1).max()))


def _best(
    routes: list[Route], survey: Survey, cluster: Cluster, rival: float = math.inf
) -> _Option:
    """More stages need less memory and hide more, until they cost more than that saves."""
    shape, tokens = survey.spec.shape, survey.cut.counts.max()
    columns = (shape.heads + shape.kv_heads) * shape.head_dim + shape.kv_heads * shape.v_head_dim
    room = max(_ROOM, _ROOM_IN_INPUTS * shape.batch * columns * shape.dtype.itemsize * int(tokens))
    found = _Option(math.inf, math.inf, math.inf, routes[0])
    for route in routes:
        simulator = Simulator(survey, route, cluster)
        filled = simulator.memory().max() / room
        option = _Option(filled, math.inf, math.inf, route)
        if filled <= 1:
            seconds, host, _ = simulator.run()
            option = _Option(
                0, seconds * (1 + _FOR_MEMORY * filled) + _FOR_HOST * host, seconds, route
            )
        if option >= found and not found.excess:
            break
        found = min(found, option)
        if _HOPELESS * rival < found.charge < math.inf:
            break
    return found
