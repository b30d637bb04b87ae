"""One rank's rows of a cache, and the position in its sequence that each row stands for.

Every position below the capacity has a row on just one rank, whether or not its token has come. A
sequence's rows ascend:

    | its share of each turn | every W-th position to come | spare rows, at the capacity |

So the sequences' lengths are all the state that a step changes. They live on the device, where a
CUDA graph can follow them. What is written to a row at or past the length, nothing reads.

The device has a table of every row's position. The host has the same as a few runs, so that it can
place a turn without reading the table, and in a time that does not grow with the cache.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..planning.boundaries import Array
from ..planning.fields import ALIGNMENT
from ..planning.layout import Layout, _send_to
from ..planning.runs import ranges, starts

# Extra rows for each sequence. A turn may give a rank a token or two more than an even share, and
# a cache that a CUDA graph has captured cannot move to larger tensors.
_EXTRA_ROWS = 64
# Sequence s has the addresses from s * _SPACING on, so that one sorted array serves all sequences.
_SPACING = 2**31


class PositionRuns(NamedTuple):
    """The positions that a rank has rows for, as ascending runs of evenly spaced addresses."""

    first: Array
    step: Array
    length: Array

    @classmethod
    def of(cls, sequence: Array, position: Array) -> "PositionRuns":
        """Of these tokens, which ascend."""
        address = sequence * _SPACING + position
        step = np.diff(address, append=address[-1:] + 1)
        opens = np.flatnonzero(np.diff(step, prepend=0) | np.diff(sequence, prepend=-1))
        return cls(address[opens], step[opens], np.diff(opens, append=len(address)))

    @classmethod
    def joined(cls, *parts: "PositionRuns") -> "PositionRuns":
        runs = np.hstack(parts)
        return cls(*runs[:, runs[0].argsort()])

    def truncated(self, lengths: Array) -> "PositionRuns":
        sequence = self.first // _SPACING
        length = self._below(slice(None), sequence * _SPACING + lengths[sequence])
        return PositionRuns(*np.stack([self.first, self.step, length])[:, length > 0])

    def rows_before(self, sequence: Array, position: Array) -> Array:
        """How many of the sequence's rows stand for earlier positions."""
        address = sequence * _SPACING + np.stack([0 * position, position])
        run = np.maximum(self.first.searchsorted(address, "right") - 1, 0)
        start, stop = starts(self.length)[run] + self._below(run, address)
        return stop - start

    def _below(self, run: Array | slice, address: Array) -> Array:
        return np.clip(-((self.first[run] - address) // self.step[run]), 0, self.length[run])


class Rows(NamedTuple):
    """A rank's part of a cache. Each sequence's last row is always spare."""

    k: Tensor  # [sequences, rows, K/V heads, head_dim]
    v: Tensor
    positions: Tensor  # [sequences, rows]
    runs: PositionRuns
    capacity: int

    @classmethod
    def empty(cls, k: Tensor, v: Tensor, sequences: int, capacity: int) -> "Rows":
        """No rows yet, for tokens like `k` and `v`."""
        k, v = (_allocate(x, sequences, 0) for x in (k, v))
        positions = k.new_empty((sequences, 0), dtype=torch.int64)
        return cls(k, v, positions, PositionRuns(*np.zeros((3, 0), np.int64)), capacity)

    def with_turn(
        self, k: Tensor, v: Tensor, layout: Layout, rank: int, lengths: Array, may_grow: bool = True
    ) -> "Rows":
        """The rows after a turn follows sequences of these `lengths`. `k` and `v` are this rank's.

        These rows stay valid: the turn is written past their lengths, or to larger tensors.
        """
        world, sequences = layout.world_size, np.arange(len(lengths))
        held = np.diff(np.searchsorted(layout._cut.indices(rank), layout._boundaries))
        new = np.resize(held, len(lengths))
        sequence = sequences.repeat(new)
        position = lengths[sequence] + np.resize(layout.positions(rank).numpy(), len(sequence))

        # Of the tokens after the turn, this rank will keep position p if p % world == rank.
        after = lengths + turn_lengths(layout, len(lengths))
        upcoming = after + (rank - after) % world
        to_come = -((upcoming - self.capacity) // world)
        runs = PositionRuns.joined(
            self.runs.truncated(lengths),
            PositionRuns.of(sequence, position),
            PositionRuns(sequences * _SPACING + upcoming, np.full_like(after, world), to_come),
        )
        kept = runs.rows_before(sequences, lengths)

        all_k, all_v, width = self.k, self.v, self.positions.shape[1]
        if (needed := int((kept + new + to_come).max(initial=0)) + 1) > width:
            if not may_grow:
                raise ValueError(
                    f"layout gives rank {rank} more tokens than it has rows for, and a CUDA graph "
                    "has captured the cache, which therefore cannot grow; "
                    "make a new cache and graph"
                )
            width = min(needed + _EXTRA_ROWS, self.capacity + 1)
            all_k, all_v = _grown(all_k, width), _grown(all_v, width)

        on_device = upload(np.stack([sequence, ranges(kept, new), position]), k)
        where, new_positions = tuple(on_device[:2]), on_device[2]
        all_k[where], all_v[where] = k.flatten(0, -3), v.flatten(0, -3)
        positions = self._renumbered(lengths, upcoming - world * (kept + new), world, width)
        positions[where] = new_positions
        return Rows(all_k, all_v, positions, runs, self.capacity)

    def _renumbered(self, lengths: Array, origin: Array, step: int, width: int) -> Tensor:
        """A new table. Rows with a token keep their positions, and row i gets origin + step * i."""
        old = self.positions
        length, first = upload(np.stack([lengths, origin])[..., None], old)
        with torch.inference_mode(False):  # Else only that mode could write to it.
            table = first + torch.arange(0, step * width, step, device=old.device)
        shared = table.clamp_(max=self.capacity)[:, : old.shape[1]]
        shared.copy_(old.where(old < length, shared))
        return table


def turn_lengths(layout: Layout, sequences: int) -> Array:
    """The tokens that a turn adds to each sequence, over all ranks."""
    return np.resize(np.diff(layout._boundaries), sequences)


def upload(values: Array, like: Tensor) -> Tensor:
    """Without waiting for the device. On a CPU, the result shares the array's memory."""
    return _send_to(torch.from_numpy(values), like.device)


def _grown(rows: Tensor, width: int) -> Tensor:
    larger = _allocate(rows, len(rows), width)
    larger[:, : rows.shape[1]] = rows
    return larger


def _allocate(like: Tensor, sequences: int, rows: int) -> Tensor:
    """Each head's vector is aligned, or the kernels would copy the cache for every token."""
    heads, head_dim = like.shape[-2:]
    padded = head_dim + -head_dim % (ALIGNMENT // like.element_size())
    with torch.inference_mode(False):  # Else only that mode could write to it.
        return like.new_empty((sequences, rows, heads, padded))[..., :head_dim]
