"""Generates text with a Hugging Face model whose K/V cache is split across the ranks.

    torchrun --nproc-per-node 4 examples/generate.py "Summarise this." --context LICENSE

The prompts go through the ring once, as one pack. From then on every rank runs the model on the
same new tokens, and attends only to the keys that it holds. Decoding is greedy.
"""

import argparse
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from ring_flash_attn import Layout, ShardedKVCache, attention
from ring_flash_attn.adapters.hf import call_with, parallelize
from ring_flash_attn.cli.launch import process_group


def prefill(model: Any, prompts: list[Tensor], capacity: int, group: Any) -> list[ShardedKVCache]:
    """A cache for each layer, in the order in which the layers run."""
    rank, world, caches = dist.get_rank(group), dist.get_world_size(group), []
    layout = Layout.zigzag([0, *accumulate(map(len, prompts))], world)
    if layout.num_tokens < world:  # A model cannot run on no tokens.
        raise SystemExit(
            f"the prompts have {layout.num_tokens} tokens before their last, but the ranks need "
            f"{world}, one each; pass longer prompts"
        )

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        caches.append(ShardedKVCache(k, v, layout, capacity=capacity, group=group))
        return attention(q, k, v, layout, group=group, **options)

    ids, positions = layout.shard(torch.cat(prompts), rank), layout.positions(rank)
    ids, positions = ids[None].to(model.device), positions[None].to(model.device)
    call_with(model.base_model, attend, input_ids=ids, position_ids=positions)
    return caches


def decode(model: Any, caches: list[ShardedKVCache], tokens: Tensor) -> Tensor:
    """Takes in one more token for each prompt, and returns the logits of the next."""
    layers = iter(caches)

    def attend(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, **options: Any) -> Tensor:
        cache = next(layers)
        cache.append(k, v)
        return cache.attend(q, **options)

    ids, positions = tokens[:, None], caches[0].lengths[:, None]
    return call_with(model, attend, input_ids=ids, position_ids=positions).logits[:, 0]


@torch.no_grad()
def generate(model: Any, prompts: list[Tensor], count: int, group: Any = None) -> Iterator[Tensor]:
    """`count` times, the next token of every prompt. It is the same on every rank."""
    parallelize(model.eval(), group)
    # A prompt's last token is the first to be decoded, so that every rank has its logits.
    caches = prefill(model, [x[:-1] for x in prompts], max(map(len, prompts)) + count, group)
    tokens = torch.stack([x[-1] for x in prompts]).to(model.device)
    for _ in range(count):
        tokens = decode(model, caches, tokens).argmax(1)
        # Cards of different kinds may round the rest of the model differently.
        dist.broadcast(tokens, group=group, group_src=0)
        yield tokens


def encode(tokenizer: Any, text: str) -> Tensor:
    if not tokenizer.chat_template:
        return torch.tensor(tokenizer(text).input_ids)
    chat = [{"role": "user", "content": text}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return torch.tensor(tokenizer(text, add_special_tokens=False).input_ids)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("prompts", nargs="*", default=["Why is the sky blue?"])
    add("--context", type=Path, help="a text file to put before each prompt")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--tokens", type=int, default=64, help="the most to generate")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 on a GPU")
    args = parser.parse_args(argv)
    if args.tokens < 1 or not all(args.prompts):
        parser.error("pass a positive --tokens, and no empty prompt")
    if args.context and not args.context.is_file():
        parser.error(f"--context is {args.context}, which is not a file")
    context = f"{args.context.read_text('utf-8', errors='replace')}\n\n" if args.context else ""

    with process_group() as device:
        dtype = getattr(torch, args.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
        ends = model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]

        prompts = [encode(tokenizer, context + text) for text in args.prompts]
        answers: list[list[int]] = [[] for _ in prompts]
        for tokens in generate(model, prompts, args.tokens):
            for answer, token in zip(answers, tokens.tolist(), strict=True):
                if not answer or answer[-1] not in ends:
                    answer.append(token)
            if all(answer[-1] in ends for answer in answers):
                break
        if dist.get_rank() == 0:
            for text, answer in zip(args.prompts, answers, strict=True):
                print(f"> {text}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
