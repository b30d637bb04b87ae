"""Checks a call on one rank, and sums it up for planning and for the comparison between ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.agreement import Fields
from ..comm.transport import Transport
from ..kernels import backends
from ..kernels.interface import Scoring
from ..planning.cluster import RATES_VARIABLE, Rates
from ..planning.limits import MAX_HEAD_DIM
from ..planning.mask import Mask, Window, check_alone, decode
from ..planning.spec import Shape, Spec, out_dtype
from . import shards
from .call import Call

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Request(NamedTuple):
    """A valid call, without its tensors. `scoring` says only whether it has slopes and sinks."""

    spec: Spec
    shard: shards.Shard
    scoring: Scoring
    backends: list[str]
    rates: Rates
    fields: Fields


def validate(call: Call, transport: Transport) -> Request:
    q, k, v, sinks, slopes = call[:5]
    if q.dim() not in (3, 4):
        raise ValueError(
            f"q has shape {tuple(q.shape)}; "
            "pass [tokens, heads, head_dim] or [batch, tokens, heads, head_dim]"
        )
    check_types(q=q, k=k, v=v)
    if k.dim() != q.dim() or k.shape[:-3] != q.shape[:-3]:
        raise ValueError(
            f"k has shape {tuple(k.shape)}, but q {tuple(q.shape)}; "
            "pass the same batch, with the heads second to last"
        )
    if v.shape[:-2] != k.shape[:-2]:
        raise ValueError(
            f"v has shape {tuple(v.shape)}, but k {tuple(k.shape)}; pass the same batch "
            "and tokens, with the heads second to last"
        )
    check_heads(q, k, v)
    transport.check_device(q.device, "q", point_to_point=True)
    shard, shape = shards.read(call, transport), shape_of(q, v, call.dropout_p)
    if slopes is not None:
        _check_slopes(slopes, shape, shard.documents, q.device)
    if sinks is not None:
        check_like("sinks", sinks, (shape.heads,), q.device)

    scale = shape.head_dim**-0.5 if call.scale is None else call.scale
    given = (None if x is None else "given" for x in (slopes, sinks))
    deterministic = call.deterministic or torch.are_deterministic_algorithms_enabled()
    scoring = Scoring(scale, call.softcap, call.dropout_p, *given, deterministic=deterministic)  # type: ignore[arg-type, misc]
    names = backends.candidates(call.backend, q.device, shape, scoring)
    rates, mask = Rates.stated(), _mask(call, shard)
    fields: Fields = {
        **shard.fields,
        "batch size": q.shape[0] if q.dim() == 4 else None,
        "query heads": shape.heads,
        "K/V heads": shape.kv_heads,
        "head size": shape.head_dim,
        "head size of v": shape.v_head_dim,
        "dtype": q.dtype,
        "device": q.device.type,
        "causal": call.causal,
        "window": tuple(call.window),
        "mask": mask if isinstance(mask, Mask) else None,
        "scale": scale,
        "softcap": call.softcap,
        "alibi_slopes": scoring.slopes or "none",
        "sinks": scoring.sinks or "none",
        "dropout_p": call.dropout_p,
        "deterministic": deterministic,
        "strategy": call.strategy,
        "backend": call.backend,
        RATES_VARIABLE: rates,
    }
    strategy = "allgather" if shard.gathered_heads else call.strategy
    spec = Spec(
        shard.layout, mask, shape, strategy, shard.gathered_heads, kv_layout=shard.kv_layout
    )
    return Request(spec, shard, scoring, names, rates, fields)


def shape_of(q: Tensor, v: Tensor, dropout_p: float = 0.0) -> Shape:
    (heads, head_dim), (kv_heads, v_head_dim) = q.shape[-2:], v.shape[-2:]
    batch, dtypes = q.shape[0] if q.dim() == 4 else 1, (q.dtype, out_dtype(q.dtype, dropout_p))
    return Shape(heads, kv_heads, head_dim, v_head_dim, batch, *dtypes)


def check_like(name: str, x: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if x.shape != shape or x.device != device or not x.is_floating_point():
        raise ValueError(
            f"{name} is {x.dtype} of shape {tuple(x.shape)} on {x.device}; "
            f"pass a floating-point tensor of shape {shape} on {device}"
        )


def check_types(**tensors: Tensor) -> None:
    """All are to have the first one's type and device."""
    (first, q), *others = tensors.items()
    if q.dtype not in _DTYPES:
        raise ValueError(f"{first} is {q.dtype}; pass float16, bfloat16, float32 or float64")
    for name, x in others:
        if x.dtype != q.dtype:
            raise ValueError(
                f"{name} is {x.dtype}, but {first} is {q.dtype}; cast them to one type"
            )
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, but {first} on {q.device}; use one device")


def check_heads(q: Tensor, k: Tensor, v: Tensor, names: Sequence[str] = "qkv") -> None:
    (heads, head_dim), kv_heads, (q_name, k_name, v_name) = q.shape[-2:], k.shape[-2], names
    if v.shape[-2] != kv_heads:
        raise ValueError(
            f"{v_name} has {v.shape[-2]} heads, but {k_name} has {kv_heads}; pass equally many"
        )
    if not heads or not kv_heads or heads % kv_heads:
        raise ValueError(
            f"{q_name} has {heads} heads and {k_name} has {kv_heads}; "
            "the query heads must be a positive multiple of the K/V heads"
        )
    if k.shape[-1] != head_dim:
        raise ValueError(
            f"{k_name} has head size {k.shape[-1]}, but {q_name} {head_dim}; make them equal"
        )
    for name, x in ((q_name, q), (v_name, v)):
        if not 1 <= x.shape[-1] <= MAX_HEAD_DIM:
            raise ValueError(
                f"{name} has head size {x.shape[-1]}; pass from 1 to the limit of {MAX_HEAD_DIM}"
            )


def _mask(call: Call, shard: shards.Shard) -> Mask | Window:
    if call.mask is None:
        return Window.of(call.causal, call.window)
    mask = call.mask if isinstance(call.mask, Mask) else decode(call.mask.numpy())
    check_alone(mask, call.causal, call.window)
    queries, keys = shard.layout.num_tokens, (shard.kv_layout or shard.layout).num_tokens
    if mask.shape != (queries, keys):
        raise ValueError(
            f"mask has shape {mask.shape}, but the call has {queries} queries and {keys} keys over "
            "all ranks; make it in global indices, and pass kv_layout if keys are other tokens"
        )
    return mask


def _check_slopes(slopes: Tensor, shape: Shape, documents: int, device: torch.device) -> None:
    shapes = [(shape.heads,), *((n, shape.heads) for n in dict.fromkeys([shape.batch, documents]))]
    if slopes.shape not in shapes:
        raise ValueError(
            f"alibi_slopes has shape {tuple(slopes.shape)}; pass one of {shapes}: a slope for each "
            "query head, or a row of them for each batch row or document"
        )
    check_like("alibi_slopes", slopes, tuple(slopes.shape), device)
