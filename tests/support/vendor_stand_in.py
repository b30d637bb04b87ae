"""CPU stand-ins for the CUDA kernels that the `vendor` back end calls.

They have those kernels' demands and oddities, and record their launches.
"""

import contextlib
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
from torch.torch_version import TorchVersion

from ring_flash_attn.kernels.launch import Card
from ring_flash_attn.kernels.vendor import library

aten = torch.ops.aten


def visible(queries, keys, left, right):
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def _sequences(
    q, k, cu_q, cu_k, max_q, max_k, causal, window_size_left=None, window_size_right=None
):
    """Each sequence's rows, columns and mask."""
    sides = window_size_left, window_size_right
    assert -1 not in sides  # Some implementations take it for a bound.
    left, right = (-1 if x is None or x >= max_k else x for x in sides)
    if torch.version.hip:  # Only what all its releases agree on.
        assert cu_q is None
        assert sides == (None, None) or (causal and sides[1] == 0 and max_q == max_k)
    right = 0 if causal else max_k if left >= 0 > right else right
    if cu_q is not None:
        assert cu_q.dtype == cu_k.dtype == torch.int32 and max_q > 1
    edges = ([0, x.shape[-3]] if cu is None else cu.tolist() for x, cu in ((q, cu_q), (k, cu_k)))
    for (a, b), (c, d) in zip(*map(pairwise, edges), strict=True):
        assert b - a <= max_q and d - c <= max_k
        yield slice(a, b), slice(c, d), visible(b - a, d - c, left, right)


def _heads_first(heads, *tensors):
    assert all(x.stride(-1) == 1 and x.data_ptr() % 16 == 0 for x in tensors)
    return (
        x.float().repeat_interleave(heads // x.shape[-2], -2).transpose(-2, -3) for x in tensors
    )


def _flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, p, causal, debug, *, scale, **window):
    dtype, sequences = q.dtype, _sequences(q, k, cu_q, cu_k, max_q, max_k, causal, **window)
    q, k, v = _heads_first(q.shape[-2], q, k, v)
    out, lse = torch.full_like(q, torch.nan), torch.full(q.shape[:-1], torch.nan)
    for rows, keys, mask in sequences:
        scores = (q[..., rows, :] @ k[..., keys, :].mT * scale).masked_fill(~mask, -torch.inf)
        out[..., rows, :] = scores.softmax(-1) @ v[..., keys, :]
        lse[..., rows] = scores.logsumexp(-1).masked_fill(~mask.any(1), torch.inf)
    return out.transpose(-2, -3).to(dtype), lse, *[torch.empty(0)] * 3


def _flash_backward(dout, q, k, v, out, lse, *rest, scale, **window):
    assert lse.is_contiguous()
    if library.current_flash_attention_impl() == "FA4" and torch.__version__ < "2.13":
        assert all(side is None for side in window.values())
    dtype, kv_heads = q.dtype, k.shape[-2]
    sequences = _sequences(q, k, *rest[:4], rest[5], **window)
    dout, q, k, v, out = _heads_first(q.shape[-2], dout, q, k, v, out)
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
    for rows, keys, mask in sequences:
        at, among = (..., rows, slice(None)), (..., keys, slice(None))
        weights = (q[at] @ k[among].mT * scale - lse[..., rows, None]).exp().masked_fill(~mask, 0)
        dscores = weights * (dout[at] @ v[among].mT - (out[at] * dout[at]).sum(-1, True)) * scale
        dq[at], dk[among], dv[among] = dscores @ k[among], dscores.mT @ q[at], weights.mT @ dout[at]
    dk, dv = (x.unflatten(-3, (kv_heads, -1)).sum(-3) for x in (dk, dv))
    return tuple(x.transpose(-2, -3).to(dtype) for x in (dq, dk, dv))


def _cudnn_forward(q, k, v, bias, with_lse, p=0.0, causal=False, *, scale):
    """PyTorch's CPU kernel, whose triangle also begins at the top left."""
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, p, causal, scale=scale)
    return out, lse[..., None], None, None, q.shape[2], k.shape[2], None, None, None


def _cudnn_backward(dout, q, k, v, out, lse, *rest, scale):
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(dout, q, k, v, out, lse[..., 0], *rest[-2:], scale=scale)


_KERNELS = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}


ROCM = (0, 0)  # The capability that `card` reports there.


@contextlib.contextmanager
def imitating(capability, kib=163, fa4_on=None):
    """PyTorch's answers on such a card. `fa4_on` is a release with FlashAttention-4 switched on."""
    answers = {
        "card": lambda _: Card(capability, 1, kib * 1024),
        "can_use_flash_attention": bool,
        "current_flash_attention_impl": lambda: fa4_on and "FA4",
        "cuda": SimpleNamespace(
            is_flash_attention_available=lambda: True,
            preferred_rocm_fa_library=lambda: torch._C._ROCmFABackend.AOTriton,
        ),
    }
    with (
        mock.patch.multiple(library, **answers),
        mock.patch.object(torch.version, "hip", "7.1.0" if capability == ROCM else None),
        mock.patch.object(torch, "__version__", TorchVersion(fa4_on or torch.__version__)),
    ):
        yield


@contextlib.contextmanager
def standing_in(capability=(8, 0), fa4_on=None):
    """Yields the names of the kernels launched. They go through PyTorch's own argument checks."""
    launched = []

    def recording(name):
        return lambda *args, **options: launched.append(name) or _KERNELS[name](*args, **options)

    with (
        torch.library._scoped_library("aten", "IMPL") as operators,
        imitating(capability, fa4_on=fa4_on),
        mock.patch.multiple(library, can_use_cudnn_attention=bool, _ROUND=8),
    ):
        for name in _KERNELS:
            operators.impl(name, recording(name), "CPU")
        yield launched


def run_standing_in(group, function, *args):
    with standing_in():
        return function(group, *args)
