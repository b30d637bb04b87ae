"""Modelled efficiency from 8 to 1,024 GPUs. It measures nothing, and needs no GPU.

    python benchmarks/modelled.py [--json FILE] [--plot FILE]

docs/scaling.md lists the assumptions.
"""

import argparse
from collections.abc import Callable
from itertools import accumulate

from ring_flash_attn.planning.costs import Model
from ring_flash_attn.planning.needs import Demand

from common import plots, timing
from common.workloads import HEADS, KV_HEADS, SIZE, TOKENS, lognormal_pack
from ring_flash_attn import Layout
from ring_flash_attn.planning.spans import Window
from ring_flash_attn.planning.strategies import Rates, Shape, choose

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


def efficiency(layout: Layout, per_host: int | None, strategy: str) -> tuple[float, str]:
    """The percentage of a step that the visible pairs would take at the kernels' full rate, and
    the strategy taken."""
    hosts = [rank // per_host if per_host else 0 for rank in range(layout.world_size)]
    route = choose(strategy, layout, CAUSAL, SHAPE, lambda: hosts)
    cost = Model(Demand.of(layout, CAUSAL), SHAPE, hosts, RATES).cost(route)
    share = cost.pairs.mean() * sum(SHAPE.flops()) / RATES.kernel / cost.seconds
    return 100 * float(share), route.strategy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 16, 64, 256, 1024])
    timing.add_outputs(parser)
    args = parser.parse_args()
    note = (
        f"A model, not a measurement: {RATES.kernel / 1e12:g} TFLOP/s, NVLink of "
        f"{RATES.link / 1e9:g} GB/s, {RATES.network * 8 / 1e9:g} Gb/s between machines of 8."
    )
    print(note)
    results: dict[str, dict[str, dict[int, float]]] = {}
    for title, make in WORKLOADS.items():
        table = results[title] = {name: {} for name in COLUMNS}
        print(f"\n{title}\n\n| GPUs | {' | '.join(COLUMNS)} |\n|{'--:|' * (1 + len(COLUMNS))}")
        for gpus in args.gpus:
            layout, cells = make(gpus), []
            for name, (per_host, strategy) in COLUMNS.items():
                table[name][gpus], taken = efficiency(layout, per_host, strategy)
                cells.append(f"{table[name][gpus]:.1f}%" + f" ({taken})" * (strategy == "auto"))
            print(f"| {gpus:,} | {' | '.join(cells)} |", flush=True)
    timing.save(args.json, results, note=note)
    panels = [plots.Panel(title, "modelled efficiency, %", x) for title, x in results.items()]
    plots.draw(args.plot, panels, note)


if __name__ == "__main__":
    main()
