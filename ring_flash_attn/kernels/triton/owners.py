"""Who writes dK and dV, for the `triton` and `hopper` back ends.

A backward program owns a tile of keys for one head of them. With few K/V heads that leaves the GPU
part idle, so a group's query heads are then dealt to several owners, whose results are summed.
"""

from collections.abc import Callable

import torch

from ...planning.spans import Tiling
from ..interface import Operands, Sum, Term, for_one_member
from ..launch import Launch, Ref, card, in_turn, with_scratch
from .move import move

# In the time that a program takes for one query: its own start and end, the sum's launch, and the
# sum's share for each program.
_START, _SUM, _SUM_EACH = 256, 400, 1.2
_WAVES = 8  # After so many, an idle part of the last is not worth the owners' memory.
_TOLL = 0.015  # Twice the owners take twice the memory, so they have to gain 2**_TOLL, or 1%.


def with_owners(
    x: Operands, tiles: Tiling, device: torch.device, bind: Callable[[Operands], Launch]
) -> Launch:
    """`bind` gets a dk and dv with a head for each owner."""
    batch, tokens, kv_heads, _ = x.dk.shape
    owners = _count(tiles, batch * kv_heads, x.q.shape[2] // kv_heads, card(device).multiprocessors)
    if owners == 1:
        return bind(x)

    def bind_and_add_up(dk: Ref, dv: Ref) -> Launch:
        sums = _over_owners(x.dk, dk, owners), _over_owners(x.dv, dv, owners)
        return in_turn(bind(x._replace(dk=dk, dv=dv)), move(sums))

    shapes = [(batch, tokens, kv_heads * owners, y.shape[3]) for y in (x.dk, x.dv)]
    return with_scratch("owners' dk and dv", torch.float32, shapes, bind_and_add_up)


def _over_owners(total: Ref, parts: Ref, owners: int) -> Sum:
    """Each head of `total` is the sum of so many consecutive heads of `parts`."""
    batch, token, head, _ = parts.strides
    strides = head, batch, token, owners * head, 1
    by_owner = Ref(parts.buffer, parts.dtype, (owners, *total.shape), strides, parts.offset)
    return Sum(for_one_member(total), (Term(by_owner),))


def _count(tiles: Tiling, batch_heads: int, group: int, slots: int) -> int:
    queries = tiles.lengths(skip_idle=True)
    total = int(queries.sum())

    def duration(owners: int) -> float:
        """Of the first k * slots + 1 programs, some multiprocessor has to run k + 1."""
        copies, heads = batch_heads * owners, group // owners
        found = copies * (total * heads + _START * len(queries)) / slots
        # Every choice is judged on as much work, or more owners would seem to waste no last wave.
        waves = min(_WAVES * owners, -(-len(queries) * copies // slots))
        for k in {*range(min(_WAVES, waves)), waves - 1}:
            shortest = (queries.item((k * slots - n) // copies) for n in range(k + 1))
            found = max(found, sum(shortest) * heads + (k + 1) * _START)
        return found + (_SUM + _SUM_EACH * len(queries) * copies) * (owners > 1)

    choices = (n for n in range(1, group + 1) if group % n == 0)
    return min(choices, key=lambda n: duration(n) * n**_TOLL)
