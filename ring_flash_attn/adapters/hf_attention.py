"""Our entries in transformers' registries of attention functions and masks."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn
from transformers.masking_utils import causal_mask_function

from ..api import attention
from ..planning.mask import Mask
from ..training.split import Split
from .hf_limits import check_layer_arguments

# Of the entries, and of the keyword argument that holds a call's `Attention`. With "flash" in it,
# transformers would look for flash-attn.
NAME = "context_parallel"


class Attention:
    """Opaque, so that wrappers which walk a layer's arguments leave it alone."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self.attend = attend


def across(split: Split, size: int | None, options: dict[str, Any]) -> Attention:
    """Attention over a batch's ranks. `size` is that of the model's sliding window."""
    layout, group, mask, longest = split.layout, split.transport, split.mask, split.longest_row
    masks = {-1: mask}  # By how far a layer sees to the left. Made here, outside compiled layers.
    if mask is not None and size:
        if longest is None:
            masks[size - 1] = mask & Mask.window(layout.cu_seqlens, size - 1, 0)
        elif longest <= size:
            masks[size - 1] = mask

    def attend(q: Tensor, k: Tensor, v: Tensor, **layers: Any) -> Tensor:
        if mask is not None:
            left = layers["window"][0]
            if left not in masks:
                raise ValueError(
                    f"a layer has a sliding_window of {left + 1}, which cannot be counted along "
                    f"rows of up to {longest} tokens that share their prefixes; "
                    "pass share_prefixes=False"
                )
            layers |= {"mask": masks[left], "causal": False, "window": (-1, -1)}
        return attention(q, k, v, layout, group=group, **options, **layers)

    return Attention(attend)


class _Mask:
    """What a layer's mask would have said. Some families state their window nowhere else."""

    def __init__(self, window: int | None, refusal: str) -> None:
        self.window, self.refusal = window, refusal

    def __radd__(self, _: Tensor) -> NoReturn:
        raise ValueError(
            "the model adds the mask to scores of its own, outside transformers' "
            "AttentionInterface, so it cannot be sharded; use another model"
        )


def describe_mask(
    *, mask_function: Any, config: Any, local_size: int | None = None, **kwargs: Any
) -> _Mask:
    # A model may make masks that none of its layers uses, so only the layer can refuse one.
    if "allow_is_bidirectional_skip" in kwargs:
        return _Mask(None, "a bidirectional mask")
    if mask_function is causal_mask_function:
        return _Mask(None, "")
    if local_size is None or kwargs.get("use_vmap") or mask_function.__name__ != "and_mask":
        return _Mask(None, "a mask with an overlay")
    if local_size == getattr(config, "attention_chunk_size", None):
        return _Mask(None, "chunked attention (attention_chunk_size)")
    return _Mask(local_size, "")


def is_plain(mask: Any, decoder: str) -> bool:
    """Whether a decoder's mask says no more than the batch does. A dict holds its layers' masks."""
    if isinstance(mask, _Mask) and not (mask.refusal or mask.window):
        return True
    if isinstance(mask, _Mask) or (isinstance(mask, Tensor) and mask.dim() != 2):
        raise ValueError(
            f"{decoder} is handed a mask that is not just causal, which cannot be sharded; "
            "use another model, or its language model alone"
        )
    return not isinstance(mask, dict)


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
    if NAME not in kwargs:
        raise ValueError(
            f"{layer} was not handed the batch's layout, so it cannot be sharded; "
            "use a model that passes its keyword arguments on to attention"
        )
    mask = attention_mask if isinstance(attention_mask, _Mask) else _Mask(None, "a mask of its own")
    if refusal := "bidirectional attention" if kwargs.get("is_causal") is False else mask.refusal:
        raise ValueError(
            f"{layer} has {refusal}, which cannot be sharded; "
            "use a model whose attention is causal, with or without a sliding window"
        )
    out = kwargs[NAME].attend(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        causal=True,
        window=(-1 if mask.window is None else mask.window - 1, -1),
        scale=scaling,
        softcap=softcap or 0.0,
        sinks=s_aux,
        dropout_p=dropout,
    )
    return out, None
