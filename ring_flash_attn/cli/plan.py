"""`python -m ring_flash_attn plan`: what each layout and strategy would cost on a workload."""

import argparse
import functools
import json
import math
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..planning import routes
from ..planning.boundaries import Array
from ..planning.cluster import Cluster, Rates
from ..planning.layout import Layout
from ..planning.limits import MAX_HEAD_DIM, check_mask, check_world_size
from ..planning.mask import Mask, Window
from ..planning.simulate import Cost, Simulator
from ..planning.spec import STRATEGIES as CHOICES
from ..planning.spec import Route, Shape, Spec
from ..planning.traffic import Survey
from . import masks, plan_lengths, words
from .words import DTYPES, several

LAYOUTS = ("zigzag", "balanced", "contiguous", "striped")
STRATEGIES = CHOICES[1:]
_NEAR = 1.03  # The model cannot tell times this close apart.
_MIB = 2**20
_SMALLER = "pass fewer tokens or documents, or another --layout"


class Option(NamedTuple):
    name: str
    spec: Spec
    route: Route
    automatic: bool  # Whether "auto" takes this route on this layout.
    pairs: Array  # Visible ones, by rank. A share of the heads counts as that share of a pair.
    sent: Array
    memory: Array
    cost: Cost


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the workload").add_argument
    add("lengths", nargs="*", metavar="LENGTH", help="of each document: 4096, 64k, or 8x1024 for 8")
    add("--file", type=Path, help="read the lengths from a list, a column or a table")
    masks.add_arguments(add)
    add("--batch", type=_count, default=1, metavar="N", help="default: 1")
    add("--heads", type=_count, default=32, metavar="N", help="default: 32")
    add("--kv-heads", type=_count, metavar="N", help="default: as --heads")
    add("--head-size", type=_count, default=128, metavar="N", help="default: 128")
    add("--dtype", choices=DTYPES, default="bf16", help="default: bf16")

    add, rates = parser.add_argument_group("the cluster").add_argument, Rates.stated()
    add("--world-size", type=_count, default=8, metavar="N", help="default: 8")
    add("--ranks-per-host", type=_count, default=8, metavar="N", help="default: 8")
    for flag, default, meaning in (
        ("--tflops", rates.tflops, "TFLOP/s of the kernels"),
        ("--link", rates.link, "GB/s each way, for a GPU inside its machine"),
        ("--network", rates.network, "GB/s each way, for a GPU between machines"),
    ):
        add(flag, type=_rate, default=default, metavar="X", help=f"{meaning}; default: {default:g}")
    meaning = "GB/s to any one peer, once there are several machines; default: as NCCL allows"
    add("--peer", type=_rate, default=rates.peer, metavar="X", help=meaning)

    add = parser.add_argument_group("the report").add_argument
    add("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="compare only these")
    add("--strategy", nargs="+", choices=STRATEGIES, default=STRATEGIES, help="compare only these")
    add("--json", action="store_true", help="print JSON, with every rank's figures")
    add(
        "--plot", type=Path, metavar="FILE", help="draw each layout at its best, as PNG, SVG or PDF"
    )


def main(args: argparse.Namespace) -> int:
    if bool(args.lengths) == bool(args.file):
        raise ValueError("pass either the document lengths, as in `plan 64k`, or --file")
    lengths = plan_lengths.read(args.file) if args.file else plan_lengths.typed(args.lengths)
    check_world_size(args.world_size)
    check_mask(args.causal, args.window)
    shape, named, keys = _shape(args), masks.named(args), masks.key_boundaries(args, len(lengths))
    boundaries, tokens = [0, *accumulate(lengths)], max(sum(lengths), keys[-1] if keys else 0)
    mask = named.over(boundaries) if named else Window.of(args.causal, args.window)
    draw = _plotter(args.plot) if args.plot else None

    if tokens * shape.batch * shape.heads * shape.head_dim * args.world_size > 2**57:
        raise ValueError(
            f"{tokens:,} tokens with --batch {shape.batch} and --heads {shape.heads} make "
            "more bytes than 64 bits can count; pass a smaller workload"
        )
    try:
        options = _options(args, boundaries, keys, mask, shape)
    except MemoryError:
        raise ValueError(f"planning {tokens:,} tokens ran out of memory; {_SMALLER}") from None
    best = recommend(options)
    if args.json:
        records = [_record(option) for option in options]
        summary = {"tokens": sum(lengths), "documents": len(lengths), "options": records}
        print(json.dumps({**summary, "recommended": [best.name, best.route.strategy]}))
    else:
        heading = _heading(args, lengths, shape, words.mask(args.causal, args.window, named, keys))
        print(heading, _table(options), _advice(best), sep="\n\n")
    if draw:
        names = dict.fromkeys(option.name for option in options)
        draw([recommend([x for x in options if x.name == name]) for name in names])
    return 0


def recommend(options: list[Option]) -> Option:
    """Among the fastest, one that "auto" takes, and then the one that sends least."""
    limit = _NEAR * min(option.cost.seconds for option in options)
    fastest = [option for option in options if option.cost.seconds <= limit]
    least = _NEAR * min(option.sent.sum() for option in fastest)
    return min(fastest, key=lambda option: (not option.automatic, option.sent.sum() > least))


def _options(
    args: argparse.Namespace, boundaries: list[int], keys: list[int] | None, mask: Mask | Window,
    shape: Shape,
) -> list[Option]:  # fmt: skip
    hosts = tuple(rank // args.ranks_per_host for rank in range(args.world_size))
    cluster, options = Cluster(hosts, Rates(args.tflops, args.link, args.network, args.peer)), []
    specs, team = {}, cluster.team(shape.kv_heads)
    work: dict[str, Any] = {"causal": args.causal, "window": args.window}
    if isinstance(mask, Mask) or keys:
        work = {"mask": mask if isinstance(mask, Mask) else Mask.window(boundaries, *mask, keys)}
    for name in dict.fromkeys(args.layout):
        cut = functools.partial(getattr(Layout, name), world_size=args.world_size)
        layout = cut(boundaries, **work if name == "balanced" else {})
        kv_layout = cut(keys) if keys and keys != boundaries else None
        specs[name] = spec = Spec(layout, mask, shape, kv_layout=kv_layout)
        for side in (layout, spec.key_layout):
            what = f"planning {side.num_tokens:,} tokens on the {name} layout"
            words.check_memory(_footprint(side, team) * len(spec.layers), what, _SMALLER)
    for name, spec in specs.items():
        survey = functools.cache(functools.partial(Survey, spec, exact=True))
        auto, *found = (
            routes.choose(spec._replace(strategy=x), cluster) for x in ("auto", *args.strategy)
        )
        for route in dict.fromkeys(found):
            model = Simulator(survey(route.team), route, cluster)
            figures = model.survey.pairs, model.sent(), model.memory().astype(np.int64), model.run()
            options.append(Option(name, spec, route, route == auto, *figures))
    return options


def _footprint(layout: Layout, team: int) -> int:
    """Roughly the bytes of an exact survey, which lists one team's tokens and eight teams' runs."""
    world, runs = layout.world_size, int(layout._cut.runs.sum())
    own = max(28 * layout.num_tokens * team, 60 * runs * min(8 * team, world)) // world
    # A rank also sees other ranks' runs, in as many documents as it has a part of.
    spread = (len(layout._boundaries) - 1) * world
    return max(own, 100 * min(8, world) * min(runs, 2 * spread, runs * runs // spread))


def _shape(args: argparse.Namespace) -> Shape:
    kv_heads, size = args.kv_heads or args.heads, args.head_size
    if args.heads % kv_heads:
        raise ValueError(f"--heads is {args.heads}; pass a multiple of --kv-heads, {kv_heads}")
    if size > MAX_HEAD_DIM:
        raise ValueError(f"--head-size is {size}; pass at most the limit of {MAX_HEAD_DIM}")
    return Shape(
        args.heads, kv_heads, size, size, args.batch, DTYPES[args.dtype], DTYPES[args.dtype]
    )


def _plotter(path: Path) -> Any:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"--plot is {path}; name a .png, .svg or .pdf in a folder that exists")
    try:
        from .plan_plot import draw
    except ImportError as error:
        raise ValueError(f"--plot needs matplotlib ({error}); pip install matplotlib") from None
    return lambda options: draw(options, path)


def _record(option: Option) -> dict[str, object]:
    return {
        "layout": option.name,
        "strategy": option.route.strategy,
        "auto": option.automatic,
        "tokens": option.spec.layout._cut.counts.tolist(),
        "pairs": option.pairs.tolist(),
        "forward_bytes": option.sent[0].tolist(),
        "backward_bytes": option.sent[1].tolist(),
        "modelled_memory_bytes": option.memory.tolist(),
        "modelled_seconds": option.cost.seconds,
        "modelled_host_seconds": option.cost.host,
    }


def _heading(args: argparse.Namespace, lengths: list[int], shape: Shape, mask: str) -> str:
    machines = -(-args.world_size // args.ranks_per_host)
    network = f", {args.network:g} GB/s between machines" if machines > 1 else ""
    return (
        f"{sum(lengths):,} tokens in {several(len(lengths), 'document')} "
        f"(longest {max(lengths):,}), {mask}; batch {shape.batch}, "
        f"{shape.heads}/{shape.kv_heads} heads of {shape.head_dim}, {args.dtype}.\n"
        f"{several(args.world_size, 'rank')} on {several(machines, 'machine')}: "
        f"{args.tflops:g} TFLOP/s, {args.link:g} GB/s links{network}.\n"
        "Per rank, forward plus backward. Memory and time are modelled, not measured."
    )


def _table(options: list[Option]) -> str:
    def extent(values: Array, digits: int = 0) -> str:
        return "-".join(dict.fromkeys(f"{x:,.{digits}f}" for x in (values.min(), values.max())))

    rows = [["layout", "strategy", "tokens", "work/mean", "sent MiB", "memory MiB", "modelled ms"]]
    rows += [
        [
            option.name,
            option.route.strategy + " (auto)" * option.automatic,
            extent(option.spec.layout._cut.counts),
            extent(option.pairs / np.mean(option.pairs), 2),
            extent(option.sent.sum(0) / _MIB, 1),
            f"{option.memory.max() / _MIB:,.0f}",
            f"{option.cost.seconds * 1e3:,.2f}",
        ]
        for option in options
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if at < 2 else '>'}{width}" for at, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)) for row in rows)


def _advice(best: Option) -> str:
    also = ', which "auto" takes' if best.automatic else ""
    return f'Recommended: Layout.{best.name} with strategy="{best.route.strategy}"{also}.'


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 2**16:
        raise argparse.ArgumentTypeError(f"got {text!r}; pass a whole number from 1 to 65536")
    return int(text)


def _rate(text: str) -> float:
    try:
        if 1e-9 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"got {text!r}; pass a number from 1e-9 up, without a unit")
