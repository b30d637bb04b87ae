"""Drop-in functions for which rank r of W holds chunk r of W of the sequence.

docs/migrating.md says what their arguments mean.
"""

from typing import Any

from torch import Tensor

from .compat.functions import Attention, Family
from .utils import RingComm, get_default_args, update_out_and_lse  # noqa: F401

_FAMILY = Family("ring_flash_attn")


# fmt: off
def ring_flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: tuple[int, int] = (-1, -1),
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, group: Any = None,
) -> Any:
    """Takes `[batch, tokens, heads, head_dim]`. Returns `out`, or `(out, lse, None)` if asked."""
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.attend((q, k, v), (), options, return_attn_probs, group)


def ring_flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: tuple[int, int] = (-1, -1),
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, group: Any = None,
) -> Any:
    """The same, with `kv` as `[batch, tokens, 2, heads, head_dim]`."""
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.attend((q, kv), (), options, return_attn_probs, group)


def ring_flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, group: Any = None,
) -> Any:
    """The same, with `qkv` as `[batch, tokens, 3, heads, head_dim]`."""
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.attend((qkv,), (), options, return_attn_probs, group)


def ring_flash_attn_forward(
    process_group: Any, q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None,
    dropout_p: float = 0, causal: bool = True, window_size: tuple[int, int] = (-1, -1),
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(out, lse)`, with no graph and no dropout."""
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.forward((q, k, v), (), options, process_group)


def ring_flash_attn_backward(
    process_group: Any, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor,
    softmax_lse: Tensor, softmax_scale: float | None, dropout_p: float = 0, causal: bool = True,
    window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
) -> tuple[Tensor, ...]:
    """`(dq, dk, dv)`, given the forward's arguments and results."""
    options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
    return _FAMILY.backward((dout, q, k, v, out, softmax_lse), (), options, process_group)


class RingFlashAttnFunc(Attention):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0,
        softmax_scale: float | None = None, causal: bool = False,
        window_size: tuple[int, int] = (-1, -1), alibi_slopes: Tensor | None = None,
        deterministic: bool = False, return_attn_probs: bool = False, group: Any = None,
    ) -> Any:
        options = dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic
        return _FAMILY.apply(ctx, (q, k, v), (), options, return_attn_probs, group)
