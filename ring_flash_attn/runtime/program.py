"""A Program is a Schedule with this rank's numbers filled in and every launch bound."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.transport import Transfer, Transport
from ..kernels import layered
from ..kernels.interface import Kernels, Operands, Scoring, Sum, Term
from ..kernels.launch import Launch, Memory, Ref, contiguous_strides, reader
from ..planning import schedule as ops
from ..planning.cache import Cache
from ..planning.fields import Field, Index, Rows
from ..planning.share import Share
from ..planning.spec import accum_dtype

_FLYING = "transfers in flight"  # In a call's memory: their works, by the exchange's place.


class Instruction(NamedTuple):
    # A buffer's name, its bytes, and what makes it from any tensor on the device.
    allocate: list[tuple[str, int, Callable[[Tensor], Tensor]]]
    launch: Launch | None
    free: list[str]
    label: str
    transfers: Sequence[Transfer] = ()  # Those that it starts, with Refs for their tensors.


# Allocations and moves depend only on numbers of rows, and a new pack repeats many of those.
_by_sizes: Cache[Instruction] = Cache(1024)


def execute(program: list[Instruction], memory: Memory, transport: Transport) -> None:
    """The one executor. `memory` holds the caller's tensors, and afterwards the results too."""
    like, memory[_FLYING], place = memory["q"], {}, 0
    # A range costs about as much host time as a launch, even when nobody is listening.
    profiled = torch.autograd._profiler_enabled()
    try:
        for allocate, launch, free, label, _ in program:
            for name, _, make in allocate:
                memory[name] = make(like)
            if launch and profiled:
                with torch.profiler.record_function(label):
                    launch(memory)
            elif launch:
                launch(memory)
            for name in free:
                del memory[name]
            place += 1
    except Exception:
        with contextlib.suppress(Exception):
            _finish_transfers(program[place:], memory, transport)
        raise


def _finish_transfers(rest: list[Instruction], memory: Memory, transport: Transport) -> None:
    """After a failure, makes the transfers that the other ranks count on, and sends them NaN.

    An unmatched transfer would hang the group, or take the next call's data.
    """
    if transport.stranded:
        return
    like, flying, transport.stranded = memory["q"], memory[_FLYING], True
    for place in list(flying):
        _wait(place, memory)
    memory.clear()
    for transfers in (x.transfers for x in rest if x.transfers):
        ends: Any = [end for x in transfers for end in (x.source, x.target)]
        sizes = {x.buffer: x.shape[0] * x.dtype.itemsize for x in ends}
        buffers = {name: like.new_full((n,), 255, dtype=torch.uint8) for name, n in sizes.items()}
        for work in transport.exchange(reader(transfers, "tensor")(buffers)):  # type: ignore[misc]
            work.wait()
        buffers.clear()
    transport.stranded = False


def peak(program: list[Instruction]) -> list[int]:
    """The bytes of each buffer that is held when the most are."""
    held: dict[str, int] = {}
    found: list[int] = []
    for x in program:
        held |= {name: size for name, size, _ in x.allocate}
        found = max(found, list(held.values()), key=sum)
        for name in x.free:
            del held[name]
    return found


class Binder:
    """`given` are tensors with the strides that the caller's will have."""

    def __init__(
        self, share: Share, kernels: Kernels, scoring: Scoring, transport: Transport, given: Memory
    ) -> None:
        self.share, self.kernels, self.scoring = share, kernels, scoring
        self.transport, self.given, self.shape = transport, given, share.spec.shape
        self.count: Callable[[Rows], int] = functools.cache(share.rows)
        self.indices: Memory = {}  # The moves' tables, which a call's memory must hold too.
        self.name = f"ring_flash_attn {'backward' if 'dout' in given else 'forward'}"

    def bind(self, schedule: ops.Schedule) -> list[Instruction]:
        tables, steps, kernels = self.kernels.tables, schedule.steps, itertools.count()
        uploaded = tables.upload_each(schedule.indices, self.share.index)
        self.indices = dict(zip(map(str, schedule.indices), uploaded, strict=True))
        sizes: dict[Rows | Index, object] = {x: self.count(x) for x in schedule.rows}
        sizes |= {index: x.shape for index, x in zip(schedule.indices, uploaded, strict=True)}
        setting = schedule, self.kernels.backend, tables.device, self.transport.name
        tensors = self.scoring.scale, *(x.stride() for x in self.given.values())

        program = []
        for place, step in enumerate(steps):
            key = setting, tensors, place, *map(sizes.get, schedule.sizes[place])
            x = _by_sizes.get(key, functools.partial(self.instruction, step))
            if isinstance(op := step.op, ops.Exchange):
                x = self.exchange(x, op, place, steps[place + 1].op != ops.Wait(op, place))
            elif isinstance(op, ops.Attend):
                x = x._replace(launch=self.attend(op), label=f"{self.name} step {next(kernels)}")
            program.append(x)
        return program

    def instruction(self, step: ops.Step) -> Instruction:
        """With a launch only if that depends on nothing of the pack but the step's sizes."""
        op = step.op
        launch: Launch | None = None
        if isinstance(op, ops.Wait):
            launch = functools.partial(_wait, op.place)
        elif isinstance(op, ops.Delta):
            launch = self.kernels.delta(self.operands(op.fields))
        elif isinstance(op, ops.Move):
            launch = self.kernels.move([self.sum(x) for x in op.sums])
        makers = [
            (name, self.count(x.rows) * x.row_bytes, self.allocator(x))
            for name, x in step.allocate.items()
        ]
        return Instruction(makers, launch, step.free, f"{self.name} {type(op).__name__.lower()}")

    def allocator(self, x: Field) -> Callable[[Tensor], Tensor]:
        rows, batch, dtype = self.count(x.rows), self.given["q"].shape[:-3], x.dtype
        if x.order == "wire":
            size = rows * x.row_bytes
            return lambda like: like.new_empty(size, dtype=torch.uint8)
        shape: Any = (x.all_heads, rows) if x.order == "heads" else (rows, x.all_heads, x.pitch)
        shape = *batch, *shape  # As the caller would have it.
        strides = contiguous_strides(shape)
        return lambda like: like.new_empty_strided(shape, strides, dtype=dtype)  # The quickest way.

    def ref(self, x: Field) -> Ref:
        """As [members, batch, rows, heads, dim]."""
        rows, itemsize = self.count(x.rows), x.dtype.itemsize
        if x.order == "heads":
            batch, row, head = x.all_heads * rows, 1, rows
        elif x.order == "wire":
            batch, row, head = x.all_heads * x.pitch, x.width // itemsize, x.pitch
        elif x.buffer in self.given:
            *batches, row, head, _ = self.given[x.buffer].stride()
            batch = batches[0] if batches else rows * row
        else:
            batch, row, head = rows * x.all_heads * x.pitch, x.all_heads * x.pitch, x.pitch
        member = rows * row if x.order == "wire" else x.all_heads // x.members * head
        shape = x.members, self.shape.batch, rows, len(x.heads), x.dim
        offset = x.offset // itemsize + x.heads.start * head
        return Ref(x.buffer, x.dtype, shape, (member, batch, row, head, 1), offset)

    def operands(self, fields: dict[str, Field], keys: Rows | None = None) -> Operands:
        """In the kernels' shapes. They read only the leading `keys` of k and v."""
        refs = {}
        for name, field in fields.items():
            x = refs[name] = self.ref(field)
            order = (1, 3, 2) if field.order == "heads" else (1, 2, 3, 4)
            x.shape, x.strides = (tuple(y[n] for n in order) for y in (x.shape, x.strides))
            if keys and name in ("k", "v"):
                x.shape = x.shape[0], self.count(keys), *x.shape[2:]
        return Operands(**refs)

    def attend(self, op: ops.Attend) -> Launch | None:
        share, shape, scoring = self.share, self.shape, self.scoring
        x, blocks = self.operands(op.fields, op.keys), share.blocks(op.keys)
        accum = accum_dtype(shape.dtype)
        first, queries = share.member * shape.heads // share.team + op.heads.start, x.q.shape[1]
        slopes = (shape.batch, shape.heads, queries), (shape.heads * queries, queries, 1)
        scoring = scoring._replace(
            slopes=scoring.slopes and Ref("slopes", accum, *slopes),
            sinks=scoring.sinks and Ref("sinks", accum, (len(op.heads),), (1,), first),
            seed=Ref("seed", torch.int64, (1,), (1,)) if scoring.dropout_p else None,
            first_head=first,
        )
        if x.dout:
            return layered.backward(self.kernels, x, blocks, scoring)
        return layered.forward(self.kernels, x, blocks, scoring, op.carry)

    def sum(self, x: ops.Sum) -> Sum:
        def term(source: Field, index: Any) -> Term:
            if index is None:
                return Term(self.ref(source))
            table = self.indices[name := str(index)]
            return Term(self.ref(source), Ref(name, torch.int32, (*table.shape,), table.stride()))

        scale = self.scoring.scale if x.scaled else 1.0
        return Sum(self.ref(x.target), tuple(term(*y) for y in x.terms), scale)

    def exchange(
        self, x: Instruction, op: ops.Exchange, place: int, before_kernel: bool
    ) -> Instruction:
        transport, transfers = self.transport, tuple(map(self.transfer, op.messages))
        read: Any = reader(transfers, "tensor")

        def launch(memory: Memory) -> None:
            memory[_FLYING][place] = transport.exchange(read(memory), before_kernel)

        needed = any(y.sent or y.received or y.kind == "all_to_all" for y in transfers)
        return x._replace(launch=launch, transfers=transfers) if needed and self.shape.batch else x

    def transfer(self, message: ops.Message) -> Transfer:
        """With Refs for its tensors."""
        (source, target, link, width, back), share = message, self.share
        kind: Any = "all_to_all" if ops.is_collective(link, share.route, share.world) else "send"
        dtype = accum_dtype(self.shape.dtype) if link.kind == "gather" and back else torch.uint8
        counts = []
        for peers, rows in share.flows(link, share.route.stages)[:: -1 if back else 1]:
            by_peer = sorted(zip(peers[0].tolist(), rows[0].tolist(), strict=True))
            counts.append({peer: n * width // dtype.itemsize for peer, n in by_peer if n})
        sizes = [sum(x.values()) for x in counts]
        if link.kind == "gather":  # One side holds a single part.
            kind = "reduce_scatter" if back else "all_gather"
            sizes[back] //= share.world
        ends: Any = Ref(source, dtype, (sizes[0],), (1,)), Ref(target, dtype, (sizes[1],), (1,))
        return Transfer(kind, *ends, *counts)


def _wait(place: int, memory: Memory) -> None:
    for work in memory[_FLYING].get(place, ()):
        work.wait()
    memory[_FLYING].pop(place, None)
