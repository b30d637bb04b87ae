"""Names and phrases that the commands share."""

from collections.abc import Sequence

import torch

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


def several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def mask(causal: bool, window: Sequence[int]) -> str:
    bounds = "" if tuple(window) == (-1, -1) else f", window {tuple(window)}"
    return ("causal" if causal else "not causal") + bounds
