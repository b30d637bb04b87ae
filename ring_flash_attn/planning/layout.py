"""Which tokens of a pack each rank holds."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch

from . import balance, cuts
from .boundaries import Array, Integers, integer_array, read_boundaries
from .cuts import Cut
from .eager import eager
from .limits import check_mask, check_rank, check_world_size
from .mask import DIGEST_WORDS, Mask, Window, check_alone, encode
from .runs import Runs

_CUTS: dict[str, Callable[[Array, int], Cut]] = {
    "contiguous": cuts.contiguous,
    "contiguous per document": cuts.per_document,
    "zigzag": cuts.zigzag,
    "striped": cuts.striped,
}
_KINDS = (*_CUTS, "from_indices", "balanced")


class Layout:
    """How a pack of documents is split over the ranks. Immutable, and the same on every rank.

    Make one with a class method. `cu_seqlens` holds the global document boundaries, from 0, as a
    list, array or tensor; an int stands for one sequence of that length. A batch is several packs
    with one layout.
    """

    def __init__(self, kind: str, boundaries: Array, world_size: int, given: Runs | None = None):
        self._kind, self._boundaries, self._given = kind, boundaries, given
        self._world_size = check_world_size(world_size)

        header = [_KINDS.index(kind), self._world_size, len(boundaries)]
        cut = [] if given is None else [given.length, given.owner]
        self._digest, self._code = encode(
            np.concatenate([header, boundaries, *cut], dtype=np.int64)
        )

    @classmethod
    @eager
    def contiguous(
        cls, cu_seqlens: int | Integers, world_size: int, per_document: bool = False
    ) -> "Layout":
        """Rank r holds chunk r of the whole pack or, with `per_document`, of each document."""
        kind = "contiguous per document" if per_document else "contiguous"
        return cls(kind, read_boundaries(cu_seqlens), world_size)

    @classmethod
    @eager
    def zigzag(cls, cu_seqlens: int | Integers, world_size: int) -> "Layout":
        """Rank r of W holds chunks r and 2W-1-r of each document, which evens out causal work."""
        return cls("zigzag", read_boundaries(cu_seqlens), world_size)

    @classmethod
    @eager
    def striped(cls, cu_seqlens: int | Integers, world_size: int) -> "Layout":
        """Token t of the pack is on rank t % W."""
        return cls("striped", read_boundaries(cu_seqlens), world_size)

    @classmethod
    @eager
    def balanced(
        cls,
        cu_seqlens: int | Integers,
        world_size: int,
        causal: bool | None = None,
        window: tuple[int, int] = (-1, -1),
        *,
        mask: Mask | None = None,
    ) -> "Layout":
        """Equal tokens and equal work, with short documents kept whole.

        The work is that under `mask`, or else under `causal`, true by default, and `window`.
        Any mask gives exact results on it. Unlike the others, its cut may improve in a release.
        """
        boundaries, world_size = read_boundaries(cu_seqlens), check_world_size(world_size)
        check_mask(is_causal := True if causal is None else causal, window)
        if mask is not None:
            check_alone(mask, causal is not None and repr(causal), window)
            if mask.shape[0] != boundaries[-1]:
                raise ValueError(
                    f"mask has shape {mask.shape}, but cu_seqlens ends at {boundaries[-1]}; "
                    "pass the boundaries of the mask's queries"
                )
        cut = balance.balanced(boundaries, world_size, mask or Window.of(is_causal, window))
        return cls("balanced", boundaries, world_size, cut)

    @classmethod
    @eager
    def from_indices(
        cls, cu_seqlens: int | Integers, indices_by_rank: Sequence[Integers]
    ) -> "Layout":
        """A sharding that you already have: each rank's global token indices, ascending."""
        boundaries = read_boundaries(cu_seqlens)
        if not hasattr(indices_by_rank, "__len__") or not len(indices_by_rank):
            raise ValueError(
                f"indices_by_rank is {indices_by_rank!r}; pass one list of indices for each rank"
            )
        world_size = check_world_size(len(indices_by_rank))
        owner = _owners(indices_by_rank, int(boundaries[-1]))
        start = np.flatnonzero(np.diff(owner, prepend=-1))
        runs = Runs(np.diff(start, append=len(owner)), owner[start], world_size)
        return cls("from_indices", boundaries, world_size, runs)

    @property
    def world_size(self) -> int:
        return self._world_size

    @property
    def num_tokens(self) -> int:
        """The length of the whole pack."""
        return int(self._boundaries[-1])

    @property
    def cu_seqlens(self) -> torch.Tensor:
        """The global document boundaries, as a new int64 CPU tensor."""
        return torch.from_numpy(self._boundaries.copy())

    @eager
    def indices(self, rank: int) -> torch.Tensor:
        """The global index of each of the rank's tokens: int64, ascending, on the CPU."""
        return torch.from_numpy(self._cut.indices(check_rank(rank, self._world_size)))

    @eager
    def positions(self, rank: int) -> torch.Tensor:
        """The position of each of the rank's tokens inside its document, for RoPE."""
        index = self.indices(rank).numpy()
        document = np.searchsorted(self._boundaries, index, side="right") - 1
        return torch.from_numpy(index - self._boundaries[document])

    @eager
    def shard(self, x: torch.Tensor, rank: int, dim: int = 0) -> torch.Tensor:
        """The rank's part of `x`, which holds the whole pack along `dim`."""
        check_length(x, "x", dim, self.num_tokens, "the whole pack")
        return x.index_select(dim, _send_to(self.indices(rank), x.device))

    @eager
    def unshard(self, parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
        """Every rank's part, joined along `dim` in global order."""
        if len(parts) != self._world_size:
            raise ValueError(
                f"parts has {len(parts)} tensors, but the layout has {self._world_size} ranks; "
                "pass one for each rank"
            )
        for rank, part in enumerate(parts):
            check_length(part, f"parts[{rank}]", dim, self._cut.counts[rank], f"rank {rank}")
        order = torch.empty(self.num_tokens, dtype=torch.int64, device="cpu")
        held = torch.cat([self.indices(rank) for rank in range(self._world_size)])
        order[held] = torch.arange(self.num_tokens, device="cpu")
        return torch.cat(list(parts), dim).index_select(dim, _send_to(order, parts[0].device))

    @cached_property
    def _cut(self) -> Cut:
        if self._given:
            return cuts.listed(self._given)
        return _CUTS[self._kind](self._boundaries, self._world_size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[object, ...]:
        # Data loaders pickle layouts; a tensor would travel through shared memory.
        return Layout, (self._kind, self._boundaries, self._world_size, self._given)

    def __repr__(self) -> str:
        return (
            f"Layout({self._kind}, tokens={self.num_tokens}, "
            f"documents={len(self._boundaries) - 1}, ranks={self._world_size}, "
            f"id={self._digest[:6].hex()})"
        )


def decode(code: torch.Tensor) -> Layout:
    """The layout whose `_code` this is."""
    words = code.numpy()[DIGEST_WORDS:]
    kind, world_size, count = words[:3].tolist()
    boundaries, cut = np.split(words[3:].copy(), [count])
    length, owner = np.split(cut, 2)
    given = None if _KINDS[kind] in _CUTS else Runs(length, owner, world_size)
    return Layout(_KINDS[kind], boundaries, world_size, given)


def digest_of(x: Layout | Mask | torch.Tensor | None) -> bytes | None:
    """Of a layout or mask, or of its `_code`."""
    if isinstance(x, torch.Tensor):
        return x.numpy()[:DIGEST_WORDS].tobytes()
    return x and x._digest  # type: ignore[return-value]


def check_length(x: torch.Tensor, name: str, dim: int, length: int, holder: str) -> None:
    if not isinstance(x, torch.Tensor):
        raise ValueError(f"{name} is a {type(x).__name__}; pass a tensor")
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise ValueError(
            f"dim is {dim!r}, but {name} has shape {tuple(x.shape)}; name the token dimension"
        )
    if x.shape[dim] != length:
        raise ValueError(
            f"{name} has {x.shape[dim]} tokens along dim {dim}, but the layout gives {holder} "
            f"{length}; check dim, and cut tensors with layout.shard"
        )


def _send_to(index: torch.Tensor, device: torch.device) -> torch.Tensor:
    # A copy from pageable memory would wait for the GPU.
    if device.type == "cuda":
        return index.pin_memory().to(device, non_blocking=True)
    return index.to(device)


def _owners(indices_by_rank: Sequence[Integers], tokens: int) -> Array:
    owner = np.full(tokens, -1)
    for rank, given in enumerate(indices_by_rank):
        name = f"indices_by_rank[{rank}]"
        index = integer_array(given, name)
        if (outside := index[(index < 0) | (index >= tokens)]).size:
            raise ValueError(f"{name} holds {outside[0]}; pass indices from 0 to {tokens - 1}")
        if (falls := np.flatnonzero(np.diff(index) <= 0)).size:
            raise ValueError(
                f"{name} goes from {index[falls[0]]} to {index[falls[0] + 1]}; "
                "keep each rank's tokens in ascending order, without repeats"
            )
        if (taken := index[owner[index] >= 0]).size:
            raise ValueError(
                f"{name} holds token {taken[0]}, and so does rank {owner[taken[0]]}; "
                "give each token to one rank"
            )
        owner[index] = rank
    if (missing := np.flatnonzero(owner < 0)).size:
        raise ValueError(f"indices_by_rank leaves out token {missing[0]}; give it to one rank")
    return owner
