"""The rule that picks a strategy. It uses only what all ranks know alike."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .cache import Cache
from .layout import Layout
from .needs import Demand, between_teams, ring_hops
from .spans import Window

log = logging.getLogger("ring_flash_attn")

_DIRECT_ROWS = 0.6  # "direct" must move at most this share of the ring's rows.
_ULYSSES_TIME = 0.75  # "ulysses" must take at most this share of the other's estimated time,
_ULYSSES_SAVING = 0.5e-3  # and save this many seconds, which its extra copies and launches cost.

_choices: "Cache[Route]" = Cache()


class Shape(NamedTuple):
    """What decides the size of a token on the wire."""

    heads: int
    kv_heads: int
    head_size: int
    v_head_size: int
    itemsize: int = 2
    batch: int = 1

    @classmethod
    def of(cls, q: torch.Tensor, v: torch.Tensor) -> "Shape":
        batch = q.shape[0] if q.dim() == 4 else 1
        return cls(q.shape[-2], v.shape[-2], q.shape[-1], v.shape[-1], q.element_size(), batch)

    def key_bytes(self, wide: bool = False) -> int:
        """A token's K and V; with `wide`, their gradients, which travel in at least fp32."""
        return self._vectors(self.kv_heads) * (self.wide_itemsize if wide else self.itemsize)

    def traded_bytes(self) -> tuple[int, int, int, int]:
        """A token's bytes in the all-to-alls of "ulysses": forward in and out, then backward."""
        rows = self.batch * self.heads
        q, out = (rows * size * self.itemsize for size in (self.head_size, self.v_head_size))
        qkv, lse = q + self.key_bytes(), rows * self.wide_itemsize
        return qkv, out + lse, qkv + out + 2 * lse, qkv

    def flops(self) -> tuple[int, int]:
        """For a visible pair, forward and backward."""
        return 2 * self._vectors(self.heads), 5 * self._vectors(self.heads)

    @property
    def wide_itemsize(self) -> int:
        return max(self.itemsize, 4)

    def _vectors(self, heads: int) -> int:
        return self.batch * heads * (self.head_size + self.v_head_size)


class Rates(NamedTuple):
    """What one GPU sustains. The defaults are round figures for H100s on NVLink and 400 Gb/s."""

    kernel: float = 550e12  # FLOP/s.
    link: float = 300e9  # Bytes/s each way, inside a machine.
    network: float = 50e9  # Bytes/s each way, between machines.
    latency: float = 20e-6  # Seconds that a launch or a round of transfers takes at least.


class Route(NamedTuple):
    """The last two arguments of `plans.plan`."""

    strategy: str
    degree: int = 1


def choose(
    name: str, layout: Layout, window: Window, shape: Shape, hosts: Callable[[], Sequence[int]]
) -> Route:
    """`hosts` gives each rank's machine. It may be collective, so all ranks ask it, or none."""
    if layout.world_size == 1:
        return Route("ring")
    if name == "auto":
        # Asked before the cache is, since one rank's cache may hit while another's misses.
        machines = tuple(hosts()) if math.gcd(shape.kv_heads, layout.world_size) > 1 else ()

        def decide() -> Route:
            route, reason = automatic(Demand.of(layout, window), shape, machines)
            log.debug('strategy "auto" takes "%s" for %s: %s', route.strategy, layout, reason)
            return route

        return _choices.get((layout._digest, window, shape, machines), decide, weight=0)
    if name == "allgather":
        # About as many bytes at a time as a rank's own K/V.
        return Route(name, max(1, shape.kv_heads // layout.world_size))
    if name == "ulysses":
        return Route(name, team_size(shape.kv_heads, hosts()))
    return Route(name)


def automatic(demand: Demand, shape: Shape, hosts: Sequence[int]) -> tuple[Route, str]:
    """The rule behind "auto", and its reason in words. With no `hosts`, it forms no teams."""
    counts = demand.runs.counts
    ring, direct = int(counts @ ring_hops(demand.needs)), int(demand.foreign_rows.sum())
    saves = ring > 0 and direct <= _DIRECT_ROWS * ring
    route = Route("direct" if saves else "ring")
    reason = f"direct moves {direct:,} K/V rows, and ring {ring:,}"
    if not hosts or (size := team_size(shape.kv_heads, hosts)) == 1:
        return route, reason

    rates, teams = Rates(), len(counts) // size
    slowest_link = rates.link if len(set(hosts)) == 1 else rates.network

    def seconds(pairs: float, rows: float) -> float:
        """Forward and backward of a ring, which hides its transfers behind its kernels."""
        moved = rows * (2 * shape.key_bytes() + shape.key_bytes(wide=True))
        return max(pairs * sum(shape.flops()) / rates.kernel, moved / slowest_link)

    alone = seconds(demand.work.max(), demand.foreign_rows.max() if saves else ring / len(counts))
    team_work, team_rows = (x.reshape(teams, size).sum(1) for x in (demand.work, counts))
    team_ring = team_rows @ ring_hops(between_teams(demand.needs, size)) / teams
    trade = int(counts.max()) * sum(shape.traded_bytes()) * (size - 1) / size / rates.link
    teamed = trade + seconds(team_work.max() / size, team_ring / size)

    reason += (
        f"; {route.strategy} would take about {alone * 1e3:.1f} ms, "
        f"and ulysses in teams of {size} about {teamed * 1e3:.1f} ms"
    )
    if teamed <= min(_ULYSSES_TIME * alone, alone - _ULYSSES_SAVING):
        route = Route("ulysses", size)
    return route, reason


def team_size(kv_heads: int, hosts: Sequence[int]) -> int:
    """The most consecutive ranks that can share out the K/V heads without leaving a machine."""
    machine_starts = [rank for rank in range(1, len(hosts)) if hosts[rank] != hosts[rank - 1]]
    return math.gcd(kv_heads, len(hosts), *machine_starts)
