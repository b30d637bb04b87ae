"""One rank's rows of a cache, and the position in its sequence that each row stands for.

Every position below the capacity has a row on just one rank, whether or not its token has come. A
sequence's rows ascend:

    | its share of each turn | every W-th position to come | spare rows, at the capacity |

So the sequences' lengths are all the state that a step changes. They live on the device, where a
CUDA graph can follow them. What is written to a row at or past the length, nothing reads.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..planning.boundaries import Array
from ..planning.fields import ALIGNMENT
from ..planning.layout import Layout
from ..planning.runs import ranges

_SLACK = 64  # A turn's shares are a row or two off even, and to grow would strand a CUDA graph.


class Deal(NamedTuple):
    """The rows after a new turn, on the host."""

    positions: Array  # [sequences, rows]
    lengths: Array
    sequence: Array  # Of each of the rank's new tokens, batch row by batch row,
    row: Array  # and where it goes.

    @classmethod
    def of(
        cls, positions: Array, lengths: Array, layout: Layout, rank: int, capacity: int
    ) -> "Deal":
        world, batch = layout.world_size, len(lengths) // (len(layout._boundaries) - 1)
        held = np.diff(np.searchsorted(layout._cut.indices(rank), layout._boundaries))
        new, after = np.tile(held, batch), lengths + np.tile(np.diff(layout._boundaries), batch)
        stays = positions < lengths[:, None]
        kept, upcoming = stays.sum(1), after + (rank - after) % world
        needed = int((kept + new - (upcoming - capacity) // world).max(initial=0)) + 1
        if needed > (rows := positions.shape[1]):
            rows = min(needed + _SLACK, capacity + 1)

        ahead = np.arange(rows) - (kept + new)[:, None]
        found = np.minimum(upcoming[:, None] + world * ahead, capacity)
        found[stays.nonzero()] = positions[stays]
        sequence, row = np.arange(len(new)).repeat(new), ranges(kept, new)
        found[sequence, row] = lengths[sequence] + np.tile(layout.positions(rank).numpy(), batch)
        return cls(found, after, sequence, row)


def written(rows: Tensor, deal: Deal, x: Tensor) -> Tensor:
    """`rows`, or a longer copy if they are too few, with the turn's `x` in its place."""
    if rows.shape[:2] != deal.positions.shape:
        rows, old = allocate(x, *deal.positions.shape), rows
        rows[:, : old.shape[1]] = old
    sequence, row = (torch.from_numpy(at).to(x.device) for at in (deal.sequence, deal.row))
    rows[sequence, row] = x.flatten(0, -3)
    return rows


def allocate(like: Tensor, sequences: int, rows: int) -> Tensor:
    """Each head's vector is aligned, or the kernels would copy the cache for every token."""
    heads, size = like.shape[-2:]
    width = size + -size % (ALIGNMENT // like.element_size())
    with torch.inference_mode(False):  # Else only that mode could write to it.
        return like.new_empty((sequences, rows, heads, width))[..., :size]
