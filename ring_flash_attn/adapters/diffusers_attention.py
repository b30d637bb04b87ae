"""The attention back end that a parallelized diffusers model calls.

No order matters in its attention, so a rank's tokens may be any mix of text and image. The ranks
tell each other how many they have, call by call, since checkpointing would lose any state.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers.models.attention_dispatch import (
    AttentionBackendName,
    _AttentionBackendRegistry,
    dispatch_attention_fn,
)
from torch import Tensor

from ..api import attention, gather
from ..comm.transport import transport_of
from ..planning.boundaries import Array
from ..planning.eager import eager
from ..planning.layout import Layout
from ..planning.runs import Runs
from ..training.split import upload

# The dispatcher takes only this enum's members. This one is ours alone, and not listed in it.
BACKEND: Any = str.__new__(AttentionBackendName, "ring_flash_attn")
BACKEND._name_ = BACKEND._value_ = "ring_flash_attn"


class Ranks(NamedTuple):
    """What a processor holds as its `_parallel_config`. `options` are for `attention`."""

    group: Any
    options: dict[str, Any]

    def __deepcopy__(self, _: Any) -> "Ranks":
        return self  # A process group cannot be copied, so a copy of the model shares it.

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked."""
        world = transport_of(self.group).size
        return gather(x[None], Layout.contiguous(world, world), self.group)

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """Every rank's tokens, joined along `dim`. Their numbers may differ."""
        counts = self.all_gather(upload(np.array([x.shape[dim]]), x.device))
        return gather(x, _layout_of(counts.cpu().numpy()), self.group, dim)


def register() -> None:
    _AttentionBackendRegistry.register(BACKEND)(_attend)


@eager
def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, scale: float | None = None,
    enable_gqa: bool = False, return_lse: bool = False, _parallel_config: Ranks | None = None,
) -> Tensor:  # fmt: skip
    """Tensors are [batch, tokens, heads, head_dim]. With no `_parallel_config`, keys are whole."""
    if (ranks := _parallel_config) is None:
        given = attn_mask, dropout_p, is_causal, scale, enable_gqa, {"return_lse": return_lse}
        return dispatch_attention_fn(query, key, value, *given)
    if is_causal or return_lse:
        raise ValueError(
            f"a processor passes {'is_causal' if is_causal else 'return_lse'}, which cannot be "
            "split; run this model without parallelize"
        )
    (batch, tokens), keys = query.shape[:2], key.shape[1]
    counts = upload(np.array([[tokens], [keys]]), query.device)
    if attn_mask is not None:  # Each row becomes a document, of just the keys that it sees.
        seen = _seen_keys(attn_mask, batch, keys)
        counts = torch.stack([counts[0].expand(batch), seen.sum(1)])
        query, key, value = query.flatten(0, 1), key[seen], value[seen]
    layout, kv_layout = map(_layout_of, ranks.all_gather(counts).cpu().numpy().swapaxes(0, 1))
    out = attention(
        query, key, value, layout, kv_layout=kv_layout, group=ranks.group, scale=scale,
        dropout_p=dropout_p, **ranks.options,
    )  # fmt: skip
    return out.view(batch, tokens, *out.shape[-2:])


def _seen_keys(mask: Tensor, batch: int, keys: int) -> Tensor:
    shapes = (batch, keys), (batch, 1, 1, keys), (1, 1, 1, keys)
    if mask.dtype != torch.bool or mask.shape not in shapes:
        raise ValueError(
            f"an attention mask is {mask.dtype} of shape {tuple(mask.shape)}, but only a bool mask "
            f"of this rank's {keys} keys can be split; pass the model's own mask of padded text"
        )
    return mask.reshape(-1, keys).expand(batch, keys)


def _layout_of(counts: Array) -> Layout:
    """`counts` is [ranks, documents]. A document's tokens lie in order of rank."""
    world, (_, owner) = len(counts), counts.T.nonzero()
    runs = Runs(counts.T[counts.T > 0], owner, world)
    return Layout("from_indices", np.append(0, counts.sum(0).cumsum()), world, runs)
