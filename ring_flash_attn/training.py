"""Sharding a batch of text, and its loss. docs/training.md shows them in a loop."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from .api import gather
from .comm.agreement import Fields, agreed
from .comm.gather import check_world
from .comm.transport import Ranks, group_name
from .kernels.interface import accum_dtype
from .planning.boundaries import Integers, read_boundaries
from .planning.layout import Layout

__all__ = ["ShardedBatch", "keep_attention", "shard_batch"]

_IGNORED = -100
_LAYOUTS = ("zigzag", "balanced", "contiguous", "striped")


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
    ranks = Ranks.named(group_name(group))

    def examine() -> tuple[tuple[_Pack, Layout], Fields]:
        edges = _collated_edges(collated, cu_seqlens, position_ids)
        pack = _pack(input_ids, labels, position_ids, edges, attention_mask, ranks.size)
        cut = _cut(layout, pack.boundaries, ranks)
        return (pack, cut), {
            "the call": "shard_batch",
            "input_ids": f"shape {tuple(input_ids.shape)} with {_checksum(pack.ids)}",
            "labels": _checksum(pack.targets),
            "position_ids": _checksum(pack.positions),
            "layout": cut,
        }

    pack, cut = agreed(ranks, check, examine)
    device = torch.device(input_ids.device if device is None else device)
    ids, positions, targets = (
        cut.shard(x, ranks.rank)[None].to(device) for x in (pack.ids, pack.positions, pack.targets)
    )
    return ShardedBatch(
        inputs={"input_ids": ids, "position_ids": positions, "attention_mask": _Split(cut, ranks)},
        labels=targets,
        layout=cut,
        num_targets=int((pack.targets != _IGNORED).sum()),
        _real=pack.real,
        _largest_label=int(pack.targets.max()),
        _ranks=ranks,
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
    _ranks: Ranks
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
        if self._ranks.size > 1:
            dist.all_reduce(total, group=self._ranks.group)
        # The value is everyone's sum, and the gradient is this rank's, ready to be averaged.
        total = total + (mine - mine.detach()) * self._ranks.size
        return total / (count + (count == 0))

    def log_probs(self, logits: Tensor) -> Tensor:
        """`[batch, tokens]` on every rank: each label's log-probability, where the label stood.

        It is 0 where there is no target. A loss that every rank computes alike from it has one
        process's gradients, once they are averaged over the ranks.
        """
        mine = -self._token_losses("log_probs", logits)
        packed = gather(mine, self.layout, self._ranks.group, check=self._check)
        # Undoes the shift. What wraps round is 0, as a last token predicts nothing.
        real = self._real.to(packed.device)
        return packed.new_zeros(real.shape).masked_scatter(real, packed.roll(1))

    def _token_losses(self, method: str, logits: Tensor, count: Any = 1) -> Tensor:
        # A compiled graph cannot hold the exchange between the hosts.
        check = self._check and not torch.compiler.is_compiling()
        agreed(self._ranks, check, lambda: self._examine(method, logits, count))
        rows = logits.flatten(0, -2).to(accum_dtype(logits.dtype))
        return F.cross_entropy(rows, self.labels[0].to(rows.device), reduction="none")

    def _examine(self, method: str, logits: Any, count: Any) -> tuple[None, Fields]:
        tokens = self.labels.shape[1]
        if not isinstance(logits, Tensor) or logits.shape[:-1] not in ((1, tokens), (tokens,)):
            raise ValueError(
                f"logits is {_describe(logits)}; pass this rank's [1, {tokens}, vocabulary]"
            )
        if self._largest_label >= logits.shape[-1]:
            raise ValueError(
                f"labels holds {self._largest_label}, but logits has a vocabulary of "
                f"{logits.shape[-1]}; use the model's own tokenizer"
            )
        if not _is_count(count):
            raise ValueError(f"num_targets is {count!r}; pass one number that is not negative")
        if isinstance(count, Tensor):
            return None, {"the call": method, "num_targets": "a tensor"}
        if self.num_targets and not count:
            raise ValueError("num_targets is 0, but this batch has targets; count them too")
        return None, {"the call": method, "num_targets": float(count)}


def keep_attention() -> Any:
    """A `context_fn` for `torch.utils.checkpoint`, which recomputes everything but attention."""
    return create_selective_checkpoint_contexts([torch.ops.ring_flash_attn.attention.default])


class _Split:
    """Takes the place of a model's `attention_mask`.

    transformers ignores unknown arguments, so under any other name a model that was never
    parallelized would quietly attend within its own shard. Here it trips.
    """

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        self.layout, self.members = layout, str(ranks.members)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"the attention_mask from shard_batch is no tensor, and has no {name}; "
            "call ring_flash_attn.adapters.hf.parallelize(model) first"
        )


class _Pack(NamedTuple):
    """A whole batch as one row without padding, on the CPU."""

    ids: Tensor
    positions: Tensor
    targets: Tensor
    boundaries: Tensor
    real: Tensor  # [batch, tokens]: the places that it came from.


def _pack(
    input_ids: Any, labels: Any, position_ids: Any, cu_seqlens: Any, mask: Any, least: int
) -> _Pack:
    ids = _read("input_ids", input_ids)
    labels = ids if labels is None else _read("labels", labels, ids.shape)
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else _read_mask(mask, ids.shape)
    if position_ids is not None:
        position_ids = _read("position_ids", position_ids, ids.shape, (1, ids.shape[1]))
        position_ids = position_ids.expand_as(ids)[real]

    place = real.flatten().nonzero()[:, 0]
    edges = torch.arange(len(ids) + 1, device="cpu") * ids.shape[1]
    if cu_seqlens is not None:
        edges = torch.cat([edges, _read_edges(cu_seqlens, ids)])
    boundaries = torch.searchsorted(place, edges)
    if cu_seqlens is None and position_ids is not None:
        boundaries = torch.cat([boundaries, (position_ids.diff() <= 0).nonzero()[:, 0] + 1])
    boundaries = boundaries.unique()

    if position_ids is None:
        starts = boundaries[:-1].repeat_interleave(boundaries.diff())
        position_ids = torch.arange(len(place), device="cpu") - starts
    targets = labels[real].roll(-1)
    targets[boundaries[1:] - 1] = _IGNORED
    if len(bad := targets[(targets < 0) & (targets != _IGNORED)]):
        raise ValueError(f"labels holds {bad[0]}; pass token ids, and {_IGNORED} for no target")

    # Models crash on zero tokens, so one-token documents fill any rank that would be empty.
    fill = max(0, least - len(place))
    return _Pack(
        F.pad(ids[real], (0, fill)),
        F.pad(position_ids, (0, fill)),
        F.pad(targets, (0, fill), value=_IGNORED),
        torch.cat([boundaries, len(place) + 1 + torch.arange(fill, device="cpu")]),
        real,
    )


def _collated_edges(collated: dict[str, Any], cu_seqlens: Any, position_ids: Any) -> Any:
    """The boundaries under any of their names. Other keys pass only if they add nothing."""
    given = [collated.get("cu_seq_lens_q"), collated.get("cu_seq_lens_k"), cu_seqlens]
    edges = [read_boundaries(x) for x in given if x is not None]
    if not all(np.array_equal(x, edges[0]) for x in edges):
        raise ValueError("cu_seqlens, cu_seq_lens_q and cu_seq_lens_k differ; pass one of them")
    for name, value in collated.items():
        redundant = (
            name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
            or (name == "seq_idx" and (edges or position_ids is not None))
            or (name == "token_type_ids" and isinstance(value, Tensor) and not value.any())
        )
        if not redundant:
            raise ValueError(f"{name} is {_describe(value)}, which cannot be sharded; leave it out")
    return edges[0] if edges else None


def _cut(how: Any, boundaries: Tensor, ranks: Ranks) -> Layout:
    if isinstance(how, str) and how in _LAYOUTS:
        how = getattr(Layout, how)
    layout = how(boundaries.clone(), ranks.size) if callable(how) else None
    if not isinstance(layout, Layout) or not torch.equal(layout.cu_seqlens, boundaries):
        raise ValueError(
            f"layout is {how!r}; pass one of {_LAYOUTS}, or a function that makes a Layout of the "
            "(cu_seqlens, world_size) that it is given"
        )
    check_world(layout, ranks)
    if not layout._runs.counts.all():
        raise ValueError(f"layout is {layout}, which leaves a rank empty; give each rank a token")
    return layout


def _read(name: str, x: Any, *shapes: tuple[int, ...]) -> Tensor:
    if not isinstance(x, Tensor) or x.dim() != 2 or x.is_floating_point() or x.is_complex():
        raise ValueError(f"{name} is {_describe(x)}; pass a [batch, tokens] tensor of integers")
    if shapes and x.shape not in shapes:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but input_ids {tuple(shapes[0])}; "
            "pass both whole, neither shifted nor sharded"
        )
    return x.to("cpu", torch.int64)


def _read_mask(mask: Any, shape: torch.Size) -> Tensor:
    if isinstance(mask, Tensor) and len(bad := mask[(mask != 0) & (mask != 1)]):
        raise ValueError(
            f"attention_mask holds {bad[0]}; pass 1 for a token and 0 for padding, "
            "and mark documents with cu_seqlens or position_ids"
        )
    return _read("attention_mask", mask != 0 if isinstance(mask, Tensor) else mask, shape) != 0


def _read_edges(cu_seqlens: Integers, ids: Tensor) -> Tensor:
    edges = torch.from_numpy(read_boundaries(cu_seqlens))
    if edges[-1] != ids.numel():
        raise ValueError(
            f"cu_seqlens ends at {edges[-1]}, but input_ids of shape {tuple(ids.shape)} has "
            f"{ids.numel()} tokens; pass the boundaries in input_ids.flatten(), padding included"
        )
    return edges


def _is_count(x: Any) -> bool:
    if isinstance(x, Tensor):  # Its value stays unread, which would wait for the GPU.
        return x.dim() == 0
    return isinstance(x, int | float | np.number) and bool(x >= 0)


def _describe(x: Any) -> str:
    if isinstance(x, Tensor):
        return f"a {x.dtype} tensor of shape {tuple(x.shape)}"
    return f"a {type(x).__name__}"


def _checksum(x: Tensor) -> str:
    return f"checksum {hashlib.blake2b(x.numpy().data, digest_size=6).hexdigest()}"
