"""The layers of a mask, one launch after another on the same results.

The forward merges each into those before, as it does another rank's keys. A backward kernel
overwrites dK and dV, so further layers write the keys that they reach to a buffer, which is added.
"""

import dataclasses
import math
from collections.abc import Sequence

from ..planning.fields import ALIGNMENT
from ..planning.spans import Block
from .interface import Kernels, Operands, Scoring, Sum, Term, for_one_member
from .launch import Launch, Ref, in_turn, with_buffer

_BUFFER = "a layer's dk and dv"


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


def _adding(
    kernels: Kernels, x: Operands, start: int, block: Block, scoring: Scoring
) -> Launch | None:
    k, v, *totals = (_rows(ref, start, len(block.keys)) for ref in (x.k, x.v, x.dk, x.dv))
    parts, sums, size = [], [], 0
    for total in totals:
        strides = tuple(math.prod(total.shape[n + 1 :]) for n in range(4))
        parts.append(part := Ref(_BUFFER, total.dtype, total.shape, strides, size))
        terms = Term(for_one_member(total)), Term(for_one_member(part))
        sums.append(Sum(for_one_member(total), terms))
        size += -(-math.prod(total.shape) // ALIGNMENT) * ALIGNMENT
    x = x._replace(k=k, v=v, dk=parts[0], dv=parts[1])
    launch = in_turn(kernels.backward(x, block, scoring), kernels.move(sums))
    return launch and with_buffer(launch, _BUFFER, size, x.dk.dtype)


def _rows(x: Ref, start: int, count: int) -> Ref:
    shape = x.shape[0], count, *x.shape[2:]
    return dataclasses.replace(x, shape=shape, offset=x.offset + start * x.strides[1])
