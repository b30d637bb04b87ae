"""Reads a transformers model's arguments for a whole batch, and compares them between the ranks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..comm.agreement import Fields
from ..comm.transport import transport_of
from ..planning.boundaries import Array
from ..planning.eager import eager
from ..training import packing
from ..training.batch import ShardedBatch, cut_batch
from ..training.packing import COLLATED, IGNORED, Pack, bad_argument, read_rows
from . import hf_heads, hf_limits
from .checks import check_same_inputs

_PACKED = ("input_ids", "position_ids")  # `cut_batch` compares these.


@eager
def whole_batch(model: Any, inputs: dict[str, Any], settings: Any) -> ShardedBatch:
    """Cuts the batch in `inputs`, and removes from them the collator's marks of documents.

    The batch has targets if the loss is to come from the shards. It keeps the padding whose
    results the model may read, as question answering does.
    """
    transport, check = transport_of(settings.transport), settings.options["check"]
    collated = {name: x for name in COLLATED if (x := inputs.pop(name, None)) is not None}

    def read() -> tuple[Pack, Any, Fields]:
        hf_limits.check_cache(inputs)
        ids, device = _ids(inputs)
        hf_limits.check_ids(model, ids)
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        if isinstance(positions, Tensor) and positions.dim() == 3:
            # Multimodal RoPE has three rows. A fourth, in front, holds the plain positions.
            positions = positions[0] if len(positions) == 4 else None
        edges = packing.collated_edges(collated, None, positions)
        if positions is None and (edges is None or mask is not None):
            positions = _default_positions(model, ids, mask)

        if hf_heads.loss_is_sharded(model, inputs):
            needed = (targets := _targets(inputs, ids.shape)) != IGNORED
        else:
            targets = np.full(ids.shape, IGNORED)
            needed = hf_heads.places_read(model, ids.numpy(), inputs)
        needed |= _wants_hidden_states(model, inputs)
        pack = packing.pack_rows(ids, None, positions, edges, mask, needed)
        pack.tokens[2] = targets.take(pack.places)

        return pack, device, {"the call": f"the forward of {type(model).__name__}"}

    batch = cut_batch(read, transport, settings.layout, check)
    if check:
        check_same_inputs({name: x for name, x in inputs.items() if name not in _PACKED}, transport)
    return batch


def _ids(inputs: dict[str, Any]) -> tuple[Tensor, torch.device]:
    """On the CPU, or zeros that stand for embeddings; and the device that they came from."""
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    if ids is not None:
        return torch.from_numpy(read_rows("input_ids", ids)), ids.device
    if not isinstance(embeddings, Tensor) or embeddings.dim() != 3:
        remedy = "pass [batch, tokens, width] embeddings, or [batch, tokens] input_ids"
        raise bad_argument("inputs_embeds", embeddings, remedy)
    return torch.zeros(embeddings.shape[:2], dtype=torch.int64, device="cpu"), embeddings.device


def _default_positions(model: Any, ids: Tensor, mask: Any) -> Tensor:
    if mask is None or model.config.model_type != "opt":  # All others count padding too.
        return torch.arange(ids.shape[1], device="cpu")[None]
    real = torch.from_numpy(packing.read_mask(mask, ids.shape))
    return real.cumsum(1) * real - 1


def _targets(inputs: dict[str, Any], shape: tuple[int, ...]) -> Array:
    """What each place must predict. As in the plain model, only -100 says that it need not."""
    if inputs.get("shift_labels") is not None:
        targets = read_rows("shift_labels", inputs["shift_labels"], shape)
    else:
        labels = read_rows("labels", inputs["labels"], shape)
        targets = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
    packing.check_targets(targets)
    return targets


def _wants_hidden_states(model: Any, inputs: dict[str, Any]) -> bool:
    asked = inputs.get("output_hidden_states")
    return bool(model.config.output_hidden_states if asked is None else asked)
