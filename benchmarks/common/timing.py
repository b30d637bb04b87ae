"""A timing loop that stays fair on a GPU that runs at its power limit.

A kernel is faster for its first tens of milliseconds, until the card lowers its clock, and it
inherits the clock that the kernel before it left. So every contestant settles before it is timed,
and the order changes from round to round.
"""

import argparse
import importlib.util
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
import torch.distributed as dist

Step = Callable[[], object]


class Timing(NamedTuple):
    ms: float  # The median over the rounds.
    spread: float  # (slowest round - fastest round) / median


def milliseconds(
    step: Step, settle: float = 0.15, timed: float = 0.3, group: dist.ProcessGroup | None = None
) -> float:
    """Wall time per step, host time included, after `settle` seconds of the same work.

    With a `group`, it is the slowest rank's. The counts follow from that shared figure, so every
    rank runs the same number of steps.
    """

    def run(count: int) -> float:
        synchronize()
        largest(0, group)  # The ranks start together.
        start = time.perf_counter()
        for _ in range(count):
            step()
        synchronize()
        return largest(time.perf_counter() - start, group) / count

    estimate = run(1)
    if estimate < settle:
        estimate = run(round(settle / estimate))
    return 1e3 * run(max(2, round(timed / estimate)))


def largest(value: float, group: dist.ProcessGroup | None) -> float:
    """Over the ranks of `group`, which it waits for. None stands for this rank alone."""
    if group is None:
        return value
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    values = torch.tensor([value], dtype=torch.float64, device=device)
    dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return values.item()


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def race(timers: Mapping[str, Callable[[], float]], rounds: int = 5) -> dict[str, Timing]:
    """Each timer returns one sample, in milliseconds. All ranks shuffle them alike."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for number in range(rounds):
        progress(f"round {number + 1} of {rounds}")
        for name in random.Random(number).sample(list(timers), len(timers)):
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


def trace(path: Path, step: Step) -> None:
    """Writes a profile of three steps, for Perfetto."""
    with torch.profiler.profile() as profile:
        for _ in range(3):
            step()
        synchronize()
    profile.export_chrome_trace(str(path))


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


def add_outputs(parser: argparse.ArgumentParser) -> None:
    """`--json` and `--plot`, checked at once and not after the measuring."""

    def writable(text: str) -> Path:
        try:
            Path(text).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise argparse.ArgumentTypeError(f"cannot make the folder of {text}") from error
        return Path(text)

    def picture(text: str) -> Path:
        if Path(text).suffix not in (".png", ".svg", ".pdf"):
            raise argparse.ArgumentTypeError(f"got {text}; name a .png, .svg or .pdf file")
        if not importlib.util.find_spec("matplotlib"):
            raise argparse.ArgumentTypeError("needs matplotlib; run `pip install matplotlib`")
        return writable(text)

    parser.add_argument("--json", type=writable, metavar="FILE", help="save the figures")
    parser.add_argument("--plot", type=picture, metavar="FILE", help="a .png, .svg or .pdf")


def parse_for_gpu(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The arguments, with the outputs among them, of a benchmark that needs a GPU."""
    add_outputs(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    return args


def describe_machine() -> str:
    return "; ".join(f"{name} {x}" for name, x in machine().items())


def save(path: Path | None, results: Any, **more: Any) -> None:
    if path:
        content = {"machine": machine(), **more, "results": results}
        path.write_text(json.dumps(content, indent=1) + "\n")
