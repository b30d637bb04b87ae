"""Modelled efficiency from 8 to 1,024 GPUs. It measures nothing, and needs no GPU.

    python benchmarks/modelled.py

docs/scaling.md lists the assumptions.
"""

import argparse
from collections.abc import Callable
from itertools import accumulate

from ring_flash_attn import Layout
from ring_flash_attn.planning.costs import Model
from ring_flash_attn.planning.needs import Demand
from ring_flash_attn.planning.spans import Window
from ring_flash_attn.planning.strategies import Rates, Shape, choose
from workloads import HEADS, KV_HEADS, SIZE, TOKENS, lognormal_pack

SHAPE, CAUSAL, RATES = Shape(HEADS, KV_HEADS, SIZE, SIZE), Window.of(True), Rates()
WORKLOADS: dict[str, Callable[[int], Layout]] = {
    "Weak: one document, 8,192 tokens a GPU, zigzag": lambda n: Layout.zigzag(TOKENS * n, n),
    "Strong: one document of 1,048,576 tokens, zigzag": lambda n: Layout.zigzag(2**20, n),
    "Weak: log-normal documents, 8,192 tokens a GPU, balanced": lambda n: Layout.balanced(
        [0, *accumulate(lognormal_pack(TOKENS * n))], n
    ),
}
# How many GPUs share an NVLink domain, and the strategy.
COLUMNS = {
    "all NVLink, ring": (None, "ring"),
    "all NVLink, auto": (None, "auto"),
    "400 Gb/s, ring": (8, "ring"),
    "400 Gb/s, auto": (8, "auto"),
}


def efficiency(layout: Layout, per_host: int | None, strategy: str) -> str:
    """The share of a step that the visible pairs would take at the kernels' full rate."""
    hosts = [rank // per_host if per_host else 0 for rank in range(layout.world_size)]
    route = choose(strategy, layout, CAUSAL, SHAPE, lambda: hosts)
    cost = Model(Demand.of(layout, CAUSAL), SHAPE, hosts, RATES).cost(route)
    share = cost.pairs.mean() * sum(SHAPE.flops()) / RATES.kernel / cost.seconds
    return f"{share:.1%}" + (f" ({route.strategy})" if strategy == "auto" else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 16, 64, 256, 1024])
    args = parser.parse_args()
    print(
        f"A model, not a measurement: {RATES.kernel / 1e12:g} TFLOP/s, NVLink of "
        f"{RATES.link / 1e9:g} GB/s, {RATES.network * 8 / 1e9:g} Gb/s between machines of 8."
    )
    for title, make in WORKLOADS.items():
        print(f"\n{title}\n\n| GPUs | {' | '.join(COLUMNS)} |\n|{'--:|' * (1 + len(COLUMNS))}")
        for gpus in args.gpus:
            layout = make(gpus)
            cells = (efficiency(layout, *column) for column in COLUMNS.values())
            print(f"| {gpus:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
