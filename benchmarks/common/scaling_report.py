"""The table and the plot of `scaling.py`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]

# A row's key, its title and its format.
_COLUMNS = (
    ("world_size", "ranks", "d"),
    ("tokens", "tokens", ",d"),
    ("ms", "ms", ",.2f"),
    ("modelled_ms", "modelled", ",.2f"),
    ("spread", "spread", ".1%"),
    ("tokens_per_second", "tokens/s", ",.0f"),
    ("tflops_per_gpu", "TFLOP/s/GPU", ".3g"),
    ("efficiency", "efficiency", ".1%"),
    ("exposed_ms", "exposed ms", ",.2f"),
    ("peak_mib", "peak MiB", ",.0f"),
)


def heading(scaling: str, passes: str) -> str:
    return _line(f"{scaling}, {passes}", [title for _, title, _ in _COLUMNS])


def line(row: Row) -> str:
    cells = ["-" if row[key] is None else format(row[key], form) for key, _, form in _COLUMNS]
    return _line(row["name"], cells)


def _line(name: str, cells: Sequence[str]) -> str:
    return f"{name:<32}" + "".join(f"{cell:>12}" for cell in cells)


def plot(path: Path, rows: Sequence[Row], caption: str) -> None:
    """A column for each table: the rate above, and the efficiency below."""
    from matplotlib.figure import Figure

    tables = list(dict.fromkeys((row["scaling"], row["passes"]) for row in rows))
    names = list(dict.fromkeys(row["name"] for row in rows))
    worlds = sorted({row["world_size"] for row in rows})
    figure = Figure(figsize=(6 + 3 * len(tables), 7), layout="constrained")
    grid = figure.subplots(2, len(tables), sharex=True, sharey="row", squeeze=False)
    lines = {}
    for table, column in zip(tables, grid.T, strict=True):
        found = [row for row in rows if (row["scaling"], row["passes"]) == table]
        alone = {row["library"]: row for row in found if row["world_size"] == 1}
        for number, name in enumerate(names):
            points = [row for row in found if row["name"] == name]
            if points[0]["world_size"] > 1:
                points.insert(0, alone[points[0]["library"]])
            style = {"color": f"C{number % 10}", "marker": "os^"[number // 10], "ms": 4}
            for axes, key in zip(column, ("tflops_per_gpu", "efficiency"), strict=True):
                x, y = ([row[k] for row in points] for k in ("world_size", key))
                (lines[name],) = axes.plot(x, y, **style)
                axes.grid(True, alpha=0.3)
        column[0].set_title(", ".join(table))
        column[1].set_xscale("log", base=2)
        column[1].set_xticks(worlds, map(str, worlds))
        column[1].set_xlabel("ranks")
    for axes, label in zip(grid[:, 0], ("TFLOP/s per GPU", "efficiency"), strict=True):
        axes.set_ylabel(label)
        axes.set_ylim(bottom=0)
    figure.suptitle(caption, fontsize="medium")
    figure.legend(lines.values(), lines, loc="outside right center")
    figure.savefig(path)
