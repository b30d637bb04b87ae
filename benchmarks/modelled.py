"""Modelled efficiency from 8 to 1,024 GPUs. It measures nothing, and needs no GPU.

    python benchmarks/modelled.py [--json FILE] [--plot FILE]

docs/strategies.md lists the assumptions.
"""

import argparse
from collections.abc import Callable
from itertools import accumulate

from common import plots, timing
from common.workloads import HEADS, KV_HEADS, SIZE, TOKENS, forward_flop, lognormal_pack
from ring_flash_attn import Layout
from ring_flash_attn.planning import routes
from ring_flash_attn.planning.cluster import Cluster, Rates
from ring_flash_attn.planning.mask import Window
from ring_flash_attn.planning.simulate import Simulator
from ring_flash_attn.planning.spec import Shape, Spec
from ring_flash_attn.planning.traffic import Survey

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
    world, spec = layout.world_size, Spec(layout, CAUSAL, SHAPE, strategy)
    cluster = Cluster([rank // (per_host or world) for rank in range(world)], RATES)
    route = routes.choose(spec, cluster)
    seconds = Simulator(Survey(spec, route.team, exact=True), route, cluster).run().seconds
    flop = 3.5 * forward_flop(layout.cu_seqlens.diff().tolist(), HEADS, SIZE) / world
    return 100 * flop / (RATES.tflops * 1e12) / seconds, route.strategy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 16, 64, 256, 1024])
    timing.add_outputs(parser)
    args = parser.parse_args()
    note = (
        f"A model, not a measurement: {RATES.tflops:g} TFLOP/s, NVLink of "
        f"{RATES.link:g} GB/s, {RATES.network * 8:g} Gb/s between machines of 8."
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
