"""Balance, planning time and agreement time, against their targets. Needs no GPU.

    python benchmarks/planning.py [--only agreement|planning|balance]

Planning is timed in process CPU time, on a new pack each time. Agreement runs on 8 real processes;
its wall time means little unless the machine has a core for each.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from ring_flash_attn.planning.needs import Demand
from ring_flash_attn.runtime.examine import examine

from common import plots, timing
from common.workloads import lognormal_pack
from ring_flash_attn import Layout
from ring_flash_attn.comm.agreement import agreed
from ring_flash_attn.comm.transport import Ranks
from ring_flash_attn.planning import plans, strategies
from ring_flash_attn.planning.layout import decode
from ring_flash_attn.planning.spans import Window
from ring_flash_attn.runtime.call import STRATEGIES, Arguments, Sharding

Results = dict[str, dict[str, dict[str, float]]]

LAYOUTS = ("contiguous", "zigzag", "striped", "balanced")
# Tokens, documents, ranks, and the target in ms.
WORKLOADS = ((2**16, 64, 8, 5.0), (2**20, 1000, 64, 100.0))
SHAPE = strategies.Shape(heads=32, kv_heads=8, head_size=128, v_head_size=128)
AGREEMENT_RANKS, AGREEMENT_TARGET = 8, 1.0


def cpu_ms(function: Callable[..., object], *args: object) -> float:
    start = time.process_time()
    function(*args)
    return (time.process_time() - start) * 1e3


def plan_once(kind: str, strategy: str, boundaries: Any, world: int) -> Any:
    """All that the first call on a new pack does, for a rank in the middle, 8 to a machine."""
    layout, window = decode(getattr(Layout, kind)(boundaries, world)._code), Window.of(True)
    hosts = [rank // 8 for rank in range(world)]
    route = strategies.choose(strategy, layout, window, SHAPE, lambda: hosts)
    return layout, plans.plan(layout, world // 2, window, *route)


def check(kind: str, boundaries: Any, world: int) -> None:
    """A query sees as many keys as its position, and itself."""
    layout, plan = plan_once(kind, "direct", boundaries, world)
    blocks = plan.own, *(step.block for step in plan.steps if step.block)
    found, due = sum(x.spans.pairs for x in blocks), (layout.positions(world // 2) + 1).sum()
    if found != due:
        raise ArithmeticError(f"the plan for {kind} has {found} pairs, and not {due}")


def planning(repeats: int, results: Results) -> bool:
    rng, passed = np.random.default_rng(0), True

    def pack(tokens: int, documents: int) -> Any:
        ends = np.cumsum(rng.lognormal(7.5, 1.3, documents))
        return np.append(0, (ends / ends[-1] * tokens).round().astype(np.int64))

    def sample(kind: str, strategy: str, tokens: int, documents: int, world: int) -> float:
        return cpu_ms(plan_once, kind, strategy, pack(tokens, documents), world)

    for tokens, documents, world, target in WORKLOADS:
        print(f"\nA new layout and one rank's plan: {tokens:,} tokens, {documents:,} documents,")
        print(f"{world} ranks. Median CPU ms of {repeats} packs; the target is {target:g}.")
        print(" " * 10, *(f"{strategy:>10}" for strategy in STRATEGIES))
        # As in a training run, the caches are full, so a new plan reuses an old one's memory.
        for _ in range(40):
            plan_once("zigzag", "ulysses", pack(tokens, documents), world)
        table = results[f"ms to plan {tokens:,} tokens"] = {}
        for kind in LAYOUTS:
            check(kind, pack(tokens, documents), world)
            timers = {x: partial(sample, kind, x, tokens, documents, world) for x in STRATEGIES}
            table[kind] = {name: ms for name, (ms, _) in timing.race(timers, repeats).items()}
            print(f"{kind:<10}", *(f"{ms:>10.1f}" for ms in table[kind].values()))
            passed &= max(table[kind].values()) < target
    return passed


def balance(results: Results, packs: int = 1000, tokens: int = 2**16, world: int = 8) -> bool:
    slowest, rows = [], []
    for seed in range(packs):
        timing.progress(f"pack {seed + 1} of {packs}")
        layout = Layout.balanced([0, *accumulate(lognormal_pack(tokens, seed))], world)
        demand = Demand.of(layout, Window.of(True))
        slowest.append(demand.work.max() / demand.work.mean() - 1)
        rows.append(demand.foreign_rows.sum() / ((world - 1) * tokens))
    timing.progress("")
    shares = {"slowest over the mean": 100 * max(slowest), "direct's rows": 100 * np.mean(rows)}
    results["% on balanced packs"] = {"balanced": shares}
    print(
        f"\nLayout.balanced on {world} ranks, over {packs} log-normal packs of {tokens:,} tokens."
    )
    print(f"The slowest rank's work is at most {max(slowest):.1%} over the mean; the target is 3%.")
    print(f"Direct moves {np.mean(rows):.1%} of a full ring's rows on average; the target is 40%.")
    return bool(max(slowest) <= 0.03 and np.mean(rows) <= 0.4)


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


def agreement(calls: int, results: Results) -> bool:
    queue = multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        args = f"file://{folder}/store", calls, queue
        torch.multiprocessing.start_processes(agree, args, AGREEMENT_RANKS, start_method="fork")
    cpu, wall = np.max([queue.get() for _ in range(AGREEMENT_RANKS)], axis=0)
    results["ms to agree"] = {"slowest rank": {"CPU": cpu, "wall": wall}}
    cores = len(os.sched_getaffinity(0))
    print(f"\nAgreement: {AGREEMENT_RANKS} processes on {cores} cores, mean of {calls} calls.")
    print(
        f"Slowest rank: {cpu:.2f} CPU ms, {wall:.2f} wall ms; the target is {AGREEMENT_TARGET:g}."
    )
    return bool((wall if cores >= AGREEMENT_RANKS else cpu) < AGREEMENT_TARGET)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--only", choices=["agreement", "planning", "balance"])
    parser.add_argument("--packs", type=int, default=15, help="new packs for each figure")
    parser.add_argument("--calls", type=int, default=500, help="agreements to time")
    timing.add_outputs(parser)
    args = parser.parse_args()

    results: Results = {}
    passed = args.only not in (None, "planning") or planning(args.packs, results)
    passed &= args.only not in (None, "balance") or balance(results)
    passed &= args.only not in (None, "agreement") or agreement(args.calls, results)
    timing.save(args.json, results)
    plots.draw(args.plot, [plots.Panel(name, name.split()[0], x) for name, x in results.items()])
    print("\nAll targets hold." if passed else "\nA target is missed.")
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
