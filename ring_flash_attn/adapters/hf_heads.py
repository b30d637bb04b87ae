"""What a model does after its decoder, on a whole batch.

The model's own forward always runs. By default it gets all the last hidden states, which is right
for any head. A head that we know runs on this rank's tokens instead, and only its results travel.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from ..planning.boundaries import Array
from ..planning.eager import eager
from ..training.batch import ShardedBatch
from ..training.head import LOGITS, Head
from ..training.patching import StandIn, names_in_forward, replaced
from ..training.split import Split, upload
from .hf_decoder import DecoderCall

Forward = Callable[[dict[str, Any]], Any]

# With these, a loss needs the logits where the model puts them.
_OWN_LOSS = ("logits_to_keep", "ignore_index", "support_ids", "score_ids")
_PER_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "label_mask")


def run(
    model: Any, forward: Forward, batch: ShardedBatch, call: DecoderCall, inputs: dict[str, Any]
) -> Any:
    sharded, as_dict = loss_is_sharded(model, inputs), inputs.get("return_dict")
    as_dict = model.config.return_dict if as_dict is None else as_dict
    inputs.pop("skip_logits", None)
    inputs["return_dict"] = True
    if inputs.get("attention_mask") is None:  # Or transformers would add a mask for the documents.
        inputs["attention_mask"] = batch.labels.new_ones(batch._split.pack.sources.shape)

    if sharded and inputs.get("fused_lm_head"):
        output = _trl_head(forward, batch, inputs)
    elif sharded:
        output = _language_model(model, forward, batch, call, inputs)
        fields = {**output, "logits": None}  # In a tuple, the others must keep their places.
        return type(output)(**fields) if as_dict else tuple(fields.values())
    elif name := _classifier(model):
        head = getattr(model, name)
        with replaced(model, **{name: StandIn(head, forward=lambda x: batch.gather(head(x)))}):
            output = forward(inputs)
    else:
        call.gathered = _tokens_for_the_head(model, batch, inputs)
        output = forward(inputs)
    return output if as_dict else output.to_tuple()


@eager
def loss_is_sharded(model: Any, inputs: dict[str, Any]) -> bool:
    """Whether the call asks for a language model's usual loss, and not for its logits."""
    if any(isinstance(x := inputs.get(name), Tensor) or x for name in _OWN_LOSS):
        return False
    if inputs.get("fused_lm_head"):
        return True
    return (
        inputs.get("labels") is not None
        and inputs.get("skip_logits") is not False
        and _language_head(model) is not None
        and "loss_function" in names_in_forward(model)
        and model.loss_function is ForCausalLMLoss
    )


def places_read(model: Any, ids: Array, inputs: dict[str, Any]) -> Array:
    """The places whose results the head may read. Padding there must be computed too."""
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    pools = any(x.__name__ == "GenericForSequenceClassification" for x in type(model).__mro__)
    if not (pools and _classifier(model)) or pad is None or inputs.get("input_ids") is None:
        return np.ones(ids.shape, bool)
    return (ids != pad) | (ids == pad).all(1, keepdims=True)


def router_mask(model: Any, split: Split, inputs: dict[str, Any]) -> Tensor | None:
    """The router's loss is no sum over tokens, so even a shard's is taken from the whole batch."""
    asked = inputs.get("output_router_logits")
    if getattr(model.config, "output_router_logits", False) if asked is None else asked:
        return upload(split.pack.sources >= 0, inputs["position_ids"].device)
    return None


def mark_head(model: Any) -> None:
    """Lets `batch.loss(hidden, head=model.lm_head)` find the model's scale and soft cap."""
    if name := _language_head(model):
        vars(getattr(model, name))[LOGITS] = _Logits(model, name)


def unmark_head(model: Any) -> None:
    for child in model.children():
        vars(child).pop(LOGITS, None)


def _language_model(
    model: Any, forward: Forward, batch: ShardedBatch, call: DecoderCall, inputs: dict[str, Any]
) -> Any:
    """Runs the model with a head that computes nothing, and our chunked loss in place of its own.

    So the model still adds the router's loss itself.
    """
    mark_head(model)
    head = model.get_output_embeddings()

    def loss(*_: Any, num_items_in_batch: Any = None, **__: Any) -> Tensor:
        hidden: Any = call.hidden
        return batch.loss(hidden, num_items_in_batch, head=head)

    nothing = StandIn(head, forward=lambda x: x.new_empty((*x.shape[:-1], 1), device="meta"))
    with replaced(model, **{vars(head)[LOGITS].name: nothing}, _loss_function=loss):
        output = forward(inputs)
    if output.loss.is_meta:
        raise ValueError(
            f"{type(model).__name__} adds a loss of its own from the logits, which are not kept; "
            "pass skip_logits=False"
        )
    return output


def _trl_head(forward: Forward, batch: ShardedBatch, inputs: dict[str, Any]) -> Any:
    """TRL's fused head scores this rank's tokens, and only its numbers for each token travel."""
    count = inputs.get("num_items_in_batch")
    count = max(batch.num_targets, 1) if count is None else count
    output = forward(inputs | {"shift_labels": batch.labels, "num_items_in_batch": count})
    stop = -1 if inputs.get("shift_labels") is None else None
    whole = {name: batch.gather(output[name])[:, :stop] for name in _PER_TOKEN if name in output}
    loss = output.loss + (output.log_probs.sum() - whole["log_probs"].sum()) / count
    return type(output)(**{**output, **whole, "loss": loss})


@eager
def _tokens_for_the_head(model: Any, batch: ShardedBatch, inputs: dict[str, Any]) -> Any:
    """Applies `logits_to_keep` before the gather, and turns it off for the model."""
    sources, keep = batch._split.pack.sources, inputs.get("logits_to_keep")
    if keep is None or _language_head(model) is None or getattr(keep, "ndim", 1) != 1:
        return sources
    inputs["logits_to_keep"] = 0
    return sources[:, keep.cpu().numpy() if isinstance(keep, Tensor) else slice(-keep, None)]


def _language_head(model: Any) -> str | None:
    """The name of the layer that makes a language model's logits."""
    head = model.get_output_embeddings() if model.can_generate() else None
    return next((name for name, child in model.named_children() if child is head), None)


@eager
def _classifier(model: Any) -> str | None:
    """The name of the one linear layer that transformers' generic heads apply to each token."""
    if inspect.unwrap(type(model).forward).__module__ != "transformers.modeling_layers":
        return None
    return next((name for name in ("score", "qa_outputs") if name in model._modules), None)


class _Logits:
    """Runs the model's forward on given hidden states, so that its scale and cap are its own."""

    def __init__(self, model: Any, name: str) -> None:
        self.model, self.name = model, name

    def __deepcopy__(self, copies: dict[int, Any]) -> "_Logits":
        return _Logits(copies.get(id(self.model), self.model), self.name)  # PEFT copies a head.

    def __call__(self, project: Head, hidden: Tensor) -> Tensor:
        model, done = self.model, _Decoded(hidden[None])
        parts: dict[str, StandIn] = {
            name: _SkippedDecoder(child, forward=lambda *_, **__: done)
            for name, child in model.named_children()
            if isinstance(child, PreTrainedModel)
        }
        parts[self.name] = StandIn(model._modules[self.name], forward=project)
        with replaced(model, **parts):
            output = type(model).forward(model, inputs_embeds=hidden[None], return_dict=True)
        return output.logits.squeeze(0)


class _SkippedDecoder(StandIn):
    """Also stands in for the models inside it, which a head may call, as `model.decoder(...)`."""

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return self if isinstance(found, PreTrainedModel) else found


class _Decoded:
    """Any decoder's output, with only its last hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, _: str) -> None:
        return None
