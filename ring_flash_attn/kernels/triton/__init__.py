"""The `triton` back end: every feature, on NVIDIA GPUs from sm_80 on. Always deterministic."""

import torch
import triton

from ...planning.spec import Shape
from ..interface import Scoring, never
from ..launch import card
from .backward import backward, delta
from .forward import forward
from .move import move
from .tiles import LEAST_SHARED_MEMORY

__all__ = ["backward", "delta", "finishes_dq", "forward", "move", "refusal"]
finishes_dq = never


def refusal(device: torch.device, shape: Shape, scoring: Scoring) -> str | None:
    interpreted = triton.knobs.runtime.interpret
    if device.type != "cuda" and not interpreted:
        return f"needs a GPU, and q is on {device}"
    if not interpreted and card(device).shared_memory < LEAST_SHARED_MEMORY:
        return "needs an NVIDIA GPU from sm_80 on, with 99 KiB of shared memory"
    if shape.dtype == torch.float64:
        return "has no float64"
    if shape.wide and shape.dtype == torch.float32:  # Its tiles outgrow the registers many times.
        return f"has head sizes of {shape.head_dim} and {shape.v_head_dim} only in 16 bits"
    if shape.dtype == torch.bfloat16 and interpreted:
        return "has no bfloat16 in Triton's interpreter"
    return None
