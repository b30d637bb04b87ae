"""The arguments of the llama3 functions, in which each rank states its own queries and keys."""

import numpy as np
import torch
from torch import Tensor

from ..planning.boundaries import read_boundaries
from ..planning.limits import check_rank, check_world_size


def llama3_flash_attn_prepare_cu_seqlens(
    cu_seqlens: Tensor, causal: bool, rank: int, world_size: int
) -> tuple[Tensor, Tensor, int, int, slice]:
    """A rank's arguments for the llama3 functions, from the boundaries of the whole pack.

    Returns:
        `(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, local_k_slice)`. The tensors have
        the type and device of `cu_seqlens`. Pass the same `causal` to the attention function.
    """
    boundaries = read_boundaries(cu_seqlens)
    check_rank(rank, check_world_size(world_size))
    tokens, leftover = divmod(int(boundaries[-1]), world_size)
    if leftover:
        raise ValueError(
            f"cu_seqlens ends at {boundaries[-1]}, which {world_size} ranks cannot share equally; "
            "pad the pack with one more document, or use attention() with Layout.contiguous"
        )
    start, stop = rank * tokens, (rank + 1) * tokens
    first, last = np.searchsorted(boundaries, [start, stop])
    first -= boundaries[first] > start
    touched = boundaries[first : max(last, first + 1) + 1]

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
