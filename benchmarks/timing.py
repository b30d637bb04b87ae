"""A timing loop that stays fair on a GPU that runs at its power limit.

A kernel is faster for its first tens of milliseconds, until the card lowers its clock, and it
inherits the clock that the kernel before it left. So every contestant settles before it is timed,
and the order changes from round to round.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

Step = Callable[[], object]


class Timing(NamedTuple):
    ms: float  # The median over the rounds.
    spread: float  # (slowest round - fastest round) / median


def milliseconds(step: Step, settle: float = 0.15, timed: float = 0.3) -> float:
    """Wall time per step, host time included, after `settle` seconds of the same work."""

    def run(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    estimate = run(1)
    estimate = run(max(1, round(settle / estimate)))
    return 1e3 * run(max(2, round(timed / estimate)))


def race(timers: Mapping[str, Callable[[], float]], rounds: int = 5) -> dict[str, Timing]:
    """Each timer returns one sample, in milliseconds."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for number in range(rounds):
        progress(f"round {number + 1} of {rounds}")
        for name in random.sample(list(timers), len(timers)):
            samples[name].append(timers[name]())
    progress("")
    medians = {name: statistics.median(ms) for name, ms in samples.items()}
    return {n: Timing(medians[n], (max(ms) - min(ms)) / medians[n]) for n, ms in samples.items()}


def extra_mebibytes(step: Step) -> float:
    """The peak of what a step allocates, its results included."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def machine() -> dict[str, str]:
    """What a figure was measured on."""
    found = {"device": "CPU", "torch": str(torch.__version__)}
    if torch.cuda.is_available():
        found["device"] = torch.cuda.get_device_name()
        found["triton"] = metadata.version("triton")
        found["cuDNN"] = str(torch.backends.cudnn.version())
    return found


def save(path: Path | None, results: Any) -> None:
    if path:
        path.write_text(json.dumps({"machine": machine(), "results": results}, indent=1) + "\n")
