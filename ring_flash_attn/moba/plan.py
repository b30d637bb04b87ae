"""MoBA's Plan: which past chunks each query reads, and its own kernels for each block of keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.transport import Transport
from ..kernels import backends
from ..kernels.interface import Kernels, Operands, Scoring
from ..kernels.launch import Launch, Memory, in_turn, reader
from ..kernels.sparse.interface import Task, choose
from ..planning.chunks import Chunks
from ..planning.limits import MAX_NARROW_HEAD_DIM
from ..planning.mask import Window
from ..planning.spans import Block
from ..planning.spec import Spec
from ..planning.traffic import Survey
from ..runtime.call import Call
from ..runtime.plan import Plan

MAX_CHOICES = 2**30  # Positions in the readers' lists are int32.


class Settings(NamedTuple):
    """A call's `numbers`."""

    chunk_size: int
    top_k: int
    return_chunks: int


class MobaPlan(Plan):
    def __init__(self, call: Call, transport: Transport) -> None:
        super().__init__(call, transport)
        (size, top_k, _), layout, shape = Settings(*call.numbers), self.spec.layout, self.spec.shape
        if shape.wide:
            raise ValueError(
                f"q and v have head sizes {shape.head_dim} and {shape.v_head_dim}; "
                f"pass at most MoBA's limit of {MAX_NARROW_HEAD_DIM}"
            )
        self.fields |= {"chunk_size": str(size), "top_k": str(top_k)}
        self.chunks = chunks = Chunks(layout._boundaries, size, layout._cut.indices(transport.rank))
        # The past chunks that a query reads, if it has that many.
        self.slots = min(top_k - 1, chunks.most) if top_k else chunks.most
        self.dense = self.slots == chunks.most
        if self.dense:
            return
        self.sparse = choose(self.request.backends[0], call.q.device, shape, self.request.scoring)
        queries = self.rows * shape.heads // shape.kv_heads
        if (choices := max(queries, chunks.count + 1) * self.slots) > MAX_CHOICES:
            raise ValueError(
                f"top_k is {top_k} and chunk_size {size}, which needs {choices} choices for one "
                f"K/V head, past the limit of {MAX_CHOICES} (2^30); pass a smaller top_k"
            )
        # With no slots, no key has to travel further than a chunk.
        mask = self.spec.mask if self.slots else Window(size - 1, 0)
        self.spec = self.spec._replace(mask=mask, accumulate=True)
        if call.strategy == "auto" and transport.size > 1:
            self.spec = self.spec._replace(strategy=_strategy(self.spec))

    def kernels(self, backend: str) -> Kernels:
        return super().kernels(backend) if self.dense else _ChunkKernels(backend, self)

    def key_sums(self, k: Tensor) -> Tensor | None:
        """This rank's part of each chunk's, if there is a choice to make."""
        if self.dense or not self.slots:
            return None
        chunks = self.chunks
        # In fp64, how the ranks share a chunk all but never shows in its fp32 mean.
        sums = k.new_zeros((len(k), chunks.count, *k.shape[2:]), dtype=torch.float64)
        if k.numel() and len(chunks.held):
            self.sparse.add_up(k, chunks.held, sums, self.tables)
        return sums

    def choose(self, q: Tensor, sums: Tensor | None) -> Tensor | None:
        """Collective. What `Sparse.select` returns, or None on a rank with nothing to choose."""
        if sums is None:
            return None
        chunks = self.chunks
        self.transport.all_reduce(sums)
        if not (q.numel() and chunks.candidates.pairs):
            return None
        means = sums.div_(chunks.size).to(self.accum)
        return self.sparse.select(q, means, chunks.candidates, self.slots, self.tables)

    def chunk_numbers(self, q: Tensor, chosen: Tensor | None) -> Tensor:
        """The choice as `return_chunks` gives it. With none, each query read its whole past."""
        spans, upload = self.chunks.candidates, self.tables.upload
        first = upload("first candidate", lambda: spans.first)[:, None, None]
        stop = upload("past the last candidate", lambda: spans.stop)[:, None, None]
        if chosen is None:
            numbers = first + torch.arange(self.slots, dtype=torch.int32, device=q.device)
            numbers = numbers.expand(*q.shape[:3], self.slots)
        else:
            numbers = chosen.movedim(0, 2).flatten(2, 3).sort().values
        return torch.where(numbers < stop, numbers - first, -1).contiguous()


class _ChunkKernels(Kernels):
    """A query's own chunk is dense attention with narrower spans. Its chosen ones come on top."""

    def __init__(self, backend: str, plan: MobaPlan) -> None:
        super().__init__(backends.load(backend), plan.tables)
        self.plan = plan

    def forward(self, x: Operands, block: Block, scoring: Scoring, carry: bool) -> Launch | None:
        dense = super().forward(x, self.plan.chunks.diagonal(block), scoring, carry)
        return self._then(dense, self.plan.sparse.forward, x, block, scoring)

    def backward(self, x: Operands, block: Block, scoring: Scoring) -> Launch | None:
        dense = super().backward(x, self.plan.chunks.diagonal(block), scoring)
        return self._then(dense, self.plan.sparse.backward, x, block, scoring)

    def _then(
        self, dense: Launch | None, sparse: Any, x: Operands, block: Block, scoring: Scoring
    ) -> Launch | None:
        if not len(pieces := self.plan.chunks.readable(block)):
            return dense
        read: Any = reader(x, "tensor")
        first = scoring.first_head * x.k.shape[2] // x.q.shape[2]
        kv_heads = slice(first, first + x.k.shape[2])
        rest = scoring.scale, scoring.deterministic, self.tables

        def chosen(memory: Memory) -> None:
            if readers := memory["readers"]:  # None if no query of this rank reads a past chunk.
                sparse(read(memory), Task(pieces, readers.for_heads(kv_heads), *rest))

        return in_turn(dense, chosen)


def _strategy(spec: Spec) -> str:
    """Gather the keys, unless every rank can do with less than half of them.

    All queries have about the same work, but not in the same steps of a ring, which would wait for
    its busiest rank at each. Gathered keys are one block, in which every chunk is whole.
    """
    survey = Survey(spec)
    others = spec.layout.num_tokens - survey.team_keys[survey.ranks]
    return "direct" if (2 * survey.received[:, 1:].sum(1) <= others).all() else "allgather"
