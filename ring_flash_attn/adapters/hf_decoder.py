"""The decoder, where a batch's tokens part and join again.

All above it may see the whole batch, and all inside it sees only this rank's shard.
"""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..planning.boundaries import Array
from ..training.patching import replaced
from ..training.split import Split
from . import hf_limits
from .hf_attention import NAME, Attention, running
from .hf_masks import is_plain
from .rng import RankRNG

_DROP_ARGUMENTS = ("falcon_mamba", "jamba", "mamba", "nemotron", "stablelm")


class Request:
    """What the level that a call entered asks of the decoder."""

    def __init__(self, attention: Attention, whole: bool = False) -> None:
        self.attention, self.positions = attention, attention.positions  # Of this rank's tokens.
        self.split: Any = attention.split
        self.whole = whole  # Or else the inputs are a shard already.
        self.join: Array | None = None  # The tokens whose last hidden states go to every rank.
        self.hidden: Tensor | None = None  # The decoder leaves this rank's here.
        self.rng = RankRNG()  # Forked for as long as a whole batch's tokens are split.


def run_decoder(
    decoder: Any, forward: Callable[..., Any], request: Request, inputs: dict[str, Any]
) -> Any:
    split, given = request.split, inputs.get("position_ids")
    hf_limits.check_self_attention(inputs)
    if request.whole:
        inputs = _shard_inputs(split, _with_own_positions(decoder, inputs))
        hf_limits.check_layerdrop(decoder, request.positions.device)
        request.rng.fork(request.positions.device, split.transport.rank)
    elif hf_limits.counts_own_positions(decoder):
        raise hf_limits.needs_whole_batch("a model whose positions do not count from 0")
    if inputs.get("position_ids") is None:
        inputs["position_ids"] = request.positions
    if is_plain(inputs.get("attention_mask"), type(decoder).__name__):
        # Without a mask, transformers would wait for the GPU to seek documents in the shard.
        inputs["attention_mask"] = torch.ones_like(request.positions, dtype=torch.bool)
    if _takes_cache_position(decoder):
        hf_limits.check_rows(decoder, request.positions)
        inputs["cache_position"] = request.positions[0]  # Or it would count from the shard's start.
    inputs[NAME] = request.attention

    if not hf_limits.takes_positions(decoder) and hasattr(decoder, "embed_positions"):
        forward = partial(_placing, decoder.embed_positions, forward)
    if decoder.config.model_type in _DROP_ARGUMENTS:
        forward = partial(_handing, decoder, request.attention, forward)
    if pools := getattr(decoder, "pooler", None) is not None:
        if not request.whole:
            raise hf_limits.needs_whole_batch("the model's pooler")
        forward = partial(_pooling, decoder, forward, request)
    if not (ropes := [x for x in decoder.children() if hf_limits.follows_length(x)]):
        output = forward(**inputs)
    elif not request.whole:
        raise hf_limits.needs_whole_batch("dynamic or longrope RoPE, which follows the length,")
    else:
        last = split.pack.sources.shape[1] - 1 if given is None else int(given.max())
        with contextlib.ExitStack() as stack:
            for rope in ropes:
                stack.enter_context(replaced(rope, forward=partial(_up_to, last, rope.forward)))
            output = forward(**inputs)

    if request.whole and not hasattr(output, "last_hidden_state"):
        raise ValueError(
            f"{type(decoder).__name__} has no decoder that returns last_hidden_state, where a "
            "whole batch's tokens would join; call it on shard_batch(...).inputs"
        )
    if split is None or isinstance(output, tuple):
        return output
    if getattr(output, "router_logits", None):
        output["router_logits"] = _each(partial(_join_rows, split), output["router_logits"])
    if request.whole:
        request.hidden = output["last_hidden_state"]
        if pools:  # It has them all already.
            request.hidden = split.shard(request.hidden)
        elif request.join is not None:
            output["last_hidden_state"] = split.gather(request.hidden, request.join)
            request.rng.rejoin()
        if output.get("hidden_states"):
            output["hidden_states"] = _each(partial(_join, split), output["hidden_states"])
    return output


def _handing(decoder: Any, attention: Attention, forward: Callable[..., Any], **inputs: Any) -> Any:
    """Lets layers find `attention` unasked, also when transformers' checkpointing repeats them."""

    def within(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with replaced(running, attention=attention):
            return function(*args, **kwargs)

    def checkpoint(own: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
        return own(partial(within, function), *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for layer in decoder.modules():
            if own := vars(layer).get("_gradient_checkpointing_func"):
                changes = {"_gradient_checkpointing_func": partial(checkpoint, own)}
                stack.enter_context(replaced(layer, **changes))
        return within(forward, **inputs)


def _placing(table: Any, forward: Callable[..., Any], **inputs: Any) -> Any:
    """Decoders such as BART's count their positions themselves, from the shard's start."""

    def look_up(own: Callable[..., Any], *args: Any, position_ids: Tensor, **kwargs: Any) -> Any:
        return own(*args, position_ids=inputs["position_ids"].view_as(position_ids), **kwargs)

    with replaced(table, forward=partial(look_up, table.forward)):
        return forward(**inputs)


def _pooling(decoder: Any, forward: Callable[..., Any], request: Request, **inputs: Any) -> Any:
    """An encoder's pooler picks along the sequence, so the tokens join before it."""

    def encode(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = own(*args, **kwargs)
        output["last_hidden_state"] = request.split.gather(output["last_hidden_state"])
        request.rng.rejoin()
        return output

    with replaced(decoder.encoder, forward=partial(encode, decoder.encoder.forward)):
        return forward(**inputs)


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
    if positions is not None:  # Some models put three kinds of position in front.
        positions = positions.expand(*positions.shape[:-2], *shape).movedim((-2, -1), (0, 1))
        inputs["position_ids"] = split.shard(positions).movedim((0, 1), (-2, -1))
    return {**inputs, "return_dict": True}


@torch.compiler.assume_constant_result
def _takes_cache_position(decoder: Any) -> bool:
    return "cache_position" in inspect.signature(type(decoder).forward).parameters


def _up_to(last: int, rope: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Shows `rope` the whole batch's last position too, from which it takes its frequencies."""
    found = rope(x, F.pad(position_ids, (0, 1), value=last), *args, **kwargs)
    return found[..., :-1, :] if isinstance(found, Tensor) else tuple(y[..., :-1, :] for y in found)


def _each(join: Callable[[Tensor], Tensor], layers: Any) -> tuple[Any, ...]:
    return tuple(None if x is None else join(x) for x in layers)


def _join(split: Split, x: Tensor) -> Tensor:
    """`[..., 1, local tokens, width]`: some models keep several streams in front."""
    return split.gather(x.movedim((-3, -2), (0, 1))).movedim((0, 1), (-3, -2))


def _join_rows(split: Split, x: Tensor) -> Tensor:
    return split.gather(x) if x.dim() == 3 else split.gather(x[None]).flatten(0, 1)
