"""Named ranges for PyTorch's profiler and for NVTX."""

import contextlib
from typing import Any

import torch


def profiled(*words: object) -> Any:
    # A range costs about as much host time as a launch, even when nobody is listening.
    if not torch.autograd._profiler_enabled():
        return contextlib.nullcontext()
    return torch.profiler.record_function(" ".join(map(str, ("ring_flash_attn", *words))))
