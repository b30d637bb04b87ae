"""The libraries that the benchmarks compare with."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

aten = torch.ops.aten

INSTALL = "pip install --no-deps --target FOLDER ring-flash-attn==0.1.8"


def check_folder(folder: Path) -> None:
    if not (folder / "ring_flash_attn").is_dir():
        raise SystemExit(f"--peer is {folder}, which lacks ring-flash-attn; run `{INSTALL}`")


def kernels_of_peer() -> str:
    return "flash-attn" if importlib.util.find_spec("flash_attn") else "PyTorch's FlashAttention-2"


def load_ring_flash_attn(folder: Path) -> Any:
    """Version 0.1.8 from PyPI. It has this package's name, so it needs a process of its own."""
    if "flash_attn" not in sys.modules and not importlib.util.find_spec("flash_attn"):
        stand_in = types.SimpleNamespace(
            _flash_attn_forward=_forward,
            _flash_attn_backward=_backward,
            _flash_attn_varlen_forward=_forward,
            _flash_attn_varlen_backward=_backward,
        )
        for name in ("flash_attn", "flash_attn.flash_attn_interface"):
            sys.modules[name] = stand_in  # type: ignore[assignment]
    # Its Hugging Face adapter does not import beside transformers 5.
    sys.modules["ring_flash_attn.adapters"] = types.SimpleNamespace(  # type: ignore[assignment]
        substitute_hf_flash_attn=None, update_ring_flash_attn_params=None
    )
    sys.path.insert(0, str(folder))
    peer = importlib.import_module("ring_flash_attn")
    if hasattr(peer, "Layout"):
        raise RuntimeError("this process has already imported our ring_flash_attn")
    return peer


# The peer reads these functions' parameter names, and then passes everything by keyword.
def _forward(q: Tensor, k: Tensor, v: Tensor, window_size: Any, **rest: Any) -> tuple[Any, ...]:
    out, lse, *_ = aten._flash_attention_forward(
        q, k, v, *_common(q, k, rest), False, scale=rest["softmax_scale"]
    )
    return out, lse, None, None


def _backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, window_size: Any, **rest: Any) -> None:
    """Costs one more copy of each gradient than flash-attn, which writes them in place."""
    no_rng = q.new_empty(2, dtype=torch.uint64)
    saved = rest["out"], rest["softmax_lse"].contiguous()
    grads = aten._flash_attention_backward(
        dout, q, k, v, *saved, *_common(q, k, rest), no_rng, no_rng, scale=rest["softmax_scale"]
    )
    for name, grad in zip(("dq", "dk", "dv"), grads, strict=True):
        rest[name].copy_(grad)


def _common(q: Tensor, k: Tensor, given: dict[str, Any]) -> tuple[Any, ...]:
    boundaries = given.get("cu_seqlens_q"), given.get("cu_seqlens_k")
    longest = given.get("max_seqlen_q", q.shape[1]), given.get("max_seqlen_k", k.shape[1])
    return *boundaries, *longest, 0.0, given["causal"]


def pytorch_context_parallel() -> Any:
    from torch.distributed.tensor.experimental._context_parallel import _attention

    return _attention


def context_parallel_step(
    q: Tensor, k: Tensor, v: Tensor, dout: Tensor | None, group: Any = None
) -> list[Tensor]:
    """PyTorch's causal, load-balanced ring on cuDNN: out or, given `dout`, dq, dk and dv."""
    cp, group = pytorch_context_parallel(), dist.group.WORLD if group is None else group
    q, k, v = (x.detach().transpose(1, 2) for x in (q, k, v))
    forward = aten._scaled_dot_product_cudnn_attention
    out, lse, *rest = cp._templated_ring_attention(
        group, 2, forward, q, k, v, is_causal=True, attn_bias=None, compute_log_sumexp=True
    )
    if dout is None:
        return [out.transpose(1, 2)]
    names = "cum_seq_q", "cum_seq_k", "max_q", "max_k", "philox_seed", "philox_offset"
    options = dict(zip(names, rest, strict=False), attn_bias=None, dropout_p=0.0)
    backward = aten._scaled_dot_product_cudnn_attention_backward.default
    tensors = dout.transpose(1, 2), "grad_out", q, k, v, out, lse
    grads = cp._templated_ring_attention_backward(
        group, 2, backward, *tensors, is_causal=True, **options
    )
    return [x.transpose(1, 2) for x in grads[:3]]
