"""Who writes dK and dV, for the `triton` and `hopper` back ends.

A backward program owns a tile of keys for one head of them. With few K/V heads that leaves the GPU
part idle, so a group's query heads are then dealt to several owners, whose results are summed.
"""

import math
from collections.abc import Callable

import torch

from ...planning.spans import Tiling
from ..interface import Operands, Sum, Term, for_one_member
from ..launch import Launch, Ref, card, in_turn, with_buffer
from .move import move

# In the time that a program takes for one query: its own start and end, the sum's launch, and the
# sum's share for each program.
_START, _SUM, _SUM_EACH = 256, 400, 1.2


def with_owners(
    x: Operands, tiles: Tiling, device: torch.device, bind: Callable[[Operands], Launch]
) -> Launch:
    """`bind` gets a dk and dv with a head for each owner."""
    batch, tokens, kv_heads, _ = x.dk.shape
    owners = _count(tiles, batch * kv_heads, x.q.shape[2] // kv_heads, card(device).multiprocessors)
    if owners == 1:
        return bind(x)
    parts, sums, heads, size = {}, [], kv_heads * owners, 0
    for name, total in (("dk", x.dk), ("dv", x.dv)):
        dim = total.shape[3]
        strides = tokens * heads * dim, heads * dim, dim, 1
        parts[name] = Ref("parts", torch.float32, (batch, tokens, heads, dim), strides, size)
        strides = dim, *strides[:2], owners * dim, 1  # type: ignore[assignment]
        by_owner = Ref("parts", torch.float32, (owners, *total.shape), strides, size)
        sums.append(Sum(for_one_member(total), (Term(by_owner),)))
        size += -(-math.prod(by_owner.shape) // 8) * 8
    launch = in_turn(bind(x._replace(**parts)), move(tuple(sums)))
    return with_buffer(launch, "parts", size, torch.float32)


def _count(tiles: Tiling, batch_heads: int, group: int, slots: int) -> int:
    queries = tiles.table[: tiles.busy, 2] - tiles.table[: tiles.busy, 1]  # Longest first.
    total = int(queries.sum())

    def duration(owners: int) -> float:
        """Of the first k * slots + 1 programs, some multiprocessor has to run k + 1."""
        copies, heads = batch_heads * owners, group // owners
        found = copies * (total * heads + _START * len(queries)) / slots
        for k in range(min(8, -(-len(queries) * copies // slots))):
            shortest = (queries.item((k * slots - n) // copies) for n in range(k + 1))
            found = max(found, sum(shortest) * heads + (k + 1) * _START)
        return found + (_SUM + _SUM_EACH * len(queries) * copies) * (owners > 1)

    return min((n for n in range(1, group + 1) if group % n == 0), key=duration)
