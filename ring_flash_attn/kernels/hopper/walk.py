"""The order in which a backward program visits its queries.

Programs share Q, dO and dQ through L2 only while they are at the same queries, and the backward
lives on that. Neighbouring tiles of keys see ranges that differ where the mask's edge is slanted:

- With one slanted end, a wave of programs that starts together from the straight end finishes
  staggered, by just as much as the next wave's slanted ends are. So waves alternate direction.
- With two, as under a window, the ranges are shifted copies. Each program starts at the one
  multiple of the length in its range, and wraps around.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class Walk(NamedTuple):
    """All of a program's heads at one tile of queries, then the next tile."""

    steps: Any
    batch: Any
    first_head: Any
    last_head: Any
    first_query: Any
    stride: Any
    start: Any
    stop: Any


@gluon.jit
def plan_walk(tile, batch, first_head, heads, wave, QUERIES: gl.constexpr):
    """`wave` is the number of programs that run at once. It affects only the speed."""
    count = gl.cdiv(tile.stop - tile.start, QUERIES)
    slanted_start, slanted_stop = tile.clear_start > tile.start, tile.clear_stop < tile.stop
    band = slanted_start & slanted_stop
    downward = ~band & ((gl.program_id(0) // wave % 2 == 0) != slanted_stop)
    to_multiple = count - 1 - tile.start // QUERIES % gl.maximum(count, 1)
    skipped = gl.where(band, to_multiple, gl.where(downward, count - 1, 0))
    return Walk(
        count * heads,
        batch,
        first_head,
        first_head + heads - 1,
        tile.start + skipped * QUERIES,
        gl.where(downward, -QUERIES, QUERIES),
        tile.start,
        tile.stop,
    )


@gluon.jit
def advance(walk, query, head):
    """The next step's first query and head."""
    moves = head == walk.last_head
    query = gl.where(moves, query + walk.stride, query)
    query = gl.where(query >= walk.stop, walk.start, query)
    return query, gl.where(moves, walk.first_head, head + 1)
