"""The arguments of the llama3 functions, in which each rank states its own queries and keys."""

import numpy as np
import torch
from torch import Tensor

from ..planning.boundaries import read_boundaries
from ..planning.eager import eager
from ..planning.limits import MAX_TOKENS, check_rank, check_world_size, is_integer


@eager
def llama3_flash_attn_prepare_cu_seqlens(
    cu_seqlens: Tensor,
    causal: bool,
    rank: int,
    world_size: int,
    *,
    padded_length: int | None = None,
) -> tuple[Tensor, Tensor, int, int, slice]:
    """A rank's arguments for the llama3 functions, from the boundaries of the whole pack.

    Rows past the last boundary are padding, and may hold anything. `padded_length` counts all
    ranks' rows, and by default is the least multiple of `world_size` that holds the pack.

    Returns:
        `(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, local_k_slice)`. The tensors have
        the type and device of `cu_seqlens`. Pass the same `causal` to the attention function.
    """
    boundaries = read_boundaries(cu_seqlens)
    total, world_size = int(boundaries[-1]), check_world_size(world_size)
    rank = check_rank(rank, world_size)
    length = total + -total % world_size if padded_length is None else padded_length
    if not (is_integer(length) and total <= length <= MAX_TOKENS) or length % world_size:
        raise ValueError(
            f"padded_length is {length!r}; pass a multiple of world_size, {world_size}, "
            f"from the {total} tokens of cu_seqlens to the limit of {MAX_TOKENS}"
        )
    start, stop = (min(n * int(length) // world_size, total) for n in (rank, rank + 1))
    first, last = np.searchsorted(boundaries, [start, stop])
    first -= boundaries[first] > start
    touched = boundaries[first : last + 1] if start < stop else np.array([total, total])

    queries = touched.clip(start, stop) - start
    keys = (touched.clip(max=stop) if causal else touched) - touched[0]
    like = cu_seqlens if isinstance(cu_seqlens, Tensor) else torch.empty(0, dtype=torch.int32)
    return (
        like.new_tensor(queries),
        like.new_tensor(keys),
        int(np.diff(queries).max()),
        int(np.diff(keys).max()),
        slice(int(touched[0]), int(touched[0] + keys[-1])),
    )
