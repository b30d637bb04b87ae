"""Which past chunks each query reads."""

import torch
from torch import Tensor

from ..comm.profiling import profiled
from ..comm.transport import Ranks
from ..kernels.interface import accum_dtype
from ..kernels.sparse.interface import Sparse
from ..kernels.upload import upload
from ..planning.chunks import Chunks


def choose(
    q: Tensor, k: Tensor, chunks: Chunks, slots: int, ranks: Ranks, sparse: Sparse
) -> Tensor | None:
    """Collective. What `Sparse.select` returns, or None on a rank with nothing to choose."""
    with profiled("choosing chunks"):
        # In fp64, how the ranks share a chunk all but never shows in its fp32 mean.
        sums = k.new_zeros((len(k), chunks.count, *k.shape[2:]), dtype=torch.float64)
        if k.numel() and len(chunks.held):
            sparse.add_up(k, chunks.held, sums)
        ranks.add_up(sums)
        if not (q.numel() and chunks.candidates.pairs):
            return None
        means = sums.div_(chunks.size).to(accum_dtype(k.dtype))
        return sparse.select(q, means, chunks.candidates, slots)


def by_document(q: Tensor, chosen: Tensor | None, chunks: Chunks, slots: int) -> Tensor:
    """The choice as `return_chunks` gives it. With no `chosen`, each query read its whole past."""
    spans = chunks.candidates
    ends = upload(spans, "ends", q.device, lambda: (spans.first, spans.stop))
    first, stop = (x[:, None, None] for x in ends)
    if chosen is None:
        numbers = first + torch.arange(slots, dtype=torch.int32, device=q.device)
        numbers = numbers.expand(*q.shape[:3], slots)
    else:
        numbers = chosen.movedim(0, 2).flatten(2, 3).sort().values
    return torch.where(numbers < stop, numbers - first, -1).contiguous()
