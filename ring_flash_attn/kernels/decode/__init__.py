"""A few queries over one rank's share of a K/V cache: what is asked of a back end.

A *part* is the result over some of the keys, in the wide type, as `[batch, queries, heads, width]`.
Each row holds `out`, then its `lse`, then padding, so that a rank's part travels as one message.
"""

import functools
import importlib
from typing import NamedTuple, Protocol, cast

from torch import Tensor

from ...planning.spec import Shape, accum_dtype
from .. import backends
from ..interface import Scoring

NAMES = ("auto", "triton", "torch")


class Share(NamedTuple):
    """A rank's keys and values, and the rows [first, stop) that each query sees of them.

    A `stop` or a page number that is out of range makes its sequence's results NaN.
    """

    k: Tensor  # [batch, rows, heads, head_dim] or, with a table, [pages, page size, ...]
    v: Tensor
    stop: Tensor  # [batch] or, with `first`, [batch, queries]
    first: Tensor | None = None  # Has the strides of `stop`.
    block_table: Tensor | None = None

    @property
    def capacity(self) -> int:
        """The rows that a sequence can have."""
        pages, rows = self.k.shape[:2]
        if self.block_table is None:
            return rows
        return rows * self.block_table.shape[1] if pages else 0


class Result(NamedTuple):
    """Where a result goes: contiguous tensors. An `out` that is wider than V is a part."""

    out: Tensor
    lse: Tensor | None = None


class Backend(Protocol):
    def attend(self, q: Tensor, share: Share, scoring: Scoring, result: Result) -> None:
        """Never waits for the device."""

    def combine(self, parts: Tensor, head_dim: int, sinks: Tensor | None, result: Result) -> None:
        """Merge parts, stacked along dimension 0, of this `head_dim`. The order is fixed."""


def part_width(head_dim: int) -> int:
    """Keeps the rows aligned to 16 bytes."""
    return head_dim // 4 * 4 + 4


def new_parts(count: int, q: Tensor, head_dim: int) -> Tensor:
    return q.new_empty((count, *q.shape[:3], part_width(head_dim)), dtype=accum_dtype(q.dtype))


def choose(name: str, q: Tensor, shape: Shape, scoring: Scoring) -> Backend:
    """Each of these back ends can do what its namesake for training can."""
    return _load(backends.candidates(name, q.device, shape, scoring, among=NAMES[1:])[0])


@functools.cache
def _load(module: str) -> Backend:
    return cast(Backend, importlib.import_module(f".{module}", __package__))
