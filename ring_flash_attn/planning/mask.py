"""Which keys each query sees. docs/masks.md shows each kind."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from . import trapezoids
from .boundaries import Array, Integers, integer_array, read_boundaries, to_host
from .eager import eager
from .layers import Layer, layers_of
from .limits import MAX_TOKENS, is_integer
from .runs import ranges
from .trapezoids import Trapezoids

DIGEST_WORDS = 2
MASK_REMEDY = "pass a Mask, such as Mask.causal(cu_seqlens) or Mask.from_dense(visible)"
_DENSE_AT_ONCE = 2**24  # Elements, which bounds the memory of reading a dense mask.


class Window(NamedTuple):
    """The mask of a layout's own documents: how far a query sees before and after itself."""

    left: int
    right: int

    @classmethod
    def of(cls, causal: bool, window: Sequence[int] = (-1, -1)) -> "Window":
        left, right = [MAX_TOKENS if side < 0 else min(int(side), MAX_TOKENS) for side in window]
        return cls(left, 0 if causal else right)

    def over(self, queries: Array, keys: Array) -> Trapezoids:
        """Documents with these boundaries. The last query of each lines up with its last key."""
        shift = keys[1:] - queries[1:]
        sides = queries[:-1], queries[1:], keys[:-1], keys[1:]
        return Trapezoids.tightened(*sides, shift - self.left, shift + (self.right + 1))


class Mask:
    """Which keys each query sees, by global token index. Immutable, and the same on every rank.

    Make one with a class method, and combine them with `|` and `&`. Masks that show the same pairs
    are equal. `cu_seqlens` is as for `Layout`. `kv_cu_seqlens` gives the same documents' keys, if
    they are not the queries' tokens; a document's last query then lines up with its last key.
    """

    def __init__(self, shape: tuple[int, int], shapes: Trapezoids) -> None:
        self._shape, self._shapes, self._layers = shape, shapes, layers_of(shapes)
        body = np.concatenate([shape, *shapes], dtype=np.int64)
        self._digest, self._code = encode(body)

    @classmethod
    def full(
        cls, cu_seqlens: int | Integers, kv_cu_seqlens: int | Integers | None = None
    ) -> "Mask":
        """A document's queries see all of its keys."""
        return cls.window(cu_seqlens, -1, -1, kv_cu_seqlens)

    @classmethod
    def causal(
        cls, cu_seqlens: int | Integers, kv_cu_seqlens: int | Integers | None = None
    ) -> "Mask":
        """A query sees its document's keys up to itself."""
        return cls.window(cu_seqlens, -1, 0, kv_cu_seqlens)

    @classmethod
    @eager
    def window(
        cls, cu_seqlens: int | Integers, left: int, right: int,
        kv_cu_seqlens: int | Integers | None = None,
    ) -> "Mask":  # fmt: skip
        """A query sees so far to the left and right in its document, inclusive; -1 is unbounded."""
        for name, side in (("left", left), ("right", right)):
            if not is_integer(side) or side < -1:
                raise ValueError(f"{name} is {side!r}; pass a token count, or -1 for no bound")
        queries = keys = read_boundaries(cu_seqlens)
        if kv_cu_seqlens is not None:
            keys = read_boundaries(kv_cu_seqlens, "kv_cu_seqlens")
        if len(keys) != len(queries):
            raise ValueError(
                f"kv_cu_seqlens has {len(keys) - 1} documents, but cu_seqlens {len(queries) - 1}; "
                "pass the keys' boundaries of the same documents"
            )
        shapes = Window.of(False, (left, right)).over(queries, keys)
        return cls((int(queries[-1]), int(keys[-1])), trapezoids.covered(shapes))

    @classmethod
    @eager
    def tree(cls, cu_seqlens: int | Integers, parents: Integers) -> "Mask":
        """A segment sees itself causally, and all of its ancestors.

        `parents[i]` is the number of an earlier segment, or -1 for a root.
        """
        edges, parent = read_boundaries(cu_seqlens), integer_array(parents, "parents")
        segment = np.arange(len(edges) - 1)
        if len(parent) != len(segment):
            raise ValueError(
                f"parents has {len(parent)} entries, but cu_seqlens {len(segment)} segments; "
                "pass one for each"
            )
        if (bad := np.flatnonzero((parent < -1) | (parent >= segment))).size:
            raise ValueError(
                f"parents[{bad[0]}] is {parent[bad[0]]}; pass an earlier segment, or -1 for a root"
            )
        shapes = [Window.of(True).over(edges, edges), *_ancestors(edges, parent)]
        return cls((int(edges[-1]),) * 2, trapezoids.covered(Trapezoids.chain(shapes)))  # type: ignore[arg-type]

    @classmethod
    @eager
    def from_ranges(cls, shape: Sequence[int], rectangles: Any) -> "Mask":
        """`shape` is (queries, keys), and a rectangle is (q_start, q_stop, k_start, k_stop).

        Rectangles may overlap, and a pair in several counts once.
        """
        sizes = integer_array(shape, "shape")
        if len(sizes) != 2 or not ((sizes >= 0) & (sizes <= MAX_TOKENS)).all():
            raise ValueError(
                f"shape is {tuple(sizes.tolist())}; pass (queries, keys), from 0 to {MAX_TOKENS}"
            )
        given = integer_array(rectangles, "rectangles", "q_start, q_stop, k_start, k_stop")
        start, stop = given[:, ::2], given[:, 1::2]
        if (bad := np.flatnonzero(((start < 0) | (start > stop) | (stop > sizes)).any(1))).size:
            raise ValueError(
                f"rectangles[{bad[0]}] is {tuple(given[bad[0]].tolist())}; pass 0 <= q_start <= "
                f"q_stop <= {sizes[0]} and 0 <= k_start <= k_stop <= {sizes[1]}"
            )
        return cls(tuple(sizes.tolist()), trapezoids.union(Trapezoids.tightened(*given.T)))

    @classmethod
    @eager
    def from_dense(cls, visible: torch.Tensor) -> "Mask":
        """From a bool tensor of [queries, keys]."""
        remedy = "pass a bool tensor of [queries, keys]"
        if not isinstance(visible, torch.Tensor):
            raise ValueError(f"visible is a {type(visible).__name__}; {remedy}")
        if visible.dtype != torch.bool or visible.dim() != 2:
            raise ValueError(
                f"visible is {visible.dtype} of shape {tuple(visible.shape)}; {remedy}"
            )
        if visible.is_meta or visible.layout != torch.strided:
            raise ValueError("visible is sparse or on the meta device; pass one with every value")
        (queries, keys), found = visible.shape, [np.zeros((2, 0), np.int64)]
        step = max(1, _DENSE_AT_ONCE // max(keys, 1))
        for top in range(0, queries, step):
            rows = to_host(visible[top : top + step]).numpy()
            row, column = np.nonzero(np.diff(rows, prepend=False, append=False))
            found.append(np.stack([row + top, column]))
            trapezoids.check_layers(int(np.bincount(row).max(initial=0)) // 2)
            trapezoids.check_pieces(sum(x.shape[1] for x in found) // 2)
        row, column = np.hstack(found)
        return cls((queries, keys), trapezoids.of_spans(row[::2], column[::2], column[1::2]))

    @property
    def shape(self) -> tuple[int, int]:
        """(queries, keys)"""
        return self._shape

    @eager
    def dense(self) -> torch.Tensor:
        """A new bool tensor of [queries, keys], on the CPU."""
        edges = np.zeros((self._shape[0], self._shape[1] + 1), np.int8)
        height = self._shapes.row_stop - self._shapes.row
        row = ranges(self._shapes.row, height)
        first, stop = Trapezoids(*(x.repeat(height) for x in self._shapes)).at(row)
        edges[row, first], edges[row, stop] = 1, -1  # No two ranges of a row touch.
        return torch.from_numpy(edges[:, :-1].cumsum(1, dtype=np.int8).view(bool))

    def __or__(self, other: "Mask") -> "Mask":
        return self._with(other, 1) if isinstance(other, Mask) else NotImplemented

    def __and__(self, other: "Mask") -> "Mask":
        return self._with(other, 2) if isinstance(other, Mask) else NotImplemented

    @eager
    def _with(self, other: "Mask", times: int) -> "Mask":
        if other._shape != self._shape:
            raise ValueError(
                f"the masks have shapes {self._shape} and {other._shape}; pass masks of one shape"
            )
        both = Trapezoids.chain([self._shapes, other._shapes])
        return Mask(self._shape, trapezoids.covered(both, times))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[object, ...]:
        # Pickled masks name this function. A tensor would travel through shared memory.
        return decode, (self._code.tolist(),)

    def __repr__(self) -> str:
        return f"Mask(shape={self._shape}, layers={len(self._layers)}, id={self._digest[:6].hex()})"


def encode(body: Array) -> tuple[bytes, torch.Tensor]:
    """A digest of these int64, and the form in which a mask or layout enters the registered op.

    As a tensor, a new pack is new data and not a new graph. The digest in front finds the cached
    plan without a pass over the rest.
    """
    digest = hashlib.blake2b(body.data, digest_size=8 * DIGEST_WORDS).digest()
    with torch.inference_mode(False):  # Autograd may have to save it later.
        return digest, torch.from_numpy(np.concatenate([np.frombuffer(digest, np.int64), body]))


def decode(code: Array | list[int]) -> Mask:
    """The mask whose `_code` this is."""
    shape, shapes = np.split(np.array(code[DIGEST_WORDS:], np.int64), [2])
    return Mask(tuple(shape.tolist()), Trapezoids(*shapes.reshape(6, -1)))


def check_alone(mask: object, causal: object, window: Sequence[int]) -> None:
    """A mask is the whole truth. `causal` is false if the caller left it out."""
    if not isinstance(mask, Mask):
        raise ValueError(f"mask is a {type(mask).__name__}; {MASK_REMEDY}")
    if causal or tuple(window) != (-1, -1):
        name, value = ("causal", causal) if causal else ("window", tuple(window))
        raise ValueError(
            f"{name} is {value}, but there is a mask too, which says all that a query sees; "
            f"leave {name} out, and pass mask & Mask.{name}(...) if you mean both"
        )


def layers_for(mask: Mask | Window, queries: Array, keys: Array) -> list[Layer]:
    """`queries` and `keys` are the boundaries of the layouts' documents."""
    return mask._layers if isinstance(mask, Mask) else [Layer(mask.over(queries, keys))]


def _ancestors(edges: Array, parent: Array) -> list[Trapezoids]:
    """Each segment against its ancestors. Those that lie end to end are one rectangle."""
    empty = np.append(np.diff(edges) == 0, False)
    while (skip := empty[parent]).any():
        parent = np.where(skip, parent[parent], parent)
    # The earliest ancestor from which the tokens run on, without a gap, to each segment.
    segment = np.arange(len(parent))
    runs_on = (parent >= 0) & (edges[parent + 1] == edges[:-1])
    top = np.maximum.accumulate(np.where(runs_on | empty[:-1], 0, segment))
    found, segment, above = [], segment[~empty[:-1]], parent[~empty[:-1]]
    while (more := above >= 0).any():
        segment, above = segment[more], above[more]
        sides = edges[segment], edges[segment + 1], edges[top[above]], edges[above + 1]
        found.append(Trapezoids.tightened(*sides))
        trapezoids.check_layers(len(found))
        trapezoids.check_pieces(sum(len(x.row) for x in found))
        above = parent[top[above]]
    return found
