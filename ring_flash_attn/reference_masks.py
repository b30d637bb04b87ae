"""The named kinds of mask, pair by pair, for `reference.Options.mask`. It shares no code either."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Whether the query at position i of a document sees the key at its position j.
_RULES: dict[str, Callable[..., Tensor]] = {
    "prefix": lambda i, j, length: (j <= i) | (j < length),
    "chunks": lambda i, j, size: (j <= i) & (i // size == j // size),
    "frames": lambda i, j, size: j // size <= i // size,
    "images": lambda i, j, size, every: (
        (j <= i) | ((i // every == j // every) & (i % every >= every - size))
    ),
    "answers": lambda i, j, prompt, length: (
        (j <= i) & ((j < prompt) | ((i - prompt) // length == (j - prompt) // length))
    ),
    "streaming": lambda i, j, reach, count: (j <= i) & ((i - j <= reach) | (j < count)),
    "global": lambda i, j, reach, count: ((i - j).abs() <= reach) | (i < count) | (j < count),
}


def within_one(kind: str, sizes: Sequence[int]) -> Callable[[Tensor, Tensor], Tensor]:
    """For a pack of one document."""
    return lambda i, j: _RULES[kind](i, j, *sizes)


def within_each(
    kind: str, sizes: Sequence[int], cu_seqlens: Sequence[int]
) -> Callable[[Tensor, Tensor], Tensor]:
    def sees(i: Tensor, j: Tensor) -> Tensor:
        edges = torch.tensor(cu_seqlens, device=i.device)
        mine, theirs = (edges[torch.searchsorted(edges, x, right=True) - 1] for x in (i, j))
        return (mine == theirs) & within_one(kind, sizes)(i - mine, j - theirs)

    return sees
