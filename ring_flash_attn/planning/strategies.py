"""The rule that picks a strategy. It uses only what all ranks know alike."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .layout import Layout
from .spans import Window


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


class Route(NamedTuple):
    """The last two arguments of `plans.plan`."""

    strategy: str
    degree: int = 1


def choose(
    name: str, layout: Layout, window: Window, shape: Shape, hosts: Callable[[], Sequence[int]]
) -> Route:
    """`hosts` gives each rank's machine. It is asked only if the answer matters."""
    if layout.world_size == 1 or name == "auto":
        return Route("ring")
    if name == "allgather":
        # About as many bytes at a time as a rank's own K/V.
        return Route(name, max(1, shape.kv_heads // layout.world_size))
    if name == "ulysses":
        return Route(name, team_size(shape.kv_heads, hosts()))
    return Route(name)


def team_size(kv_heads: int, hosts: Sequence[int]) -> int:
    """The most consecutive ranks that can share out the K/V heads without leaving a machine."""
    machine_starts = [rank for rank in range(1, len(hosts)) if hosts[rank] != hosts[rank - 1]]
    return math.gcd(kv_heads, len(hosts), *machine_starts)
