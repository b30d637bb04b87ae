"""Save q, k and v as a pretrained model's attention gets them, for `check --input`.

python examples/capture_qkv.py openai-community/gpt2 --layer middle peaked
torchrun --nproc-per-node 2 -m ring_flash_attn check --input gpt2-middle.safetensors
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, AutoModel, AutoTokenizer


class Layer(NamedTuple):
    """Tensors are `[tokens, heads, size]`, after RoPE, with no K/V head repeated."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float

    def spread(self) -> float:
        """The widest gap between two scores of one query, over the last 64 queries."""
        q, k = self.q[-64:].float(), self.k.float()
        scores = torch.einsum("ihgd,jhd->hgij", q.unflatten(1, (k.shape[1], -1)), k) * self.scale
        future = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
        scores = torch.where(future, scores[..., :1], scores)
        return (scores.amax(-1) - scores.amin(-1)).max().item()


def capture(model: Any, input_ids: Tensor) -> list[Layer]:
    """Run the model on one sequence, and return each layer's attention inputs in bf16."""
    layers = []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
        q_, k_, v_ = (x[0].transpose(0, 1).to("cpu", torch.bfloat16) for x in (q, k, v))
        layers.append(Layer(q_, k_, v_, options.get("scaling") or q.shape[-1] ** -0.5))
        return AttentionInterface()["sdpa"](module, q, k, v, *args, **options)

    AttentionInterface.register("capture", record)
    AttentionMaskInterface.register("capture", AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation("capture")
    with torch.no_grad():
        model(input_ids[None].to(model.device), use_cache=False)
    return layers


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("--layer", nargs="+", default=["middle"], help="numbers from 0, 'middle' or 'peaked'")
    add("--tokens", type=int, help="default: 2,048, or the model's limit if that is lower")
    add("--text", type=Path, help="a UTF-8 file; default: Python's language reference")
    add("--folder", type=Path, default=Path(), help="where to write; default: here")
    args = parser.parse_args(argv)

    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"--text {args.text} cannot be read as UTF-8 text ({error})")
    model = AutoModel.from_pretrained(args.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    limit = getattr(model.config, "max_position_embeddings", sys.maxsize)
    tokens = min(2048, limit) if args.tokens is None else args.tokens
    if not 1 <= tokens <= limit:
        parser.error(f"--tokens is {tokens}; this model takes from 1 to {limit}")
    count = model.config.num_hidden_layers
    if unknown := set(args.layer) - {"middle", "peaked", *map(str, range(count))}:
        parser.error(f"--layer is {min(unknown)}; pass 0 to {count - 1}, 'middle' or 'peaked'")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    input_ids = tokenizer(text, truncation=True, max_length=tokens)["input_ids"]
    if len(input_ids) < (args.tokens or 1):
        parser.error(f"the text has only {len(input_ids)} tokens; pass a longer --text")

    layers = capture(model, torch.tensor(input_ids))
    if len(layers) != count:
        parser.error(f"{len(layers)} of {count} layers use transformers' attention registry")
    spreads = [layer.spread() for layer in layers]
    named = {"middle": count // 2, "peaked": spreads.index(max(spreads))}
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.layer:
        number = named[name] if name in named else int(name)
        q, k, v, scale = layers[number]
        tensors = {"q": q, "k": k, "v": v, "scale": torch.tensor(scale, dtype=torch.float64)}
        path = args.folder / f"{Path(args.model).name}-{name}.safetensors"
        origin = {"model": args.model, "layer": str(number)}
        save_file({key: x.contiguous() for key, x in tensors.items()}, path, origin)
        print(f"{path}: layer {number}, {len(q)} tokens, scores up to {spreads[number]:.0f} apart")


if __name__ == "__main__":
    main()
