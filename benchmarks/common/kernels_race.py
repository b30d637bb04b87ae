"""Checks, times and reports the tables of `kernels.py`."""

import argparse
import contextlib
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import accumulate
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

from . import checks, plots, timing
from .kernels_contestants import Entry, enter, inputs, own_backend, setting, takes_part
from .kernels_tables import CUDNN, EVERYONE, OURS, SDPA, TABLES, TRITON, VENDOR, Row, Table

Cells = dict[str, dict[str, Any]]  # A row's figures, by contestant.


@cache
def references(row: Row) -> tuple[checks.Results, checks.Results]:
    """In fp64 and in the row's own type, for the last K/V head of the last batch row."""
    heads = row.heads // row.kv_heads if row.backward else 1
    tensors = list(map(last_heads, inputs(row), (heads, 1, 1, heads)))[: 3 + row.backward]
    return checks.references(tensors, cu_seqlens=[0, *accumulate(row.lengths)], causal=row.causal)


def last_heads(x: Tensor, count: int) -> Tensor:
    return x[-1:, :, -count:]


def check(name: str, row: Row, entry: Entry) -> None:
    exact, plain = references(row)
    found = {key: last_heads(x, exact[key].shape[2]) for key, x in entry.results().items()}
    checks.require(f"{name} on {row.name}", found, exact, plain)


def measure(table: Table, row: Row, names: Sequence[str], rounds: int, seconds: float) -> Cells:
    """The target's contestants race for `rounds`. The others are timed once."""
    tensors, cells = inputs(row), {}

    def sample(name: str, entry: Entry, seconds: float) -> float:
        with setting(name):
            return timing.milliseconds(entry.step, seconds, seconds)

    def ready(name: str) -> Entry:
        # Token-major is the peers' own layout. Those that come close may have the other instead.
        with setting(name):
            entry = enter(name, row, tensors)
            if name in (table.rival, table.beats, CUDNN):
                both = entry, enter(name, row, tensors, head_major=True)
                for warm in both:
                    warm.step()
                entry = min(both, key=lambda x: sample(name, x, seconds / 4))
            check(name, row, entry)
            cells[name] = {"mib": timing.extra_mebibytes(entry.step)}
        return entry

    timers = {}
    for name in (name for name in names if takes_part(name, row)):
        timing.progress(f"{table.title}: {row.name}, {name}")
        try:
            entry = ready(name)
        except (RuntimeError, ArithmeticError) as error:
            if name == OURS or (name in (TRITON, VENDOR) and isinstance(error, ArithmeticError)):
                raise
            print(f"{name} is left out of {row.name}: {str(error).splitlines()[0]}")
            continue
        if name in (OURS, table.rival):
            timers[name] = partial(sample, name, entry, seconds)
        else:
            cells[name]["ms"] = sample(name, entry, seconds / 2)
        del entry
    for name, found in timing.race(timers, rounds).items():
        cells[name] |= found._asdict()
    return {name: cell | {"tflops": row.flop / cell["ms"] / 1e9} for name, cell in cells.items()}


def speeds(rows: dict[str, Cells], name: str, rival: str) -> list[float]:
    """The rival's time over this contestant's, in every row or else in none."""
    if not all(name in cells and rival in cells for cells in rows.values()):
        return []
    return [cells[rival]["ms"] / cells[name]["ms"] for cells in rows.values()]


def report(table: Table, rows: dict[str, Cells]) -> str:
    """A Markdown table, and how it compares with its target."""
    names = [name for name in table.contestants if any(name in cells for cells in rows.values())]
    lines = [["shape", *names], ["---", *["--:"] * len(names)]]
    for shape, cells in rows.items():
        figures = "{ms:.3f} / {tflops:.0f} / {mib:.0f}"
        lines.append([shape, *(figures.format(**cells[n]) if n in cells else "" for n in names)])
    ratios = {name: speeds(rows, name, table.rival) for name in names}
    means = {name: geometric_mean(x) for name, x in ratios.items() if x}
    lines.append(["speed", *(f"{means[n]:.2f}x" if n in means else "" for n in names)])

    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = [f"\n{table.title}: ms / TFLOP/s / MiB\n"]
    text += ["| " + " | ".join(map(str.rjust, line, widths)) + " |" for line in lines]
    if OURS in means:
        each = ", ".join(f"{x:.2f}" for x in ratios[OURS])
        text.append(f"\nOurs over {table.rival}, by row: {each}")
        text.append(f"Geometric mean {means[OURS]:.3f}x")
        if table.target:
            slowest = max(cells[OURS]["ms"] for cells in rows.values())
            met = means[OURS] >= table.target or slowest < table.enough_ms
            text[-1] += f", target {table.target:.2f}x"
            text[-1] += f" or under {table.enough_ms} ms" * bool(table.enough_ms)
            text[-1] += ": met" if met else ": missed"
    else:
        text.append(f"\nThe target needs both ours and {table.rival} in every row.")
    if table.beats and (found := speeds(rows, OURS, table.beats)):
        verdict = "met" if min(found) > 1 else "missed"
        text.append(f"Worst row {min(found):.2f}x {table.beats}, target above 1x: {verdict}")
    return "\n".join(text)


def panel(table: Table, rows: dict[str, Cells]) -> plots.Panel:
    figure, unit = ("ms", "ms") if table.rival == SDPA else ("tflops", "TFLOP/s")
    values = {
        name: {shape: cells[name][figure] for shape, cells in rows.items() if name in cells}
        for name in table.contestants
    }
    return plots.Panel(table.title, unit, {name: x for name, x in values.items() if x})


def run_once(name: str, row: Row) -> None:
    """Any error is left for `measure` to report."""
    with contextlib.suppress(RuntimeError), setting(name):
        for head_major in (False, True) if name == CUDNN else (False,):
            enter(name, row, inputs(row), head_major).step()


def compile_all(work: list[tuple[str, Row]], jobs: int) -> None:
    """Other processes fill Triton's cache on disk, while this one prepares the rest."""
    variants = {
        (name, row.dtype, row.size, row.backward, len(row.lengths)): (name, row)
        for name, row in work
        if name in (OURS, TRITON)
    }
    timing.progress(f"compiling in {jobs} processes")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for variant in sorted(variants.values(), key=lambda x: not x[1].backward):
            pool.submit(run_once, *variant)
        for name, row in work:
            references(row)
            if name in (CUDNN, VENDOR):
                run_once(name, row)


def main(description: str) -> None:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    everyone = [*EVERYONE, SDPA]
    parser.add_argument("--contestants", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.04, help="to settle, and again to time")
    jobs = min(12, os.cpu_count() or 1)
    parser.add_argument("--jobs", type=int, default=jobs, help="compiling processes; 0 for none")
    timing.add_outputs(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    print(timing.describe_machine())

    tables = {key: TABLES[key] for key in args.tables}
    names = {k: [n for n in x.contestants if n in args.contestants] for k, x in tables.items()}
    if args.jobs:
        work = [(n, row) for key in tables for row in tables[key].rows for n in names[key]]
        compile_all([x for x in work if takes_part(*x)], args.jobs)

    results = {}
    for key, table in tables.items():
        results[key] = {
            row.name: measure(table, row, names[key], args.rounds, args.seconds)
            for row in table.rows
        }
        print(report(table, results[key]), flush=True)
        ours = {key: own_backend(tables[key].rows[0]) for key in results}
        timing.save(args.json, results, ours=ours)
    plots.draw(args.plot, [panel(tables[key], rows) for key, rows in results.items()])
