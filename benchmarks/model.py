"""How much of a small Hugging Face model's step the GPU is busy, with a new pack each step.

    python benchmarks/model.py

Twelve layers shaped like Qwen3-1.7B's run on one rank of eight, replayed. It needs transformers.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterable
from itertools import accumulate, product
from typing import Any

# This folder goes last, or its kernels.py would hide the package that transformers imports.
sys.path.sort(key=lambda folder: folder.endswith("benchmarks"))

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, Qwen3Config

from common import plots, timing
from common.links import Links
from common.transport import Replay
from common.workloads import WORLD, lognormal_pack
from ring_flash_attn.adapters.hf import call_with, parallelize
from ring_flash_attn.training import shard_batch

RANK, WORDS, SEEDS = 3, 1024, range(1, 5)
SHAPE = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 12, "head_dim": 128}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8}


def steps(
    model: torch.nn.Module, links: Links, tokens: int, layout: str, seeds: Iterable[int] = SEEDS
) -> list[float]:
    """Milliseconds for each pack. A new group has no plans."""
    group, times = Replay(RANK, WORLD, links), []
    parallelize(model, group)
    for seed in seeds:
        boundaries = [0, *accumulate(lognormal_pack(tokens, seed, 2 * WORLD))]
        torch.cuda.synchronize()
        start = time.perf_counter()
        ids = torch.randint(WORDS, (1, tokens))
        batch = shard_batch(ids, cu_seqlens=boundaries, group=group, layout=layout, device="cuda")
        batch.loss(model(**batch.inputs).logits).backward()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return times


class _NoAttention(torch.autograd.Function):
    """Launches nothing, and still gives q, k and v a gradient."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(k, v)
        return q.view_as(q)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:
        return dout, *ctx.saved_tensors


def without_attention(model: torch.nn.Module, tokens: int) -> float:
    """The milliseconds of a step that owe nothing to this library."""
    ids = torch.randint(WORDS, (1, tokens // WORLD), device="cuda")

    def step() -> None:
        attend = lambda *qkv, **_: _NoAttention.apply(*qkv)  # noqa: E731
        logits = call_with(model, attend, input_ids=ids, position_ids=ids).logits
        F.cross_entropy(logits[0].float(), ids[0]).backward()
        torch.cuda.synchronize()

    return statistics.median(timing.milliseconds(step, 0, 0) for _ in range(3))


def busy(model: torch.nn.Module, links: Links, tokens: int, layout: str) -> float:
    """The mean milliseconds of a step's kernels, but for those that imitate transfers."""
    with profile(activities=[ProfilerActivity.CUDA]) as found:
        steps(model, links, tokens, layout)
    kernels = (x for x in found.key_averages() if "emcpy" not in x.key and "spin" not in x.key)
    return sum(x.device_time_total for x in kernels) / 1e3 / len(SEEDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    Links.add_arguments(parser)
    args = timing.parse_for_gpu(parser)
    with torch.device("cuda"):
        config = Qwen3Config(vocab_size=WORDS, **SHAPE, **HEADS)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    links = Links(args.link, args.through_nccl)
    cases = list(product((2**15, 2**16), ("zigzag", "balanced")))
    print(note := f"Rank {RANK} of {WORLD}, replayed, with links of {args.link:g} GB/s.")
    print(timing.describe_machine(), end="\n\n")
    print("| tokens | layout | ms a step | in kernels | busy | if planned | without attention |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    samples = {case: [steps(model, links, *case) for _ in range(1 + args.rounds)] for case in cases}
    floors, results = {tokens: without_attention(model, tokens) for tokens, _ in cases}, {}
    planned = {case: steps(model, links, *case, sorted([*SEEDS] * 2))[1::2] for case in cases}
    for case in cases:  # Last, because launches stay slower once the profiler has run.
        ms, kernels = np.median(samples[case][1:], axis=0).mean(), busy(model, links, *case)
        results[f"{case[0] // 1024}K, {case[1]}"] = 100 * kernels / ms
        cells = f"{case[0]:,}", case[1], f"{ms:.1f}", f"{kernels:.1f}", f"{kernels / ms:.1%}"
        print(f"| {' | '.join(cells)} | {np.mean(planned[case]):.1f} | {floors[case[0]]:.1f} |")
    timing.save(args.json, results, note=note)
    plots.draw(
        args.plot, [plots.Panel("The GPU is busy for", "% of a step", {"ours": results})], note
    )


if __name__ == "__main__":
    main()
