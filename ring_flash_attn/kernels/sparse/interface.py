"""What MoBA asks of a back end besides dense attention. Shapes are as in `kernels/interface.py`.

The queries of one K/V head of one batch row are numbered `token * group + member`, where
`member` counts the query heads that share the K/V head. A query fills `slots` with chunks.
"""

import importlib
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from ...planning.chunks import Pieces
from ...planning.spans import Spans
from ...planning.spec import Shape
from .. import backends
from ..interface import Operands, Scoring
from ..tables import Tables


class Readers(NamedTuple):
    """The choice turned around: for each K/V head, chunk and slot, the queries that chose so.

    A query appears once in each slot, so the lists of one slot can be worked on side by side. A
    chunk's lists follow each other, so they are one list too.
    """

    queries: Tensor  # [K/V heads, batch, entries], int32: the lists, end to end.
    starts: Tensor  # [K/V heads, batch, chunks * slots + 1], int32: where each list begins.
    slots: int

    @classmethod
    def of(cls, chosen: Tensor, chunks: int) -> "Readers":
        """From what `select` returns. Never waits for the device."""
        slots = chosen.shape[-1]
        # A radix sort takes a pass for each byte.
        dtype = torch.int16 if (chunks + 1) * slots < 2**15 else torch.int32
        lists = torch.arange(chunks * slots + 1, dtype=dtype, device=chosen.device)
        keys = torch.add(lists[:slots], chosen.to(dtype), alpha=slots).flatten(2)
        keys, order = keys.sort(stable=True)
        lists = lists.expand(*keys.shape[:2], -1).contiguous()
        starts = torch.searchsorted(keys, lists, out_int32=True)
        return cls(order.int().floor_divide_(slots), starts, slots)

    def for_heads(self, kv_heads: slice) -> "Readers":
        return Readers(self.queries[kv_heads], self.starts[kv_heads], self.slots)


class Task(NamedTuple):
    """The chosen chunks of one block of keys."""

    pieces: Pieces
    readers: Readers
    scale: float
    deterministic: bool
    tables: Tables


class Sparse(Protocol):
    """A module with these functions. None of them gets empty tensors or pieces."""

    def add_up(self, k: Tensor, pieces: Pieces, sums: Tensor, tables: Tables) -> None:
        """Write each piece's sum of keys into the fp64 `sums`: [batch, chunks, K/V heads, ...]."""

    def select(
        self, q: Tensor, means: Tensor, candidates: Spans, slots: int, tables: Tables
    ) -> Tensor:
        """Each query's best chunks, as int32 [K/V heads, batch, tokens, group, slots].

        A slot that stays empty holds the number of chunks. The order of the slots is free.
        """

    def forward(self, x: Operands, task: Task) -> None:
        """Merge the pieces into their readers' wide `out` and `lse`."""

    def backward(self, x: Operands, task: Task) -> None:
        """Add to three wide gradients, of which `dq` lacks the factor `scale`."""


def choose(dense: str, device: torch.device, shape: Shape, scoring: Scoring) -> Sparse:
    """Those that go with a dense back end. `vendor` also runs where our Triton kernels cannot."""
    names = "triton", "torch"
    name = dense if dense in names else "auto"
    name = backends.candidates(name, device, shape, scoring, among=names)[0]
    return cast(Sparse, importlib.import_module(f".{name}", __package__))
