"""MoBA's published single-device function, as translation onto `moba_attention`."""

from typing import Any

from torch import Tensor

from ..comm.transport import ALONE
from ..moba.api import describe
from ..moba.run import apply
from ..planning.eager import eager
from ..planning.layout import Layout
from ..runtime.call import Arguments

_ALIASES = {"chunk_size": "moba_chunk_size", "top_k": "moba_topk"}


@eager
def moba_attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    moba_chunk_size: int,
    moba_topk: int,
    *,
    return_chunks: bool = False,
) -> Any:
    """`moba_attention` on this device alone, whatever process groups exist.

    Takes `q`, `k` and `v` as `[tokens, heads, head_dim]`, and the documents' boundaries from 0 to
    `tokens`. `max_seqlen` is never read.
    """
    settings = moba_chunk_size, moba_topk, return_chunks
    layout = Layout.contiguous(cu_seqlens, 1)
    options: dict[str, Any] = {"group": None, "scale": None, "deterministic": False}
    call = describe(Arguments(_ALIASES), q, k, v, layout, *settings, keep_16_bits=True, **options)
    if not call.error and call.q.shape[:-2] != (layout.num_tokens,):
        raise ValueError(
            f"q has shape {tuple(call.q.shape)}, and cu_seqlens ends at {layout.num_tokens}; "
            "pass [tokens, heads, head_dim], and boundaries that cover all the tokens"
        )
    return apply(call._replace(group=ALONE.name))
