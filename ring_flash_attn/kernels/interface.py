"""What the executor asks of a back end: to bind its launches.

Tensors are `[batch, tokens, heads, head_dim]`, but `lse` and `delta` `[batch, heads, tokens]`.
Those two and all outputs are contiguous, and other inputs are `readable`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..planning.spans import Block
from ..planning.spec import Shape, is_sum
from .launch import Launch, Ref, on_tensors
from .tables import Tables


class Operands(NamedTuple):
    """A launch's Refs or, behind `on_tensors`, its tensors."""

    q: Any = None
    k: Any = None
    v: Any = None
    out: Any = None  # The backward has it for `vendor`, if it is at hand and lse has no gradient.
    lse: Any = None
    dout: Any = None
    dlse: Any = None
    delta: Any = None  # The row's sum of out * dout, less the gradient of its lse.
    dq: Any = None
    dk: Any = None
    dv: Any = None


class Scoring(NamedTuple):
    """How products become weights, besides the mask. Tensors are as in `Operands`."""

    scale: float
    softcap: float = 0.0
    dropout_p: float = 0.0
    slopes: Any = None  # [batch, all heads of the call, queries]
    sinks: Any = None  # [heads]
    seed: Any = None  # One int64.
    first_head: int = 0  # Where head 0 lies in the whole call.
    deterministic: bool = False  # Whether sums must be made in a fixed order.


class Term(NamedTuple):
    source: Any  # [members, batch, rows, heads, dim]. `triton` sums members that the target lacks.
    through: Any = None  # [depth, the target's rows]: the rows to add up, or -1.


class Sum(NamedTuple):
    """`target` becomes `scale` times the sum of the terms. Rows that a term lacks count as 0."""

    target: Any
    terms: tuple[Term, ...] = ()
    scale: float = 1.0


class Backend(Protocol):
    """A module with these functions. None of them gets an empty block or tensor."""

    def refusal(self, device: torch.device, shape: Shape, scoring: Scoring) -> str | None:
        """Why it cannot do this call, if it cannot."""

    def forward(
        self, x: Operands, block: Block, scoring: Scoring, tables: Tables, carry: bool
    ) -> Launch:
        """With `carry`, merge the block into (out, lse). Else overwrite them, counting sinks."""

    def backward(self, x: Operands, block: Block, scoring: Scoring, tables: Tables) -> Launch:
        """Overwrite `dk` and `dv`, and add to `dq`, which is unrounded and lacks `scale`."""

    def finishes_dq(self, shape: Shape, scoring: Scoring) -> bool:
        """Whether `backward` also takes a 16-bit `dq`, which it overwrites with the result."""

    def delta(self, x: Operands) -> Launch:
        """Find `delta`, and zero `dq` if there is one."""

    def move(self, sums: tuple[Sum, ...]) -> Launch: ...


class Kernels:
    """A back end, with the launches that have nothing to compute kept from it."""

    def __init__(self, backend: Backend, tables: Tables) -> None:
        self.backend, self.tables = backend, tables

    def forward(self, x: Operands, block: Block, scoring: Scoring, carry: bool) -> Launch | None:
        if block.spans.pairs and x.q.shape[0]:
            return self.backend.forward(x, block, scoring, self.tables, carry)
        return None if carry else _sees_nothing(x, scoring)

    def backward(self, x: Operands, block: Block, scoring: Scoring) -> Launch | None:
        if block.spans.pairs and x.q.shape[0]:
            return self.backend.backward(x, block, scoring, self.tables)
        overwritten = (x.dk, x.dv) if is_sum(x.dq.dtype) else (x.dk, x.dv, x.dq)
        return self.move([Sum(for_one_member(y)) for y in overwritten])

    def delta(self, x: Operands) -> Launch | None:
        return self.backend.delta(x) if math.prod(x.delta.shape) else None

    def move(self, sums: Sequence[Sum]) -> Launch | None:
        some = tuple(x for x in sums if math.prod(x.target.shape) and not _changes_nothing(x))
        return self.backend.move(some) if some else None


def never(shape: Shape, scoring: Scoring) -> bool:
    return False


def for_one_member(x: Ref) -> Ref:
    return Ref(x.buffer, x.dtype, (1, *x.shape), (0, *x.strides), x.offset)


def _changes_nothing(x: Sum) -> bool:
    return x.scale == 1 and [term.source for term in x.terms if term.source.shape[2]] == [x.target]


@on_tensors
def _sees_nothing(x: Operands, scoring: Scoring) -> None:
    x.out.zero_()
    x.lse[:] = -torch.inf if scoring.sinks is None else scoring.sinks[:, None]
