"""What a call asks for, and what it runs on. Nothing here is a tensor."""

from functools import lru_cache
from typing import NamedTuple

import torch

from .layers import Layer
from .layout import Layout
from .limits import MAX_NARROW_HEAD_DIM
from .mask import Mask, Window, layers_for

STRATEGIES = ("auto", "ring", "direct", "allgather", "ulysses")


def accum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are kept."""
    return dtype if dtype == torch.float64 else torch.float32


def is_sum(dq_dtype: torch.dtype) -> bool:
    """Whether kernels add to such a dq, which then starts as zeros and lacks the scale."""
    return dq_dtype == accum_dtype(dq_dtype)


def out_dtype(dtype: torch.dtype, dropout_p: float) -> torch.dtype:
    """The type of the output that the backward gets.

    Where one key has all the weight, `out . dout` must cancel `v . dout`. That is exact while `out`
    is `v`, but not once dropout has scaled it and it has been rounded.
    """
    return accum_dtype(dtype) if dropout_p else dtype


class Shape(NamedTuple):
    """Of a call's tensors, but for their tokens."""

    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16
    out_dtype: torch.dtype = torch.bfloat16

    @property
    def wide(self) -> bool:
        return max(self.head_dim, self.v_head_dim) > MAX_NARROW_HEAD_DIM


class Spec(NamedTuple):
    """All that decides what the ranks send and compute. It is the same on every rank."""

    layout: Layout
    mask: Mask | Window
    shape: Shape
    strategy: str = "auto"
    gathered_heads: int = 0  # The K/V heads that "allgather" takes at a time, if the caller says.
    accumulate: bool = False  # MoBA's kernels add to the results of the dense ones.
    kv_layout: Layout | None = None  # If the keys are not the queries' tokens.

    @property
    def key_layout(self) -> Layout:
        return self.kv_layout or self.layout

    @property
    def layers(self) -> list[Layer]:
        return _layers(self.mask, self.layout, self.key_layout)

    @property
    def by_document(self) -> bool:
        """Whether the layout's documents and a window say all."""
        return isinstance(self.mask, Window) and self.kv_layout is None


@lru_cache(4)  # A new pack's are asked for several times.
def _layers(mask: Mask | Window, layout: Layout, key_layout: Layout) -> list[Layer]:
    return layers_for(mask, layout._boundaries, key_layout._boundaries)


class Route(NamedTuple):
    """A strategy with its free choices made."""

    strategy: str
    stages: int = 0  # Of "direct"; or the steps of the ring, between teams for "ulysses".
    heads: int = 0  # The query heads of one slice, for "allgather" and "ulysses".
    team: int = 1  # The consecutive ranks that trade tokens for heads.
