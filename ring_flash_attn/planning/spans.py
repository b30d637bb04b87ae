"""Masks as spans: for each row of an attention matrix, the one range of columns that it sees.

In one layer of a mask a query sees a range of global indices, and every rank keeps its tokens in
global order. So among any rank's keys it sees one range of rows, whatever the layout. The kernels
know no other kind of mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .boundaries import Array
from .layers import Layer

# A backward computes this share of a rank's own block first, to hide the first keys' way, and the
# rest last, to hide that of the last gradients, which have twice the bytes.
EARLY_SHARE = 1 / 3
_BAND = 2048  # Rows.


class Queries(NamedTuple):
    """Tokens in global order, each with the global range [first, stop) that it sees in a layer."""

    token: Array
    document: Array
    place: Array  # The key that it lines up with, from which ALiBi counts.
    first: Array
    stop: Array

    @classmethod
    def of(
        cls, token: Array, queries: Array, keys: Array, layers: Sequence[Layer]
    ) -> list["Queries"]:
        """For each layer. `queries` and `keys` are the documents' boundaries."""
        place = token = token.astype(np.int32, copy=False)
        counts = np.diff(np.searchsorted(token, queries.astype(np.int32)))
        document = np.arange(len(counts), dtype=np.int32).repeat(counts)
        if keys is not queries:
            place = token + (keys - queries)[1:].astype(np.int32).repeat(counts)
        return [cls(token, document, place, *layer.spans(token)) for layer in layers]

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

    def lengths(self, skip_idle: bool) -> Array:
        """The tiles' numbers of columns, longest first."""
        lines = self.table[: self.busy] if skip_idle else self.table
        return lines[:, 2] - lines[:, 1]

    def in_bands(self, at_once: float) -> Array:
        """The table with neighbouring tiles together, since they read the same columns.

        `at_once` tiles run at a time. Bands go longest first. The shortest tiles stay last, as many
        as will fill the gaps beside a quarter of a longest one.
        """
        lengths = self.lengths(skip_idle=False)
        last = lengths[::-1].cumsum().searchsorted(at_once * int(lengths[0]) / 4) + 1
        bands = self.table[: max(len(lengths) - last, 0), 0] // _BAND
        _, first, band = np.unique(bands, return_index=True, return_inverse=True)
        order = np.argsort(first[band], kind="stable")
        return np.concatenate([self.table[order], self.table[len(order) :]])


@dataclass(frozen=True, eq=False)
class Block:
    """One kernel launch: a rank's queries against the keys that it holds, in one layer."""

    queries: Queries
    keys: Array  # Global indices, as ALiBi and dropout need them.
    spans: Spans

    @cached_property
    def narrowed(self) -> tuple[int, "Block"]:
        """The first key that any row sees, and the block from there to the last such key."""
        first, stop = self.spans.first, self.spans.stop
        rows = np.flatnonzero(first < stop)
        low, high = int(first[rows[0]]), int(stop[rows[-1]])
        spans = Spans(first.clip(low, high) - low, stop.clip(low, high) - low, high - low)
        return low, Block(self.queries, self.keys[low:high], spans)


def blocks_of(layers: Sequence[Queries], keys: Array) -> list[Block]:
    """One for each layer in which the queries see any of these keys, and never none."""
    keys = keys.astype(np.int32, copy=False)
    return _busy([Block(queries, keys, queries.among(keys)) for queries in layers])


def split(blocks: Sequence[Block]) -> tuple[list[Block], list[Block]]:
    """The early blocks, which have only the leading keys, and the late ones."""
    early, late, keys = [], [], blocks[0].keys
    parts = [block.spans.split(EARLY_SHARE) for block in blocks]
    columns = max(spans.columns for spans, _ in parts)
    for block, (before, after) in zip(blocks, parts, strict=True):
        widened = Spans(before.first, before.stop, columns)
        early.append(Block(block.queries, keys[:columns], widened))
        late.append(Block(block.queries, keys, after))
    return _busy(early), _busy(late)


def _busy(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block.spans.pairs] or blocks[:1]
