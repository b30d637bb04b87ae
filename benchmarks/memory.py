"""Memory against its targets: linear in a rank's share, and flat over many packs. Needs a GPU.

    python benchmarks/memory.py [--only growth|packs]

One rank of eight is replayed, forward plus backward, in bf16.
"""

import argparse
import os
import time
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import checks
import fake_ring
import plots
import timing
from ring_flash_attn import Layout, attention
from workloads import HEADS, KV_HEADS, SIZE, TOKENS, WORLD, inputs, lognormal_pack

Results = dict[str, dict[str, dict[int, float]]]

RANK = 3
LENGTHS = 2**16, 2**18, 2**20
LINEAR = 1.05  # The most that bytes per token may rise over those at the first length.

PACK_TOKENS, WARM_UP, PERIODS = 2**15, 100, 5
ROUTES = ("balanced", "direct"), ("zigzag", "ring")
# MiB by which the last period's peak may pass the first's. Cached plans differ in size, and the
# allocator reserves in blocks of up to 20 MiB.
FLAT = {"host": 16, "GPU allocated": 4, "GPU reserved": 64}


def step(layout: Layout, strategy: str, qkv: Sequence[Tensor], dout: Tensor) -> Any:
    q, k, v = (x.requires_grad_() for x in qkv)
    return torch.autograd.grad(
        attention(q, k, v, layout, causal=True, strategy=strategy), qkv, dout
    )


def growth(results: Results) -> bool:
    def run(tokens: int) -> None:
        step(Layout.zigzag(tokens, WORLD), "ring", *inputs(tokens // WORLD))

    run(LENGTHS[0])  # Compiles, and makes the fake ring's pools.
    print(f"\nOne document, zigzag, ring, {HEADS}/{KV_HEADS} heads of {SIZE}.")
    print("The peak counts q, k, v, the result and all gradients.")
    print("   tokens  on this rank  peak MiB  KiB/token  seconds")
    per_token = []
    for tokens in LENGTHS:
        start = time.perf_counter()
        peak = timing.extra_mebibytes(partial(run, tokens))
        timing.synchronize()
        seconds, share = time.perf_counter() - start, tokens // WORLD
        per_token.append(1024 * peak / share)
        print(f"{tokens:9,}{share:14,}{peak:10,.0f}{per_token[-1]:11.1f}{seconds:9.2f}", flush=True)
    results["KiB a token, by length"] = {"peak": dict(zip(LENGTHS, per_token, strict=True))}
    rise = max(per_token) / per_token[0]
    print(f"Bytes per token reach {rise:.3f}x those of the first row; the target is {LINEAR}x.")
    return rise <= LINEAR


def mebibytes_in_use() -> list[float]:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    sizes = resident, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    return [size / 2**20 for size in sizes]


def packs(calls: int, results: Results) -> bool:
    torch.cuda.empty_cache()
    (qkv, dout), samples = inputs(PACK_TOKENS // WORLD, heads=4, kv_heads=2), []
    for number in range(WARM_UP + calls):
        timing.progress(f"call {number + 1} of {WARM_UP + calls}")
        kind, strategy = ROUTES[number % len(ROUTES)]
        boundaries = [0, *accumulate(lognormal_pack(PACK_TOKENS, seed=number))]
        step(getattr(Layout, kind)(boundaries, WORLD), strategy, qkv, dout)
        samples.append(mebibytes_in_use())
    timing.progress("")

    print(f"\nA new log-normal pack of {PACK_TOKENS:,} tokens for each call, balanced and zigzag")
    print(f"in turn, after {WARM_UP} calls that fill the caches. Most MiB held between calls.")
    print(f"{'calls':>12}", *(f"{name:>14}" for name in FLAT))
    peaks = []
    for period in np.array_split(np.arange(calls), PERIODS):
        peaks.append(np.array(samples)[WARM_UP + period].max(0))
        print(f"{f'{period[0] + 1}-{period[-1] + 1}':>12}", *(f"{x:14.1f}" for x in peaks[-1]))
    results["MiB held, by period"] = {
        name: dict(enumerate(column.tolist(), 1))
        for name, column in zip(FLAT, np.array(peaks).T, strict=True)
    }
    rises = peaks[-1] - peaks[0]
    print(f"{'rise':>12}", *(f"{x:14.1f}" for x in rises))
    print(f"{'target':>12}", *(f"{x:14.1f}" for x in FLAT.values()))
    return bool((rises <= list(FLAT.values())).all())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--only", choices=["growth", "packs"])
    parser.add_argument("--calls", type=int, default=1000, help="calls with a new pack each")
    timing.add_outputs(parser)
    args = parser.parse_args()
    if args.calls < PERIODS:
        parser.error(f"--calls is {args.calls}; pass at least {PERIODS}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    whole, shape = Layout.zigzag(TOKENS // 8, 1), (HEADS, KV_HEADS, SIZE)
    checks.causal_shard(
        "attention",
        lambda x: step(whole, "ring", x[:3], x[3]),
        whole,
        0,
        shape,
        torch.device("cuda"),
    )
    fake_ring.become(RANK, WORLD)
    print(note := f"Rank {RANK} of {WORLD}, replayed.", timing.describe_machine())
    results: Results = {}
    passed = args.only == "packs" or growth(results)
    passed &= args.only == "growth" or packs(args.calls, results)
    timing.save(args.json, results, note=note)
    plots.draw(args.plot, [plots.Panel(name, name[:3], x) for name, x in results.items()], note)
    print("\nAll targets hold." if passed else "\nA target is missed.")
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
