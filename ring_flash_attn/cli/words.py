"""Phrases and errors that the commands share."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch


def several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def mask(causal: bool, window: Sequence[int], named: object, keys: Sequence[int] | None) -> str:
    if named:
        return f"mask {named}"
    bounds = "" if tuple(window) == (-1, -1) else f", window {tuple(window)}"
    bounds += f", over {several(keys[-1], 'key')}" if keys else ""
    return ("causal" if causal else "not causal") + bounds


@contextlib.contextmanager
def blaming(what: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns these `kinds` of exception into bad input, which is reported without a traceback."""
    try:
        yield
    except kinds as error:
        cause = f" ({type(error).__name__}: {error})" if str(error) else ""
        raise ValueError(f"{what}{cause}; {remedy}") from error


def check_memory(needed: int, what: str, remedy: str, device: torch.device | None = None) -> None:
    """Refuses beforehand, since Linux grants what it has not got, and later kills the process."""
    card = device and device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if card else _host_memory()
    if needed > memory:
        raise ValueError(
            f"{what} would take about {needed >> 30:,} GiB, but "
            f"{'the GPU' if card else 'this machine'} has {memory >> 30:,}; {remedy}"
        )


def _host_memory() -> int:
    memory = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # A container may have less.
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory
