"""Checks a call on one rank, and sums it up for the comparison between ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.agreement import Fields, hosts
from ..comm.gather import check_world
from ..comm.transport import Ranks
from ..kernels import backends
from ..kernels.interface import Kernels, Scoring, accum_dtype
from ..planning import plans, strategies
from ..planning.layout import Layout, decode
from ..planning.limits import MAX_HEAD_SIZE
from ..planning.spans import Window
from .call import Call

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Shard(NamedTuple):
    """A rank's tokens, as a reader finds them."""

    rows: int  # Leading rows that hold tokens. Any others are padding.
    documents: int
    fields: Fields
    plan: Callable[[], plans.Plan]  # Called once the ranks agree, so it may be collective.


def layout_shard(layout: Layout, call: Call, ranks: Ranks) -> Shard:
    def plan() -> plans.Plan:
        window = Window.of(call.causal, call.window)
        shape = strategies.Shape.of(call.q, call.v)
        route = strategies.choose(call.strategy, layout, window, shape, lambda: hosts(ranks))
        return plans.plan(layout, ranks.rank, window, *route)

    rows = int(layout._runs.counts[ranks.rank])
    return Shard(rows, len(layout._boundaries) - 1, {"layout": layout}, plan)


def _read_layout(call: Call, ranks: Ranks) -> Shard:
    layout = decode(call.boundaries)  # type: ignore[arg-type]
    check_world(layout, ranks)
    shard = layout_shard(layout, call, ranks)
    if call.q.shape[-3] != shard.rows:
        raise ValueError(
            f"q has {call.q.shape[-3]} tokens (shape {tuple(call.q.shape)}), but the layout gives "
            f"rank {ranks.rank} {shard.rows}; pass [tokens, heads, head_dim] or "
            "[batch, tokens, heads, head_dim], cut with layout.shard"
        )
    return shard


# The drop-in functions add readers for their own ways of describing a shard.
READERS: dict[str, Callable[[Call, Ranks], Shard]] = {"layout": _read_layout}


def examine(call: Call, ranks: Ranks) -> tuple[tuple[Shard, Kernels], Fields]:
    if call.error:
        raise ValueError(call.error)
    q, k, v = call[:3]
    _check_tensors(q, k, v)
    ranks.check_device(q.device, "q", point_to_point=True)
    shard = READERS[call.sharding](call, ranks)

    scoring = Scoring(
        scale=q.shape[-1] ** -0.5 if call.scale is None else call.scale,
        softcap=call.softcap,
        slopes=_slopes(call.alibi_slopes, q, shard.documents),
        sinks=_sinks(call.sinks, q),
        dropout_p=call.dropout_p,
    )
    deterministic = call.deterministic or torch.are_deterministic_algorithms_enabled()
    backend = backends.choose(call.backend, q, v, scoring, deterministic)
    fields: Fields = {
        **shard.fields,
        "batch size": q.shape[0] if q.dim() == 4 else None,
        "query heads": q.shape[-2],
        "K/V heads": k.shape[-2],
        "head size": q.shape[-1],
        "head size of v": v.shape[-1],
        "dtype": q.dtype,
        "device": q.device.type,
        "causal": call.causal,
        "window": tuple(call.window),
        "scale": scoring.scale,
        "softcap": call.softcap,
        "alibi_slopes": "none" if call.alibi_slopes is None else "given",
        "sinks": "none" if call.sinks is None else "given",
        "dropout_p": call.dropout_p,
        "seed": call.seed if call.dropout_p else None,
        "deterministic": deterministic,
        "strategy": call.strategy,
        "backend": call.backend,
        "requires_grad of (q, k, v, sinks)": tuple(call.needs_grad),
    }
    return (shard, Kernels(backend, scoring)), fields


def check_like(name: str, x: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if x.shape != shape or x.device != device or not x.is_floating_point():
        raise ValueError(
            f"{name} is {x.dtype} of shape {tuple(x.shape)} on {x.device}; "
            f"pass a floating-point tensor of shape {shape} on {device}"
        )


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.dim() not in (3, 4):
        raise ValueError(
            f"q has shape {tuple(q.shape)}; "
            "pass [tokens, heads, head_dim] or [batch, tokens, heads, head_dim]"
        )
    check_types(q=q, k=k, v=v)
    for name, x in (("k", k), ("v", v)):
        if x.dim() != q.dim() or x.shape[:-2] != q.shape[:-2]:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but q {tuple(q.shape)}; pass the same batch "
                "and tokens, with the heads second to last"
            )
    check_heads(q, k, v)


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
    (heads, size), kv_heads, (q_name, k_name, v_name) = q.shape[-2:], k.shape[-2], names
    if v.shape[-2] != kv_heads:
        raise ValueError(
            f"{v_name} has {v.shape[-2]} heads, but {k_name} has {kv_heads}; pass equally many"
        )
    if not heads or not kv_heads or heads % kv_heads:
        raise ValueError(
            f"{q_name} has {heads} heads and {k_name} has {kv_heads}; "
            "the query heads must be a positive multiple of the K/V heads"
        )
    if k.shape[-1] != size:
        raise ValueError(
            f"{k_name} has head size {k.shape[-1]}, but {q_name} {size}; make them equal"
        )
    for name, x in ((q_name, q), (v_name, v)):
        if not 1 <= x.shape[-1] <= MAX_HEAD_SIZE:
            raise ValueError(
                f"{name} has head size {x.shape[-1]}; pass from 1 to the limit of {MAX_HEAD_SIZE}"
            )


def _sinks(sinks: Tensor | None, q: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    check_like("sinks", sinks, (q.shape[-2],), q.device)
    return sinks.to(accum_dtype(q.dtype)).contiguous()


def _slopes(slopes: Tensor | None, q: Tensor, documents: int) -> Tensor | None:
    """As [batch, documents, heads]. Where both would fit, rows are batch rows."""
    if slopes is None:
        return None
    batch, heads = q.shape[0] if q.dim() == 4 else 1, q.shape[-2]
    shapes = list(dict.fromkeys([(heads,), (batch, heads), (documents, heads)]))
    if slopes.shape not in shapes:
        raise ValueError(
            f"alibi_slopes has shape {tuple(slopes.shape)}; pass one of {shapes}: a slope for each "
            "query head, or a row of them for each batch row or document"
        )
    check_like("alibi_slopes", slopes, tuple(slopes.shape), q.device)
    if slopes.shape == (batch, heads):
        slopes = slopes[:, None]
    return slopes.to(accum_dtype(q.dtype)).expand(batch, documents, heads)
