"""Our entry in transformers' registry of attention functions."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..api import attention
from ..planning.mask import Mask
from ..training.split import Split
from .hf_limits import check_layer_arguments
from .hf_masks import Band, Rule, mask_for

# The name of our entries in the registries, and of the keyword argument that holds a call's
# `LayerContext`. With "flash" in it, transformers would look for flash-attn.
NAME = "context_parallel"
running = threading.local()  # For the few families whose layers drop their keyword arguments.


class LayerContext:
    """What a call's layers need: the function that attends, and where this rank's tokens lie.

    It is no tuple or dataclass, so that wrappers which walk a layer's arguments leave it alone.
    """

    def __init__(
        self, attend: Callable[..., Tensor], positions: Tensor, split: Split | None = None
    ) -> None:
        self.attend, self.positions, self.split = attend, positions, split
        self._masks: dict[Any, Mask] = {}

    def mask_arguments(self, rule: Rule, layer: str) -> dict[str, Any]:
        """The arguments of `attention` that say what a token sees."""
        band, split = rule.band, self.split
        if band and (split is None or split.mask is None):
            return {"causal": band.causal, "window": band.window}
        if split is None:
            raise ValueError(
                f"{layer} has a mask that is no window, which call_with cannot pass on"
            )
        if band and band.causal:
            left, longest = band.window[0], split.longest_row
            if left < 0 or (longest is not None and longest <= left + 1):
                return {"mask": split.mask}
        if split.longest_row is not None:
            what = f"a sliding_window of {band.window[0] + 1}" if band and band.causal else "a mask"
            raise ValueError(
                f"a layer has {what}, which cannot be counted along rows of up to "
                f"{split.longest_row} tokens that share their prefixes; pass share_prefixes=False"
            )
        if (key := band or rule.function) not in self._masks:
            self._masks[key] = mask_for(key, split.pack, layer)
        return {"mask": self._masks[key]}


def make_context(
    split: Split, positions: Tensor, sliding_window: int | None, options: dict[str, Any]
) -> LayerContext:
    """For attention over the ranks of a split batch."""
    attend = partial(attention, layout=split.layout, group=split.transport, **options)
    context = LayerContext(attend, positions, split)
    if sliding_window and split.pack.seen is not None:
        # Caches the window's mask now. Making it in a compiled layer would break the graph.
        context.mask_arguments(Rule(Band(True, (sliding_window - 1, -1))), "")
    return context


def find_context(layer: str, kwargs: dict[str, Any]) -> LayerContext:
    if (found := kwargs.get(NAME) or getattr(running, "context", None)) is None:
        raise ValueError(
            f"{layer} was not handed the batch's layout, so it cannot be sharded; "
            "use a model that passes its keyword arguments on to attention"
        )
    return found


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    layer = type(module).__name__
    check_layer_arguments(layer, kwargs)
    context = find_context(layer, kwargs)
    if not isinstance(rule := attention_mask, Rule):
        raise ValueError(
            f"{layer} has a mask of its own, which cannot be sharded; use another model"
        )
    if kwargs.get("is_causal") is False and rule.band and rule.band.causal:
        raise ValueError(f"{layer} is bidirectional, but its mask is causal; leave out is_causal")
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _rescaled(module, query, context.positions)
    out = context.attend(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        **context.mask_arguments(rule, layer),
        scale=scaling,
        softcap=softcap or 0.0,
        sinks=s_aux,
        dropout_p=dropout,
    )
    return out, None


def _rescaled(layer: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 scales a query by its index, here the shard's. Redoes that with its position."""
    places = torch.arange(query.shape[2], device=query.device)
    due, done = (
        1 + layer.attn_scale * ((x + 1) // layer.floor_scale).log1p() for x in (positions, places)
    )
    return (query * (due / done)[:, None, :, None]).to(query.dtype)
