"""Whether transfers hide behind kernels, on CPU ranks whose links are slowed. Needs no GPU.

    python benchmarks/overlap.py

It times a forward plus backward with no transfers, then picks the link rate at which the transfers
take as long, and times each alone and both. Every rank needs an idle core.

    python benchmarks/overlap.py --paced 2 --tokens 128

makes the kernels as steady as a GPU's, where a CPU's times vary. It needs little of a core.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from common import checks, plots, timing
from ring_flash_attn import Layout, attention
from ring_flash_attn.comm.transport import Transfer, Transport
from ring_flash_attn.kernels.interface import Kernels

TARGET = 1.15
HEADS, KV_HEADS, SIZE = 4, 1, 128
ROWS = {
    "compute": "compute alone",
    "transfers": "transfers alone",
    "busy": "  of which bytes / rate",
    "both": "both",
    "kernels": "  of which in kernels",
    "floor": "  floor of the schedule",
}

Messages = Sequence[tuple[int, int]]  # Each a peer, and bytes.


def messages(transfers: Sequence[Transfer], rank: int) -> tuple[Messages, Messages]:
    """What goes out to other ranks, and what comes in."""
    sends, receives = (
        [(p, n * x.source.itemsize) for x in transfers for p, n in x[way].items() if p != rank]
        for way in (3, 4)
    )
    return sends, receives


class Through(Transport):
    """All ranks, with `post` deciding what becomes of each exchange."""

    post: Callable[[Transport, Sequence[Transfer]], Any]

    def start(self, transfers: Sequence[Transfer]) -> list[Any]:
        return [self.post(self, transfers)]


class Links:
    """Every rank has a link out and a link in, and each carries one message at a time.

    A message starts once both ends have posted it and both links are free. The end that posts
    second books it, in memory that the ranks share. The real bytes travel over gloo meanwhile.
    """

    _IN_FLIGHT = 64  # More than two ranks ever have between them.

    def __init__(self, world: int) -> None:
        def shared(*shape: int) -> Any:
            return torch.zeros(shape, dtype=torch.float64).share_memory_().numpy()

        self._lock = multiprocessing.get_context("fork").Lock()
        self._posted = shared(world, world, 2)  # [source, target, end]: how many messages.
        self._arrivals = shared(world, world, self._IN_FLIGHT)
        self._out_free, self._in_free = shared(world), shared(world)
        self.computing = 0.0  # Seconds that this rank has spent between posting and waiting.

    def post(self, rate: float, transport: Transport, transfers: Sequence[Transfer]) -> Any:
        arrive = self.book(rate, transport.rank, *messages(transfers, transport.rank))
        works, posted = Transport.start(transport, transfers), time.monotonic()

        def wait() -> None:
            self.computing += time.monotonic() - posted
            for work in works:
                work.wait()
            arrive()

        return SimpleNamespace(wait=wait)

    def book(
        self, rate: float, rank: int, sends: Messages, receives: Messages
    ) -> Callable[[], None]:
        """Returns what waits until all of them have arrived."""
        booked = [self._book(rank, peer, 0, size / rate) for peer, size in sends]
        booked += [self._book(peer, rank, 1, size / rate) for peer, size in receives]

        def arrive() -> None:
            for source, target, number in booked:
                while (arrival := self._arrival(source, target, number)) is None:
                    time.sleep(1e-4)
                time.sleep(max(0.0, arrival - time.monotonic()))

        return arrive

    def _book(self, source: int, target: int, end: int, seconds: float) -> tuple[int, int, int]:
        with self._lock:
            number = int(self._posted[source, target, end])
            self._posted[source, target, end] += 1
            if self._posted[source, target, 1 - end] > number:
                start = max(time.monotonic(), self._out_free[source], self._in_free[target])
                self._out_free[source] = self._in_free[target] = start + seconds
                self._arrivals[source, target, number % self._IN_FLIGHT] = start + seconds
        return source, target, number

    def _arrival(self, source: int, target: int, number: int) -> float | None:
        with self._lock:
            if self._posted[source, target].min() <= number:
                return None
            return self._arrivals[source, target, number % self._IN_FLIGHT]


class NoLinks:
    """Moves nothing. It notes each exchange, and how long the work beside it takes."""

    def __init__(self) -> None:
        self.exchanges: list[Sequence[Transfer]] = []
        self.seconds: list[float] = []

    def post(self, transport: Transport, transfers: Sequence[Transfer]) -> Any:
        for transfer in transfers:
            transfer.target.zero_()  # Stale bytes may be denormal numbers, which are slow.
        self.exchanges.append(transfers)
        start = time.monotonic()
        return SimpleNamespace(wait=lambda: self.seconds.append(time.monotonic() - start))


def pace(args: argparse.Namespace) -> None:
    """Each kernel runs, and then waits out a time in proportion to its FLOP."""
    pairs = HEADS * args.tokens * (args.ranks * args.tokens + 1) / 2

    def paced(bind: Callable[..., Any], share: float) -> Callable[..., Any]:
        def bind_paced(kernels: Kernels, x: Any, block: Any, *rest: Any) -> Any:
            launch, work = bind(kernels, x, block, *rest), block.spans.pairs * x.q.shape[2]

            def run(memory: Any) -> None:
                end = time.monotonic() + args.paced * share * work / pairs
                launch(memory)
                time.sleep(max(0.0, end - time.monotonic()))

            return launch and run

        return bind_paced

    Kernels.forward = paced(Kernels.forward, 1 / 3.5)
    Kernels.backward = paced(Kernels.backward, 2.5 / 3.5)


def measure(rank: int, args: argparse.Namespace, links: Links) -> dict[str, float]:
    world, transport = dist.group.WORLD, Through(dist.group.WORLD)
    shapes = ((1, args.tokens, heads, SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS))
    inputs = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]

    def step(post: Callable[..., Any], tensors: list[torch.Tensor] = inputs) -> Any:
        q, k, v = (x.detach().requires_grad_() for x in tensors[:3])
        layout, transport.post = Layout.zigzag(args.ranks * q.shape[1], args.ranks), post
        out = attention(q, k, v, layout, group=transport, causal=True, strategy=args.strategy)
        return torch.autograd.grad(out, (q, k, v), tensors[3])

    def once(work: timing.Step) -> float:
        dist.barrier()
        start = time.perf_counter()
        work()
        return 1e3 * timing.largest(time.perf_counter() - start, world)

    def compute() -> float:
        runs.append(NoLinks())
        return once(partial(step, runs[-1].post))

    def transfers() -> None:
        for exchange in runs[0].exchanges:
            slowed(transport, exchange).wait()

    short, quick = Layout.zigzag(16 * args.ranks, args.ranks), partial(links.post, 1e9)
    shape = HEADS, KV_HEADS, SIZE
    checks.causal_shard("the ring", partial(step, quick), short, rank, shape, torch.device("cpu"))
    links.computing = 0.0

    runs: list[NoLinks] = []
    compute()  # Plans.
    seconds = float(np.median([compute() for _ in range(3)])) / 1e3
    sizes = [[sum(n for _, n in way) for way in messages(x, rank)] for x in runs[0].exchanges]
    moved = np.max(sizes, axis=1)  # In each exchange, on the busier of the rank's two links.
    rate = timing.largest(moved.sum(), world) / (seconds * args.ratio)
    slowed = partial(links.post, rate)

    timers: dict[str, Callable[[], float]] = {
        "compute": compute,
        "transfers": partial(once, transfers),
        "both": partial(once, partial(step, slowed)),
    }
    found = {name: ms for name, (ms, _) in timing.race(timers, args.rounds).items()}
    found["kernels"] = 1e3 * timing.largest(links.computing / args.rounds, world)
    kernels = np.median([run.seconds for run in runs[-args.rounds :]], axis=0)
    found["floor"] = 1e3 * timing.largest(np.maximum(moved / rate, kernels).sum(), world)
    return {**found, "busy": 1e3 * seconds * args.ratio, "rate": rate}


def run_rank(rank: int, args: argparse.Namespace, links: Links, store: str, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=args.ranks, rank=rank)
    if args.paced:
        pace(args)
    found = measure(rank, args, links)
    if rank == 0:
        results.put(found)
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    add = parser.add_argument
    add("--ranks", type=int, default=8)
    add("--tokens", type=int, default=2048, help="on each rank")
    add("--strategy", choices=["ring", "direct"], default="ring")
    add("--ratio", type=float, default=1.0, help="time of the transfers over that of the kernels")
    add("--paced", type=float, metavar="SECONDS", help="the time of a step's kernels, fixed")
    add("--rounds", type=int, default=5)
    timing.add_outputs(parser)
    args = parser.parse_args()
    if args.ranks < 2 or min(args.tokens, args.ratio, args.rounds, args.paced or 1) <= 0:
        parser.error("pass at least 2 --ranks, and positive numbers for the other options")

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or the backward of every rank would start CUDA.
    results = multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        given = args, Links(args.ranks), f"file://{folder}/store", results
        torch.multiprocessing.start_processes(run_rank, given, args.ranks, start_method="fork")
    found, cores = results.get(), len(os.sched_getaffinity(0))
    longer = max(found["compute"], found["transfers"])

    print(
        f"{args.ranks} gloo ranks of {args.tokens:,} tokens on {cores} cores: zigzag, "
        f"{args.strategy}, bf16, links of {found['rate'] / 1e6:.1f} MB/s"
        f"{', paced kernels' if args.paced else ''}.\n"
        f"Forward plus backward on the slowest rank, median of {args.rounds} rounds."
    )
    if crowded := cores < args.ranks and not args.paced:
        print("The ranks share cores, so these figures say nothing about overlap.")
    for name, title in ROWS.items():
        print(f"{title:<24}{found[name]:9.1f} ms{found[name] / longer:8.3f}x")
    timing.save(args.json, found, cores=cores, paced=args.paced)
    bars = {ROWS[name]: found[name] for name in ("compute", "transfers", "both")}
    plots.draw(args.plot, [plots.Panel("Overlap on slowed gloo links", "ms", {"ours": bars})])
    passed = not crowded and found["both"] <= TARGET * longer
    print(f"The target for both is {TARGET}x; it {'holds' if passed else 'is not shown'}.")
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
