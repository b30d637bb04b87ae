"""The benchmarks' plots. Each names the card and the versions. They need matplotlib."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import timing


class Panel(NamedTuple):
    """`values[contestant][case]`, where a contestant may lack cases."""

    title: str
    unit: str
    values: Mapping[str, Mapping[Any, float]]
    x_label: str = ""  # With one, the cases are numbers, and are drawn as lines on log axes.


def draw(path: Path | None, panels: Sequence[Panel], note: str = "") -> None:
    if path is None:
        return
    from matplotlib.figure import Figure

    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(1 + 6.5 * columns, 0.6 + 3.6 * rows), layout="constrained")
    names = list(dict.fromkeys(name for panel in panels for name in panel.values))
    colors = {name: f"C{number}" for number, name in enumerate(names)}
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, title=panel.title, ylabel=panel.unit)
        (_lines if panel.x_label else _bars)(axes, panel, colors)
        if len(panel.values) > 1:
            axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        axes.grid(axis="y", alpha=0.3)
        axes.set_axisbelow(True)
    figure.supxlabel(f"{note}\n{timing.describe_machine()}".strip(), fontsize="small")
    figure.savefig(path)


def _bars(axes: Any, panel: Panel, colors: Mapping[str, str]) -> None:
    cases = list(dict.fromkeys(case for values in panel.values.values() for case in values))
    width = 0.8 / len(panel.values)
    for number, (name, values) in enumerate(panel.values.items()):
        places = [cases.index(case) - 0.4 + (number + 0.5) * width for case in values]
        axes.bar(places, list(values.values()), width, label=name, color=colors[name])
    slanted = {"rotation": 40, "ha": "right"} if len(cases) > 4 else {}
    axes.set_xticks(range(len(cases)), map(str, cases), fontsize="small", **slanted)


def _lines(axes: Any, panel: Panel, colors: Mapping[str, str]) -> None:
    for name, values in panel.values.items():
        axes.plot(list(values), list(values.values()), "o-", ms=4, label=name, color=colors[name])
    axes.set(xlabel=panel.x_label, yscale="log")
    axes.set_xscale("log", base=2)
