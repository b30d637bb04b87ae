"""The llama3 family: each rank states its own queries and keys, and all K/V is gathered."""

import numpy as np
import torch
from torch import Tensor

from ..comm.transport import Ranks
from ..planning import plans
from ..planning.boundaries import Array, read_boundaries
from ..planning.limits import MAX_TOKENS, check_rank, check_world_size
from ..planning.spans import Block, Sight, Window
from ..runtime.call import Call
from ..runtime.examine import Shard

_PREPARE = "pass what llama3_flash_attn_prepare_cu_seqlens returns for this rank"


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


def shard(queries: Array, call: Call, ranks: Ranks) -> Shard:
    """`queries` is `cu_seqlens_q`, already checked."""
    (heads, *ends), tokens, rows = call.numbers, len(call.q), int(queries[-1])
    if ranks.size * tokens > MAX_TOKENS:
        raise ValueError(
            f"q has {tokens} tokens on each of {ranks.size} ranks, past the limit of {MAX_TOKENS} "
            "(2^31 - 1) in a pack; split the pack"
        )
    keys = read_boundaries(call.key_boundaries, "cu_seqlens_k")  # type: ignore[arg-type]
    if len(keys) != len(queries):
        raise ValueError(
            f"cu_seqlens_k has {len(keys) - 1} documents, but cu_seqlens_q {len(queries) - 1}; "
            f"{_PREPARE}"
        )
    offered = range(ranks.size * tokens)[slice(*ends)]
    if keys[-1] > len(offered):
        raise ValueError(
            f"cu_seqlens_k ends at {keys[-1]}, but local_k_slice takes {len(offered)} of the "
            f"{ranks.size * tokens} gathered keys; {_PREPARE}"
        )
    keys += offered.start
    start = ranks.rank * tokens
    # Arguments that were prepared for a shorter pack would point at other tokens' keys.
    if 0 < rows < tokens and keys[-1] != start + rows:
        raise ValueError(
            f"cu_seqlens_q ends at {rows}, but q has {tokens} tokens, and the keys do not end "
            f"there too; prepare the arguments from boundaries that end at {ranks.size * tokens}, "
            "with any padding as a last document"
        )
    window = Window.of(call.causal, call.window)

    def build() -> plans.Plan:
        sight = _sight(queries, keys, start, call.causal, window)
        seen = np.arange(sight.first[0], sight.stop[-1]) if rows else sight.token
        return plans.GatherPlan(Block.of(sight, seen), tokens, plans.Rows(seen), heads)

    key = queries.tobytes(), keys.tobytes(), start, tokens, call.causal, window, heads
    weight = rows + int(keys[-1] - keys[0])
    return Shard(
        rows,
        len(queries) - 1,
        {"heads_k_stride": heads},
        lambda: plans.cache.get(key, build, weight),
    )


def _sight(queries: Array, keys: Array, start: int, causal: bool, window: Window) -> Sight:
    """`keys` holds global indices, and `start` is that of the rank's first token."""
    document = np.repeat(np.arange(len(queries) - 1), np.diff(queries))
    # As in FlashAttention, a causal document's last query lines up with its last key.
    token = np.arange(queries[-1]) + ((keys - queries)[document + 1] if causal else start)
    first, stop = (
        edge.clip(keys[document], keys[document + 1])
        for edge in (token - window.left, token + window.right + 1)
    )
    return Sight(token, document, first, stop)
