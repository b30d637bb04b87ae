"""The merge of two partial results by their log-sum-exp, in PyTorch."""

import torch
from torch import Tensor

from .interface import wide


def merge_rows(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Each `lse` has its `out`'s shape with a last dimension of 1. The result has the wide type.

    Rows that are empty on both sides give 0 and -inf, and no NaN in any gradient.
    """
    dtype = wide(torch.promote_types(out_a.dtype, out_b.dtype))
    lse_a, lse_b = lse_a.to(dtype), lse_b.to(dtype)
    top = torch.maximum(lse_a, lse_b).detach()  # The result does not depend on it.
    empty = top == -torch.inf
    top = top.masked_fill(empty, 0.0)
    weight_a, weight_b = (lse_a - top).exp(), (lse_b - top).exp()
    total = (weight_a + weight_b).masked_fill(empty, 1.0)
    out = out_a * (weight_a / total) + out_b * (weight_b / total)
    return out, (top + total.log()).masked_fill(empty, -torch.inf)
