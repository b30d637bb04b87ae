"""The labels' log-probabilities: from logits, or from hidden states a chunk at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..planning.spec import accum_dtype
from ..runtime.call import is_dtensor
from .accumulate import ManyUses
from .patching import replaced

Head = Callable[[Tensor], Tensor]

# An attribute of a model's last linear layer: `(layer, hidden) -> logits`, as the model makes them.
LOGITS = "_context_parallel_logits"
_LOGITS_IN_A_CHUNK = 2**28  # At the peak each takes 10 bytes: one bf16 and two fp32 values.


def from_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """`[tokens]` from `[tokens, vocabulary]`, with 0 where the label is -100."""
    if is_dtensor(logits):
        return _from_shards(logits, labels)
    return -F.cross_entropy(logits.to(accum_dtype(logits.dtype)), labels, reduction="none")


def from_hidden(hidden: Tensor, labels: Tensor, head: Head, largest_label: int) -> Tensor:
    """`[tokens]` from `[tokens, width]`. The backward makes each chunk's logits again."""
    from torch.distributed.fsdp import FSDPModule  # Slow to import.

    layers = list(head.modules()) if isinstance(head, nn.Module) else []
    own = next((vars(x)[LOGITS] for x in layers if LOGITS in vars(x)), lambda f, x: f(x))
    size = 256 * max(_LOGITS_IN_A_CHUNK // getattr(head, "out_features", 2**18) // 256, 1)
    results: list[Tensor] = []
    summing_in_fp32 = ManyUses()

    def one_chunk(project: Head, rows: Tensor, targets: Tensor, known: list[Tensor]) -> Tensor:
        with summing_in_fp32:
            logits = own(project, rows)
        check_vocabulary(logits, largest_label)
        if is_dtensor(logits):
            return _from_shards(logits, targets)
        return _LogProbs.apply(logits, targets[:, None], known)

    def all_chunks(project: Head, rows: Tensor) -> Tensor:
        pairs = zip(rows.split(size), labels.split(size), strict=True)
        run = partial(checkpoint, use_reentrant=False)
        results.append(torch.cat([run(partial(one_chunk, project, known=[]), *x) for x in pairs]))
        return results[0]

    if any(isinstance(x, FSDPModule) for x in layers[1:]):
        raise ValueError(
            f"head is a {type(head).__name__} whose parts are sharded by FSDP one by one, so each "
            "chunk would communicate; call fully_shard on the head as a whole"
        )
    if not isinstance(head, FSDPModule):
        return all_chunks(head, hidden)
    # FSDP communicates for each call, and ranks differ in their number of chunks. So the chunks
    # run inside one call, whose own result FSDP may round.
    with replaced(head, forward=partial(all_chunks, head.forward)):  # type: ignore[attr-defined]
        head(hidden)  # type: ignore[operator]
    return results.pop()


def check_vocabulary(logits: Tensor, largest_label: int) -> None:
    if largest_label >= logits.shape[-1]:
        raise ValueError(
            f"labels holds {largest_label}, but logits has a vocabulary of {logits.shape[-1]}; "
            "use the model's own tokenizer, and keep a sharded vocabulary as a DTensor"
        )


class _LogProbs(torch.autograd.Function):
    """Cross-entropy with fewer passes over the logits, which pays for most of making them twice."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, known: list[Tensor]) -> Tensor:
        if not known:  # Else this is the checkpoint's second run, which needs only the logits.
            known.append(logits.log_softmax(1, dtype=accum_dtype(logits.dtype)).gather(1, labels))
        ctx.save_for_backward(logits, labels, known[0])
        return known[0][:, 0].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        logits, labels, log_probs = ctx.saved_tensors
        # Small probabilities would underflow in fp16.
        probs = logits.softmax(1, dtype=torch.float32 if logits.dtype == torch.float16 else None)
        # The label's own entry is p - 1, which would cancel if p were rounded first.
        probs.scatter_(1, labels, log_probs.expm1().to(probs.dtype))
        return probs.mul_(-grad[:, None]).to(logits.dtype), None, None


def _from_shards(logits: Any, labels: Tensor) -> Tensor:
    """For a vocabulary that is split over a mesh. Two numbers for each token cross it."""
    from torch.distributed.tensor import DTensor, Shard

    mesh = logits.device_mesh
    if mesh.ndim != 1:
        raise ValueError(
            f"logits is a DTensor on a mesh of {mesh.ndim} dimensions; "
            "use only the dimension that splits the vocabulary, as mesh['tp']"
        )
    mine = logits.redistribute(placements=[Shard(1)]).to_local().to(accum_dtype(logits.dtype))
    first = mesh.get_local_rank() * -(-logits.shape[1] // mesh.size())
    here = (labels >= first) & (labels < first + mine.shape[1])
    picked = mine.gather(1, (labels - first).where(here, 0)[:, None])[:, 0].where(here, 0)
    parts = torch.stack([picked, mine.logsumexp(1)])[None]
    picked, lse = DTensor.from_local(parts, mesh, [Shard(0)]).full_tensor().unbind(1)
    return (picked.sum(0) - lse.logsumexp(0)).where(labels >= 0, 0)
