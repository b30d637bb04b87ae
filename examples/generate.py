"""Holds conversations with a Hugging Face model whose K/V cache is split across the ranks.

    torchrun --nproc-per-node 4 examples/generate.py "Summarise this." --context LICENSE \\
        --then "Now in five words."

A turn's tokens are sharded, as one pack for all conversations. For the answers, every rank runs the
model on the same new tokens, and attends only to the keys that it holds. Decoding is greedy.
"""

import argparse
from collections.abc import Callable, Iterator
from itertools import accumulate, takewhile
from operator import eq
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from ring_flash_attn import Layout, ShardedKVCache, attention
from ring_flash_attn.adapters.hf import call_with, parallelize
from ring_flash_attn.cli.launch import process_group


class Conversations:
    """Several at once, each of at most `capacity` tokens."""

    def __init__(self, model: Any, capacity: int, group: Any = None) -> None:
        parallelize(model.eval(), group)
        self.model, self.capacity, self.group = model, capacity, group
        self.rank, self.world = dist.get_rank(group), dist.get_world_size(group)
        self.caches: list[ShardedKVCache] = []  # In the order in which the layers run.
        self.held: list[list[int]] = []  # The tokens that they stand for.

    @torch.no_grad()
    def reply(self, texts: list[list[int]], count: int) -> Iterator[list[int]]:
        """`count` times, the next token of every conversation. It is the same on every rank."""
        # A text's last token is the first to be decoded, so that every rank has its logits.
        (self.extend if self.caches else self.prefill)([text[:-1] for text in texts])
        self.held = [text[:-1] for text in texts]
        tokens = torch.tensor([text[-1] for text in texts], device=self.model.device)
        for _ in range(count):
            for held, token in zip(self.held, tokens.tolist(), strict=True):
                held.append(token)
            tokens = self.decode(tokens).argmax(1)
            # Cards of different kinds may round the rest of the model differently.
            dist.broadcast(tokens, group=self.group, group_src=0)
            yield tokens.tolist()

    def prefill(self, texts: list[list[int]]) -> None:
        """The first turn goes through the ring."""

        def attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout, **options: Any) -> Tensor:
            cache = ShardedKVCache(k, v, layout, capacity=self.capacity, group=self.group)
            self.caches.append(cache)
            return attention(q, k, v, layout, group=self.group, **options)

        self.read(texts, [0] * len(texts), attend)

    def extend(self, texts: list[list[int]]) -> None:
        """Drops what the texts no longer begin with, such as tokens past an answer's end."""
        kept = []
        for held, text in zip(self.held, texts, strict=True):
            same = map(eq, held, text[: -self.world])  # Every rank needs a token to run on.
            kept.append(sum(takewhile(bool, same)))
        for cache in self.caches:
            cache.truncate(kept)
        layers = iter(self.caches)
        self.read(texts, kept, lambda *inputs, **options: next(layers).extend(*inputs, **options))

    def read(self, texts: list[list[int]], starts: list[int], attend: Callable[..., Any]) -> None:
        """Runs the model on this rank's share of the texts, each from its start on."""
        places = [
            (x[at], at) for x, n in zip(texts, starts, strict=True) for at in range(n, len(x))
        ]
        if len(places) < self.world:  # A model cannot run on no tokens.
            raise SystemExit(
                f"the prompts have {len(places)} tokens before their last, but the ranks need "
                f"{self.world}, one each; pass longer prompts"
            )
        lengths = (len(text) - start for text, start in zip(texts, starts, strict=True))
        layout = Layout.zigzag([0, *accumulate(lengths)], self.world)
        ids, positions = layout.shard(torch.tensor(places), self.rank).T.to(self.model.device)

        def layer(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, **options: Any) -> Tensor:
            return attend(q, k, v, layout, **options)

        call_with(self.model.base_model, layer, input_ids=ids[None], position_ids=positions[None])

    def decode(self, tokens: Tensor) -> Tensor:
        """Takes in one more token for each conversation, and returns the logits of the next."""
        layers = iter(self.caches)

        def layer(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, **options: Any) -> Tensor:
            cache = next(layers)
            cache.append(k, v)
            return cache.attend(q, **options)

        ids, positions = tokens[:, None], self.caches[0].lengths[:, None]
        return call_with(self.model, layer, input_ids=ids, position_ids=positions).logits[:, 0]


def encode(tokenizer: Any, messages: list[str]) -> list[int]:
    """The user speaks first and last."""
    if not tokenizer.chat_template:
        return tokenizer("\n".join(messages)).input_ids
    chat = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(messages)]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer(text, add_special_tokens=False).input_ids


def answers_of(replies: Iterator[list[int]], ends: list[int]) -> list[list[int]]:
    """Each up to its first end."""
    answers = [[token] for token in next(replies)]
    while any(x[-1] not in ends for x in answers) and (tokens := next(replies, None)):
        for answer, token in zip(answers, tokens, strict=True):
            if answer[-1] not in ends:
                answer.append(token)
    return answers


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("prompts", nargs="*", default=["Why is the sky blue?"], help="each opens a conversation")
    add("--then", action="append", default=[], help="a further turn for all; may be repeated")
    add("--context", type=Path, help="a text file to put before each prompt")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--tokens", type=int, default=64, help="the most in an answer")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 on a GPU")
    args = parser.parse_args(argv)
    if args.tokens < 1 or not all(args.prompts + args.then):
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

        chats: list[list[str]] = [[] for _ in args.prompts]
        turns = [args.prompts, *([text] * len(chats) for text in args.then)]
        asked = len(tokenizer(context).input_ids)
        asked += sum(max(len(encode(tokenizer, [text])) for text in turn) for turn in turns)
        # An answer may grow when it is tokenized again.
        conversations = Conversations(model, asked + 3 * args.tokens * len(turns))
        for turn in turns:
            for chat, text in zip(chats, turn, strict=True):
                chat.append(text if chat else context + text)
            replies = conversations.reply([encode(tokenizer, chat) for chat in chats], args.tokens)
            for chat, text, answer in zip(chats, turn, answers_of(replies, ends), strict=True):
                chat.append(tokenizer.decode(answer, skip_special_tokens=True))
                if dist.get_rank() == 0:
                    print(f"> {text}\n{chat[-1]}\n")


if __name__ == "__main__":
    main()
