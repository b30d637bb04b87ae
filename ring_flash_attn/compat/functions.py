"""What the drop-in functions do with their arguments. All of them come down to `Family.call`.

This runs where `torch.compile` traces, so it only complains. `runtime.shards` reads the boundaries.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..planning.limits import MAX_TOKENS, is_integer
from ..runtime.call import Arguments, Call, Sharding
from ..runtime.op import attend, attend_backward, attend_by_hand, snapshot
from ..runtime.run import as_type

_ALIASES = {"scale": "softmax_scale", "window": "window_size"}
Given = Sequence[Any]


class Family(NamedTuple):
    """The functions of one module. Their arguments come in three groups.

    `tensors` is (q, k, v), (q, kv) or (qkv,). `pack` is (), (cu_seqlens,), or llama3's
    (cu_seqlens_q, cu_seqlens_k, heads_k_stride, local_k_slice). `options` is (dropout_p,
    softmax_scale, causal, window_size, alibi_slopes, deterministic).
    """

    prefix: str

    def attend(self, tensors: Given, pack: Given, options: Given, with_lse: Any, group: Any) -> Any:
        arguments = Arguments(_ALIASES)
        with_lse = arguments.flag("return_attn_probs", with_lse)
        out, lse = attend(self.call(arguments, tensors, pack, options, group))
        return (out, lse, None) if with_lse else out

    def forward(
        self, tensors: Given, pack: Given, options: Given, group: Any
    ) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return attend_by_hand(self._raw(Arguments(_ALIASES), tensors, pack, options, group))[:2]

    def backward(
        self, tensors: Given, pack: Given, options: Given, group: Any
    ) -> tuple[Tensor, ...]:
        """`tensors` is (dout, q, k, v, out, softmax_lse)."""
        arguments, (dout, *qkv, out, lse) = Arguments(_ALIASES), tensors
        out, lse = arguments.tensor("out", out), arguments.tensor("softmax_lse", lse)
        dout = arguments.tensor("dout", dout)
        with torch.no_grad():
            grads = attend_backward(self._raw(arguments, qkv, pack, options, group), out, lse, dout)
        # Autocast may have narrowed the inputs.
        return tuple(grad.to(x.dtype) for grad, x in zip(grads, qkv, strict=True))

    def apply(
        self, ctx: Any, tensors: Given, pack: Given, options: Given, with_lse: Any, group: Any
    ) -> Any:
        """The forward of an `Attention`."""
        arguments = Arguments(_ALIASES)
        with_lse = arguments.flag("return_attn_probs", with_lse)
        call = self.call(arguments, tensors, pack, options, group)
        # Gradients are switched off in here, but the ranks must still agree on who will need them.
        needs_grad = [isinstance(x, Tensor) and x.requires_grad for x in tensors]
        out, lse, seed = attend_by_hand(call._replace(needs_grad=[*needs_grad, False]))
        ctx.save_for_backward(call.q, call.k, call.v, out, lse, call.alibi_slopes, seed)
        ctx.call = call._replace(q=None, k=None, v=None)  # type: ignore[arg-type]
        # Each set of boundaries comes with its longest length.
        ctx.others = len(pack) + min(len(pack), 2) + len(options) + 2
        # Not `to`: if that changes nothing, torch 2.11 compiles gradients of zero.
        out = as_type(out, call.q.dtype)
        return (out, lse, None) if with_lse else out

    def call(
        self, arguments: Arguments, tensors: Given, pack: Given, options: Given, group: Any,
        **more: Any,
    ) -> Call:  # fmt: skip
        if len(tensors) < 3:
            name = "kv" if len(tensors) == 2 else "qkv"
            tensors = *tensors[:-1], *_unpack(arguments, name, tensors[-1], len(pack) > 0)
        dropout_p, scale, causal, window, alibi_slopes, deterministic = options
        q, k, v = tensors
        return arguments.call(
            q,
            k,
            v,
            self._sharding(arguments, pack),
            group=group,
            causal=causal,
            window=window,
            scale=scale,
            dropout_p=dropout_p,
            alibi_slopes=alibi_slopes,
            deterministic=deterministic,
            keep_16_bits=True,  # FlashAttention takes no notice of autocast.
            **more,
        )

    def _raw(
        self, arguments: Arguments, tensors: Given, pack: Given, options: Given, group: Any
    ) -> Call:
        remedy = f"no seed reaches the backward, so pass 0, or use {self.prefix}_func"
        if arguments.number("dropout_p", options[0], 0.0, 1.0, remedy):
            arguments.complain("dropout_p", options[0], remedy)
        return self.call(arguments, tensors, pack, (0.0, *options[1:]), group)

    def _sharding(self, arguments: Arguments, pack: Given) -> Sharding:
        if len(pack) < 2:
            boundaries = snapshot(arguments.tensor("cu_seqlens", pack[0])) if pack else None
            return Sharding(self.prefix, boundaries)
        queries, keys, heads, key_slice = pack
        if not (is_integer(heads) and 1 <= heads <= MAX_TOKENS):
            arguments.complain("heads_k_stride", heads, "pass a number of K/V heads, 1 or more")
            heads = 1
        queries = arguments.tensor("cu_seqlens_q", queries)
        keys = arguments.tensor("cu_seqlens_k", keys)
        numbers = [int(heads), *_ends(arguments, key_slice)]
        return Sharding(self.prefix, snapshot(queries), snapshot(keys), numbers)


class Attention(torch.autograd.Function):
    """A true `autograd.Function`, so that a subclass can wrap its `forward` and `backward`."""

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None = None, *_: None) -> Any:
        q, k, v, out, lse, slopes, seed = ctx.saved_tensors
        call = ctx.call._replace(q=q, k=k, v=v, alibi_slopes=slopes, seed_tensor=seed)
        return *attend_backward(call, out, lse, dout, dlse), *[None] * ctx.others


def _unpack(arguments: Arguments, name: str, value: Any, varlen: bool) -> Sequence[Tensor]:
    """Views of a packed tensor, one for each letter of its name."""
    packed = arguments.tensor(name, value)
    if packed.dim() == 5 - varlen and packed.shape[-3] == len(name):
        return packed.unbind(-3)
    shape = f"[{'' if varlen else 'batch, '}tokens, {len(name)}, heads, head_dim]"
    arguments.complain(name, value, f"pass {shape}")
    return [packed] * len(name)


def _ends(arguments: Arguments, keys: Any) -> list[int]:
    if isinstance(keys, slice) and (keys.step is None or _index(keys.step, 1) == 1):
        start, stop = _index(keys.start, 0), _index(keys.stop, MAX_TOKENS)
        if start is not None and stop is not None:
            return [start, stop]
    remedy = "pass the slice from llama3_flash_attn_prepare_cu_seqlens"
    arguments.complain("local_k_slice", keys, remedy)
    return [0, 0]


def _index(value: Any, default: int) -> int | None:
    if value is None:
        return default
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    return int(value) if is_integer(value) and -MAX_TOKENS <= value <= MAX_TOKENS else None
