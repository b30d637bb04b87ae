"""MoBA's chunks: which of them a query may choose, and where they lie among a rank's keys.

Only a document's last chunk can be short, and nobody can choose it. So only the others are
numbered, through the whole pack, and a query's candidates are one range of those numbers.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .boundaries import Array
from .spans import Block, Spans, count_below


@dataclass(frozen=True, eq=False)
class Pieces:
    """The parts of chunks that lie among some keys. Each is one range of rows."""

    table: Array  # A line for each: (chunk, first row, stop row), as int32.

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def longest(self) -> int:
        return int((self.table[:, 2] - self.table[:, 1]).max())


class Chunks:
    """A pack's chunks, as the rank that holds `tokens` sees them."""

    def __init__(self, boundaries: Array, size: int, tokens: Array) -> None:
        self.size, self._boundaries, self._tokens = size, boundaries, tokens
        counts = np.maximum(np.diff(boundaries) - 1, 0) // size
        self._before = np.cumsum(counts) - counts  # The number of each document's first chunk.
        self.count, self.most = int(counts.sum()), int(counts.max())

    @cached_property
    def candidates(self) -> Spans:
        """The chunks that each of the rank's queries may choose."""
        document = np.searchsorted(self._boundaries, self._tokens, "right") - 1
        first = self._before[document]
        stop = first + (self._tokens - self._boundaries[document]) // self.size
        return Spans(first.astype(np.int32), stop.astype(np.int32), self.count)

    @cached_property
    def held(self) -> Pieces:
        """Among the rank's own keys."""
        return Pieces(self._among(self._tokens))

    def diagonal(self, block: Block) -> Block:
        """A causal block's pairs inside the queries' own chunks."""
        queries, spans = block.queries, block.spans
        start = queries.token - (queries.token - self._boundaries[queries.document]) % self.size
        first = np.clip(count_below(block.keys, start)[0], spans.first, spans.stop)
        return Block(queries, block.keys, Spans(first, spans.stop, spans.columns))

    def readable(self, block: Block) -> Pieces:
        """A block's chunks to choose from: those that the next query after them sees.

        If that one cannot choose a chunk, none can. And where a block's rows are dealt to two
        launches, as in a ring's backward, this gives each chunk to exactly one.
        """
        table = self._among(block.keys)
        (reader,) = count_below(block.queries.token, self._starts[table[:, 0]] + self.size)
        first, stop = (np.append(x, 0)[reader] for x in (block.spans.first, block.spans.stop))
        return Pieces(table[(first <= table[:, 1]) & (table[:, 2] <= stop)])

    def _among(self, keys: Array) -> Array:
        first, stop = count_below(keys, self._starts, self._starts + self.size)
        return np.stack([np.arange(self.count, dtype=np.int32), first, stop], 1)[stop > first]

    @cached_property
    def _starts(self) -> Array:
        chunk = np.arange(self.count)
        document = np.searchsorted(self._before, chunk, side="right") - 1
        return self._boundaries[document] + (chunk - self._before[document]) * self.size
