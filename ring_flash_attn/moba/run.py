"""The forward and backward of a call: agree, choose, and hand over to a strategy."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.transport import Ranks
from ..kernels.interface import Kernels, Saved
from ..kernels.sparse.interface import Readers
from ..planning.cache import Cache
from ..planning.chunks import Chunks
from ..planning.layout import Layout, decode
from ..planning.needs import Demand
from ..planning.spans import Window
from ..runtime.call import Call
from ..runtime.eager import eager
from ..runtime.examine import READERS, Shard, layout_shard
from ..runtime.run import ENGINES, Job, agreed_job
from . import choice
from .kernels import ChunkKernels, sparse_backend

READER = "moba"
MAX_CHOICES = 2**30  # Positions in the readers' lists are int32.

_chunks: Cache[Chunks] = Cache()


class Settings(NamedTuple):
    """A call's `numbers`."""

    chunk_size: int
    top_k: int
    return_chunks: int


class _Sparsity(NamedTuple):
    chunks: Chunks
    slots: int  # The past chunks that a query reads, if it has that many.

    @classmethod
    def of(cls, call: Call, rank: int) -> "_Sparsity":
        size, top_k, _ = Settings(*call.numbers)
        layout = _layout(call)
        chunks = _chunks.get(
            (layout, rank, size),
            lambda: Chunks(layout._boundaries, size, layout._runs.indices(rank)),
            weight=layout.num_tokens,
        )
        return cls(chunks, min(top_k - 1, chunks.most) if top_k else chunks.most)

    @property
    def dense(self) -> bool:
        return self.slots == self.chunks.most

    def kernels(self, job: Job, readers: Readers | None) -> Kernels:
        if self.dense:
            return job.kernels
        deterministic = job.call.deterministic or torch.are_deterministic_algorithms_enabled()
        backend, scoring = job.kernels.backend, job.kernels.scoring
        group = job.call.q.shape[-2] // job.call.k.shape[-2]
        return ChunkKernels(backend, scoring, self.chunks, readers, group, deterministic)


@eager
def apply(call: Call) -> Any:
    out, chosen = _Attention.apply(*call[:3], call)
    return out if chosen is None else (out, chosen)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        call = inputs[-1]
        with agreed_job(call, "moba_attention") as job:
            q, k, v = map(job.tokens, call[:3])
            chunks, slots = sparsity = _Sparsity.of(call, job.ranks.rank)
            chosen = readers = shown = None
            if slots and not sparsity.dense:
                sparse = sparse_backend(job.kernels.backend)
                chosen = choice.choose(q, k, chunks, slots, job.ranks, sparse)
                readers = None if chosen is None else Readers.of(chosen, chunks.count)
            if Settings(*call.numbers).return_chunks:
                shown = job.like_input(choice.by_document(q, chosen, chunks, slots))
            del chosen

            engine, kernels = ENGINES[type(job.plan)], sparsity.kernels(job, readers)
            out, lse = engine.forward(q, k, v, job.plan, job.ranks, kernels)
            out = job.like_input(out)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*call[:3], out, lse, *(readers[:2] if readers else ()))
        ctx.options = call[3:]
        return out, shown

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor | None, _: None) -> Any:
        q, k, v, out, lse, *lists = ctx.saved_tensors
        call, dout = Call(q, k, v, *ctx.options), torch.zeros_like(out) if dout is None else dout
        with agreed_job(call, "moba_attention's backward") as job:
            q, k, v, out, dout = map(job.tokens, (q, k, v, out, dout))
            saved = Saved(dout, q, lse, job.kernels.backend.delta(out, dout), out)
            sparsity = _Sparsity.of(call, job.ranks.rank)
            readers = Readers(lists[0], lists[1], sparsity.slots) if lists else None

            engine, kernels = ENGINES[type(job.plan)], sparsity.kernels(job, readers)
            key_grads = any(call.needs_grad[1:3])
            grads = engine.backward(saved, k, v, job.plan, job.ranks, kernels, key_grads)
        wanted = zip(grads, call.needs_grad, strict=False)
        return *(job.like_input(grad) if needed else None for grad, needed in wanted), None


def _layout(call: Call) -> Layout:
    return decode(call.boundaries)  # type: ignore[arg-type]


def _read(call: Call, ranks: Ranks) -> Shard:
    shard, layout = READERS["layout"](call, ranks), _layout(call)
    size, top_k, _ = Settings(*call.numbers)
    chunks, slots = sparsity = _Sparsity.of(call, ranks.rank)
    if not sparsity.dense:
        queries = shard.rows * call.q.shape[-2] // call.k.shape[-2]
        if (choices := max(queries, chunks.count + 1) * slots) > MAX_CHOICES:
            raise ValueError(
                f"top_k is {top_k} and chunk_size {size}, which needs {choices} choices for one "
                f"K/V head, past the limit of {MAX_CHOICES} (2^30); pass a smaller top_k"
            )
        if not slots:  # Then no key has to travel further than a chunk.
            call = call._replace(window=[size - 1, 0])
        if call.strategy == "auto" and ranks.size > 1:
            call = call._replace(strategy=_strategy(layout, Window.of(True, call.window)))
        shard = layout_shard(layout, call, ranks)
    return shard._replace(fields={**shard.fields, "chunk_size": size, "top_k": top_k})


def _strategy(layout: Layout, window: Window) -> str:
    """Gather the keys, unless every rank can do with less than half of them.

    All queries have about the same work, but not in the same steps of a ring, which would wait for
    its busiest rank at each. Gathered keys are one block, in which every chunk is whole.
    """
    others = layout.num_tokens - layout._runs.counts
    few = (2 * Demand.of(layout, window).foreign_rows <= others).all()
    return "direct" if few else "allgather"


READERS[READER] = _read
