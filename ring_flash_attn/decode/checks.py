"""Checks of decode's arguments, on one rank."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..comm.agreement import Fields
from ..comm.transport import Transport
from ..kernels.decode import Share
from ..kernels.tables import capturing
from ..planning.boundaries import Array, Integers, integer_array
from ..planning.layout import Layout, check_length
from ..planning.limits import MAX_CACHE_ROWS, MAX_DECODE_QUERIES, is_integer
from ..runtime.call import Arguments, autocast, unusable
from ..runtime.shards import check_world
from ..runtime.validate import check_heads, check_types
from .rows import Rows


def read_inputs(arguments: Arguments, **given: Any) -> list[Tensor]:
    """Dense tensors that need no gradient. Raises any complaint that `arguments` holds."""
    tensors = [arguments.tensor(name, x) for name, x in given.items()]
    if arguments.error:
        raise ValueError(arguments.error)
    for name, x in zip(given, tensors, strict=True):
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but decode is for inference only; "
                "call it under torch.no_grad(), or train with attention()"
            )
    return tensors


def autocast_to(dtype: torch.dtype, x: Tensor) -> Tensor:
    """Under autocast, new tokens take the type of the cache, which is too large to cast."""
    cast = x.dtype != dtype and x.is_floating_point() and torch.is_autocast_enabled(x.device.type)
    return x.to(dtype) if cast else x


def check_queries(q: Any) -> None:
    if fault := unusable(q):
        raise ValueError(f"q {fault}")
    if q.dim() != 4:
        raise ValueError(f"q has shape {tuple(q.shape)}; pass [batch, queries, heads, head_dim]")
    if not 1 <= q.shape[1] <= MAX_DECODE_QUERIES:
        raise ValueError(
            f"q has {q.shape[1]} queries (shape {tuple(q.shape)}); pass from 1 to the limit of "
            f"{MAX_DECODE_QUERIES} at a time, as [batch, queries, heads, head_dim]"
        )


def check_indices(share: Share, q: Tensor) -> None:
    """That the caches, the lengths and the block table fit each other and `q`."""
    k, v, lengths, _, table = share
    batch = len(q)
    if k.dim() != 4 or (table is None and len(k) != batch):
        raise ValueError(
            f"k_cache has shape {tuple(k.shape)}, but q {tuple(q.shape)}; pass [{batch}, rows, "
            "heads, head_dim], or [pages, page size, heads, head_dim] with a block_table"
        )
    if v.dim() != 4 or v.shape[:2] != k.shape[:2]:
        raise ValueError(
            f"v_cache has shape {tuple(v.shape)}, but k_cache {tuple(k.shape)}; "
            "only their head sizes may differ"
        )
    check_integers("cache_seqlens", lengths, 1, q)
    if table is not None:
        check_integers("block_table", table, 2, q)
    if share.capacity > MAX_CACHE_ROWS:
        raise ValueError(
            f"k_cache has room for {share.capacity} rows of a sequence, past the limit of "
            f"{MAX_CACHE_ROWS} on one rank; pass a slice of it, or of the block_table"
        )
    if q.device.type == "cpu":  # Elsewhere, reading them would wait for the device.
        _check_values(share)


def check_integers(name: str, x: Tensor, dimensions: int, q: Tensor) -> None:
    fits = x.dim() == dimensions and len(x) == len(q) and x.device == q.device
    if not fits or x.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} is {x.dtype} of shape {tuple(x.shape)} on {x.device}; pass int32 or int64 "
            f"of shape [{len(q)}{', entries' * (dimensions - 1)}] on {q.device}"
        )


def _check_values(share: Share) -> None:
    k, _, lengths, _, table = share
    if len(bad := lengths[(lengths < 0) | (lengths > share.capacity)]):
        raise ValueError(
            f"cache_seqlens holds {bad[0]}; pass the valid rows on this rank, from 0 to the "
            f"{share.capacity} that it has room for"
        )
    if table is not None:
        used = torch.arange(table.shape[1], device="cpu") * k.shape[1] < lengths[:, None]
        if len(bad := table[used & ((table < 0) | (table >= len(k)))]):
            raise ValueError(
                f"block_table holds {bad[0]} within cache_seqlens, but k_cache has {len(k)} pages; "
                "pass the numbers of this rank's pages"
            )


def read_prompt(
    k: Any, v: Any, layout: Any, capacity: Any, transport: Transport
) -> tuple[list[Tensor], Fields]:
    """A new cache's K and V, with a batch dimension, and what the ranks must agree on."""
    k, v = autocast(*read_inputs(Arguments(), k=k, v=v))
    if not isinstance(layout, Layout):
        raise ValueError(f"layout is a {type(layout).__name__}; pass the Layout of the prompt")
    check_world(layout, transport)
    if k.dim() not in (3, 4) or v.dim() != k.dim() or v.shape[:-2] != k.shape[:-2]:
        raise ValueError(
            f"k has shape {tuple(k.shape)} and v {tuple(v.shape)}; "
            "pass both as [tokens, heads, head_dim] or as [batch, tokens, heads, head_dim]"
        )
    check_types(k=k, v=v)
    check_heads(k, k, v, "kkv")
    check_length(k, "k", -3, layout._cut.counts[transport.rank], f"rank {transport.rank}")
    transport.check_device(k.device, "k", point_to_point=False)
    if capturing(k.device):
        raise ValueError("a CUDA graph is being captured; make the cache before that")
    longest = int(np.diff(layout._boundaries).max(initial=0))
    if not is_integer(capacity) or not longest <= capacity <= MAX_CACHE_ROWS:
        raise ValueError(
            f"capacity is {capacity!r}; pass the most tokens that a sequence may reach over all "
            f"ranks, from the {longest} of the longest prompt to the limit of {MAX_CACHE_ROWS}"
        )
    k, v = (x if x.dim() == 4 else x[None] for x in (k, v))
    return [k, v], {
        "the call": "ShardedKVCache",
        "layout": layout,
        "capacity": capacity,
        "batch size": len(k),
        "K/V heads": k.shape[2],
        "head size": k.shape[3],
        "head size of v": v.shape[3],
        "dtype": k.dtype,
        "device": k.device.type,
    }


def check_new_tokens(
    k: Tensor, v: Tensor, rows: Rows, leading: tuple[int | str, ...], what: str
) -> None:
    """That `k` and `v` are like the cache's, but for their `leading` dimensions."""
    check_types(**{"the cache": rows.k, "k": k, "v": v})
    for name, x, cached in (("k", k, rows.k), ("v", v, rows.v)):
        if x.shape != (shape := (*leading, *cached.shape[2:])):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; pass [{', '.join(map(str, shape))}]: {what}, "
                f"with the cache's {shape[-2]} heads of size {shape[-1]}"
            )


def check_documents(layout: Layout, batch: int, sequences: int) -> None:
    if batch * (documents := len(layout._boundaries) - 1) != sequences:
        raise ValueError(
            f"layout has {documents} documents in {batch} batch rows, but the cache holds "
            f"{sequences} sequences; pass one document for each, which may be empty"
        )


def check_room(lengths: Array, new: Array | int, capacity: int) -> None:
    if (total := lengths + new).max(initial=0) > capacity:
        at = total.argmax()
        raise ValueError(
            f"the cache is full: sequence {at} has {lengths[at]} tokens, and "
            f"{total[at] - lengths[at]} more would pass its capacity of {capacity}; "
            "make it with a larger capacity"
        )


def read_kept(lengths: Integers, held: Array) -> Array:
    """`truncate`'s argument, for sequences that have `held` tokens."""
    if isinstance(lengths, Tensor) and lengths.is_cuda:
        lengths = lengths.cpu()  # `integer_array` remembers a tensor, which a graph may refill.
    kept = integer_array(lengths, "lengths")
    if len(kept) != len(held):
        raise ValueError(
            f"lengths has {len(kept)} entries, but the cache holds {len(held)} sequences; "
            "pass the tokens to keep of each"
        )
    if (bad := np.flatnonzero((kept < 0) | (kept > held))).size:
        raise ValueError(
            f"lengths[{bad[0]}] is {kept[bad[0]]}; pass the tokens to keep, from 0 to "
            f"the {held[bad[0]]} that the sequence has"
        )
    return kept
