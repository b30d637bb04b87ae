"""A Schedule: one pass of a call, as a list of operations on named buffers.

It is the same list on every rank and for every pack, because it names numbers of rows and does not
hold them. `Traffic` has those numbers. The executor and the simulator both go through this list.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from .fields import Field, Fields, Index, Link, Rows
from .spec import Route

MOST_FOR_ALL_TO_ALL = 16  # On more ranks, a collective would connect too many that send nothing.


class Term(NamedTuple):
    source: Field
    through: Index | None = None  # Which of its rows each row of the target takes.


class Sum(NamedTuple):
    """`target` becomes the sum of the terms. A row that a term lacks counts as 0."""

    target: Field
    terms: tuple[Term, ...]
    scaled: bool = False  # By the softmax scale, which the kernels leave out of dq.


class Move(NamedTuple):
    """One launch that packs, reorders, adds up, casts or zeroes."""

    sums: Sequence[Sum]


class Delta(NamedTuple):
    """The start of a backward. It finds delta, and zeroes the sum of dq if there is one."""

    fields: Fields


class Attend(NamedTuple):
    """One attention kernel."""

    fields: Fields
    keys: Rows
    heads: range  # Among the query heads that this rank computes.
    carry: bool = False  # The forward merges into the results so far.


class Message(NamedTuple):
    source: str
    target: str
    link: Link
    width: int
    back: bool = False


class Exchange(NamedTuple):
    """Starts transfers. They start together, since one that queued would wait out a kernel."""

    messages: Sequence[Message]


class Wait(NamedTuple):
    exchange: Exchange
    place: int  # The exchange's, in the Schedule.


Op: TypeAlias = Move | Delta | Attend | Exchange | Wait


class Step(NamedTuple):
    op: Op
    allocate: Fields  # Before the op, by buffer.
    free: list[str]  # After it.

    def sizes(self) -> list[Rows | Index]:
        """What the sizes of its tensors and indices depend on."""
        sums = self.op.sums if isinstance(self.op, Move) else ()
        indices = (term.through for x in sums for term in x.terms if term.through)
        rows = (x.rows for x in (*fields(self.op), *self.allocate.values()))
        return list(dict.fromkeys([*rows, *indices]))


class Schedule:
    """Puts a wait before the first op that needs a transfer's buffer, and finds buffers' lives.

    `given` are the caller's tensors, and `results` outlive the pass.
    """

    def __init__(self, ops: Iterable[Op], given: Fields, results: Fields) -> None:
        self.given, self.results = given, results
        self.steps: list[Step] = []
        flying: list[Wait] = []
        for op in _joined(ops):
            for wait in [wait for wait in flying if _clash(wait, op)]:
                flying.remove(wait)
                self.steps.append(Step(wait, {}, []))
            if isinstance(op, Exchange):
                flying.append(Wait(op, len(self.steps)))
            self.steps.append(Step(op, {}, []))

        used = (x for step in self.steps for x in fields(step.op) if x.buffer not in given)
        self.buffers = {x.buffer: x for x in used} | results
        first: dict[str, Step] = {}
        last: dict[str, Step] = {}
        for step in self.steps:
            for name in reads(step.op) | writes(step.op):
                first.setdefault(name, step)
                last[name] = step
        for name, x in self.buffers.items():
            first.get(name, self.steps[-1]).allocate[name] = x
            if name not in results:
                last[name].free.append(name)
        self.sizes = [step.sizes() for step in self.steps]
        sizes = dict.fromkeys(x for some in self.sizes for x in some)
        self.rows = [x for x in sizes if isinstance(x, Rows)]
        self.indices = [x for x in sizes if isinstance(x, Index)]


def is_collective(link: Link, route: Route, world: int) -> bool:
    """Whether all ranks make one call for it. That is less work for the host than many sends."""
    if link.kind == "direct":
        return world <= MOST_FOR_ALL_TO_ALL
    return link.kind == "gather" or (link.kind in ("team", "key team") and route.team == world)


def fields(op: Op) -> list[Field]:
    if isinstance(op, Move):
        return [x for target, terms, _ in op.sums for x in (target, *(t.source for t in terms))]
    return list(op.fields.values()) if isinstance(op, Attend | Delta) else []


def reads(op: Op) -> set[str]:
    if isinstance(op, Exchange | Wait):
        return {x.source for x in (op.exchange if isinstance(op, Wait) else op).messages}
    if isinstance(op, Move):
        return {term.source.buffer for x in op.sums for term in x.terms}
    return {x.buffer for x in op.fields.values()}


def writes(op: Op) -> set[str]:
    if isinstance(op, Exchange | Wait):
        return {x.target for x in (op.exchange if isinstance(op, Wait) else op).messages}
    if isinstance(op, Move):
        return {x.target.buffer for x in op.sums}
    names = ("dq", "dk", "dv") if "dout" in op.fields else ("out", "lse")
    names = ("dq", "delta") if isinstance(op, Delta) else names
    return {op.fields[name].buffer for name in names if name in op.fields}


def _clash(a: Op, b: Op) -> bool:
    return bool(writes(a) & (reads(b) | writes(b)) or reads(a) & writes(b))


def _joined(ops: Iterable[Op]) -> list[Op]:
    """Drops empty ops, and joins exchanges that have only unrelated moves between them."""
    joined: list[Op] = []
    open_at = None
    for op in ops:
        if not op[0]:
            continue
        if open_at is not None and (isinstance(op, Attend) or _clash(joined[open_at], op)):
            open_at = None
        if isinstance(op, Exchange):
            if open_at is not None:
                op = Exchange([*joined.pop(open_at).messages, *op.messages])  # type: ignore[union-attr]
            open_at = len(joined)
        joined.append(op)
    return joined
