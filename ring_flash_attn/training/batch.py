"""A rank's part of a batch, and its loss."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ..api import gather
from ..comm.agreement import Fields, agreed
from ..comm.transport import Transport, transport_of
from ..planning.boundaries import Integers
from ..planning.eager import eager
from ..planning.layout import Layout
from ..planning.spec import accum_dtype
from ..runtime.shards import check_world
from .packing import IGNORED, Pack, collated_edges, describe, pack_rows

_LAYOUTS = ("zigzag", "balanced", "contiguous", "striped")


@eager
def shard_batch(
    input_ids: Tensor,
    *,
    labels: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seqlens: Integers | None = None,
    attention_mask: Tensor | None = None,
    group: Any = None,
    layout: str | Callable[[Tensor, int], Layout] = "zigzag",
    device: torch.device | str | None = None,
    check: bool = True,
    **collated: Any,
) -> "ShardedBatch":
    """This rank's part of a batch for next-token prediction.

    Every rank of `group` passes the same, whole batch. Its rows become one pack without padding.

    Args:
        input_ids: `[batch, tokens]`. Every row starts a document.
        labels: Like `input_ids` and not shifted, with -100 for no target. By default `input_ids`.
        position_ids: Like `input_ids`, or one row for all. Without `cu_seqlens`, a document starts
            wherever they do not rise. By default, counted from each document's start.
        cu_seqlens: The document boundaries in `input_ids.flatten()`.
        attention_mask: Like `input_ids`: 1 for a token, 0 for padding.
        group: A process group or 1-D `DeviceMesh`. By default all ranks, if there are any.
        layout: The name of a `Layout` method, or a function of `(cu_seqlens, world_size)`.
        device: Where the result goes. By default that of `input_ids`.
        check: Compare the batch between the ranks, and later the arguments of its methods.
        collated: What transformers' collators add. `cu_seq_lens_q` stands for `cu_seqlens`.

    Raises:
        ValueError: On every rank, if any rank's input is bad or the ranks' batches differ.
    """
    transport = transport_of(group)

    def prepare() -> tuple[tuple[Pack, Layout, list[Tensor]], Fields]:
        edges = collated_edges(collated, cu_seqlens, position_ids)
        pack = pack_rows(input_ids, labels, position_ids, edges, attention_mask, transport.size)
        cut = _cut(layout, pack.boundaries, transport)
        ids, positions, targets = (f"checksum {zlib.crc32(x.data):08x}" for x in pack.tokens)
        mine, to = cut._cut.indices(transport.rank), input_ids.device if device is None else device
        return (pack, cut, [torch.from_numpy(x[mine])[None].to(to) for x in pack.tokens]), {
            "the call": "shard_batch",
            "input_ids": f"shape {tuple(input_ids.shape)} with {ids}",
            "labels": targets,
            "position_ids": positions,
            "layout": cut,
        }

    pack, cut, (ids, positions, targets) = agreed(transport, check, prepare)
    return ShardedBatch(
        inputs={
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": _Split(cut, transport),
        },
        labels=targets,
        layout=cut,
        num_targets=int(np.count_nonzero(pack.tokens[2] != IGNORED)),
        _real=pack.real,
        _largest_label=int(pack.tokens[2].max()),
        _transport=transport,
        _check=check,
    )


@dataclass(frozen=True, eq=False)
class ShardedBatch:
    """What `shard_batch` returns. Every rank of the group calls its methods together.

    Attributes:
        inputs: Keyword arguments for a model that `adapters.hf.parallelize` has prepared. For any
            other model, take `input_ids` and `position_ids` from it, each `[1, local tokens]`.
        labels: `[1, local tokens]`: what each token must predict, or -100.
        layout: For `attention` and `gather`.
        num_targets: The number of targets in the whole batch, over all ranks of the group.
    """

    inputs: dict[str, Any]
    labels: Tensor
    layout: Layout
    num_targets: int
    _real: Tensor
    _largest_label: int
    _transport: Transport
    _check: bool

    def loss(self, logits: Tensor, num_targets: float | Tensor | None = None) -> Tensor:
        """The mean cross-entropy of the whole batch, from this rank's logits.

        Averaged over the ranks, as DDP and FSDP do, its gradients are those of one process. With
        data parallelism or accumulation, pass `num_targets`: the total of the optimiser step over
        the data-parallel size. A batch without targets has loss 0.
        """
        count = self.num_targets if num_targets is None else num_targets
        mine = self._token_losses("loss", logits, count).sum()
        total = mine.detach().clone()
        self._transport.all_reduce(total)
        # The value is everyone's sum, and the gradient is this rank's, ready to be averaged.
        total = total + (mine - mine.detach()) * self._transport.size
        return total / (count + (count == 0))

    def log_probs(self, logits: Tensor) -> Tensor:
        """`[batch, tokens]` on every rank: each label's log-probability, where the label stood.

        It is 0 where there is no target. A loss that every rank computes alike from it has one
        process's gradients, once they are averaged over the ranks.
        """
        mine = -self._token_losses("log_probs", logits)
        packed = gather(mine, self.layout, self._transport, check=self._check)
        # Undoes the shift. What wraps round is 0, as a last token predicts nothing.
        real = self._real.to(packed.device)
        return packed.new_zeros(real.shape).masked_scatter(real, packed.roll(1))

    def _token_losses(self, method: str, logits: Tensor, count: Any = 1) -> Tensor:
        def prepare() -> "tuple[Tensor, Fields]":  # Quoted, or torch.compile would evaluate it.
            fields = self._validate(method, logits, count)
            rows = logits.flatten(0, -2).to(accum_dtype(logits.dtype))
            return F.cross_entropy(rows, self.labels[0].to(rows.device), reduction="none"), fields

        # A compiled graph cannot hold the exchange between the hosts.
        return agreed(self._transport, self._check and not torch.compiler.is_compiling(), prepare)

    def _validate(self, method: str, logits: Any, count: Any) -> Fields:
        tokens = self.labels.shape[1]
        if not isinstance(logits, Tensor) or logits.shape[:-1] not in ((1, tokens), (tokens,)):
            raise ValueError(
                f"logits is {describe(logits)}; pass this rank's [1, {tokens}, vocabulary]"
            )
        if self._largest_label >= logits.shape[-1]:
            raise ValueError(
                f"labels holds {self._largest_label}, but logits has a vocabulary of "
                f"{logits.shape[-1]}; use the model's own tokenizer"
            )
        if not _is_count(count):
            raise ValueError(f"num_targets is {count!r}; pass one number that is not negative")
        if isinstance(count, Tensor):
            return {"the call": method, "num_targets": "a tensor"}
        if self.num_targets and not count:
            raise ValueError("num_targets is 0, but this batch has targets; count them too")
        return {"the call": method, "num_targets": float(count)}


def keep_attention() -> Any:
    """A `context_fn` for `torch.utils.checkpoint`, which recomputes everything but attention."""
    return create_selective_checkpoint_contexts([torch.ops.ring_flash_attn.attention.default])


class _Split:
    """Takes the place of a model's `attention_mask`.

    transformers ignores unknown arguments, so under any other name a model that was never
    parallelized would quietly attend within its own shard. Here it trips.
    """

    def __init__(self, layout: Layout, transport: Transport) -> None:
        self.layout, self.members = layout, str(transport.members)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"the attention_mask from shard_batch is no tensor, and has no {name}; "
            "call ring_flash_attn.adapters.hf.parallelize(model) first"
        )


def _cut(how: Any, boundaries: Tensor, transport: Transport) -> Layout:
    if isinstance(how, str) and how in _LAYOUTS:
        how = getattr(Layout, how)
    layout = how(boundaries.clone(), transport.size) if callable(how) else None
    if not isinstance(layout, Layout) or not torch.equal(layout.cu_seqlens, boundaries):
        raise ValueError(
            f"layout is {how!r}; pass one of {_LAYOUTS}, or a function that makes a Layout of the "
            "(cu_seqlens, world_size) that it is given"
        )
    check_world(layout, transport)
    if not layout._cut.counts.all():
        raise ValueError(f"layout is {layout}, which leaves a rank empty; give each rank a token")
    return layout


def _is_count(x: Any) -> bool:
    if isinstance(x, Tensor):  # Its value stays unread, which would wait for the GPU.
        return x.dim() == 0
    return isinstance(x, int | float | np.number) and bool(x >= 0)
