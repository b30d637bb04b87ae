"""Host time of planning and of agreement, against their targets. Needs no GPU.

    python benchmarks/planning.py [--only planning|agreement]

Planning is timed in process CPU time, on a new pack each time. Agreement runs on 8 real processes;
its wall time means little unless the machine has a core for each.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ring_flash_attn import Layout
from ring_flash_attn.op.call import STRATEGIES, Arguments, Sharding
from ring_flash_attn.op.examine import examine
from ring_flash_attn.parallel.agreement import agreed
from ring_flash_attn.parallel.transport import Ranks
from ring_flash_attn.planning import plans, strategies
from ring_flash_attn.planning.layout import decode
from ring_flash_attn.planning.spans import Window

LAYOUTS = ("contiguous", "zigzag", "striped", "balanced")
# Tokens, documents, ranks, and the target in ms.
WORKLOADS = ((2**16, 64, 8, 5.0), (2**20, 1000, 64, 100.0))
SHAPE = strategies.Shape(heads=32, kv_heads=8, head_size=128, v_head_size=128)
AGREEMENT_RANKS, AGREEMENT_TARGET = 8, 1.0


def cpu_ms(function: Callable[..., object], *args: object) -> float:
    start = time.process_time()
    function(*args)
    return (time.process_time() - start) * 1e3


def plan_once(kind: str, strategy: str, boundaries: Any, world: int) -> None:
    """All that the first call on a new pack does, for a rank in the middle, 8 to a machine."""
    layout, window = decode(getattr(Layout, kind)(boundaries, world)._code), Window.of(True)
    route = strategies.choose(strategy, layout, window, SHAPE, lambda: np.arange(world) // 8)  # type: ignore[arg-type,return-value]
    plans.plan(layout, world // 2, window, *route)


def planning(repeats: int) -> bool:
    rng, passed = np.random.default_rng(0), True

    def pack(tokens: int, documents: int) -> Any:
        ends = np.cumsum(rng.lognormal(7.5, 1.3, documents))
        return np.append(0, (ends / ends[-1] * tokens).round().astype(np.int64))

    for tokens, documents, world, target in WORKLOADS:
        print(f"\nA new layout and one rank's plan: {tokens:,} tokens, {documents:,} documents,")
        print(f"{world} ranks. Median CPU ms of {repeats} packs; the target is {target:g}.")
        print(" " * 10, *(f"{strategy:>10}" for strategy in STRATEGIES))
        for kind in LAYOUTS:
            medians = [
                statistics.median(
                    cpu_ms(plan_once, kind, strategy, pack(tokens, documents), world)
                    for _ in range(repeats)
                )
                for strategy in STRATEGIES
            ]
            print(f"{kind:<10}", *(f"{ms:>10.1f}" for ms in medians))
            passed &= max(medians) < target
    return passed


def agree(rank: int, store: str, calls: int, results: Any) -> None:
    """Times the exchange alone, on the fields of a real call."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=AGREEMENT_RANKS, rank=rank)
    ranks, layout = Ranks.named(""), Layout.zigzag(8 * AGREEMENT_RANKS, AGREEMENT_RANKS)
    q = torch.zeros(8, 4, 16)
    unset = dict.fromkeys(["group", "window", "scale", "alibi_slopes", "deterministic"])
    sharding = Sharding("layout", layout._code)
    found = examine(Arguments().call(q, q, q, sharding, causal=True, dropout_p=0, **unset), ranks)

    def exchange(count: int) -> None:
        for _ in range(count):
            agreed(ranks, True, lambda: found)

    exchange(20)
    start = time.perf_counter()
    cpu = cpu_ms(exchange, calls)
    results.put((cpu / calls, (time.perf_counter() - start) * 1e3 / calls))
    dist.destroy_process_group()


def agreement(calls: int) -> bool:
    results = multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        args = f"file://{folder}/store", calls, results
        torch.multiprocessing.start_processes(agree, args, AGREEMENT_RANKS, start_method="fork")
    cpu, wall = np.max([results.get() for _ in range(AGREEMENT_RANKS)], axis=0)
    cores = len(os.sched_getaffinity(0))
    print(f"\nAgreement: {AGREEMENT_RANKS} processes on {cores} cores, mean of {calls} calls.")
    print(
        f"Slowest rank: {cpu:.2f} CPU ms, {wall:.2f} wall ms; the target is {AGREEMENT_TARGET:g}."
    )
    return bool((wall if cores >= AGREEMENT_RANKS else cpu) < AGREEMENT_TARGET)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--only", choices=["planning", "agreement"])
    parser.add_argument("--packs", type=int, default=9, help="new packs for each figure")
    parser.add_argument("--calls", type=int, default=500, help="agreements to time")
    args = parser.parse_args()

    passed = args.only == "planning" or agreement(args.calls)
    passed &= args.only == "agreement" or planning(args.packs)
    print("\nAll targets hold." if passed else "\nA target is missed.")
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
