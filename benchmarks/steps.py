"""Attention as training brings it: 16 layers forward, then backward, on a new layout each step.

    pip install --no-deps --target /tmp/peer ring-flash-attn==0.1.8
    python benchmarks/steps.py --peer /tmp/peer

One rank of eight is replayed on one GPU, with paced links. It says nothing about a real network.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from common import checks, peers, plots, timing
from common.links import Links
from common.workloads import PEER, SIZE, WORLD, Place, forward_flop, inputs, lognormal_pack, zigzag

LAYERS = 16
Pack = tuple[int, ...]


class Row(NamedTuple):
    packs: tuple[Pack, ...]
    heads: int = 32
    kv_heads: int = 8
    balanced: bool = False  # Else through the drop-in zigzag functions.

    def flop(self) -> float:
        """Of a layer on the average rank."""
        return statistics.mean(3.5 * forward_flop(x, self.heads, SIZE) / WORLD for x in self.packs)


_PACKS = tuple(lognormal_pack(2**16, seed, 2 * WORLD) for seed in range(1, 5))
ROWS = {
    "one document, 64K, 32/8 heads": Row(((2**16,),)),
    "one document, 32K": Row(((2**15,),)),
    "one document, 16K": Row(((2**14,),)),
    "one document, 64K, 4/1 heads": Row(((2**16,),), 4, 1),
    "log-normal packs, 64K, drop-in zigzag": Row(_PACKS),
    "the same on Layout.balanced": Row(_PACKS, balanced=True),
}


def attention_for(row: Row, pack: Pack, place: Place, group: Any) -> Callable[..., torch.Tensor]:
    if not row.balanced:
        return zigzag(place.peer, pack, place.world, group=group)
    from ring_flash_attn import Layout, attention

    layout = Layout.balanced([0, *accumulate(pack)], place.world)
    return partial(attention, layout=layout, group=group, causal=True)


def step(row: Row, pack: Pack, place: Place, layers: int = LAYERS) -> tuple[float, float]:
    """Milliseconds for a layer, and the host's share of them. The GPU is idle at the start."""
    qkv, dout = inputs(1, sum(pack) // WORLD, heads=row.heads, kv_heads=row.kv_heads)

    def run(pack: Pack, layers: int) -> None:
        attend = attention_for(row, pack, place, group)
        torch.autograd.grad([attend(*qkv) for _ in range(layers)], qkv, [dout] * layers)

    # The step before keeps the card warm. A new group has no plans, so a new pack finds none.
    group = place.join()
    run(lognormal_pack(sum(pack), 0, 2 * WORLD) if len(pack) > 1 else pack, LAYERS // 4)
    torch.cuda.synchronize()
    start = time.perf_counter()
    run(pack, layers)
    host = time.perf_counter() - start
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / layers, 1e3 * host / layers


def measure(row: Row, place: Place, ranks: list[int], rounds: int) -> dict[str, float]:
    """Means over the packs. For each, the slowest rank is found, and then timed afresh."""
    found = []
    for pack in row.packs:
        step(row, pack, place._replace(rank=ranks[0]), layers=1)  # Compiles.
        slowest, *others = (place._replace(rank=rank) for rank in ranks)
        slowest = max(slowest, *others, key=partial(step, row, pack)) if others else slowest
        samples = [step(row, pack, slowest) for _ in range(rounds)]
        found.append([statistics.median(x) for x in zip(*samples, strict=True)])
    ms, host = (statistics.mean(x) for x in zip(*found, strict=True))

    qkv, dout = inputs(1, sum(pack) // WORLD, heads=row.heads, kv_heads=row.kv_heads)
    attend = attention_for(row, pack, slowest, slowest.join())
    mib = timing.extra_mebibytes(lambda: torch.autograd.grad(attend(*qkv), qkv, dout))
    return {"ms": ms, "host_ms": host, "tflops": row.flop() / ms / 1e9, "mib": mib}


def host_microseconds() -> dict[str, float]:
    """Of two calls whose kernels are done long before the host has launched the next."""
    from ring_flash_attn import Layout, attention

    x = torch.randn(1, 2, 128, 64, device="cuda", dtype=torch.bfloat16)
    (q, k, v), _ = inputs(128)
    calls = {
        "sdpa": partial(F.scaled_dot_product_attention, x, x, x),
        "ours": partial(
            attention, q.detach(), k.detach(), v.detach(), Layout.zigzag(128, 1), causal=True
        ),
    }
    timers = {name: partial(timing.milliseconds, call, 0.02, 0.05) for name, call in calls.items()}
    return {name: 1e3 * found.ms for name, found in timing.race(timers, 9).items()}


def check() -> None:
    """What a replayed rank receives is noise, so results are checked on a world of one."""
    from ring_flash_attn import Layout, attention

    def gradients(x: list[torch.Tensor]) -> Any:
        qkv = [leaf.requires_grad_() for leaf in x[:3]]
        return torch.autograd.grad(attention(*qkv, layout, causal=True), qkv, x[3])

    layout = Layout.zigzag([0, 700, 1024], 1)
    checks.causal_shard("attention", gradients, layout, 0, (32, 8, SIZE), torch.device("cuda"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", type=Path, help=f"a folder with {PEER} in it")
    parser.add_argument("--ranks", type=int, nargs="+", choices=range(WORLD), default=range(WORLD))
    parser.add_argument("--rounds", type=int, default=3)
    Links.add_arguments(parser)
    args = timing.parse_for_gpu(parser)
    if args.peer:
        peers.check_folder(args.peer)

    check()
    host, ours = host_microseconds(), Place(0, WORLD, Links(args.link, args.through_nccl))
    print(note := f"One rank of {WORLD}, replayed, with links of {args.link:g} GB/s.")
    print(timing.describe_machine())
    print(f"A small SDPA call takes {host['sdpa']:.1f} us of the host.")
    calls = host["ours"] / host["sdpa"]
    print(f"A cached forward on one rank takes {host['ours']:.1f} us, or {calls:.2f} such calls.\n")
    print("| work | ms a layer | TFLOP/s | of the first row | host's ms | in SDPA calls |", end="")
    print(f" MiB | {PEER}, ms |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    results: dict[str, dict[str, float]] = {}
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        process.submit(timing.machine)  # It starts during the first row, which the GPU bounds.
        peer_ms: dict[Row, float] = {}  # It has no balanced layout, and so keeps its zigzag.
        for name, row in ROWS.items():
            found = results[name] = measure(row, ours, list(args.ranks), args.rounds)
            first, theirs = next(iter(results.values()))["tflops"], row._replace(balanced=False)
            if args.peer and theirs not in peer_ms:
                # One rank, since zigzag gives all of its ranks the same work.
                given = theirs, ours._replace(peer=args.peer), [WORLD // 2], args.rounds
                peer_ms[theirs] = process.submit(measure, *given).result()["ms"]
            found |= {"peer_ms": peer_ms[theirs]} if args.peer else {}
            cells = f"{found['ms']:.2f}", f"{found['tflops']:.0f}", f"{found['tflops'] / first:.1%}"
            cells += f"{found['host_ms']:.2f}", f"{1e3 * found['host_ms'] / host['sdpa']:.0f}"
            cells += f"{found['mib']:.0f}", f"{peer_ms[theirs]:.2f}" if args.peer else ""
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    timing.save(args.json, results, note=note, host_microseconds=host)
    values = {"ours": {name: x["ms"] for name, x in results.items()}}
    values |= {PEER: {name: x["peer_ms"] for name, x in results.items()}} if args.peer else {}
    plots.draw(args.plot, [plots.Panel("A layer, forward plus backward", "ms", values)], note)


if __name__ == "__main__":
    main()
