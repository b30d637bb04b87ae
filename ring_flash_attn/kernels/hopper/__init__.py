"""The `hopper` back end: Gluon kernels for sm_90, with TMA, wgmma and warp specialisation."""

import torch

from ...planning.spec import Shape
from ..interface import Scoring
from ..launch import card
from ..triton import delta, move
from .backward import backward, finishes_dq
from .forward import forward

__all__ = ["backward", "delta", "finishes_dq", "forward", "move", "refusal"]


def refusal(device: torch.device, shape: Shape, scoring: Scoring) -> str | None:
    head_dim, v_head_dim = shape.head_dim, shape.v_head_dim
    if card(device).capability != (9, 0):
        return f"needs an sm_90 GPU, and q is on {device}"
    if shape.dtype not in (torch.bfloat16, torch.float16):
        return f"has no {shape.dtype}"
    if head_dim % 8 or v_head_dim % 8:  # TMA moves whole multiples of 16 bytes.
        return f"needs head sizes that are multiples of 8, not {head_dim} and {v_head_dim}"
    if scoring.scale < 1e-30:  # The mask and the maximum are applied before the scale.
        return f"needs a positive scale, not {scoring.scale}"
    return None
