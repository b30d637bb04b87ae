"""A rank's part of a batch, and its loss."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ..comm.agreement import Fields, agreed
from ..comm.transport import Transport, transport_of
from ..planning.boundaries import Array, Integers
from ..planning.eager import eager
from ..planning.layout import Layout
from ..planning.mask import Mask
from ..runtime.shards import check_world
from .head import Head, check_vocabulary, from_hidden, from_logits
from .packing import IGNORED, Pack, bad_argument, collated_edges, filled, mask_of, pack_rows
from .prefixes import with_shared_prefixes
from .split import Split, upload

_LAYOUTS = ("zigzag", "balanced", "contiguous", "striped")
_LAYOUT_REMEDY = (
    f"pass one of {_LAYOUTS}, or a function that makes a Layout of the "
    "(cu_seqlens, world_size) that it is given"
)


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
    share_prefixes: bool = False,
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
        share_prefixes: Compute the leading tokens that documents have in common only once.
        collated: What transformers' collators add. `cu_seq_lens_q` stands for `cu_seqlens`.

    Raises:
        ValueError: On every rank, if any rank's input is bad or the ranks' batches differ.
    """
    transport = transport_of(group)

    def read() -> tuple[Pack, Any, Fields]:
        edges = collated_edges(collated, cu_seqlens, position_ids)
        pack = pack_rows(input_ids, labels, position_ids, edges, attention_mask)
        if not isinstance(share_prefixes, bool | np.bool_):
            raise bad_argument("share_prefixes", share_prefixes, "pass True or False")
        pack = with_shared_prefixes(pack) if share_prefixes else pack
        return pack, input_ids.device if device is None else device, {"the call": "shard_batch"}

    return cut_batch(read, transport, layout, check)


def cut_batch(
    read: Callable[[], tuple[Pack, Any, Fields]], transport: Transport, layout: Any, check: bool
) -> "ShardedBatch":
    """`read` gives the pack, the device for its shard, and what else the ranks must agree on."""

    def prepare() -> tuple[ShardedBatch, Fields]:
        pack, device, fields = read()
        pack = filled(pack, transport.size)
        mask = mask_of(pack)
        split = Split(pack, _cut(layout, pack, mask, transport), mask, transport, check)
        ids, positions, targets = (upload(x[split.mine][None], device) for x in pack.tokens)
        rows = pack.sources[pack.sources >= 0]
        copies = None if pack.parents is None else np.bincount(rows, minlength=len(pack.tokens[0]))
        batch = ShardedBatch(
            inputs={"input_ids": ids, "position_ids": positions, "attention_mask": split},
            labels=targets,
            num_targets=int(np.count_nonzero(pack.tokens[2].take(rows) != IGNORED)),
            _copies=None if copies is None else upload(copies[split.mine], targets.device),
            _largest_label=int(pack.tokens[2].max()),
            _split=split,
        )
        return batch, fields | {
            "input_ids": f"shape {pack.sources.shape} with {checksum(pack.tokens[0])}",
            "labels": checksum(pack.tokens[2]),
            "position_ids": checksum(pack.tokens[1]),
            "attention_mask": checksum(pack.sources),
            "layout": split.layout,
        }

    return agreed(transport, check, prepare)


@dataclass(frozen=True, eq=False)
class ShardedBatch:
    """What `shard_batch` returns. Every rank of the group calls its methods together.

    Attributes:
        inputs: Keyword arguments for a model that `adapters.hf.parallelize` has prepared. For any
            other model, take `input_ids` and `position_ids` from it, each `[1, local tokens]`.
        labels: `[1, local tokens]`: what each token must predict, or -100.
        num_targets: The number of targets in the whole batch, over all ranks of the group.
    """

    inputs: dict[str, Any]
    labels: Tensor
    num_targets: int
    _copies: Tensor | None  # How many rows each of this rank's tokens stands for.
    _largest_label: int
    _split: Split

    @property
    def layout(self) -> Layout:
        """For `attention` and `gather`."""
        return self._split.layout

    @property
    def mask(self) -> Mask | None:
        """If prefixes are shared, it is for `attention`, in place of `causal=True`. Else None."""
        return self._split.mask

    def loss(
        self, logits: Tensor, num_targets: float | Tensor | None = None, *, head: Head | None = None
    ) -> Tensor:
        """The mean cross-entropy of the whole batch, from this rank's logits.

        Averaged over the ranks, as DDP and FSDP do, its gradients are those of one process. With
        data parallelism or accumulation, pass `num_targets`: the total of the optimiser step over
        the data-parallel size. A batch without targets has loss 0.

        With `head`, pass hidden states instead: it makes their logits, a chunk at a time. The
        `lm_head` of a parallelized model brings that model's scale and soft cap along.
        """
        count = self.num_targets if num_targets is None else num_targets
        each, transport = self._log_probs("loss", logits, head, count), self._split.transport
        mine = -(each if self._copies is None else each * self._copies.to(each.device)).sum()
        total = mine.detach().clone()
        transport.all_reduce(total)
        # The value is everyone's sum, and the gradient is this rank's, ready to be averaged.
        total = total + (mine - mine.detach()) * transport.size
        count = count.reshape(()) if isinstance(count, Tensor) else count
        return total / (count + (count == 0))

    @eager
    def log_probs(self, logits: Tensor, *, head: Head | None = None) -> Tensor:
        """`[batch, tokens]` on every rank: each label's log-probability, where the label stood.

        It is 0 where there is no target. A loss that every rank computes alike from it has one
        process's gradients, once they are averaged over the ranks. `head` is as for `loss`.
        """
        mine, sources = self._log_probs("log_probs", logits, head), self._split.pack.sources.copy()
        # Undoes the shift. What wraps round is 0, as a last token predicts nothing.
        sources[sources >= 0] = np.roll(sources[sources >= 0], 1)
        return self._split.gather(mine[None], sources)

    @eager
    def shard(self, x: Tensor) -> Tensor:
        """This rank's `[1, local tokens, ...]` of `[batch, tokens, ...]`. Nothing is shifted."""
        mine, pack = self._split.shard(x), self._split.pack
        if pack.parents is not None:
            real = np.flatnonzero(pack.sources >= 0)
            first, rows = pack.places[pack.sources.take(real)], x.flatten(0, 1)
            if not torch.equal(rows[upload(real, x.device)], rows[upload(first, x.device)]):
                raise ValueError(
                    "x differs between rows at a token that they share; keep it whole, and use it "
                    "with the results of log_probs and gather"
                )
        return mine

    @eager
    def gather(self, x: Tensor) -> Tensor:
        """The reverse of `shard`, on every rank, with zeros for padding.

        Its gradients are like those of `log_probs`.
        """
        return self._split.gather(x)

    def _log_probs(self, method: str, x: Tensor, head: Any, count: Any = 1) -> Tensor:
        def prepare() -> "tuple[Any, Fields]":  # Quoted, or torch.compile would evaluate it.
            fields = self._validate(method, x, head, count)
            if head is not None:  # It may communicate, so it runs once the ranks agree.
                return None, fields
            return from_logits(x.flatten(0, -2), self.labels[0].to(x.device)), fields

        # A compiled graph cannot hold the exchange between the hosts.
        check = self._split.check and not torch.compiler.is_compiling()
        found = agreed(self._split.transport, check, prepare)
        return found if head is None else self._through_head(head, x.flatten(0, -2))

    @eager
    def _through_head(self, head: Head, hidden: Tensor) -> Tensor:
        """Only tokens that have a target go through the head."""
        targets = self._split.pack.tokens[2, self._split.mine]
        at = upload(np.flatnonzero(targets != IGNORED), hidden.device)
        labels = self.labels[0].to(hidden.device)[at]
        found = from_hidden(hidden.index_select(0, at), labels, head, self._largest_label)
        return found.new_zeros(len(targets)).index_copy(0, at, found)

    def _validate(self, method: str, x: Any, head: Any, count: Any) -> Fields:
        tokens = self.labels.shape[1]
        if head is not None and not callable(head):
            raise bad_argument("head", head, "pass a module, such as model.lm_head")
        width = getattr(head, "in_features", None)
        if (
            not isinstance(x, Tensor)
            or x.shape[:-1] not in ((1, tokens), (tokens,))
            or (width is not None and x.shape[-1] != width)
        ):
            last = "vocabulary]" if head is None else f"{width or 'width'}] of hidden states"
            raise bad_argument("logits", x, f"pass this rank's [1, {tokens}, {last}")
        if head is None:
            check_vocabulary(x, self._largest_label)
        if not _is_count(count):
            raise bad_argument("num_targets", count, "pass one number that is not negative")
        if isinstance(count, Tensor):
            return {"the call": method, "num_targets": "a tensor"}
        if self.num_targets and not count:
            raise ValueError("num_targets is 0, but this batch has targets; count them too")
        return {"the call": method, "num_targets": float(count)}


def keep_attention() -> Any:
    """A `context_fn` for `torch.utils.checkpoint`, which recomputes everything but attention."""
    return create_selective_checkpoint_contexts([torch.ops.ring_flash_attn.attention.default])


def checksum(x: Array) -> str:
    return f"checksum {zlib.crc32(np.ascontiguousarray(x).data):08x}"


def check_layout(how: Any) -> None:
    if not (callable(how) or (isinstance(how, str) and how in _LAYOUTS)):
        raise ValueError(f"layout is {how!r}; {_LAYOUT_REMEDY}")


def _cut(how: Any, pack: Pack, mask: Mask | None, transport: Transport) -> Layout:
    check_layout(how)
    make = getattr(Layout, how) if isinstance(how, str) else how
    if how == "balanced":
        make = partial(make, mask=mask)
    boundaries = torch.from_numpy(pack.boundaries)
    layout = make(boundaries.clone(), transport.size)
    if not isinstance(layout, Layout) or not torch.equal(layout.cu_seqlens, boundaries):
        raise ValueError(f"layout is {how!r}; {_LAYOUT_REMEDY}")
    check_world(layout, transport)
    if not layout._cut.counts.all():
        raise ValueError(f"layout is {layout}, which leaves a rank empty; give each rank a token")
    return layout


def _is_count(x: Any) -> bool:
    if isinstance(x, Tensor):  # Its value stays unread, which would wait for the GPU.
        return x.numel() == 1
    return isinstance(x, int | float | np.number) and bool(x >= 0)
