"""Memory against its targets: linear in a rank's share, and flat over many packs. Needs a GPU.

    python benchmarks/memory.py [--only growth|packs]
    torchrun --nproc-per-node 3 benchmarks/memory.py --only reserved

Forward plus backward, in bf16. The first command replays one rank of eight. The second runs on real
NCCL ranks, and shows what the allocator reserves when the host runs ahead.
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
import torch.distributed as dist
from torch import Tensor

from common import checks, plots, timing
from common.links import Links
from common.transport import Replay
from common.workloads import HEADS, KV_HEADS, SIZE, TOKENS, WORLD, inputs, lognormal_pack
from ring_flash_attn import Layout, attention
from ring_flash_attn.cli.launch import process_group
from ring_flash_attn.planning.spec import STRATEGIES

Results = dict[str, dict[str, dict[int, float]]]

RANK = 3
REPLAY = Replay(RANK, WORLD, Links())
LENGTHS = 2**16, 2**18, 2**20
LINEAR = 1.05  # The most that bytes per token may rise over those at the first length.

IN_A_ROW, RESERVED = 32, 1.3  # So many calls may reserve so many times what they allocate.

PACK_TOKENS, WARM_UP, PERIODS = 2**15, 100, 5
ROUTES = ("balanced", "direct"), ("zigzag", "ring")
# MiB by which the last period's peak may pass the first's. Cached plans differ in size, and the
# allocator reserves in blocks of up to 20 MiB.
FLAT = {"host": 16, "GPU allocated": 4, "GPU reserved": 64}


def step(
    layout: Layout, strategy: str, qkv: Sequence[Tensor], dout: Tensor, group: Any = REPLAY
) -> Any:
    q, k, v = (x.requires_grad_() for x in qkv)
    return torch.autograd.grad(
        attention(q, k, v, layout, causal=True, strategy=strategy, group=group), qkv, dout
    )


def growth(results: Results) -> bool:
    def run(tokens: int) -> None:
        step(Layout.zigzag(tokens, WORLD), "ring", *inputs(tokens // WORLD))

    run(LENGTHS[0])  # Compiles, and makes the links' pool.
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


def reserved(results: Results) -> bool:
    world, first = dist.get_world_size(), dist.get_rank() == 0
    layout, given, passed = Layout.zigzag(world * TOKENS, world), inputs(TOKENS), True
    if first:
        print(f"{IN_A_ROW} calls in a row on {world} NCCL ranks of {TOKENS:,} tokens, with inputs.")
        print("strategy   allocated MiB  reserved MiB")
    for strategy in STRATEGIES:
        step(layout, strategy, *given, None)  # Compiles and connects.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(IN_A_ROW):
            step(layout, strategy, *given, None)
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        allocated, held = (timing.largest(x / 2**20, dist.group.WORLD) for x in peaks)
        results.setdefault("MiB reserved over allocated", {})[strategy] = {world: held / allocated}
        passed &= held <= RESERVED * allocated
        if first:
            print(
                f"{strategy:10}{allocated:14,.0f}{held:14,.0f}{held / allocated:7.2f}x", flush=True
            )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--only", choices=["growth", "packs", "reserved"])
    parser.add_argument("--calls", type=int, default=1000, help="calls with a new pack each")
    timing.add_outputs(parser)
    args = parser.parse_args()
    if args.calls < PERIODS:
        parser.error(f"--calls is {args.calls}; pass at least {PERIODS}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    results: Results = {}
    if args.only == "reserved":
        with process_group():
            passed = reserved(results)
            timing.save(args.json if dist.get_rank() == 0 else None, results)
        return 0 if passed else 1

    whole, shape = Layout.zigzag(TOKENS // 8, 1), (HEADS, KV_HEADS, SIZE)
    checks.causal_shard(
        "attention",
        lambda x: step(whole, "ring", x[:3], x[3], None),
        whole,
        0,
        shape,
        torch.device("cuda"),
    )
    print(note := f"Rank {RANK} of {WORLD}, replayed.", timing.describe_machine())
    passed = args.only == "packs" or growth(results)
    passed &= args.only == "growth" or packs(args.calls, results)
    timing.save(args.json, results, note=note)
    plots.draw(args.plot, [plots.Panel(name, name[:3], x) for name, x in results.items()], note)
    print("\nAll targets hold." if passed else "\nA target is missed.")
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
