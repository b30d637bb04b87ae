"""Checks of decode's tensors, on one rank."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.decode import Share
from ..planning.limits import MAX_CACHE_ROWS, MAX_DECODE_QUERIES
from ..runtime.call import Arguments, unusable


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
