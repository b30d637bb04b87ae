"""Replay one rank of eight on one GPU, forward plus backward, beside the peers.

    pip install --no-deps --target /tmp/peer ring-flash-attn==0.1.8
    python benchmarks/replay.py headline --peer /tmp/peer

This measures a rank's computing with its transfers imitated. It says nothing about a network.
"""

import argparse
import contextlib
import gc
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from common import checks, peers, plots, timing
from common.links import Links
from common.workloads import PEER, SIZE, WORKLOADS, WORLD, Place, Workload, inputs, with_values


class Entry(NamedTuple):
    """A contestant, as its process needs to know it."""

    workload: str
    name: str
    peer: Path | None
    links: Links


def build(entry: Entry, rank: int) -> timing.Step:
    workload = WORKLOADS[entry.workload]
    return workload.contestants[entry.name].build(
        Place(rank, WORLD, entry.links, entry.peer), workload.lengths
    )


def alone(entry: Entry, lengths: tuple[int, ...]) -> list[torch.Tensor]:
    """The first head's q, k, v, dout and dq, from the same call on a world of one rank."""
    who = WORKLOADS[entry.workload].contestants[entry.name]
    torch.manual_seed(0)
    grads: Any = (who.core or who).build(Place(0, 1, entry.links, entry.peer), lengths)()
    torch.manual_seed(0)
    qkv, dout = inputs(sum(lengths))
    return [x.detach().reshape(sum(lengths), -1, SIZE)[:, :1].cpu() for x in (*qkv, dout, grads[0])]


def check(work: Workload, name: str, remote: Callable[..., Any]) -> None:
    """What a replayed rank receives is noise, so its results can only be checked on their own."""
    who, lengths = work.contestants[name], tuple(n // WORLD for n in work.lengths)
    *tensors, dq = (x.cuda() for x in remote(name, lengths, alone))
    mask = {"cu_seqlens": [0, *accumulate(lengths)], "causal": True, "window": (who.window, -1)}
    references = checks.references(tensors, **mask, **with_values(who.features, 1))
    checks.require(name, {"dq": dq}, *references)


def measure(how: Callable[[timing.Step], Any], entry: Entry, rank: int) -> Any:
    step = build(entry, rank)
    step()  # Compiles and plans.
    return how(step)


def memory(entry: Entry, rank: int) -> dict[str, float]:
    """The peak counts inputs and weights too. Ask after a step, once the links have their pool."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    step = build(entry, rank)
    held = (torch.cuda.memory_allocated() - before) / 2**20
    extra = timing.extra_mebibytes(step)
    return {"extra_mib": extra, "peak_mib": held + extra}


def ask(
    args: argparse.Namespace,
    processes: dict[bool, Any],
    workload: str,
    name: str,
    argument: Any,
    task: Callable[[Entry, Any], Any],
) -> Any:
    """Run `task` in the contestant's process. Its `argument` is most often the rank."""
    entry = Entry(
        workload, name, args.peer if name == PEER else None, Links(args.link, args.through_nccl)
    )
    return processes[name == PEER].submit(task, entry, argument).result()


def run(
    workload: str, args: argparse.Namespace, processes: dict[bool, Any]
) -> list[dict[str, Any]]:
    work, remote = WORKLOADS[workload], partial(ask, args, processes, workload)
    names = [name for name in work.contestants if name != PEER or args.peer]
    if args.only and not (names := [n for n in names if n.startswith(tuple(args.only))]):
        raise SystemExit(f"--only matches nobody in {workload}; pass from {list(work.contestants)}")

    def slowest_rank(name: str) -> int:
        timing.progress(f"{workload}, {name}: finding the slowest rank")
        briefly = partial(measure, partial(timing.milliseconds, settle=0.05, timed=0.1))
        return max(range(WORLD), key=lambda rank: remote(name, rank, briefly))

    for name in names:
        timing.progress(f"{workload}, {name}: checking")
        check(work, name, remote)
    ranks = {name: slowest_rank(name) if args.rank is None else args.rank for name in names}
    sample = partial(measure, timing.milliseconds)
    timers = {name: partial(remote, name, ranks[name], sample) for name in names}
    timings = timing.race(timers, args.rounds)
    return [
        {
            "name": name,
            "rank": ranks[name],
            **timings[name]._asdict(),
            "speed": timings[names[0]].ms / timings[name].ms,
            "tflops": work.flop(name) / timings[name].ms / 1e9,
            "tokens_per_second": sum(work.lengths) / WORLD / timings[name].ms * 1e3,
            **remote(name, ranks[name], memory),
        }
        for name in names
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--peer", type=Path, help=f"a folder with {PEER} in it")
    parser.add_argument("--rank", type=int, choices=range(WORLD), help="default: the slowest")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="how contestants' names begin")
    parser.add_argument("--rounds", type=int, default=5)
    Links.add_arguments(parser)
    parser.add_argument("--trace", type=Path, help="a folder for a profile of each contestant")
    args = timing.parse_for_gpu(parser)
    if args.peer:
        peers.check_folder(args.peer)
        print(f"{PEER} runs on {peers.kernels_of_peer()}")
    if args.trace:
        args.trace.mkdir(parents=True, exist_ok=True)
    print(f"One rank of {WORLD}, replayed at {args.link:g} GB/s: {timing.describe_machine()}")

    results = {}
    with contextlib.ExitStack() as stack:
        start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
        processes = {is_peer: stack.enter_context(start()) for is_peer in (False, True)}
        for process in processes.values():
            process.submit(timing.machine)  # They start side by side.
        for workload in args.workloads:
            results[workload] = run(workload, args, processes)
            titles = "rank       ms  spread   speed  TFLOP/s  tokens/s/GPU  extra MiB  peak MiB"
            print(f"\n{workload:34}{titles}")
            for row in results[workload]:
                line = "{name:34}{rank:4}{ms:9.2f}{spread:8.1%}{speed:7.2f}x{tflops:9.0f}"
                line += "{tokens_per_second:14,.0f}{extra_mib:11.0f}{peak_mib:10.0f}"
                print(line.format(**row), flush=True)
            timing.save(args.json, results)
        # Last, because launches stay slower once the profiler has run.
        for workload, rows in results.items() if args.trace else ():
            for number, row in enumerate(rows):
                trace = partial(timing.trace, args.trace / f"{workload}-{number}.json")
                ask(args, processes, workload, row["name"], row["rank"], partial(measure, trace))
    draw(args.plot, results)


def draw(path: Path | None, results: dict[str, list[dict[str, Any]]]) -> None:
    names = dict.fromkeys(row["name"] for rows in results.values() for row in rows)
    values = {
        name: {key: x["tflops"] for key, rows in results.items() for x in rows if x["name"] == name}
        for name in names
    }
    note = f"One rank of {WORLD}, replayed on one GPU."
    plots.draw(path, [plots.Panel("Forward plus backward", "TFLOP/s", values)], note)


if __name__ == "__main__":
    main()
