"""Splits a batch's tokens on their way into the decoder, and gathers them on their way out.

The levels above it may see the whole batch. Its layers see only this rank's shard.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..planning.boundaries import Array
from ..training.patching import replaced
from ..training.split import Split
from . import hf_limits
from .hf_attention import NAME, LayerContext, running
from .hf_masks import is_plain
from .rng import RankRNG

# Families whose decoders do not pass their keyword arguments on to their layers.
_DROP_ARGUMENTS = ("falcon_mamba", "jamba", "mamba", "nemotron", "stablelm")


class DecoderCall:
    """What the outermost level of a model asks of its decoder, and what it gets back."""

    def __init__(self, context: LayerContext, whole: bool = False) -> None:
        self.context = context
        self.whole = whole  # Or else the inputs are a shard already.
        self.gathered: Array | None = None  # The tokens whose last hidden states go to every rank.
        self.hidden: Tensor | None = None  # The decoder leaves this rank's here.
        self.rng = RankRNG()  # Forked for as long as a whole batch's tokens are split.


def run_decoder(
    decoder: Any, forward: Callable[..., Any], call: DecoderCall, inputs: dict[str, Any]
) -> Any:
    split: Any = call.context.split
    positions, given_positions = call.context.positions, inputs.get("position_ids")
    hf_limits.check_self_attention(inputs)
    if call.whole:
        hf_limits.check_layerdrop(decoder, positions.device)
        inputs = _shard_inputs(split, _with_own_positions(decoder, inputs))
        call.rng.fork(positions.device, split.transport.rank)
    else:
        hf_limits.check_decoder_on_a_shard(decoder)
    if inputs.get("position_ids") is None:
        inputs["position_ids"] = positions
    if is_plain(inputs.get("attention_mask"), type(decoder).__name__):
        # Without a mask, transformers would wait for the GPU to seek documents in the shard.
        inputs["attention_mask"] = torch.ones_like(positions, dtype=torch.bool)
    if hf_limits.has_parameter(type(decoder).forward, "cache_position"):
        hf_limits.check_rows(decoder, positions)
        inputs["cache_position"] = positions[0]  # Or it would count from the shard's start.
    inputs[NAME] = call.context

    if patches := list(_patches(decoder, call, inputs["position_ids"], given_positions)):
        with contextlib.ExitStack() as stack:
            for owner, attributes in patches:
                stack.enter_context(replaced(owner, **attributes))
            output = forward(**inputs)
    else:  # torch.compile cannot resume inside such a block after a graph break.
        output = forward(**inputs)

    if call.whole and not hasattr(output, "last_hidden_state"):
        raise ValueError(
            f"{type(decoder).__name__} has no decoder that returns last_hidden_state, where a "
            "whole batch's tokens would join; call it on shard_batch(...).inputs"
        )
    if split is None or isinstance(output, tuple):
        return output
    if getattr(output, "router_logits", None):
        output["router_logits"] = _each(partial(_gather_rows, split), output["router_logits"])
    if call.whole:
        call.hidden = output["last_hidden_state"]
        if hf_limits.has_pooler(decoder):  # They were gathered before it.
            call.hidden = split.shard(call.hidden)
        elif call.gathered is not None:
            output["last_hidden_state"] = split.gather(call.hidden, call.gathered)
            call.rng.rejoin()
        if output.get("hidden_states"):
            output["hidden_states"] = _each(partial(_gather, split), output["hidden_states"])
    return output


def _patches(
    decoder: Any, call: DecoderCall, positions: Tensor, whole_positions: Tensor | None
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Objects, and the attributes that they need for the decoder to be right on a shard."""
    split: Any = call.context.split
    if not hf_limits.takes_positions(decoder) and hasattr(decoder, "embed_positions"):
        table = decoder.embed_positions
        yield table, {"forward": partial(_embed_positions, positions, table.forward)}
    if decoder.config.model_type in _DROP_ARGUMENTS:
        yield running, {"context": call.context}
        for layer in decoder.modules():
            if own := vars(layer).get(name := "_gradient_checkpointing_func"):
                yield layer, {name: partial(_checkpoint, call.context, own)}
    if hf_limits.has_pooler(decoder):
        yield decoder.encoder, {"forward": partial(_encode, call, decoder.encoder.forward)}
    for rope in filter(hf_limits.follows_length, decoder.children()):
        tokens = split.pack.sources.shape[1]
        last = tokens - 1 if whole_positions is None else int(whole_positions.max())
        yield rope, {"forward": partial(_rope_up_to, last, rope.forward)}


def _embed_positions(positions: Tensor, own: Any, *args: Any, **kwargs: Any) -> Any:
    """Decoders such as BART's count their positions themselves, from the shard's start."""
    return own(*args, **kwargs | {"position_ids": positions.view_as(kwargs["position_ids"])})


def _checkpoint(context: LayerContext, own: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Sets the context again when the backward repeats a layer, long after the decoder's call."""

    def with_context(*args: Any, **kwargs: Any) -> Any:
        with replaced(running, context=context):
            return layer(*args, **kwargs)

    return own(with_context, *args, **kwargs)


def _encode(call: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """An encoder's pooler picks along the sequence, so the tokens are gathered before it."""
    output = own(*args, **kwargs)
    output["last_hidden_state"] = call.context.split.gather(output["last_hidden_state"])
    call.rng.rejoin()
    return output


def _rope_up_to(
    last: int, own: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Shows a RoPE the whole batch's last position too, from which it takes its frequencies."""
    found = own(x, F.pad(position_ids, (0, 1), value=last), *args, **kwargs)
    return found[..., :-1, :] if isinstance(found, Tensor) else tuple(y[..., :-1, :] for y in found)


def _with_own_positions(decoder: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """RoBERTa and its kin count from their padding's id, and skip the padding."""
    if inputs.get("position_ids") is not None or not hf_limits.counts_own_positions(decoder):
        return inputs
    source = "input_ids" if inputs.get("input_ids") is not None else "inputs_embeds"
    count = getattr(decoder.embeddings, f"create_position_ids_from_{source}")
    return inputs | {"position_ids": count(inputs[source], decoder.embeddings.padding_idx)}


def _shard_inputs(split: Split, inputs: dict[str, Any]) -> dict[str, Any]:
    """Ids are cut before their lookup, which gives the same as cutting their embeddings."""
    shape, positions = split.pack.sources.shape, inputs.pop("position_ids", None)
    if features := inputs.get("deepstack_visual_embeds"):  # Rows for just the images' tokens.
        images = inputs["visual_pos_masks"]
        rows = split.shard(images.flatten().cumsum(0).view(shape) - 1)[split.shard(images)]
        inputs["deepstack_visual_embeds"] = [x[rows.to(x.device)] for x in features]
    for name, x in inputs.items():
        per_token = isinstance(x, Tensor) and x.shape[:2] == shape and name != "attention_mask"
        if per_token or (name in ("input_ids", "inputs_embeds") and x is not None):
            inputs[name] = split.shard(x, name)
    if positions is not None:  # Multimodal RoPE has [3, batch, tokens].
        positions = positions.expand(*positions.shape[:-2], *shape).movedim((-2, -1), (0, 1))
        inputs["position_ids"] = split.shard(positions).movedim((0, 1), (-2, -1))
    return {**inputs, "return_dict": True}


def _each(gather: Callable[[Tensor], Tensor], layers: Any) -> tuple[Any, ...]:
    return tuple(None if x is None else gather(x) for x in layers)


def _gather(split: Split, x: Tensor) -> Tensor:
    """`[..., 1, local tokens, width]`: some models keep several streams in front."""
    return split.gather(x.movedim((-3, -2), (0, 1))).movedim((0, 1), (-3, -2))


def _gather_rows(split: Split, x: Tensor) -> Tensor:
    return split.gather(x) if x.dim() == 3 else split.gather(x[None]).flatten(0, 1)
