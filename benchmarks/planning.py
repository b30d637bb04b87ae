"""Planning time; and balance, agreement time and planning at scale, against targets. Needs no GPU.

    python benchmarks/planning.py [--only agreement|planning|scale|balance]

Planning is timed in process CPU time, on a new pack each time. Agreement runs on 8 real processes;
its wall time means little unless the machine has a core for each.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from common import plots, timing
from common.workloads import lognormal_pack
from ring_flash_attn import Layout
from ring_flash_attn.comm.agreement import Fields, agreed
from ring_flash_attn.comm.transport import transport_of
from ring_flash_attn.planning import routes
from ring_flash_attn.planning.cluster import Cluster
from ring_flash_attn.planning.mask import Window
from ring_flash_attn.planning.schedule import Attend
from ring_flash_attn.planning.share import Share
from ring_flash_attn.planning.spec import STRATEGIES, Shape, Spec
from ring_flash_attn.planning.strategies import Pass, schedule
from ring_flash_attn.planning.traffic import Survey
from ring_flash_attn.runtime import run
from ring_flash_attn.runtime.call import Arguments, Sharding

Results = dict[str, dict[str, dict[str, float]]]

LAYOUTS = ("contiguous", "zigzag", "striped", "balanced")
WORKLOADS = (2**16, 64, 8), (2**20, 1000, 64)  # Tokens, documents and ranks.
SHAPE = Shape(heads=32, kv_heads=8, head_dim=128, v_head_dim=128)
# For 10M tokens: the layout, documents, ranks and window, and the targets in seconds and MiB.
LARGE = (
    ("zigzag", 2500, 512, -1, 1.5, 250),
    ("zigzag", 100_000, 512, -1, 8.0, 600),
    ("striped", 1, 4096, 1023, 8.0, 600),
)
AGREEMENT_RANKS, AGREEMENT_TARGET = 8, 0.3


def cpu_ms(function: Callable[..., object], *args: object) -> float:
    start = time.process_time()
    function(*args)
    return (time.process_time() - start) * 1e3


def pack(rng: np.random.Generator, tokens: int, documents: int) -> Any:
    ends = np.cumsum(rng.lognormal(7.5, 1.3, documents))
    return np.append(0, (ends / ends[-1] * tokens).round().astype(np.int64))


def plan_once(kind: str, strategy: str, boundaries: Any, world: int, left: int = -1) -> Share:
    """A new layout, its route, and the blocks and indices of a middle rank. 8 share a machine."""
    layout = getattr(Layout, kind)(boundaries, world)
    spec = Spec(layout, Window.of(True, (left, 0)), SHAPE, strategy)
    route = routes.choose(spec, Cluster(tuple(rank // 8 for rank in range(world))))
    share = Share(spec, route, world // 2)
    held: list[object] = []
    for backward in (False, True):
        found = schedule(route, SHAPE, Pass(backward))
        held += [share.blocks(x.op.keys) for x in found.steps if type(x.op) is Attend]
    held += [share.index(index) for index in found.indices]
    return share


def check(kind: str, boundaries: Any, world: int) -> None:
    """A query sees as many keys as its position, and itself."""
    share = plan_once(kind, "direct", boundaries, world)
    steps = schedule(share.route, SHAPE, Pass()).steps
    found = sum(share.blocks(x.op.keys)[0].spans.pairs for x in steps if type(x.op) is Attend)
    if found != (due := (share.spec.layout.positions(world // 2) + 1).sum()):
        raise ArithmeticError(f"the plan for {kind} has {found} pairs, and not {due}")


def planning(repeats: int, results: Results) -> None:
    rng = np.random.default_rng(0)

    def sample(kind: str, strategy: str, tokens: int, documents: int, world: int) -> float:
        return cpu_ms(plan_once, kind, strategy, pack(rng, tokens, documents), world)

    for tokens, documents, world in WORKLOADS:
        print(f"\nA new layout and one rank's plan: {tokens:,} tokens, {documents:,} documents,")
        print(f"{world} ranks. Median CPU ms of {repeats} packs.")
        print(" " * 10, *(f"{strategy:>10}" for strategy in STRATEGIES))
        table = results[f"ms to plan {tokens:,} tokens"] = {}
        for kind in LAYOUTS:
            check(kind, pack(rng, tokens, documents), world)
            timers = {x: partial(sample, kind, x, tokens, documents, world) for x in STRATEGIES}
            table[kind] = {name: ms for name, (ms, _) in timing.race(timers, repeats).items()}
            print(f"{kind:<10}", *(f"{ms:>10.1f}" for ms in table[kind].values()))


def kibibytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def plan_large(kind: str, documents: int, world: int, left: int) -> tuple[float, float, str]:
    """In a fresh process: CPU seconds, the MiB by which its peak grows, and the strategy."""
    boundaries = pack(np.random.default_rng(0), 10**7, documents)
    before, start = kibibytes("VmRSS"), time.process_time()
    route = plan_once(kind, "auto", boundaries, world, left).route
    grown = kibibytes("VmHWM") - before
    return time.process_time() - start, grown / 2**10, route.strategy


def scale(results: Results) -> bool:
    print('\nA new layout of 10M tokens, and one rank\'s plan for "auto". Targets are in brackets.')
    passed = True
    for kind, documents, world, left, most_seconds, most_mib in LARGE:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, mib, route = process.submit(plan_large, kind, documents, world, left).result()
        name = f"{kind}, {documents:,} documents, {world:,} ranks"
        name += f", window {left + 1:,}" if left >= 0 else ""
        results.setdefault("s to plan 10M tokens", {"auto": {}})["auto"][name] = seconds
        print(f"{name:50}{seconds:6.2f} s ({most_seconds:g}){mib:6.0f} MiB ({most_mib}), {route}")
        passed &= seconds < most_seconds and mib < most_mib
    return passed


def balance(results: Results, packs: int = 1000, tokens: int = 2**16, world: int = 8) -> bool:
    slowest, rows = [], []
    for seed in range(packs):
        timing.progress(f"pack {seed + 1} of {packs}")
        layout = Layout.balanced([0, *accumulate(lognormal_pack(tokens, seed))], world)
        survey = Survey(Spec(layout, Window.of(True), SHAPE), exact=True)
        slowest.append(survey.pairs.max() / survey.pairs.mean() - 1)
        rows.append(survey.received[:, 1:].sum() / ((world - 1) * tokens))
    timing.progress("")
    shares = {"slowest over the mean": 100 * max(slowest), "direct's rows": 100 * np.mean(rows)}
    results["% on balanced packs"] = {"balanced": shares}
    print(
        f"\nLayout.balanced on {world} ranks, over {packs} log-normal packs of {tokens:,} tokens."
    )
    print(f"The slowest rank's work is at most {max(slowest):.1%} over the mean; the target is 3%.")
    print(f"Direct moves {np.mean(rows):.1%} of a full ring's rows on average; the target is 40%.")
    return bool(max(slowest) <= 0.03 and np.mean(rows) <= 0.4)


class _Layer(torch.autograd.Function):
    """Nothing but a call's comparisons."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, compare: Callable[[], None]) -> torch.Tensor:
        ctx.compare = compare
        compare()
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        ctx.compare()
        return grad, None


def agree(rank: int, store: str, calls: int, results: Any) -> None:
    """What the comparisons add to a layer, as for tensors on a GPU. On a CPU there are four."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=AGREEMENT_RANKS, rank=rank)
    transport, layout = transport_of(None), Layout.zigzag(8 * AGREEMENT_RANKS, AGREEMENT_RANKS)
    q = torch.zeros(8, 4, 16, requires_grad=True)
    unset = dict.fromkeys(["group", "window", "scale", "alibi_slopes", "deterministic"])
    call = Arguments().call(q, q, q, Sharding("layout", layout), causal=True, dropout_p=0, **unset)
    fields: Fields = {**run.find_plan(call, transport).fields, "device": "cuda"}

    def layers(count: int, check: bool) -> tuple[float, float]:
        compare = partial(agreed, transport, check, lambda: (None, fields))
        cpu, wall, x = time.process_time(), time.perf_counter(), q
        for _ in range(count):
            x = _Layer.apply(x, compare)
        x.sum().backward()
        return time.process_time() - cpu, time.perf_counter() - wall

    layers(20, True)
    results.put(np.subtract(layers(calls, True), layers(calls, False)) * 1e3 / calls)
    dist.destroy_process_group()


def agreement(calls: int, results: Results) -> bool:
    queue = multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        args = f"file://{folder}/store", calls, queue
        torch.multiprocessing.start_processes(agree, args, AGREEMENT_RANKS, start_method="fork")
    cpu, wall = np.max([queue.get() for _ in range(AGREEMENT_RANKS)], axis=0)
    results["ms to agree"] = {"slowest rank": {"CPU": cpu, "wall": wall}}
    cores = len(os.sched_getaffinity(0))
    print(f"\nAgreement: {AGREEMENT_RANKS} processes on {cores} cores, a forward and a backward.")
    print(
        f"Slowest rank: {cpu:.2f} CPU ms, {wall:.2f} wall ms; the target is {AGREEMENT_TARGET:g}."
    )
    return bool((wall if cores >= AGREEMENT_RANKS else cpu) < AGREEMENT_TARGET)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--only", choices=["agreement", "planning", "scale", "balance"])
    parser.add_argument("--packs", type=int, default=15, help="new packs for each figure")
    parser.add_argument("--calls", type=int, default=500, help="layers whose agreement is timed")
    timing.add_outputs(parser)
    args = parser.parse_args()

    results: Results = {}
    if args.only in (None, "planning"):
        planning(args.packs, results)
    passed = args.only not in (None, "scale") or scale(results)
    passed &= args.only not in (None, "balance") or balance(results)
    passed &= args.only not in (None, "agreement") or agreement(args.calls, results)
    timing.save(args.json, results)
    plots.draw(args.plot, [plots.Panel(name, name.split()[0], x) for name, x in results.items()])
    print("\nAll targets hold." if passed else "\nA target is missed.")
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
