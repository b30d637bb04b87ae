"""What in a transformers model cannot be sharded by attention alone."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_LAYER_TYPES = ("full_attention", "sliding_attention")
# Settings with which a token's result depends on more than its id, its position and attention.
_SETTINGS = {
    "is_encoder_decoder": "cross-attention",
    "decoder_layers": "the decoder of an encoder-decoder model",
    "attn_temperature_tuning": "a scale that follows the place in the shard",
    "keep_window_size": "a learned mask",
}
# Tensors that reach a layer's attention function without bearing on its result.
_BYSTANDERS = ("position_ids", "cache_position", "num_items_in_batch")


def check_model(model: Any) -> None:
    if obstacles := list(dict.fromkeys(_obstacles(model))):
        raise ValueError(
            f"{type(model).__name__} cannot be sharded by attention alone, as it has "
            f"{', and '.join(obstacles)}; use another model, or train it without splitting"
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


def _obstacles(model: Any) -> Iterator[str]:
    config = model.config.get_text_config()
    if not model._can_set_attn_implementation():
        yield "attention code of its own, outside transformers' AttentionInterface"
    if "position_ids" not in inspect.signature(model.forward).parameters:
        yield "no position_ids"
    if getattr(model, "_is_stateful", False):
        yield "recurrent layers"
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _LAYER_TYPES:
            yield f"{kind} layers"
    for name, meaning in _SETTINGS.items():
        if getattr(model.config, name, False) or getattr(config, name, False):
            yield f"{meaning} ({name})"
    for module in model.modules():
        if isinstance(module, nn.Conv1d):
            yield "convolutional layers"
        if hasattr(module, "create_position_ids_from_input_ids"):
            yield "positions that do not count from 0"
        kinds = vars(module).get("rope_type", {})
        for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
            if "dynamic" in str(kind) or kind == "longrope":
                yield f"{kind} RoPE, whose frequencies follow the shard's largest position"
