"""The merge of two partial results by their log-sum-exp, in PyTorch."""

import torch
from torch import Tensor

from ..planning.spec import accum_dtype


def merge_rows(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Each `lse` has its `out`'s shape with a last dimension of 1. The results are at least fp32.

    Rows that are empty on both sides give 0 and -inf, and no NaN in any gradient.
    """
    dtype = accum_dtype(torch.promote_types(out_a.dtype, out_b.dtype))
    weight_a, weight_b, lse = merge_weights(lse_a, lse_b, dtype)
    return out_a * weight_a + out_b * weight_b, lse


def merge_weights(lse_a: Tensor, lse_b: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The factors of the two outputs, in `dtype`, and the merged `lse`."""
    lse_dtype = torch.promote_types(dtype, torch.promote_types(lse_a.dtype, lse_b.dtype))
    lse_a, lse_b = lse_a.to(lse_dtype), lse_b.to(lse_dtype)
    row_max = torch.maximum(lse_a, lse_b).detach()  # The result does not depend on it.
    empty = row_max == -torch.inf
    row_max = row_max.masked_fill(empty, 0.0)
    weight_a, weight_b = (lse_a - row_max).exp(), (lse_b - row_max).exp()
    row_sum = (weight_a + weight_b).masked_fill(empty, 1.0)
    lse = (row_max + row_sum.log()).masked_fill(empty, -torch.inf)
    return (weight_a / row_sum).to(dtype), (weight_b / row_sum).to(dtype), lse
