"""Names, phrases and limits that the commands share."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


def several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def mask(causal: bool, window: Sequence[int], named: object, keys: Sequence[int] | None) -> str:
    if named:
        return f"mask {named}"
    bounds = "" if tuple(window) == (-1, -1) else f", window {tuple(window)}"
    bounds += f", over {several(keys[-1], 'key')}" if keys else ""
    return ("causal" if causal else "not causal") + bounds


def check_memory(needed: int, what: str, remedy: str, card: torch.device | None = None) -> None:
    """Refuses beforehand, since Linux grants what it has not got, and later kills the process."""
    memory = torch.cuda.get_device_properties(card).total_memory if card else _host_memory()
    if needed > memory:
        raise ValueError(
            f"{what} would take about {needed >> 30:,} GiB, but "
            f"{'the GPU' if card else 'this machine'} has {memory >> 30:,}; {remedy}"
        )


def _host_memory() -> int:
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError):  # Windows.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):  # A container may have less.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
