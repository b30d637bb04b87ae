"""Masks as spans: for each row of an attention matrix, the one range of columns that it sees.

A query sees a range of global indices, and every rank keeps its tokens in global order. So among
any rank's keys a query sees one range of rows, whatever the layout, the documents and the window.
The kernels know no other kind of mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .boundaries import Array
from .limits import MAX_TOKENS
from .runs import Ranges

# A backward computes this share of a rank's own block first, to hide the first keys' way, and the
# rest last, to hide that of the last gradients, which have twice the bytes.
EARLY_SHARE = 1 / 3


class Window(NamedTuple):
    """How many tokens a query sees before and after itself, inside its document."""

    left: int
    right: int

    @classmethod
    def of(cls, causal: bool, window: Sequence[int] = (-1, -1)) -> "Window":
        left, right = [MAX_TOKENS if side < 0 else min(int(side), MAX_TOKENS) for side in window]
        return cls(left, 0 if causal else right)

    def first(self, token: Array, start: Array) -> Array:
        """The first key that a token sees, in a document that begins at `start`."""
        return start if self.left == MAX_TOKENS else np.maximum(start, token - self.left)

    def stop(self, token: Array, end: Array) -> Array:
        """One past the last, in a document that stops at `end`."""
        ahead = self.right and np.minimum(end - token - 1, self.right)  # Never overflows int32.
        return token + (ahead + 1)

    @property
    def mirrored(self) -> "Window":
        """By which tokens a token is seen."""
        return Window(self.right, self.left)

    def seen_by(self, queries: Ranges, boundaries: Array) -> Ranges:
        """The keys that each non-empty range of queries sees. Each sees itself, so has no gap."""
        start = boundaries[np.searchsorted(boundaries, queries.first, "right") - 1]
        end = boundaries[np.searchsorted(boundaries, queries.stop)]
        first, stop = self.first(queries.first, start), self.stop(queries.stop - 1, end)
        return Ranges(first, stop, queries.tag)

    def pairs(self, queries: Any, length: Any) -> Any:
        """How many keys, in all, the first `queries` of a document see. Takes ints or arrays."""
        behind = _ramp(queries, self.left)
        ahead = self.right and _ramp(length, self.right) - _ramp(length - queries, self.right)
        return behind + queries + ahead


def _ramp(count: Any, cap: int) -> Any:
    """The sum of `min(i, cap)` over `range(count)`."""
    over = (count - cap) * (count > cap)
    return (count * (count - 1) - over * (over - 1)) // 2


class Queries(NamedTuple):
    """Tokens in global order, each with the global range [first, stop) that it sees."""

    token: Array
    document: Array
    first: Array
    stop: Array

    @classmethod
    def of(cls, token: Array, boundaries: Array, window: Window) -> "Queries":
        token, boundaries = token.astype(np.int32, copy=False), boundaries.astype(np.int32)
        counts = np.diff(np.searchsorted(token, boundaries))
        document = np.arange(len(counts), dtype=np.int32).repeat(counts)
        first = window.first(token, boundaries[:-1].repeat(counts))
        return cls(token, document, first, window.stop(token, boundaries[1:].repeat(counts)))

    def among(self, others: Array) -> "Spans":
        """What these tokens see of `others`, which are ascending global indices."""
        first, stop = count_below(others, self.first, self.stop)
        return Spans(first, stop, len(others))


def count_below(tokens: Array, *limits: Array) -> list[Array]:
    """`np.searchsorted` as int32, for limits from 0 that never fall. One search for each run."""
    if len(tokens) and tokens[-1] - tokens[0] == len(tokens) - 1:
        return [(x - tokens[0]).clip(0, len(tokens)).astype(np.int32, copy=False) for x in limits]
    rows = np.concatenate([[0], np.flatnonzero(tokens[1:] - tokens[:-1] != 1) + 1])[: len(tokens)]
    # A limit in or after a run is so far ahead of its count, which stops at the run's end.
    first, found = tokens[rows], []
    ahead, most = np.zeros((2, len(rows) + 1), np.int32)
    ahead[1:], most[:-1], most[-1] = first - rows, rows, len(tokens)
    for limit in limits:
        edges = np.concatenate([[0], limit.searchsorted(first), [len(limit)]])
        counts = edges[1:] - edges[:-1]
        count = most.repeat(counts)
        found.append(np.minimum(limit - ahead.repeat(counts), count, out=count))
    return found


@dataclass(frozen=True, eq=False)
class Spans:
    """Row i sees the columns [first[i], stop[i]). Neither array ever falls."""

    first: Array
    stop: Array
    columns: int

    @cached_property
    def pairs(self) -> int:
        return int((self.stop - self.first).sum(dtype=np.int64))

    @cached_property
    def transposed(self) -> "Spans":
        """Column j is seen by the rows that have begun by j, less those that have ended."""
        ended, begun = (
            np.bincount(edge, minlength=self.columns + 1)[:-1].cumsum(dtype=np.int32)
            for edge in (self.stop, self.first)
        )
        return Spans(ended, begun, len(self.first))

    def split(self, share: float) -> tuple["Spans", "Spans"]:
        """The same pairs: in the earlier rows about `share` of them, and the rest in the later.

        The first part ends with the last column that it needs.
        """
        early = np.cumsum(self.stop - self.first, dtype=np.int64) <= share * self.pairs
        edges = self.first, self.stop
        needed = self.stop[early & (self.stop > self.first)].max(initial=0)
        first, stop = (np.where(early, np.minimum(edge, needed), needed) for edge in edges)
        late_first, late_stop = (np.where(early, np.int32(0), edge) for edge in edges)
        return Spans(first, stop, int(needed)), Spans(late_first, late_stop, self.columns)

    def tiled(self, size: int) -> "Tiling":
        """Cut the rows into tiles of `size`."""
        rows, tiles = len(self.first), -(-len(self.first) // size)
        edges, sees = np.zeros((tiles * size, 2), np.int32), np.zeros((tiles, size), bool)
        live = np.greater(self.stop, self.first, out=sees.reshape(-1)[:rows])
        for column, edge in zip(edges.T, (self.first, self.stop), strict=True):
            np.multiply(edge, live, out=column[:rows])

        # Since spans never fall, a tile's first and last rows that see anything say all.
        row = np.arange(tiles, dtype=np.int32) * size
        start, clear_stop = edges[row + sees.argmax(1)].T
        clear_start, end = edges[row + (size - 1 - sees[:, ::-1].argmax(1))].T
        table = np.stack([row, start, end, clear_start, clear_stop * sees.all(1)], axis=1)
        # Programs start in table order, so the short ones fill the gaps of the last wave.
        table = table[np.argsort(start - end, kind="stable")]
        return Tiling(table, int(np.count_nonzero(end)), edges)


class Tiling(NamedTuple):
    """The work table of a kernel: a program takes one tile of rows and loops over its columns."""

    # A line for each tile, longest first: (row, start, stop, clear_start, clear_stop). Some row
    # sees each end of [start, stop). All see [clear_start, clear_stop), which needs no mask, and
    # no span begins after clear_start.
    table: Array
    busy: int  # The leading lines that have any column.
    edges: Array  # (first, stop) of every row, padded to whole tiles. (0, 0) if it sees nothing.

    @property
    def even(self) -> bool:
        """Whether all busy tiles have the same number of columns."""
        line = self.table.item
        return line(0, 2) - line(0, 1) == line(self.busy - 1, 2) - line(self.busy - 1, 1)


@dataclass(frozen=True, eq=False)
class Block:
    """One kernel launch: a rank's queries against the keys that it holds at that moment."""

    queries: Queries
    keys: Array  # Global indices, as ALiBi and dropout need them.
    spans: Spans

    @classmethod
    def of(cls, queries: Queries, keys: Array) -> "Block":
        return cls(queries, keys.astype(np.int32, copy=False), queries.among(keys))

    def split(self) -> tuple["Block", "Block"]:
        """The early block, which has only the leading keys, and the late one."""
        early, late = self.spans.split(EARLY_SHARE)
        keys = self.keys[: early.columns]
        return Block(self.queries, keys, early), Block(self.queries, self.keys, late)
