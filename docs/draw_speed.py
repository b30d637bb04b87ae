"""Draws speed.png from the README's table: `python docs/draw_speed.py`."""

from pathlib import Path

DOCS = Path(__file__).parent
COLORS = "#2171b5", "#9aa5b1"


def table() -> list[list[str]]:
    """The heading, then each workload's name and times. The second library is the baseline."""
    section = (DOCS.parent / "README.md").read_text("utf-8").split("## Speed")[1].split("\n## ")[0]
    lines = (line for line in section.splitlines() if line.startswith("| "))
    return [[cell.strip(" *").replace("`", "") for cell in x.split("|")[1:-1]] for x in lines]


def draw() -> None:
    from matplotlib.figure import Figure

    heading, *rows = table()
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.add_subplot()
    for column, color in enumerate(COLORS, 1):
        speeds = {y: float(x[2]) / float(x[column]) for y, x in enumerate(rows)}
        places = [y + 0.38 * (column - 1.5) for y in speeds]
        bars = axes.barh(places, list(speeds.values()), 0.38, color=color, label=heading[column])
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize="small")
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set_xlabel("Forward plus backward speed. One rank of eight, replayed on one H200.")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    figure.savefig(DOCS / "speed.png")


if __name__ == "__main__":
    draw()
