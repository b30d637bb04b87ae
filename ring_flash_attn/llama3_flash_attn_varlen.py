"""Drop-in functions for which rank r of W holds chunk r of W of the whole pack.

docs/migrating.md says what their arguments mean.
"""

from typing import Any

from torch import Tensor

from .compat.functions import Attention, Family
from .compat.llama3 import llama3_flash_attn_prepare_cu_seqlens  # noqa: F401
from .utils import AllGatherComm as Comm  # noqa: F401
from .utils import get_default_args  # noqa: F401

_FAMILY = Family("llama3_flash_attn_varlen")


# fmt: off
def llama3_flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: Any,
    max_seqlen_k: Any, heads_k_stride: int, local_k_slice: slice, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, group: Any = None,
) -> Any:
    """Takes `[tokens, heads, head_dim]`. Returns `out`, or `(out, lse, None)` if asked."""
    pack = cu_seqlens_q, cu_seqlens_k, heads_k_stride, local_k_slice
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.attend((q, k, v), pack, options, return_attn_probs, group)


def llama3_flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: Any,
    max_seqlen_k: Any, heads_k_stride: int, local_k_slice: slice, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, group: Any = None,
) -> Any:
    """The same, with `kv` as `[tokens, 2, heads, head_dim]`."""
    pack = cu_seqlens_q, cu_seqlens_k, heads_k_stride, local_k_slice
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.attend((q, kv), pack, options, return_attn_probs, group)


def llama3_flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: Any, max_seqlen_k: Any,
    heads_k_stride: int, local_k_slice: slice, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, group: Any = None,
) -> Any:
    """The same, with `qkv` as `[tokens, 3, heads, head_dim]`."""
    pack = cu_seqlens_q, cu_seqlens_k, heads_k_stride, local_k_slice
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.attend((qkv,), pack, options, return_attn_probs, group)


def llama3_flash_attn_varlen_forward(
    process_group: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: Any, max_seqlen_k: Any, heads_k_stride: int, local_k_slice: slice,
    softmax_scale: float | None, dropout_p: float = 0, causal: bool = True,
    window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(out, lse)`, with no graph and no dropout."""
    pack = cu_seqlens_q, cu_seqlens_k, heads_k_stride, local_k_slice
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.forward((q, k, v), pack, options, process_group)


def llama3_flash_attn_varlen_backward(
    process_group: Any, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor,
    softmax_lse: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: Any,
    max_seqlen_k: Any, heads_k_stride: int, local_k_slice: slice, softmax_scale: float | None,
    dropout_p: float = 0, causal: bool = True, window_size: tuple[int, int] = (-1, -1),
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
) -> tuple[Tensor, ...]:
    """`(dq, dk, dv)`, given the forward's arguments and results."""
    pack = cu_seqlens_q, cu_seqlens_k, heads_k_stride, local_k_slice
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.backward((dout, q, k, v, out, softmax_lse), pack, options, process_group)


class Llama3FlashAttnVarlenFunc(Attention):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
        max_seqlen_q: Any, max_seqlen_k: Any, heads_k_stride: int, local_k_slice: slice,
        dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
        window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
        deterministic: bool = False, return_attn_probs: bool = False, group: Any = None,
    ) -> Any:
        pack = cu_seqlens_q, cu_seqlens_k, heads_k_stride, local_k_slice
        options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
        return _FAMILY.apply(ctx, (q, k, v), pack, options, return_attn_probs, group)
