"""A batch as collators give it, read into one row without padding."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..planning.boundaries import Array, Integers, read_boundaries
from ..planning.mask import Mask
from ..runtime.call import Arguments

IGNORED = -100  # The label of a token that has no target.
# The keys with which transformers' collators tell the documents of a pack apart.
COLLATED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Pack(NamedTuple):
    """A whole batch as one row, on the CPU. A place is an index in the flattened batch."""

    tokens: Array  # [3, tokens]: ids, positions and targets.
    boundaries: Array
    places: Array  # Each token's place. The tokens that `filled` adds have none, and come last.
    sources: Array  # [batch, tokens]: the token of the pack that stands for each place, or -1.
    seen: Array | None = None  # If padding was kept: False for it, as no token may attend to it.
    parents: Array | None = None  # If `boundaries` are those of a tree's segments.


def pack_rows(
    input_ids: Any, labels: Any, position_ids: Any, cu_seqlens: Any, mask: Any,
    needed: Array | None = None,
) -> Pack:  # fmt: skip
    """Joins the rows. It uses NumPy, which is quicker at this size, as the GPU often waits for it.

    Padding is dropped. With `needed`, it is kept between a row's first and last places that are
    real or needed, because a sliding window counts the padding in between.
    """
    ids = read_rows("input_ids", input_ids)
    labels = ids if labels is None else read_rows("labels", labels, ids.shape)
    kept = real = np.ones(ids.shape, bool) if mask is None else read_mask(mask, ids.shape)
    if needed is not None and mask is not None:
        ends, since = real | needed, np.logical_or.accumulate
        kept = since(ends, 1) & since(ends[:, ::-1], 1)[:, ::-1]
    count = len(place := np.flatnonzero(kept))
    packed, positions, targets = tokens = np.zeros((3, count), np.int64)
    seen = real.take(place)

    edges = np.arange(len(ids) + 1) * ids.shape[1]
    if cu_seqlens is not None:
        edges = np.append(edges, _read_edges(cu_seqlens, ids))
    boundaries = np.unique(place.searchsorted(edges))
    if position_ids is None:
        positions[:] = np.arange(count) - boundaries[:-1].repeat(np.diff(boundaries))
    else:
        given = read_rows("position_ids", position_ids, ids.shape, (1, ids.shape[1]))
        positions[:] = np.broadcast_to(given, ids.shape).take(place)
        if cu_seqlens is None:
            falls = (np.diff(positions[seen]) <= 0) & (np.diff(place[seen] // ids.shape[1]) == 0)
            starts = np.flatnonzero(seen)[1:][falls]
            boundaries = np.union1d(boundaries, starts)

    packed[:], targets[:-1] = ids.take(place), labels.take(place[1:])
    targets[boundaries[1:] - 1] = IGNORED
    check_targets(targets)
    sources = np.full(ids.shape, -1)
    sources[kept] = np.arange(count)
    return Pack(tokens, boundaries, place, sources, None if seen.all() else seen)


def filled(pack: Pack, least: int) -> Pack:
    """Models crash on zero tokens, so one-token documents fill any rank that would be empty."""
    if (missing := least - (count := pack.tokens.shape[1])) <= 0:
        return pack
    return pack._replace(
        tokens=np.hstack([pack.tokens, np.tile([[0], [0], [IGNORED]], missing)]),
        boundaries=np.append(pack.boundaries, np.arange(count, least) + 1),
        seen=None if pack.seen is None else np.append(pack.seen, [True] * missing),
        parents=None if pack.parents is None else np.append(pack.parents, [-1] * missing),
    )


def mask_of(pack: Pack) -> Mask | None:
    """None if each document is causal, and no more."""
    if pack.parents is not None:
        return Mask.tree(pack.boundaries, pack.parents)
    return None if pack.seen is None else Mask.causal(pack.boundaries) & unpadded(pack)


def unpadded(pack: Pack) -> Mask:
    """Each token sees all of its document but the padding."""
    seen: Any = pack.seen
    edges = np.union1d(pack.boundaries, np.flatnonzero(np.diff(seen)) + 1)
    start, stop = (x[seen[edges[:-1]]] for x in (edges[:-1], edges[1:]))
    document = pack.boundaries.searchsorted(stop)
    rows = pack.boundaries[document - 1], pack.boundaries[document]
    return Mask.from_ranges((len(seen), len(seen)), np.stack([*rows, start, stop], 1))


def check_targets(targets: Array) -> None:
    if len(bad := targets[(targets < 0) & (targets != IGNORED)]):
        raise ValueError(f"labels holds {bad[0]}; pass token ids, and {IGNORED} for no target")


def collated_edges(collated: dict[str, Any], cu_seqlens: Any, position_ids: Any) -> Any:
    """The boundaries under any of their names. Other keys pass only if they add nothing."""
    given = [collated.get("cu_seq_lens_q"), collated.get("cu_seq_lens_k"), cu_seqlens]
    edges = [read_boundaries(x) for x in given if x is not None]
    if not all(np.array_equal(x, edges[0]) for x in edges):
        raise ValueError("cu_seqlens, cu_seq_lens_q and cu_seq_lens_k differ; pass one of them")
    for name, value in collated.items():
        if name == "seq_idx":
            redundant = bool(edges) or position_ids is not None
        elif name == "token_type_ids":
            redundant = isinstance(value, Tensor) and not value.any()
        else:
            redundant = name in COLLATED
        if not redundant:
            raise bad_argument(name, value, "it cannot be sharded, so leave it out")
    return edges[0] if edges else None


def read_rows(name: str, x: Any, *shapes: tuple[int, ...]) -> Array:
    if not isinstance(x, Tensor) or x.dim() != 2 or x.is_floating_point() or x.is_complex():
        raise bad_argument(name, x, "pass a [batch, tokens] tensor of integers")
    if shapes and x.shape not in shapes:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but input_ids {shapes[0]}; "
            "pass both whole, neither shifted nor sharded"
        )
    return x.to("cpu", torch.int64).numpy()


def read_mask(mask: Any, shape: tuple[int, ...]) -> Array:
    if isinstance(mask, Tensor) and len(bad := mask[(mask != 0) & (mask != 1)]):
        raise ValueError(
            f"attention_mask holds {bad[0]}; pass 1 for a token and 0 for padding, "
            "and mark documents with cu_seqlens or position_ids"
        )
    flags = mask != 0 if isinstance(mask, Tensor) else mask
    return read_rows("attention_mask", flags, shape) != 0


def _read_edges(cu_seqlens: Integers, ids: Array) -> Array:
    edges = read_boundaries(cu_seqlens)
    if edges[-1] != ids.size:
        raise ValueError(
            f"cu_seqlens ends at {edges[-1]}, but input_ids of shape {ids.shape} has "
            f"{ids.size} tokens; pass the boundaries in input_ids.flatten(), padding included"
        )
    return edges


def bad_argument(name: str, value: Any, remedy: str) -> ValueError:
    """The error that `attention` would word."""
    (arguments := Arguments()).complain(name, value, remedy)
    return ValueError(arguments.error)
