"""`decode_attention`. docs/decode.md defines what its arguments mean."""

from typing import Any

from torch import Tensor

from ..comm.agreement import Fields
from ..comm.transport import transport_of
from ..kernels.decode import Share
from ..planning.eager import eager
from ..runtime.call import Arguments
from .checks import check_indices, read_inputs
from .step import Options, step


@eager
def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    group: Any = None,
    block_table: Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    backend: str = "auto",
    check: bool = True,
    return_lse: bool = False,
) -> Any:
    """Attention of a few queries over all the keys that the ranks of `group` hold. Inference only.

    Every rank passes the same queries and options with its own cache, and gets the same result.
    The call never waits for the GPU, so a CUDA graph can capture it.

    Args:
        q: `[batch, queries, heads, head_dim]`, with 1 to 16 queries. Each sees every valid row.
        k_cache: `[batch, rows, K/V heads, head_dim]` or, with `block_table`,
            `[pages, page size, K/V heads, head_dim]`.
        v_cache: Like `k_cache`, with a head size of its own.
        cache_seqlens: `[batch]`, int32 or int64, on `q`'s device: how many of each sequence's rows
            are valid on this rank, maybe none. The other rows may hold anything.
        group: A process group or 1-D `DeviceMesh`. By default all ranks, if there are any.
        block_table: `[batch, entries]`, int32 or int64: each sequence's pages, in order.
        scale: The factor of `q . k`. By default `head_dim ** -0.5`.
        softcap: If positive, scores become `softcap * tanh(score / softcap)`.
        sinks: `[heads]`: one more logit in every row, which has no value.
        backend: "triton" or "torch"; "auto" takes the faster one that can do the call.
        check: Compare the arguments between the ranks first. Without it, a mismatch can hang.
        return_lse: Return the rows' log-sum-exp too.

    Returns:
        `out`, shaped like `q` with `v_cache`'s head size; or with `return_lse`, `(out, lse)`, where
        `lse` is `[batch, heads, queries]` in fp32 (fp64 for fp64 input). On a GPU, a sequence whose
        length or page number is out of range on any rank is NaN on all of them.

    Raises:
        ValueError: On every rank, if any rank's input is bad or the ranks disagree.
    """

    def read(q: Tensor, arguments: Arguments) -> tuple[Share, Fields]:
        k, v = read_inputs(arguments, k_cache=k_cache, v_cache=v_cache)
        stop = arguments.tensor("cache_seqlens", cache_seqlens)
        table = arguments.optional("block_table", block_table)
        if arguments.error:
            raise ValueError(arguments.error)
        share = Share(k, v, stop, block_table=table)
        check_indices(share, q)
        return share, {"the call": "decode_attention"}

    options = Options(scale, softcap, sinks, backend, check, return_lse)
    return step(q, read, ("k_cache", "v_cache"), options, transport_of(group))
