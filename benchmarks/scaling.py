"""Strong and weak scaling of causal attention, by layout and strategy, beside the peers.

    torchrun --standalone --nproc-per-node 8 benchmarks/scaling.py --json out.json --plot out.png

One launch sweeps the world sizes: the first 1, 2, 4, ... ranks run while the others wait. Calls
are in bf16. Lengths are rounded up to two equal chunks of every document on each rank, which the
peers need. Peers run only on GPUs, and PyTorch's only on one document. On CPUs, or where ranks
share a card, the figures say nothing about scaling.

ms, spread   The slowest rank's step: the median of shuffled rounds, and their range over it.
modelled     The model's ms for the same call, on links of the measured speeds.
tokens/s     Of all ranks together.
TFLOP/s/GPU  4 x head size FLOP for each visible pair and query head, and 2.5 times that backward.
efficiency   TFLOP/s/GPU over that of the same library on one GPU.
exposed ms   ms, less the same step with local copies in place of transfers. It includes waiting
             for a slower neighbour. Noise can make it negative.
peak MiB     The most that a step allocates on any GPU, with its results and without its inputs.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from common import checks, peers, timing
from common import scaling_report as report
from common import scaling_steps as steps
from common.scaling_steps import OURS, Contestant, Job
from common.workloads import CONTEXT_PARALLEL, HEADS, KV_HEADS, PEER, SIZE, TOKENS, lognormal_pack

LAYOUTS = "zigzag", "balanced", "striped", "contiguous"
STRATEGIES = "ring", "direct", "allgather", "ulysses", "auto"
SCALINGS, PASSES = ("strong", "weak"), ("forward", "forward+backward")


class Help(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Keeps the table of columns, and shows the defaults."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too small; pass 1 or more")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=Help)
    add = parser.add_argument
    add("--world-sizes", type=positive, nargs="+", help="if None, powers of two and all ranks")
    add("--scaling", nargs="+", choices=SCALINGS, default=SCALINGS, help="which tables")
    add("--passes", nargs="+", choices=PASSES, default=PASSES, help="what a step is")
    add("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS[:2], help="ours to run")
    add("--strategy", nargs="+", choices=STRATEGIES, default=STRATEGIES[:4], help="likewise")
    add("--strong-tokens", type=positive, default=8 * TOKENS, help="in all; must fit one GPU")
    add("--weak-tokens", type=positive, default=TOKENS, help="on each rank")
    add("--packed", action="store_true", help="log-normal documents, and not a single one")
    add("--heads", type=positive, default=HEADS, help="of q")
    add("--kv-heads", type=positive, default=KV_HEADS, help="of k and v")
    add("--head-size", type=positive, default=SIZE, help="of all three")
    add("--peer", type=Path, help=f"a folder with {PEER} in it")
    add("--no-pytorch", action="store_true", help="leave out PyTorch's context parallel")
    add("--rounds", type=positive, default=3, help="samples of each contestant")
    add("--seconds", type=float, default=0.3, help="of each sample")
    timing.add_outputs(parser)
    add("--trace", type=Path, help="a folder for each rank's profiles of the largest world")
    args = parser.parse_args()

    size = int(os.environ.get("WORLD_SIZE", 1))
    powers = [2**n for n in range(size.bit_length())]
    args.world_sizes = sorted({1, *(args.world_sizes or [*powers, size])})
    if args.world_sizes[-1] > size:
        parser.error(f"--world-sizes has {args.world_sizes[-1]}, but torchrun started {size} ranks")
    if args.heads % args.kv_heads:
        parser.error(f"--heads is {args.heads}; pass a multiple of --kv-heads, {args.kv_heads}")
    if args.peer and not torch.cuda.is_available():
        parser.error(f"{PEER} needs a GPU; leave out --peer")
    if args.peer:
        peers.check_folder(args.peer)
    if args.trace:
        args.trace.mkdir(parents=True, exist_ok=True)
    return args


def pack(scaling: str, world: int, args: argparse.Namespace) -> tuple[int, ...]:
    """The peers need two equal chunks of every document on each rank, so lengths are rounded up."""
    if scaling == "strong":
        tokens, multiple = args.strong_tokens, 2 * math.lcm(*args.world_sizes)
    else:
        tokens, multiple = args.weak_tokens * world, 2 * world
    tokens += -tokens % multiple
    return lognormal_pack(tokens, multiple=multiple) if args.packed else (tokens,)


def contestants(job: Job, args: argparse.Namespace) -> list[Contestant]:
    found = [Contestant(OURS, *choice) for choice in product(args.layout, args.strategy)]
    if job.world == 1:  # They are all the same call.
        del found[1:]
    if job.device.type == "cuda" and not args.packed and not args.no_pytorch:
        found.append(Contestant(CONTEXT_PARALLEL, strategy="allgather"))  # Its default.
    if args.peer:
        found.append(Contestant(PEER, folder=args.peer))
    return found


def measure(job: Job, label: str, args: argparse.Namespace, peer: Executor) -> Iterator[report.Row]:
    from common import scaling_model as model

    def run(who: Contestant, task: Callable[[Contestant, Job], Any], job: Job = job) -> Any:
        return peer.submit(task, who, job).result() if who.library == PEER else task(who, job)

    def timers(transfers: bool) -> dict[str, Callable[[], float]]:
        task = partial(steps.milliseconds, args.seconds, transfers)
        return {who.name + " alone" * (not transfers): partial(run, who, task) for who in field}

    def check(who: Contestant) -> None:
        """On a short pack, whose reference is quick."""
        lengths = (16 * job.world, 112 * job.world) if args.packed else (128 * job.world,)
        short, shape = job._replace(lengths=lengths), (job.heads, job.kv_heads, job.head_size)

        def gradients(shards: list[torch.Tensor]) -> Any:
            return run(who, partial(steps.gradients, [x.cpu() for x in shards]), short)

        layout = steps.layout_of(who, short)
        checks.causal_shard(who.name, gradients, layout, dist.get_rank(), shape, job.device)

    field = contestants(job, args)
    for who in field:
        check(who)
    timings = timing.race(timers(True) | (timers(False) if job.world > 1 else {}), args.rounds)
    for who in field:
        if args.trace and job.world == args.world_sizes[-1]:
            name = "-".join(f"{label} {who.name} rank{dist.get_rank()}".replace(",", "").split())
            run(who, partial(steps.trace, args.trace / f"{name}.json"))
        (ms, spread), ours = timings[who.name], who.library == OURS
        yield {
            "name": who.name,
            "library": who.library,
            "layout": who.layout,
            "strategy": who.strategy,
            "world_size": job.world,
            "tokens": sum(job.lengths),
            "documents": len(job.lengths),
            "ms": ms,
            "modelled_ms": model.milliseconds(who, job, steps.hosts(job), args.rates)
            if ours
            else None,
            "spread": spread,
            "tokens_per_second": sum(job.lengths) / ms * 1e3,
            "tflops_per_gpu": job.flop / job.world / ms / 1e9,
            "exposed_ms": ms - timings[f"{who.name} alone"].ms if job.world > 1 else 0.0,
            "peak_mib": run(who, steps.mebibytes),
        }


def sweep(args: argparse.Namespace, device: torch.device, peer: Executor) -> Iterator[report.Row]:
    """Only the first rank gets every row."""
    # Idle ranks wait on the host, and for longer than NCCL would.
    everyone = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    for scaling, passes in product(args.scaling, args.passes):
        alone: dict[str, float] = {}
        for world in args.world_sizes:
            shape = args.heads, args.kv_heads, args.head_size
            job = Job(world, pack(scaling, world, args), passes != "forward", *shape, device)
            rows = measure(job, f"{scaling} {passes}", args, peer)
            for row in rows if dist.get_rank() < world else ():
                rate = row["tflops_per_gpu"]
                row["efficiency"] = rate / alone.setdefault(row["library"], rate)
                yield {"scaling": scaling, "passes": passes, **row}
            dist.barrier(everyone)


def caption(args: argparse.Namespace, device: torch.device, shared: bool) -> str:
    lines = [
        timing.describe_machine(),
        f"{dist.get_backend()}; causal, bf16, {args.heads}/{args.kv_heads} heads of "
        f"{args.head_size}; {'log-normal documents' if args.packed else 'one document'}",
    ]
    if args.peer:
        lines.append(f"{PEER} runs on {peers.kernels_of_peer()}")
    if shared:
        lines.append("The ranks share a GPU, so these figures say nothing about scaling.")
    if device.type != "cuda":
        lines.append("The ranks are CPU processes, so these figures say nothing about GPU scaling.")
    return "\n".join(lines)


def main() -> None:
    # Late, as the peer's process imports this file too.
    from common import scaling_model as model
    from ring_flash_attn.cli import launch

    args = parse()
    with contextlib.ExitStack() as stack:
        device = stack.enter_context(launch.process_group())
        peer = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        rank, size = dist.get_rank(), dist.get_world_size()
        steps.make_groups(args.world_sizes)
        if args.peer:
            peer.submit(steps.join_as_peer, rank, size, device, args.world_sizes).result()

        rows, note = [], caption(args, device, launch.shares_gpu())
        args.rates = model.measure(dist.group.WORLD, device)
        if rank == 0:
            print(note, model.describe(args.rates, size), sep="\n", flush=True)
        for row in sweep(args, device, peer):
            if rank == 0:
                if row["world_size"] == 1 and row["library"] == OURS:
                    print("\n" + report.heading(row["scaling"], row["passes"]))
                print(report.line(row), flush=True)
                rows.append(row)
                timing.save(
                    args.json, rows, note=note, rates=args.rates
                )  # A run that is cut short keeps its rows.
        if args.peer:
            peer.submit(dist.destroy_process_group).result()
    if rank == 0 and args.plot:
        report.plot(args.plot, rows, note)


if __name__ == "__main__":
    main()
