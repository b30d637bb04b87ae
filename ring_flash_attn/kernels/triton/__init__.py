"""The `triton` back end: every feature, on NVIDIA GPUs from sm_80 on. Always deterministic."""

import torch
import triton
from torch import Tensor

from ..interface import Scoring
from ..launch import card, readable
from .backward import backward, delta
from .forward import forward
from .tiles import LEAST_SHARED_MEMORY

__all__ = ["backward", "delta", "forward", "readable", "refusal"]


def refusal(q: Tensor, v: Tensor, scoring: Scoring, deterministic: bool) -> str | None:
    interpreted = triton.knobs.runtime.interpret
    if not q.is_cuda and not interpreted:
        return f"needs a GPU, and q is on {q.device}"
    if not interpreted and card(q.device).shared_memory < LEAST_SHARED_MEMORY:
        return "needs an NVIDIA GPU from sm_80 on, with 99 KiB of shared memory"
    if q.dtype == torch.float64:
        return "has no float64"
    if q.dtype == torch.bfloat16 and interpreted:
        return "has no bfloat16 in Triton's interpreter"
    return None
