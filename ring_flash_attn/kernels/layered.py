"""The layers of a mask, one launch after another on the same results.

The forward merges each into those before, as it does another rank's keys. A backward kernel
overwrites dK and dV, so further layers write the keys that they reach to a buffer, which is added.
"""

import dataclasses
from collections.abc import Sequence

from ..planning.spans import Block
from .interface import Kernels, Operands, Scoring, Sum, Term, for_one_member
from .launch import Launch, Ref, in_turn, with_scratch


def forward(
    kernels: Kernels, x: Operands, blocks: Sequence[Block], scoring: Scoring, carry: bool
) -> Launch | None:
    return in_turn(*(kernels.forward(x, b, scoring, carry or n > 0) for n, b in enumerate(blocks)))


def backward(
    kernels: Kernels, x: Operands, blocks: Sequence[Block], scoring: Scoring
) -> Launch | None:
    if len(blocks) > 1:  # The widest needs no buffer.
        blocks = sorted(blocks, key=lambda block: -len(block.narrowed[1].keys))
    first = kernels.backward(x, blocks[0], scoring)
    return in_turn(first, *(_adding(kernels, x, *b.narrowed, scoring) for b in blocks[1:]))


def _adding(kernels: Kernels, x: Operands, start: int, block: Block, scoring: Scoring) -> Launch:
    """The backward of a block whose keys begin at row `start`, added to dk and dv."""
    k, v, *totals = (_rows(ref, start, len(block.keys)) for ref in (x.k, x.v, x.dk, x.dv))

    def bind(dk: Ref, dv: Ref) -> Launch:
        pairs = zip(map(for_one_member, totals), map(for_one_member, (dk, dv)), strict=True)
        add = kernels.move([Sum(total, (Term(total), Term(part))) for total, part in pairs])
        return in_turn(kernels.backward(x._replace(k=k, v=v, dk=dk, dv=dv), block, scoring), add)

    return with_scratch("a layer's dk and dv", x.dk.dtype, [y.shape for y in totals], bind)


def _rows(x: Ref, start: int, count: int) -> Ref:
    shape = x.shape[0], count, *x.shape[2:]
    return dataclasses.replace(x, shape=shape, offset=x.offset + start * x.strides[1])
