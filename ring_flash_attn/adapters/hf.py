"""Runs a transformers model across ranks. See docs/huggingface.md.

A transformers model is several nested models, here called levels: LlamaForCausalLM holds
LlamaModel, the decoder. Each gets a new `forward`. The first level that a call enters works out
where the tokens lie. The decoder passes that to its layers as a keyword argument, so nothing
outlives a call, and checkpointing replays it with the other arguments.
"""

import contextlib
import copy
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ..comm.transport import transport_of
from ..planning.layout import Layout
from ..training.batch import check_layout
from ..training.patching import replaced, unwrap_forward, wrap_forward
from ..training.split import Split
from . import hf_attention, hf_heads, hf_limits, hf_masks, hf_recurrent
from .checks import attention_options
from .hf_attention import NAME, LayerContext, make_context
from .hf_decoder import DecoderCall, run_decoder
from .hf_inputs import whole_batch

__all__ = ["call_with", "parallelize", "unparallelize"]

Model = TypeVar("Model", bound=nn.Module)

# Attributes of a model. Nothing is kept in a closure, so a copy of the model uses its own.
_SETTINGS, _LEVELS, _OWN_ATTENTION = f"_{NAME}_settings", f"_{NAME}_levels", f"_{NAME}_attention"


def parallelize(
    model: Model,
    group: Any = None,
    *,
    layout: str | Callable[[Tensor, int], Layout] = "zigzag",
    strategy: str = "auto",
    backend: str = "auto",
    deterministic: bool = False,
    check: bool = True,
) -> Model:
    """Make `model`, in place, split each batch across `group`.

    `model` is a transformers language model with any head, or a module that wraps one. It then
    takes a whole batch, the same on every rank, and returns on every rank what it returned
    before; but with `labels`, a language model's `logits` is None. It also takes
    `shard_batch(...).inputs`, and then returns this rank's part.

    Seed the ranks alike for whole batches. Each still draws its own dropout for its own tokens.

    `layout` cuts whole batches, as in `shard_batch`. The other options go to `attention`.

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
    hf_limits.check_model(models[0])
    check_layout(layout)
    options = attention_options(strategy, backend, deterministic, check)
    settings = _Settings(models[0], group, layout, options)

    AttentionInterface.register(NAME, hf_attention.attend)
    AttentionMaskInterface.register(NAME, hf_masks.make_rule)
    unparallelize(model)
    _own_configs(models[0])
    levels = hf_limits.levels(models[0])
    # A vision tower sees whole images, and keeps its own attention.
    towers = [x for x in models if x not in levels and x not in levels[-1].modules()]
    for part in models:
        vars(part)[_OWN_ATTENTION] = part.config._attn_implementation
    # Hooks would not do, as PEFT calls `forward` directly. Fused losses call the inner levels.
    for part in levels:
        vars(part).update({_SETTINGS: settings, _LEVELS: levels})
        wrap_forward(part, _forward)
        hf_heads.mark_head(part)
    for layer in filter(hf_recurrent.is_recurrent, levels[-1].modules()):
        wrap_forward(layer, _recurrent, innermost=True)
    models[0].set_attn_implementation(NAME)
    for part in (x for x in towers if all(x.config is not y.config for y in levels)):
        part.config._attn_implementation = vars(part)[_OWN_ATTENTION]
    return model


def unparallelize(model: Model) -> Model:
    """Give `model` its own attention back, as for `generate`. Nothing happens if it has it."""
    for part in _models(model):
        own = vars(part)
        own.pop(_SETTINGS, None)
        own.pop(_LEVELS, None)
        if _OWN_ATTENTION in own:
            part.config._attn_implementation = own.pop(_OWN_ATTENTION)
        hf_heads.unmark_head(part)
    for module in model.modules():
        unwrap_forward(module)
    return model


def call_with(model: Any, attend: Callable[..., Tensor], **inputs: Any) -> Any:
    """`model(**inputs)` of a parallelized model, whose layers call `attend` and not `attention`.

    `attend` gets q, k and v as `[batch, tokens, heads, head_dim]`, and the layer's `causal`,
    `window`, `scale`, `softcap`, `sinks` and `dropout_p` by name. `inputs` needs `position_ids`.
    """
    if (settings := getattr(_models(model)[0], _SETTINGS, None)) is None:
        raise ValueError(f"model is a {type(model).__name__}; call parallelize(model) first")
    if inputs.get("position_ids") is None:
        raise ValueError("position_ids is None; pass each token's position in its whole sequence")
    if inputs.get("attention_mask") is not None:
        raise ValueError("attention_mask is given, but only attend decides what a token sees")
    hf_limits.check_cache(inputs)
    hf_limits.check_labels(inputs)
    return settings.run(DecoderCall(LayerContext(attend, inputs["position_ids"])), model, inputs)


def keeping_logits(model: Any) -> Any:
    """A block in which `skip_logits` is False, even for a module that would not pass it on."""
    settings = getattr(_models(model)[0], _SETTINGS, None)
    return replaced(settings.running, skip_logits=False) if settings else contextlib.nullcontext()


class _Settings:
    """What all levels of a model share."""

    def __init__(self, model: Any, group: Any, layout: Any, options: dict[str, Any]) -> None:
        # The default group may not exist yet, so each call looks it up.
        self.transport = None if group is None else transport_of(group)
        self.members = self.transport and str(self.transport.members)
        self.layout, self.options = layout, options
        self.window = vars(hf_limits.levels(model)[-1].config).get("sliding_window")
        self.separate_experts = hf_limits.has_separate_experts(model)
        # Holds the `DecoderCall`. It cannot be an argument, as some heads pass none on.
        self.running = threading.local()

    def __deepcopy__(self, _: Any) -> "_Settings":
        return self  # A process group cannot be copied, and a copy of the model shares it.

    def run(self, call: DecoderCall, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """`forward(**inputs)`, during which the decoder follows `call`."""
        if not call.whole:
            mask = torch.ones_like(call.context.positions, dtype=torch.bool)
            inputs = {"attention_mask": mask} | {k: x for k, x in inputs.items() if x is not None}
        self.running.call = call
        try:
            return forward(**{**inputs, "use_cache": False})
        finally:
            self.running.call = None
            if call.whole:
                call.rng.rejoin()


def _forward(model: Any, inner: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    if (implementation := model.config._attn_implementation) != NAME:
        raise ValueError(
            f"{type(model).__name__} is parallelized, but its attention was then set to "
            f"{implementation!r}, which sees only this rank's shard; parallelize it again"
        )
    settings, levels = getattr(model, _SETTINGS), getattr(model, _LEVELS)

    def forward(**inputs: Any) -> Any:
        if model is levels[-1] and NAME not in inputs:
            return run_decoder(model, inner, settings.running.call, inputs)
        return inner(**inputs)

    if getattr(settings.running, "call", None) is not None:  # An outer level has been here.
        return forward(**inputs)
    if not torch.compiler.is_compiling():
        hf_heads.mark_head(levels[0])  # A larger vocabulary may have replaced it.
    if settings.separate_experts:
        hf_limits.check_experts(model)
    if isinstance(split := inputs.get("attention_mask"), Split):
        _check_group(settings, split)
        hf_limits.check_shard(model, inputs)
        context = make_context(split, inputs["position_ids"], settings.window, settings.options)
        inputs["attention_mask"] = hf_heads.router_mask(model, split, inputs)
        return settings.run(DecoderCall(context), forward, inputs)

    inputs.setdefault("skip_logits", getattr(settings.running, "skip_logits", None))
    batch = whole_batch(model, inputs, settings)
    positions = batch.inputs["position_ids"]
    context = make_context(batch._split, positions, settings.window, settings.options)
    call = DecoderCall(context, whole=True)
    return hf_heads.run(model, partial(settings.run, call, forward), batch, call, inputs)


def _recurrent(layer: nn.Module, _: Any, inputs: dict[str, Any]) -> Any:
    split = hf_attention.find_context(type(layer).__name__, inputs).split
    inputs.pop(NAME, None)
    return hf_recurrent.forward(layer, split, inputs)


def _check_group(settings: _Settings, split: Split) -> None:
    if not (split.members == settings.members if settings.members else split.on_every_rank):
        raise ValueError(
            f"the batch is split over ranks {split.members}, but the model over "
            f"{settings.members or 'all'}; pass the same group to shard_batch and parallelize"
        )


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
