"""`python -m ring_flash_attn plan`: what each layout and strategy would cost on a workload."""

import argparse
import functools
import json
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..planning import routes
from ..planning.boundaries import Array
from ..planning.cluster import Cluster, Rates
from ..planning.layout import Layout
from ..planning.limits import MAX_RANKS
from ..planning.mask import Window
from ..planning.simulate import Cost, Simulator
from ..planning.spec import STRATEGIES, Route, Shape, Spec
from ..planning.traffic import Survey
from . import flags, lengths, words
from .flags import LAYOUTS, Pattern
from .words import several

_HEADS = 32
_NEAR = 1.03  # The model cannot tell times this close apart.
_MIB = 2**20
_SMALLER = "pass fewer tokens or documents, or another --layout"


class Option(NamedTuple):
    name: str
    spec: Spec
    route: Route
    automatic: bool  # Whether "auto" takes this route on this layout.
    pairs: Array  # The query-key pairs that each rank computes. Half the heads is half a pair.
    sent: Array
    memory: Array
    cost: Cost


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the workload").add_argument
    meaning = "of each document: 4096, 64k, or 8x1024 for 8"
    add("lengths", nargs="*", action=flags.Lengths, metavar="LENGTH", help=meaning)
    add("--file", type=Path, help="read the lengths from a list, a column or a table")
    flags.add_pattern(add)
    flags.add_shape(add, _HEADS)

    add, rates = parser.add_argument_group("the cluster").add_argument, Rates.stated()
    ranks = flags.number(f"a whole number from 1 to the limit of {MAX_RANKS}", most=MAX_RANKS)
    rate = flags.number("a number from 1e-9 up, without a unit", least=1e-9, kind=float)
    add("--world-size", type=ranks, default=8, metavar="N", help="default: 8")
    add("--ranks-per-host", type=flags.count, default=8, metavar="N", help="default: 8")
    for flag, default, meaning in (
        ("--tflops", rates.tflops, "TFLOP/s of the kernels"),
        ("--link", rates.link, "GB/s each way, for a GPU inside its machine"),
        ("--network", rates.network, "GB/s each way, for a GPU between machines"),
    ):
        add(flag, type=rate, default=default, metavar="X", help=f"{meaning}; default: {default:g}")
    meaning = "GB/s to any one peer, once there are several machines; default: as NCCL allows"
    add("--peer", type=rate, default=rates.peer, metavar="X", help=meaning)

    add = parser.add_argument_group("the report").add_argument
    usual = [name for name in LAYOUTS if name != "per-document"]
    add("--layout", nargs="+", choices=LAYOUTS, default=usual, help="default: all but per-document")
    named = [name for name in STRATEGIES if name != "auto"]
    add("--strategy", nargs="+", choices=named, default=named, help="compare only these")
    add("--json", action="store_true", help="print JSON, with every rank's figures")
    add("--plot", type=Path, metavar="FILE", help="draw each layout at its best: PNG, SVG or PDF")


def main(args: argparse.Namespace) -> int:
    if bool(args.lengths) == bool(args.file):
        raise ValueError("pass either --file, or lengths before any flag, as in `plan 64k --json`")
    documents = args.lengths or lengths.read(args.file)
    shape, seen = flags.shape(args, _HEADS), flags.pattern(args, [0, *accumulate(documents)])
    if path := args.plot:
        if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
            raise ValueError(f"--plot is {path}; name a .png, .svg or .pdf in a folder that exists")
        with words.blaming("--plot needs matplotlib", "pip install matplotlib", ImportError):
            from .plan_plot import draw

    tokens = max(sum(documents), seen.key_boundaries[-1] if seen.key_boundaries else 0)
    if tokens * shape.batch * shape.heads * shape.head_dim * args.world_size > 2**57:
        raise ValueError(
            f"{tokens:,} tokens with --batch {shape.batch} and --heads {shape.heads} make "
            "more bytes than 64 bits can count; pass a smaller workload"
        )
    with words.blaming(f"planning {tokens:,} tokens ran out of memory", _SMALLER, MemoryError):
        options = _options(args, seen, shape)
    best = recommend(options)
    if args.json:
        records = [_record(option) for option in options]
        summary = {"tokens": sum(documents), "documents": len(documents), "options": records}
        print(json.dumps({**summary, "recommended": [best.name, best.route.strategy]}))
    else:
        print(_heading(args, documents, shape, seen), _table(options), _advice(best), sep="\n\n")
    if args.plot:
        names = dict.fromkeys(args.layout)
        draw([recommend([x for x in options if x.name == name]) for name in names], args.plot)
    return 0


def recommend(options: list[Option]) -> Option:
    """Among the fastest, one that "auto" takes, and then the one that sends least."""
    limit = _NEAR * min(option.cost.seconds for option in options)
    fastest = [option for option in options if option.cost.seconds <= limit]
    least = _NEAR * min(option.sent.sum() for option in fastest)
    return min(fastest, key=lambda option: (not option.automatic, option.sent.sum() > least))


def _options(args: argparse.Namespace, seen: Pattern, shape: Shape) -> list[Option]:
    hosts = tuple(rank // args.ranks_per_host for rank in range(args.world_size))
    cluster = Cluster(hosts, Rates(args.tflops, args.link, args.network, args.peer))
    mask, team = seen.mask or Window.of(seen.causal, seen.window), cluster.team(shape.kv_heads)
    specs, options = {}, []
    for name in dict.fromkeys(args.layout):  # Refuse what is too large before any slow survey.
        layout, kv_layout = seen.layouts(name, args.world_size)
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
    """Roughly the bytes that a `Survey` needs, to list one team's tokens and eight teams' runs."""
    world, runs = layout.world_size, int(layout._cut.runs.sum())
    own = max(28 * layout.num_tokens * team, 60 * runs * min(8 * team, world)) // world
    # A rank also sees other ranks' runs, in as many documents as it has a part of.
    spread = (len(layout._boundaries) - 1) * world
    return max(own, 100 * min(8, world) * min(runs, 2 * spread, runs * runs // spread))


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


def _heading(args: argparse.Namespace, documents: list[int], shape: Shape, seen: Pattern) -> str:
    mask = words.mask(seen.causal, seen.window, seen.named, seen.key_boundaries)
    machines = -(-args.world_size // args.ranks_per_host)
    network = f", {args.network:g} GB/s between machines" if machines > 1 else ""
    return (
        f"{sum(documents):,} tokens in {several(len(documents), 'document')} "
        f"(longest {max(documents):,}), {mask}; batch {shape.batch}, "
        f"{shape.heads}/{shape.kv_heads} heads of {shape.head_dim}, {args.dtype or 'bf16'}.\n"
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
            extent(option.pairs / (option.pairs.mean() or 1), 2),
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
    layout = best.name.replace("per-document", "contiguous(..., per_document=True)")
    return f'Recommended: Layout.{layout} with strategy="{best.route.strategy}"{also}.'
