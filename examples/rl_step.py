"""Policy-gradient steps on groups of answers, with each group's prompt computed once.

    torchrun --nproc-per-node 2 examples/rl_step.py

The model samples answers, and learns to prefer those with a higher reward: here, shorter words.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

from ring_flash_attn.adapters.hf import parallelize, unparallelize
from ring_flash_attn.cli.launch import process_group
from ring_flash_attn.training import ShardedBatch, shard_batch


class Policy(torch.nn.Module):
    """The head is called inside the module that DDP wraps, so its gradients are averaged too."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: ShardedBatch) -> Tensor:
        hidden = self.model.base_model(**batch.inputs).last_hidden_state
        return batch.log_probs(hidden, head=self.model.get_output_embeddings())


def sample(model: Any, prompt: Tensor, answers: int, tokens: int) -> Tensor:
    """`[answers, prompt + tokens]`, the same on every rank. An inference server would do it."""
    rows = [None]
    if dist.get_rank() == 0:
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": True}
        rows = [unparallelize(model).generate(prompt.expand(answers, -1), **options).cpu()]
    dist.broadcast_object_list(rows)
    return rows[0]


def reward(text: str) -> float:
    return len(text.split()) / max(len(text), 1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--prompt", default="The sky is blue by day and red at sunset. The reason for this is that")
    add("--answers", type=int, default=8, help="in each group")
    add("--tokens", type=int, default=16, help="in each answer")
    add("--steps", type=int, default=4)
    add("--lr", type=float, default=1e-5)
    args = parser.parse_args(argv)
    if args.answers < 2 or args.tokens < 1 or not args.prompt:
        parser.error("pass at least 2 --answers, a positive --tokens, and a --prompt")

    with process_group() as device:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
        policy = DistributedDataParallel(Policy(model))
        optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
        prompt = torch.tensor([tokenizer(args.prompt).input_ids], device=device)

        for step in range(1, args.steps + 1):
            ids = sample(model, prompt, args.answers, args.tokens)
            texts = tokenizer.batch_decode(ids[:, -args.tokens :])
            rewards = torch.tensor([reward(text) for text in texts], device=device)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

            parallelize(model)
            labels = ids.where(torch.arange(ids.shape[1]) >= prompt.shape[1], -100)
            batch = shard_batch(ids, labels=labels, share_prefixes=True, device=device)
            log_probs = policy(batch)  # [answers, tokens] on every rank, and 0 in the prompt.
            (-(advantages[:, None] * log_probs).sum() / batch.num_targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                work = f"{batch.layout.num_tokens} of {ids.numel()} tokens computed"
                print(f"step {step}: reward {rewards.mean():.3f}, {work}", flush=True)


if __name__ == "__main__":
    main()
