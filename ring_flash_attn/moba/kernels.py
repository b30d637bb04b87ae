"""MoBA on one block of keys. The strategies take it for any other `Kernels`."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from ..kernels import torch as plain
from ..kernels.interface import Backend, Kernels, Saved, accum_dtype
from ..kernels.sparse.interface import Readers, Sparse, Task
from ..planning.chunks import Chunks
from ..planning.spans import Block


def sparse_backend(backend: Backend) -> Sparse:
    """The one that goes with a dense back end."""
    return _load(in_triton=backend is not plain)


@functools.cache
def _load(in_triton: bool) -> Sparse:
    # `vendor` runs where Triton is not installed, too.
    name = "triton" if in_triton and importlib.util.find_spec("triton") else "torch"
    return cast(Sparse, importlib.import_module(f"..kernels.sparse.{name}", __package__))


@dataclass(frozen=True)
class ChunkKernels(Kernels):
    """A query's own chunk is dense attention with narrower spans. Its chosen ones come on top."""

    chunks: Chunks
    readers: Readers | None  # None if no query of this rank reads a past chunk.
    group: int
    deterministic: bool

    def for_heads(self, heads: slice) -> "ChunkKernels":
        kv_heads = slice(heads.start // self.group, heads.stop // self.group)
        readers = self.readers and self.readers.for_heads(kv_heads)
        return replace(self, scoring=self.scoring.for_heads(heads), readers=readers)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, out: Tensor, lse: Tensor, carry: bool
    ) -> None:
        diagonal, task = self._divide(block)
        if task is None:
            return super().forward(q, k, v, diagonal, out, lse, carry)
        # With `carry` they are wide already.
        with _as(accum_dtype(q.dtype), out) as out, _as(torch.float64, lse) as lse:
            super().forward(q, k, v, diagonal, out, lse, carry)
            sparse_backend(self.backend).forward(q, k, v, task, out, lse)

    def backward(
        self, saved: Saved, k: Tensor, v: Tensor, block: Block, dq: Tensor, dk: Tensor, dv: Tensor
    ) -> None:
        diagonal, task = self._divide(block)
        if task is None:
            return super().backward(saved, k, v, diagonal, dq, dk, dv)
        with _as(dq.dtype, dk) as dk, _as(dq.dtype, dv) as dv:
            super().backward(saved, k, v, diagonal, dq, dk, dv)
            sparse_backend(self.backend).backward(saved, k, v, task, dq, dk, dv)

    def _divide(self, block: Block) -> tuple[Block, Task | None]:
        diagonal, pieces = self.chunks.divide(block)
        if self.readers is None or not len(pieces):
            return diagonal, None
        return diagonal, Task(pieces, self.readers, self.scoring.scale, self.deterministic)


@contextlib.contextmanager
def _as(dtype: torch.dtype, result: Tensor) -> Iterator[Tensor]:
    """Where to build up `result`, so that it is rounded only once."""
    total = result if result.dtype == dtype else result.new_empty(result.shape, dtype=dtype)
    yield total
    if total is not result:
        result.copy_(total)
