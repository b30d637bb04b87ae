"""The masks that `--mask` names. docs/masks.md draws each kind."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..planning.boundaries import Array, read_boundaries
from ..planning.limits import MAX_TOKENS
from ..planning.mask import Mask
from ..planning.runs import ranges
from ..planning.trapezoids import check_pieces
from .lengths import number


def _blocks(cu: Array, size: int, first: int = 0) -> tuple[Array, Array]:
    """Cuts each document from position `first` on. Gives each block's start and document's end."""
    counts = np.maximum(-((first - np.diff(cu)) // size), 0)
    check_pieces(int(counts.sum()))
    starts = (cu[:-1] + first).repeat(counts) + size * ranges(0 * counts, counts)
    return starts, cu[1:].repeat(counts)


def _rectangles(cu: Array, queries: tuple[Array, Array], keys: tuple[Array, Array]) -> Mask:
    """Each side is an array of starts and one of stops."""
    return Mask.from_ranges((cu[-1], cu[-1]), np.stack([*queries, *keys], 1))


def _head(cu: Array, length: int) -> tuple[Array, Array]:
    return cu[:-1], np.minimum(cu[:-1] + length, cu[1:])


def _prefix(cu: Array, length: int) -> Mask:
    return Mask.causal(cu) | _rectangles(cu, _head(cu, length), _head(cu, length))


def _chunks(cu: Array, size: int) -> Mask:
    return Mask.causal(np.union1d(cu, _blocks(cu, size)[0]))


def _frames(cu: Array, size: int) -> Mask:
    return Mask.causal(cu) | Mask.full(np.union1d(cu, _blocks(cu, size)[0]))


def _images(cu: Array, size: int, every: int) -> Mask:
    if size > every:
        raise ValueError(f"--mask is images {size} {every}; pass a SIZE of at most EVERY")
    starts, ends = _blocks(cu, every, every - size)
    images = starts, np.minimum(starts + size, ends)
    return Mask.causal(cu) | _rectangles(cu, images, images)


def _answers(cu: Array, prompt: int, length: int) -> Mask:
    edges = np.union1d(cu, _blocks(cu, length, prompt)[0])
    # A segment's root is the prompt, which is the first segment of its document.
    root = edges.searchsorted(cu[cu.searchsorted(edges[:-1], "right") - 1])
    return Mask.tree(edges, np.where(root == np.arange(len(root)), -1, root))


def _global(cu: Array, reach: int, count: int) -> Mask:
    head, whole = _head(cu, count), (cu[:-1], cu[1:])
    both = _rectangles(cu, head, whole) | _rectangles(cu, whole, head)
    return Mask.window(cu, reach, reach) | both


def _streaming(cu: Array, reach: int, count: int) -> Mask:
    return _global(cu, reach, count) & Mask.causal(cu)


_KINDS: dict[str, tuple[str, Callable[..., Mask]]] = {
    "prefix": ("LENGTH", _prefix),
    "chunks": ("SIZE", _chunks),
    "frames": ("SIZE", _frames),
    "images": ("SIZE EVERY", _images),
    "answers": ("PROMPT LENGTH", _answers),
    "streaming": ("REACH COUNT", _streaming),
    "global": ("REACH COUNT", _global),
}
USAGE = ", ".join(f"{kind} {sizes}" for kind, (sizes, _) in _KINDS.items())


class Named(NamedTuple):
    """A kind of mask, which holds in each document."""

    kind: str
    sizes: tuple[int, ...]

    def over(self, cu_seqlens: Sequence[int]) -> Mask:
        return _KINDS[self.kind][1](read_boundaries(cu_seqlens), *self.sizes)

    def __str__(self) -> str:
        return " ".join(map(str, (self.kind, *self.sizes)))


def named(words: list[str]) -> Named:
    kind, sizes = words[0], [number(word) for word in words[1:]]
    whole = all(1 <= size <= MAX_TOKENS and size.is_integer() for size in sizes)
    if kind not in _KINDS or len(sizes) != len(_KINDS[kind][0].split()) or not whole:
        usage = f"{kind} {_KINDS[kind][0]}" if kind in _KINDS else f"one of {USAGE}"
        raise ValueError(
            f"--mask is {' '.join(words)}; pass {usage}, with sizes from 1 to {MAX_TOKENS} tokens"
        )
    return Named(kind, tuple(map(int, sizes)))
