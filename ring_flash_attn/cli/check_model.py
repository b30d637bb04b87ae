"""`check --model`: a transformers model, split over the ranks, beside the same in one process."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..planning.limits import MAX_TOKENS
from . import flags, launch
from .check_report import as_json
from .shrink import shrunken
from .words import blaming, check_memory

# Rounding in fp32 gives smaller errors than this, and one misplaced token far larger ones.
TOLERANCE = 1e-3
_FLAGS = "--model", "--shrink", "--documents", "--layout", "--backend", "--strategy", "--json"


def main(args: argparse.Namespace) -> int:
    """The first rank prints the report. All return 1 if any error is above the tolerance."""
    if args.model is None:
        raise ValueError("--shrink is given without a model; pass --model NAME_OR_FOLDER too")
    others = [flag for flag in flags.given(args) if flag not in _FLAGS]
    flags.refuse(args, "--model", others, f"it takes only {', '.join(_FLAGS[1:])}")
    if len(args.layout) > 1:
        raise ValueError(f"--layout is {' '.join(args.layout)}; with --model, pass one")
    layout = flags.LAYOUTS[args.layout[0] if args.layout else "zigzag"]

    with launch.process_group() as device:
        lengths = args.documents or [16 * dist.get_world_size() + 45, 23]
        model = _load(args.model, args.shrink, device)
        _check_rows(model, lengths)
        batch = random_batch(model, lengths)
        mine = compare(
            model, batch, None, layout=layout, backend=args.backend, strategy=args.strategy
        )
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, mine)
        passed = all(error <= TOLERANCE for errors in ranks for error in errors.values())
        if dist.get_rank() == 0:
            rows = batch["attention_mask"].sum(1).tolist()
            report = dict(model=type(model).__name__, documents=rows, ranks=ranks, passed=passed)
            print(as_json(report) if args.json else _as_text(report), flush=True)
    return 0 if passed else 1


def _check_rows(model: Any, lengths: list[int]) -> None:
    config, longest = model.config.get_text_config(), max(lengths)
    # A table of positions has a last row, but RoPE goes on past the trained length.
    rope = any("rope" in setting for setting in config.to_dict())
    most = (not rope and getattr(config, "max_position_embeddings", None)) or MAX_TOKENS
    what = f"--documents with a longest row of {longest:,}"
    if not 2 <= longest <= most:  # One token alone has no next token, and so no loss.
        raise ValueError(f"{what} does not suit this model; make it 2 to {most:,} tokens")
    # The model in one process keeps every layer's attention weights, in fp32.
    heads = getattr(config, "num_hidden_layers", 1) * getattr(config, "num_attention_heads", 1)
    needed = 4 * heads * len(lengths) * longest**2
    check_memory(needed, what, "pass shorter rows", model.device)


def random_batch(model: Any, lengths: Sequence[int], side: str = "right") -> dict[str, Tensor]:
    """Padded rows, with the labels that the model's head takes."""
    config, name = model.config.get_text_config(), type(model).__name__
    if name.endswith("ForQuestionAnswering"):  # Its loss reads padding, on which kernels differ.
        lengths = [max(lengths)] * len(lengths)
    generator, sizes = torch.Generator().manual_seed(0), torch.tensor(lengths)[:, None]
    places = torch.arange(max(lengths)) - (max(lengths) - sizes) * (side == "left")
    real = (places >= 0) & (places < sizes)
    ids = torch.randint(3, config.vocab_size, real.shape, generator=generator)
    padding = getattr(config, "pad_token_id", None) or 0
    batch = {"input_ids": ids.where(real, padding), "attention_mask": real.long()}
    if name.endswith("ForQuestionAnswering"):
        batch |= {"start_positions": sizes[:, 0] // 4, "end_positions": sizes[:, 0] // 2}
    elif name.endswith("ForSequenceClassification"):
        count = model.config.num_labels
        batch["labels"] = ids[:, 0] % count if count > 1 else torch.linspace(0, 1, len(ids))
    elif name.endswith("ForTokenClassification"):
        batch["labels"] = (ids % model.config.num_labels).where(real, -100)
    elif name.endswith("ForMaskedLM"):
        batch["labels"] = ids.where(real, -100)
    elif model.can_generate():
        batch["labels"] = ids.where(real & (places > 0), -100)
    return {name: x.to(model.device) for name, x in batch.items()}


def compare(model: Any, batch: dict[str, Tensor], group: Any, **options: Any) -> dict[str, float]:
    """This rank's largest errors, each as a share of the largest value in one process."""
    from ..adapters.hf import parallelize, unparallelize

    parallelize(model, group, **options)  # First, so that a refusal comes at once.
    try:
        ours = _results(model, batch)
    finally:
        unparallelize(model)
    for grad in ours["gradients"]:
        dist.all_reduce(grad.div_(dist.get_world_size(group)), group=group)
    return {name: _error(ours[name], exact) for name, exact in _results(model, batch).items()}


def _results(model: Any, batch: dict[str, Tensor]) -> dict[str, list[Tensor]]:
    real = batch["attention_mask"].bool()
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    with torch.no_grad():
        logits = model(**inputs, use_cache=False)[0]
    output = model(**batch, use_cache=False)
    # A model without a head gets a loss in which every hidden state counts differently.
    loss = output.loss if len(batch) > len(inputs) else output[0][real].cumsum(0).sin().mean()
    weights = [x for x in model.parameters() if x.requires_grad]
    grads = torch.autograd.grad(loss, weights, materialize_grads=True)
    per_token = logits.shape[:2] == real.shape and "SequenceClass" not in type(model).__name__
    return {
        "logits": [logits[real] if per_token else logits],
        "loss": [loss.detach()],
        "gradients": [grad.contiguous() for grad in grads],
    }


def _error(ours: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    pairs = [(a, b) for a, b in zip(ours, exact, strict=True) if b.numel()]
    largest = torch.stack([b.abs().max() for _, b in pairs]).max().clamp(min=1e-30)
    return float(torch.stack([(a - b).abs().max() for a, b in pairs]).max() / largest)


def _load(name: str, shrink: bool, device: torch.device) -> Any:
    with blaming("--model needs transformers", "pip install transformers", ImportError):
        import transformers
    # transformers raises exceptions of many kinds, so all are caught.
    with blaming(f"transformers cannot load --model {name}", "pass a name or a folder", Exception):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = (getattr(transformers, x, None) for x in config.architectures or ())
        kind = next(named, None) or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        with torch.device("meta"):
            size = 4 * kind(config).num_parameters()

    options = {"attn_implementation": "eager", "dtype": torch.float32}
    torch.manual_seed(0)
    if shrink:
        with blaming(f"--shrink makes no model of {name} that runs", "leave it out", Exception):
            model = kind._from_config(shrunken(config), **options)
            model(**random_batch(model, [8]), use_cache=False)
    else:
        # Each rank holds the weights and two sets of gradients. On the CPU they share one memory.
        size *= 3 * (launch.local_ranks() if device.type == "cpu" else 1)
        check_memory(size, f"{name} and its gradients", "pass --shrink", device)
        with blaming(f"the weights of {name} cannot be loaded", "pass --shrink", Exception):
            model = kind.from_pretrained(name, **options)
    if getattr(text := model.config.get_text_config(), "pad_token_id", None) is None:
        text.pad_token_id = 0  # A pooling head takes several rows only if it has one.
    return model.to(device).eval()


def _as_text(report: dict[str, Any]) -> str:
    lines = [
        f"{report['model']} in fp32, on rows of {', '.join(map(str, report['documents']))} tokens",
        "largest error against one process, over the largest value",
        "rank" + "".join(f"{name:>12}" for name in report["ranks"][0]),
    ]
    for rank, errors in enumerate(report["ranks"]):
        lines.append(f"{rank:>4}" + "".join(f"{error:12.1e}" for error in errors.values()))
    verdict = "ok: all are" if report["passed"] else "FAILED: not all are"
    return "\n".join([*lines, f"{verdict} within {TOLERANCE:.0e}"])
