"""The picture of `plan --plot`: who computes which pairs, and when."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from ..planning.boundaries import Array
from ..planning.runs import Ranges
from .plan import Option
from .words import blaming

_PIXELS = 512
_LANES = 32  # A larger world shows evenly spaced ranks.
_COLOURS = {"forward kernel": "#9ecae1", "backward kernel": "#2171b5", "transfer": "#e6550d"}
_whole_numbers = functools.partial(MaxNLocator, 8, integer=True, min_n_ticks=1)


def draw(options: Sequence[Option], path: Path) -> None:
    world = options[0].spec.layout.world_size
    figure = Figure(figsize=(10, 0.4 + 2.7 * len(options)), layout="constrained")
    axes = figure.subplots(len(options), 2, width_ratios=[1, 2.4], squeeze=False)
    colours = ScalarMappable(Normalize(-0.5, world - 0.5), colormaps["turbo"].resampled(world))
    for option, (matrix, timeline) in zip(options, axes, strict=True):
        _matrix(matrix, option, colours)
        figure.colorbar(colours, ax=matrix, label="rank", ticks=_whole_numbers())
        _timeline(timeline, option)
        timeline.set_xlim(0, 1.01e3 * max(other.cost.seconds for other in options))
    legend = [Patch(color=colour, label=label) for label, colour in _COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower right", ncols=3, frameon=False)
    with blaming(f"--plot {path} cannot be written", "name another file", OSError):
        figure.savefig(path, dpi=100)


def _matrix(axes: Axes, option: Option, colours: ScalarMappable) -> None:
    """Each row of pixels shows one query, drawn at random so that stripes do not alias."""
    layout = option.spec.layout
    rows, edges = (_pixels(x.num_tokens) for x in (layout, option.spec.key_layout))
    query = np.random.default_rng(0).integers(rows[:-1], rows[1:])
    hidden = np.ones((len(query), len(edges) - 1), bool)
    for layer in option.spec.layers:
        first, stop = (x[:, None] for x in layer.spans(query.astype(np.int32)))
        hidden &= np.maximum(edges[:-1], first) >= np.minimum(edges[1:], stop)
    rank = layout._cut.within(Ranges(query, query + 1, query)).tag[:, None]

    teamed = option.route.strategy == "ulysses"
    if teamed:  # Every member of a team computes the team's rows, for its own heads.
        rank = rank - rank % option.route.team + np.arange(len(edges) - 1) // 8 % option.route.team
    image = np.ma.array(np.broadcast_to(rank, hidden.shape), mask=hidden)
    extent = 0, edges[-1], layout.num_tokens, 0
    drawn = axes.imshow(image, colours.cmap, interpolation="nearest", extent=extent, aspect="auto")
    drawn.set_norm(colours.norm)
    axes.set_box_aspect(1)
    axes.set(title=option.name + ", shared by heads" * teamed, xlabel="key", ylabel="query")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(EngFormatter(sep=""))


def _pixels(tokens: int) -> Array:
    pixels = min(_PIXELS, tokens)
    return np.arange(pixels + 1) * tokens // pixels


def _timeline(axes: Axes, option: Option) -> None:
    cost, world = option.cost, option.spec.layout.world_size
    shown = range(0, world, -(-world // _LANES))
    bars: dict[str, list[list[tuple[float, float]]]] = {label: [] for label in _COLOURS}
    for kind, starts, stops in cost.timeline:
        label = kind + " kernel" * (kind in ("forward", "backward"))
        for rank in shown if label in bars else ():
            start, stop = starts[rank] * 1e3, stops[rank] * 1e3
            offsets = (0.17, 0.38) if kind == "transfer" else (-0.42, 0.12)
            top, bottom = (rank + offset * shown.step for offset in offsets)
            bars[label].append([(start, top), (stop, top), (stop, bottom), (start, bottom)])

    gap = 0.4 if len(cost.timeline) < 128 else 0
    for label, colour in _COLOURS.items():
        axes.add_collection(PolyCollection(bars[label], fc=colour, ec="white", lw=gap))
    axes.set(
        title=f"{option.name}, {option.route.strategy}: {cost.seconds * 1e3:,.1f} ms, modelled",
        xlabel="modelled ms",
        ylabel="rank",
        ylim=(shown[-1] + shown.step / 2, -shown.step / 2),
    )
    axes.yaxis.set_major_locator(_whole_numbers())
