"""`--mask` and `--keys`, which `check` and `plan` share. docs/masks.md shows each kind."""

import argparse
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ..planning.boundaries import Array, read_boundaries
from ..planning.mask import Mask
from ..planning.runs import ranges
from ..planning.trapezoids import check_pieces
from .plan_lengths import typed


def _blocks(cu: Array, size: int, first: int = 0) -> tuple[Array, Array]:
    """Where blocks of `size` begin, from position `first` of each document on, and its end."""
    counts = np.maximum(-((first - np.diff(cu)) // size), 0)
    check_pieces(int(counts.sum()))
    starts = (cu[:-1] + first).repeat(counts) + size * ranges(0 * counts, counts)
    return starts, cu[1:].repeat(counts)


def _rectangles(cu: Array, *sides: Array) -> Mask:
    return Mask.from_ranges((cu[-1], cu[-1]), np.stack(sides, 1))


def _head(cu: Array, length: int) -> tuple[Array, Array]:
    return cu[:-1], np.minimum(cu[:-1] + length, cu[1:])


def _prefix(cu: Array, length: int) -> Mask:
    return Mask.causal(cu) | _rectangles(cu, *_head(cu, length) * 2)


def _chunks(cu: Array, size: int) -> Mask:
    return Mask.causal(np.union1d(cu, _blocks(cu, size)[0]))


def _frames(cu: Array, size: int) -> Mask:
    return Mask.causal(cu) | Mask.full(np.union1d(cu, _blocks(cu, size)[0]))


def _images(cu: Array, size: int, every: int) -> Mask:
    if size > every:
        raise ValueError(f"--mask is images {size} {every}; pass a SIZE of at most EVERY")
    starts, ends = _blocks(cu, every, every - size)
    return Mask.causal(cu) | _rectangles(cu, *(starts, np.minimum(starts + size, ends)) * 2)


def _answers(cu: Array, prompt: int, length: int) -> Mask:
    edges = np.union1d(cu, _blocks(cu, length, prompt)[0])
    root = edges.searchsorted(cu[cu.searchsorted(edges[:-1], "right") - 1])
    return Mask.tree(edges, np.where(root == np.arange(len(root)), -1, root))


def _global(cu: Array, reach: int, count: int) -> Mask:
    head, whole = _head(cu, count), (cu[:-1], cu[1:])
    both = _rectangles(cu, *head, *whole) | _rectangles(cu, *whole, *head)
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
_USAGE = ", ".join(f"{kind} {sizes}" for kind, (sizes, _) in _KINDS.items())


class Named(NamedTuple):
    """A kind of mask, which holds in each document."""

    kind: str
    sizes: tuple[int, ...]

    def over(self, cu_seqlens: Sequence[int]) -> Mask:
        return _KINDS[self.kind][1](read_boundaries(cu_seqlens), *self.sizes)

    def __str__(self) -> str:
        return " ".join(map(str, (self.kind, *self.sizes)))


def add_arguments(add: Callable[..., Any]) -> None:
    add("--no-causal", dest="causal", action="store_false", help="let tokens see later ones")
    add("--window", nargs=2, type=int, default=(-1, -1), metavar=("LEFT", "RIGHT"))
    add("--mask", nargs="+", metavar=("KIND", "SIZE"), help=f"in place of those: {_USAGE}")
    add("--keys", nargs="+", metavar="LENGTH", help="of all documents' keys, or of each one's")


def named(args: argparse.Namespace) -> Named | None:
    if not args.mask:
        return None
    refuse("--mask", "it says all that a token sees", args, "--no-causal", "--window", "--keys")
    kind, *given = args.mask
    sizes = _lengths("--mask", given) if kind in _KINDS and given else []
    if kind not in _KINDS or len(sizes) != len(_KINDS[kind][0].split()) or not all(sizes):
        raise ValueError(
            f"--mask is {' '.join(args.mask)}; pass one of {_USAGE}, with sizes from 1"
        )
    return Named(kind, tuple(sizes))


def key_boundaries(args: argparse.Namespace, documents: int) -> list[int] | None:
    if not args.keys:
        return None
    if len(lengths := _lengths("--keys", args.keys)) not in (1, documents):
        raise ValueError(
            f"--keys has {len(lengths)} lengths, but there are {documents} documents; "
            "pass one for each, or one for all"
        )
    lengths *= documents // len(lengths)
    return read_boundaries([0, *accumulate(lengths)], "--keys").tolist()


def refuse(flag: str, reason: str, args: argparse.Namespace, *others: str) -> None:
    """Raises if any of the `others` is given beside `flag`."""
    given = vars(args) | {"no-causal": not args.causal, "window": tuple(args.window) != (-1, -1)}
    if clashes := [other for other in others if given[other[2:]]]:
        raise ValueError(
            f"{flag} does not go with {' or '.join(clashes)}: {reason}; leave out one or the other"
        )


def _lengths(flag: str, words: list[str]) -> list[int]:
    try:
        return typed(words)
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None
