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
from ..training.head import replaced
from ..training.split import Split
from . import hf_limits
from .hf_attention import NAME, Attention, is_plain


class Request:
    """What the level that a call entered asks of the decoder."""

    def __init__(
        self, attention: Attention, positions: Tensor, split: Any = None, whole: bool = False
    ) -> None:
        self.attention, self.split = attention, split
        self.positions = positions  # Of this rank's tokens.
        self.whole = whole  # Or else the inputs are a shard already.
        self.join: Array | None = None  # The tokens whose last hidden states go to every rank.
        self.hidden: Tensor | None = None  # The decoder leaves this rank's here.


def run_decoder(
    decoder: Any, forward: Callable[..., Any], request: Request, inputs: dict[str, Any]
) -> Any:
    split, given = request.split, inputs.get("position_ids")
    if request.whole:
        inputs = _shard_inputs(split, inputs)
    if inputs.get("position_ids") is None:
        inputs["position_ids"] = request.positions
    if is_plain(inputs.get("attention_mask"), type(decoder).__name__):
        # Without a mask, transformers would wait for the GPU to seek documents in the shard.
        inputs["attention_mask"] = torch.ones_like(request.positions, dtype=torch.bool)
    if _takes_cache_position(decoder):
        hf_limits.check_rows(decoder, request.positions)
        inputs["cache_position"] = request.positions[0]  # Or it would count from the shard's start.
    inputs[NAME] = request.attention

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
        if request.join is not None:
            output["last_hidden_state"] = split.gather(request.hidden, request.join)
        if output.get("hidden_states"):
            output["hidden_states"] = _each(partial(_join, split), output["hidden_states"])
    return output


def _shard_inputs(split: Split, inputs: dict[str, Any]) -> dict[str, Any]:
    """Ids are cut before their lookup, which gives the same as cutting their embeddings."""
    shape, positions = split.pack.sources.shape, inputs.pop("position_ids", None)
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
