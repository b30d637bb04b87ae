"""Small tools for programs that write a ring of their own. Our functions need none of them."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.merge import merge_rows
from ..planning.boundaries import Array, read_boundaries
from ..planning.eager import eager
from ..planning.runs import ranges
from ..planning.spec import accum_dtype


def update_out_and_lse(
    out: Tensor | None, lse: Tensor | None, block_out: Tensor, block_lse: Tensor, slice_: Any = None
) -> tuple[Tensor, Tensor]:
    """Merge a block into a running result, which starts as `None, None`.

    `out` is `[batch, tokens, heads, head_dim]` and `lse` is `[batch, tokens, heads, 1]`, in fp32;
    `block_lse` is `[batch, heads, tokens]`. All may lack the batch. With `slice_`, the block covers
    only `out[slice_]`, and `out` and `lse` are updated in place.
    """
    block_lse = block_lse.mT[..., None]
    if out is None or lse is None:
        if slice_ is not None:
            raise RuntimeError(f"slice_ is {slice_}, but out is None; start with a whole block")
        # Copies, since a later call with `slice_` writes into them.
        dtype = accum_dtype(block_out.dtype)
        return block_out.to(dtype, copy=True), block_lse.to(dtype, copy=True)
    if slice_ is None:
        return merge_rows(out, lse, block_out, block_lse)
    out[slice_], lse[slice_] = merge_rows(out[slice_], lse[slice_], block_out, block_lse)
    return out, lse


def get_default_args(func: Any) -> dict[str, Any]:
    """The positional parameters of a function or custom op, each with its default or `None`.

    `softcap` is always 0.0, which FlashAttention's inner functions take to mean none.
    """
    spec = inspect.getfullargspec(getattr(func, "_init_fn", func))
    defaults = dict.fromkeys(spec.args)
    defaults.update(zip(reversed(spec.args), reversed(spec.defaults or ()), strict=False))
    return defaults | {"softcap": 0.0} if "softcap" in defaults else defaults


@eager
def flatten_varlen_lse(lse: Tensor, cu_seqlens: Tensor) -> Tensor:
    """From `[documents, heads, longest]` to `[heads, tokens]`."""
    lengths = np.diff(read_boundaries(cu_seqlens))
    _check_padded(lse, lengths)
    document, position = _places(lengths, lse.device)
    return lse.transpose(0, 1)[:, document, position].contiguous()


@eager
def unflatten_varlen_lse(lse: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
    """From `[tokens, heads, 1]` to `[documents, heads, max_seqlen]`, padded with -inf."""
    lengths = np.diff(read_boundaries(cu_seqlens))
    if lse.dim() < 2 or lse.shape[2:] not in ((), (1,)) or len(lse) < lengths.sum():
        raise ValueError(f"lse has shape {tuple(lse.shape)}; pass [{lengths.sum()}, heads, 1]")
    if int(max_seqlen) < lengths.max():
        raise ValueError(f"max_seqlen is {max_seqlen}; pass {lengths.max()} or more")
    document, position = _places(lengths, lse.device)
    padded = lse.new_full((len(lengths), lse.shape[1], int(max_seqlen)), -torch.inf)
    padded[document, :, position] = lse[: len(document)].flatten(1)
    return padded


@eager
def get_half_index(cu_seqlens: Tensor, *, front: bool) -> slice | Tensor:
    """Picks the front or back half of every document: a slice for one, else a CPU bool mask."""
    lengths = np.diff(read_boundaries(cu_seqlens))
    if len(lengths) == 1:
        middle = int(lengths[0]) // 2
        return slice(None, middle) if front else slice(middle, None)
    halves = np.stack([lengths // 2, lengths - lengths // 2], axis=1).ravel()
    return torch.from_numpy(np.repeat(np.tile([bool(front), not front], len(lengths)), halves))


@eager
def get_half_lse(lse: Tensor, cu_seqlens: Tensor, *, front: bool) -> Tensor:
    """The front or back half of every document, in a tensor half as long, padded with -inf.

    `lse` is `[heads, tokens]` or `[documents, heads, longest]`.
    """
    boundaries = read_boundaries(cu_seqlens)
    half, odd = np.divmod(np.diff(boundaries), 2)
    if odd.any():
        raise ValueError(f"cu_seqlens gives document {odd.argmax()} an odd length; pass even ones")
    skipped = np.zeros_like(half) if front else half
    result = lse.new_full((*lse.shape[:-1], lse.shape[-1] // 2), -torch.inf)
    if lse.dim() == 2:
        if lse.shape[1] < boundaries[-1]:
            raise ValueError(f"lse has shape {tuple(lse.shape)}; pass [heads, {boundaries[-1]}]")
        source = torch.as_tensor(ranges(boundaries[:-1] + skipped, half), device=lse.device)
        result[:, : len(source)] = lse[:, source]
    else:
        _check_padded(lse, 2 * half)
        document, position = _places(half, lse.device)
        source = torch.as_tensor(ranges(skipped, half), device=lse.device)
        result[document, :, position] = lse[document, :, source]
    return result


def _places(lengths: Array, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each token's document, and its position there."""
    document = np.repeat(np.arange(len(lengths)), lengths)
    position = ranges(np.zeros_like(lengths), lengths)
    return torch.as_tensor(document, device=device), torch.as_tensor(position, device=device)


def _check_padded(lse: Tensor, lengths: Array) -> None:
    if lse.dim() != 3 or len(lse) != len(lengths) or lse.shape[2] < lengths.max():
        raise ValueError(
            f"lse has shape {tuple(lse.shape)}; pass [{len(lengths)}, heads, {lengths.max()}]: "
            "a padded row for each document of cu_seqlens"
        )
