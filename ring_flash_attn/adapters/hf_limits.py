"""What in a transformers model cannot be sharded by attention alone."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..training.patching import can_wrap_innermost, names_in_forward
from .hf_recurrent import is_recurrent

RELEASES = ("4.57", "5.3", "5.17", "5.27")  # Those on which the sweep over all families has run.
_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "moe", "mlp")
_RECURRENT_TYPES = ("linear_attention", "conv", "hybrid", "hybrid_sliding")
# Settings with which a token's result depends on more than its id, its position and attention.
_SETTINGS = {
    "is_encoder_decoder": "cross-attention",
    "trigram_input": "embeddings that take in their neighbours",
    "token_dropout": "embeddings that are scaled by their whole row",
    "keep_window_size": "a learned mask",
}
# Tensors that reach a layer's attention function without bearing on its result.
_BYSTANDERS: tuple[str, ...] = ("position_ids", "cache_position", "num_items_in_batch", "labels")
_BYSTANDERS += ("shift_labels", "token_type_ids", "margin")  # The last is from TRL's RewardTrainer.
_POOLING_HEADS = ("ForSequenceClassification", "ForMultipleChoice", "DoubleHeadsModel")
_WHOLE_BATCH = "call the model on the whole batch, as you would call the plain model"


def check_model(model: Any) -> None:
    if obstacles := list(dict.fromkeys(_obstacles(model))):
        raise ValueError(
            f"{type(model).__name__} cannot be sharded by attention alone, as it has "
            f"{', and '.join(obstacles)}; use another model, or train it without splitting"
        )
    for layer in filter(is_recurrent, levels(model)[-1].modules()):
        if not can_wrap_innermost(layer):
            raise ValueError(
                f"a {type(layer).__name__} is recurrent and has had its forward replaced, which "
                "would see only this rank's shard; call parallelize first, and then wrap it"
            )
    if ".".join(transformers.__version__.split(".")[:2]) not in RELEASES:
        warnings.warn(
            f"transformers is {transformers.__version__}, and parallelize has been checked on "
            f"{', '.join(RELEASES)}; install one of those, or check your model under torchrun "
            "with `-m ring_flash_attn check --model NAME`",
            stacklevel=3,
        )


def check_cache(inputs: dict[str, Any]) -> None:
    for name in ("use_cache", "cache", "past_key_values"):
        if inputs.get(name) is not None and inputs[name] is not False:
            raise ValueError(
                f"{name} is given, but a parallelized model has no cache; "
                "leave it out, or unparallelize(model) to generate"
            )


def check_labels(inputs: dict[str, Any]) -> None:
    for name in ("labels", "start_positions", "end_positions"):
        if inputs.get(name) is not None:
            raise ValueError(
                f"{name} is given, which the model would apply within this rank's shard; "
                f"use batch.loss, or {_WHOLE_BATCH}"
            )


def check_shard(model: Any, inputs: dict[str, Any]) -> None:
    """Refuses whatever would take a rank's shard for the whole sequence."""
    check_cache(inputs)
    check_labels(inputs)
    if inputs.get("position_ids") is None:
        raise ValueError("position_ids is None; pass all of batch.inputs")
    if isinstance(keep := inputs.get("logits_to_keep"), Tensor) or keep:
        raise _needs_whole_batch("logits_to_keep")
    for kind in type(model).__mro__:
        if kind.__name__.endswith(_POOLING_HEADS):
            raise _needs_whole_batch(kind.__name__)


def check_decoder_on_a_shard(decoder: Any) -> None:
    if counts_own_positions(decoder):
        raise _needs_whole_batch("a model whose positions do not count from 0")
    if has_pooler(decoder):
        raise _needs_whole_batch("the model's pooler")
    if any(follows_length(x) for x in decoder.children()):
        raise _needs_whole_batch("dynamic or longrope RoPE, which follows the length,")


def _needs_whole_batch(what: str) -> ValueError:
    return ValueError(f"{what} would take this rank's shard for the sequence; {_WHOLE_BATCH}")


def check_layerdrop(decoder: Any, device: torch.device) -> None:
    """It draws from the CPU's generator, which on CPU ranks is each rank's own."""
    if decoder.training and device.type == "cpu" and getattr(decoder, "layerdrop", 0):
        raise ValueError(
            f"layerdrop is {decoder.layerdrop}, so CPU ranks would skip different layers; "
            "set it to 0, or train on GPUs"
        )


def check_rows(decoder: Any, positions: Tensor) -> None:
    """For a decoder that takes one `cache_position` for all rows."""
    rope = getattr(decoder.config, "rope_parameters", None) or {}
    if len(positions) > 1 and rope.get("llama_4_scaling_beta"):
        raise ValueError(
            f"position_ids has {len(positions)} rows, but in this release of transformers "
            f"{type(decoder).__name__} scales all by the first's; pass one row, or upgrade"
        )


def levels(model: Any) -> list[Any]:
    """The models on the way from the head down to the decoder, which has the token embeddings."""
    parts = [x for x in model.modules() if isinstance(x, transformers.PreTrainedModel)]
    if (embeddings := _embeddings(model)) is None:
        return [model] if len(parts) == 1 else [model, *levels(parts[1])]
    return [part for part in parts if any(x is embeddings for x in part.modules())] or [model]


def check_ids(model: Any, ids: Tensor) -> None:
    """On all ranks, or only the one that holds a bad id would fail.

    Multimodal models are left out, as their images' ids may lie outside the vocabulary.
    """
    words = getattr(_embeddings(model), "num_embeddings", None)
    if words and model.config.get_text_config() is model.config:
        if len(bad := ids[(ids < 0) | (ids >= words)]):
            raise ValueError(
                f"input_ids holds {bad[0]}, but the model has a vocabulary of {words}; "
                "use the model's own tokenizer"
            )


@torch.compiler.assume_constant_result
def has_parameter(function: Callable[..., Any], name: str) -> bool:
    """Takes a plain function: to torch 2.11's compiler, a module or its method is no constant."""
    return name in inspect.signature(function).parameters


def takes_positions(module: Any) -> bool:
    return module is not None and has_parameter(type(module).forward, "position_ids")


def check_self_attention(inputs: dict[str, Any]) -> None:
    for name in ("encoder_hidden_states", "cross_attention_states"):
        if inputs.get(name) is not None:
            raise ValueError(f"{name} is given, but cross-attention is not sharded; leave it out")


def counts_own_positions(decoder: Any) -> bool:
    count = getattr(
        getattr(decoder, "embeddings", None), "create_position_ids_from_input_ids", None
    )
    return count is not None and has_parameter(getattr(count, "__func__", count), "padding_idx")


def follows_length(module: nn.Module) -> bool:
    """Whether it is a RoPE whose frequencies depend on the last position that it is given."""
    kinds = getattr(module, "rope_type", None)
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return any(isinstance(x, str) and ("dynamic" in x or x == "longrope") for x in kinds)


def has_pooler(decoder: Any) -> bool:
    return getattr(decoder, "pooler", None) is not None


def has_separate_experts(model: Any) -> bool:
    return any(isinstance(x._modules.get("experts"), nn.ModuleList) for x in model.modules())


def check_experts(model: Any) -> None:
    """FSDP2 reduces only the gradients that exist, and a shard may leave an expert unused."""
    from torch.distributed.fsdp import FSDPModule  # Slow to import.

    if torch.is_grad_enabled() and any(isinstance(x, FSDPModule) for x in model.modules()):
        if any(x.requires_grad and ".experts." in name for name, x in model.named_parameters()):
            raise ValueError(
                f"{type(model).__name__} has a module for each expert, which FSDP2 cannot train "
                "when the ranks use different experts; use transformers 5, freeze the experts, "
                "or use DDP with find_unused_parameters=True"
            )


def check_layer_arguments(layer: str, arguments: dict[str, Any]) -> None:
    """Refuses what an attention function was given and would not use, such as a position bias."""
    for name, value in arguments.items():
        unused = isinstance(value, Tensor) and name not in _BYSTANDERS
        if unused or (name == "output_attentions" and value):
            raise ValueError(
                f"{layer} passes {name} to attention, which cannot honour it on a shard; "
                "leave it out, or use a model that has none"
            )


def _embeddings(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def _uses_the_registry(decoder: Any) -> bool:
    files = {kind.__module__ for x in decoder.modules() for kind in type(x).__mro__}
    files -= {transformers.PreTrainedModel.__module__}
    return any(hasattr(sys.modules.get(name), "ALL_ATTENTION_FUNCTIONS") for name in files)


def _obstacles(model: Any) -> Iterator[str]:
    config, decoder = model.config.get_text_config(), levels(model)[-1]
    recurrent = [x for x in decoder.modules() if is_recurrent(x)]
    if not (model._can_set_attn_implementation() and (recurrent or _uses_the_registry(decoder))):
        yield "attention code of its own, outside transformers' AttentionInterface"
    names = (f"{name} {type(x).__name__}".lower() for name, x in decoder.named_modules())
    if not any("attention" in name or "attn" in name for name in names):
        yield from ["no attention layers"] * (not recurrent)
    elif not (
        takes_positions(decoder) or takes_positions(getattr(decoder, "embed_positions", None))
    ):
        yield "no position_ids"
    if inspect.getfullargspec(inspect.unwrap(type(decoder).forward)).varkw is None:
        yield "a decoder that takes no further keyword arguments"
    if getattr(model, "_is_stateful", False) and not recurrent:
        yield "recurrent layers (delta nets, Mamba and convolutions work, with transformers 5.27)"
    if has_pooler(decoder) and not hasattr(decoder, "encoder"):
        yield "a pooler inside its stack of layers"
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _LAYER_TYPES and not (recurrent and kind in _RECURRENT_TYPES):
            yield f"{kind} layers"
    for name, meaning in _SETTINGS.items():
        if getattr(model.config, name, False) or getattr(config, name, False):
            yield f"{meaning} ({name})"
    known = {child for layer in recurrent for child in layer.children()}
    for module in decoder.modules():
        if isinstance(module, nn.Conv1d) and module not in known:
            yield "convolutional layers that transformers' causal_conv1d_forward does not run"
        counts = "create_position_ids_from_input_ids" in names_in_forward(module)
        if counts and not counts_own_positions(decoder):
            yield "positions that do not count from 0"
        if "indexer" in module._modules:
            yield "indexed_attention layers"
        if getattr(module, "is_kv_shared_layer", False):
            if "shared_kv_states" not in inspect.signature(module.forward).parameters:
                yield "layers that share K/V through the cache, in this release of transformers"
        by_depth = getattr(module, "scale_attn_by_inverse_layer_idx", False)
        if by_depth or getattr(module, "scale_attn_weights", True) is False:
            if not hasattr(module, "scaling"):
                yield "a scale that only eager attention applies, in this release of transformers"
        if follows_length(module) and module not in decoder.children():
            yield "dynamic or longrope RoPE in each layer, which follows the shard's last position"
