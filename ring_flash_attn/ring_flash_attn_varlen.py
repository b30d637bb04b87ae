"""Drop-in functions for which rank r of W holds chunk r of W of each document.

docs/migrating.md says what their arguments mean.
"""

from typing import Any

from torch import Tensor

from .compat.functions import Attention, Family
from .triton_utils import flatten_varlen_lse, unflatten_varlen_lse  # noqa: F401
from .utils import RingComm, get_default_args, update_out_and_lse  # noqa: F401

_FAMILY = Family("ring_flash_attn_varlen")


# fmt: off
def ring_flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: Any, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, group: Any = None,
) -> Any:
    """Takes `[tokens, heads, head_dim]`. Returns `out`, or `(out, lse, None)` if asked."""
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.attend((q, k, v), (cu_seqlens,), options, return_attn_probs, group)


def ring_flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens: Tensor, max_seqlen: Any, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, group: Any = None,
) -> Any:
    """The same, with `kv` as `[tokens, 2, heads, head_dim]`."""
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.attend((q, kv), (cu_seqlens,), options, return_attn_probs, group)


def ring_flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: Any, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, group: Any = None,
) -> Any:
    """The same, with `qkv` as `[tokens, 3, heads, head_dim]`."""
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.attend((qkv,), (cu_seqlens,), options, return_attn_probs, group)


def ring_flash_attn_varlen_forward(
    process_group: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: Any,
    softmax_scale: float | None, dropout_p: float = 0, causal: bool = True,
    window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(out, lse)`, with no graph and no dropout."""
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.forward((q, k, v), (cu_seqlens,), options, process_group)


def ring_flash_attn_varlen_backward(
    process_group: Any, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor,
    softmax_lse: Tensor, cu_seqlens: Tensor, max_seqlen: Any, softmax_scale: float | None,
    dropout_p: float = 0, causal: bool = True, window_size: tuple[int, int] = (-1, -1),
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
) -> tuple[Tensor, ...]:
    """`(dq, dk, dv)`, given the forward's arguments and results."""
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    tensors = dout, q, k, v, out, softmax_lse
    return _FAMILY.backward(tensors, (cu_seqlens,), options, process_group)


class RingFlashAttnVarlenFunc(Attention):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: Any,
        dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
        window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
        deterministic: bool = False, return_attn_probs: bool = False, group: Any = None,
    ) -> Any:
        options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
        return _FAMILY.apply(ctx, (q, k, v), (cu_seqlens,), options, return_attn_probs, group)
