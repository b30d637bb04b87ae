"""The `hopper` back end: Gluon kernels for sm_90, with TMA, wgmma and warp specialisation."""

import torch
from torch import Tensor

from ..interface import Scoring
from ..launch import card, readable
from ..triton import delta
from .backward import backward
from .forward import forward

__all__ = ["backward", "delta", "forward", "readable", "refusal"]


def refusal(q: Tensor, v: Tensor, scoring: Scoring, deterministic: bool) -> str | None:
    if card(q.device).capability != (9, 0):
        return f"needs an sm_90 GPU, and q is on {q.device}"
    if q.dtype not in (torch.bfloat16, torch.float16):
        return f"has no {q.dtype}"
    if q.shape[-1] % 8 or v.shape[-1] % 8:  # TMA moves whole multiples of 16 bytes.
        return f"needs head sizes that are multiples of 8, not {q.shape[-1]} and {v.shape[-1]}"
    if scoring.scale < 1e-30:  # The mask and the maximum are applied before the scale.
        return f"needs a positive scale, not {scoring.scale}"
    if scoring.slopes is not None:
        return "has no alibi_slopes"
    if scoring.dropout_p:
        return "has no dropout"
    if deterministic:
        return "is not deterministic"
    return None
