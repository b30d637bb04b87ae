"""Runs a transformers model on a batch from `shard_batch`. See docs/huggingface.md.

The layout and the group travel down to the layers among the call's keyword arguments, so nothing
outlives a call, and checkpointing replays them with the rest.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import causal_mask_function

from ..api import attention
from ..comm.transport import transport_of
from ..kernels.backends import NAMES as BACKENDS
from ..planning.spec import STRATEGIES
from ..runtime.call import Arguments
from ..training.batch import _Split
from .hf_limits import check_layer_arguments, check_model

__all__ = ["call_with", "parallelize", "unparallelize"]

Model = TypeVar("Model", bound=nn.Module)

_NAME = "context_parallel"  # With "flash" in it, transformers would look for flash-attn.
_STATE = "_context_parallel"


def parallelize(
    model: Model,
    group: Any = None,
    *,
    strategy: str = "auto",
    backend: str = "auto",
    deterministic: bool = False,
    check: bool = True,
) -> Model:
    """Make `model`, in place, take `shard_batch(...).inputs` and attend across `group`.

    `model` is a transformers language model, or a module that wraps one. The keyword arguments
    go to `attention`.

    Raises:
        ValueError: If the model has a part that attention alone cannot shard. The first call of
            the model raises if the part shows only then.
    """
    models = _models(model)
    if len(_models(models[0])) < len(models):
        raise ValueError(
            f"model is a {type(model).__name__} that holds several transformers models; "
            "call parallelize on each"
        )
    check_model(models[0])
    transport, arguments = transport_of(group), Arguments()
    entry = _Entry(
        str(transport.members),
        group=transport,
        strategy=arguments.choice("strategy", strategy, STRATEGIES),
        backend=arguments.choice("backend", backend, BACKENDS),
        deterministic=arguments.flag("deterministic", deterministic),
        check=arguments.flag("check", check),
    )
    if arguments.error:
        raise ValueError(arguments.error)

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _describe_mask)
    unparallelize(model)
    _own_configs(models[0])
    # Every level has the hook, since fused losses and PEFT call past the outermost one.
    for part in models:
        hook = part.register_forward_pre_hook(entry, with_kwargs=True)
        setattr(part, _STATE, _Undo(part.config._attn_implementation, hook))
    models[0].set_attn_implementation(_NAME)
    return model


def unparallelize(model: Model) -> Model:
    """Give `model` its own attention back, as for `generate`. Nothing happens if it has it."""
    for part in _models(model):
        if (undo := vars(part).pop(_STATE, None)) is not None:
            part.config._attn_implementation = undo.implementation
            undo.hook.remove()
    return model


def call_with(model: Any, attend: Callable[..., Tensor], **inputs: Any) -> Any:
    """`model(**inputs)` of a parallelized model, whose layers call `attend` and not `attention`.

    `attend` gets q, k and v as `[batch, tokens, heads, head_dim]`, and the layer's `causal`,
    `window`, `scale`, `softcap`, `sinks` and `dropout_p` by name. `inputs` needs `position_ids`.
    """
    if not hasattr(_models(model)[0], _STATE):
        raise ValueError(f"model is a {type(model).__name__}; call parallelize(model) first")
    if inputs.get("position_ids") is None:
        raise ValueError("position_ids is None; pass each token's position in its whole sequence")
    if inputs.get("attention_mask") is not None:
        raise ValueError("attention_mask is given, but only attend decides what a token sees")
    return model(**_with_attention(attend, inputs))


class _Undo(NamedTuple):
    implementation: str
    hook: Any


def _models(model: Any) -> list[Any]:
    """The transformers models in `model`, outermost first."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if models := [module for module in modules if isinstance(module, PreTrainedModel)]:
        return models
    raise ValueError(f"model is a {type(model).__name__}; pass a transformers model")


def _own_configs(model: Any) -> None:
    """The choice of attention is kept in the config, which two models may share."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(config := vars(module).get("config")) in copies:
            module.config = copies[id(config)]


class _Entry:
    """A forward pre-hook, which turns a batch's `attention_mask` into arguments for `attention`."""

    def __init__(self, members: str, **options: Any) -> None:
        self.members, self.options = members, options

    def __deepcopy__(self, _: Any) -> "_Entry":
        return self  # A process group cannot be copied, and a copy of the model shares it.

    def __call__(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (implementation := model.config._attn_implementation) != _NAME:
            raise ValueError(
                f"{type(model).__name__} is parallelized, but its attention was then set to "
                f"{implementation!r}, which sees only this rank's shard; parallelize it again"
            )
        if _NAME in kwargs:  # An outer model has been here.
            return None
        split = kwargs.get("attention_mask")
        if not isinstance(split, _Split) or kwargs.get("position_ids") is None:
            raise ValueError(
                f"{type(model).__name__} is parallelized, but was not handed the attention_mask "
                "and position_ids from shard_batch; call model(**batch.inputs) on a model that "
                "passes its keyword arguments on, or unparallelize(model) to generate"
            )
        if split.members != self.members:
            raise ValueError(
                f"the batch is split over ranks {split.members}, but the model over "
                f"{self.members}; pass the same group to shard_batch and parallelize"
            )
        return args, _with_attention(
            partial(attention, layout=split.layout, **self.options), kwargs
        )


def _with_attention(attend: Callable[..., Tensor], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A model's keyword arguments, with which its layers call `attend`."""
    if kwargs.get("labels") is not None:
        raise ValueError(
            "labels is given, which the model would shift within this rank's shard; "
            "pass it to shard_batch, and call batch.loss(logits)"
        )
    for name in ("use_cache", "cache", "past_key_values"):
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise ValueError(f"{name} is given, but a shard has no cache; leave it out")
    return {
        **kwargs,
        # Without a mask, transformers would wait for the GPU to seek documents in the shard.
        "attention_mask": torch.ones_like(kwargs["position_ids"], dtype=torch.bool),
        "use_cache": False,
        _NAME: _Attention(attend),
    }


class _Attention:
    """Opaque, so that wrappers which walk a layer's arguments leave it alone."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        self.attend = attend


class _Mask:
    """What a layer's mask would have said. Some families state their window nowhere else."""

    def __init__(self, window: int | None, refusal: str) -> None:
        self.window, self.refusal = window, refusal

    def __radd__(self, _: Tensor) -> NoReturn:
        raise ValueError(
            "the model adds the mask to scores of its own, outside transformers' "
            "AttentionInterface, so it cannot be sharded; use another model"
        )


def _describe_mask(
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


def _attend(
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
    if _NAME not in kwargs:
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
    out = kwargs[_NAME].attend(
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
