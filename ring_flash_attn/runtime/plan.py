"""A Plan: all that calls of one kind share. It is made once, and then only run."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.transport import Transport
from ..kernels import backends
from ..kernels.interface import Kernels
from ..kernels.launch import Memory, readable
from ..kernels.tables import Tables
from ..planning import routes
from ..planning.cluster import Cluster
from ..planning.fields import ALIGNMENT
from ..planning.share import Share
from ..planning.spec import accum_dtype
from ..planning.strategies import Pass, schedule
from .call import Call
from .padding import zero_hidden_rows
from .program import Binder, Instruction, peak
from .validate import validate


class _Bound(NamedTuple):
    program: list[Instruction]
    indices: Memory
    unreadable: list[str]  # The caller's tensors that must be copied.
    peak: list[int]


class Ready(NamedTuple):
    """A pass that has sent nothing yet."""

    program: list[Instruction]
    memory: Memory
    peak: list[int]

    def reserve(self) -> None:
        """Allocates and frees the pass's peak, so that a lack shows before the ranks agree."""
        _ = [self.memory["q"].new_empty(size, dtype=torch.uint8) for size in self.peak]


# Plans that differ only in how they score have the same tables.
_tables: "weakref.WeakValueDictionary[object, Tables]" = weakref.WeakValueDictionary()


class Plan:
    """Making one checks the call and sends nothing. Nor does `prepare`, once it is connected."""

    def __init__(self, call: Call, transport: Transport) -> None:
        self.request, self.transport = validate(call, transport), transport
        self.spec, self.rows = self.request.spec, self.request.shard.rows
        self.fields = {name: str(value) for name, value in self.request.fields.items()}
        self.padding, self.accum = call.q.shape[-3] - self.rows, accum_dtype(call.q.dtype)
        self.key_padding = 0 if self.spec.kv_layout else self.padding
        self.tables = own = Tables(call.q.device)
        if not call.numbers:  # Those of llama3 and MoBA have a say in the tables.
            key = self.spec, self.request.rates, transport.name, call.q.device
            self.tables = _tables.setdefault(key, own)
        tokens = max(self.spec.layout.num_tokens, self.spec.key_layout.num_tokens)
        self.size = tokens * len(self.spec.layers)  # What its tables grow with.
        self.weight = self.size if self.tables is own else 0  # Shared tables count once.
        # Where a window runs over documents, every token sees itself.
        self._may_hide_rows = not (self.spec.by_document or self.request.shard.queries)
        self._programs: dict[object, _Bound] = {}

    @property
    def connected(self) -> bool:
        return (self.tables.device.type, self._widely) in self.transport.connected

    def connect(self) -> None:
        self.transport.connect(self.tables.device, self._widely)

    @property
    def _widely(self) -> bool:
        return self.spec.strategy in ("auto", "direct")

    @property
    def share(self) -> Share:
        def make() -> Share:
            self.connect()
            route = routes.choose(self.spec, Cluster(self.transport.hosts, self.request.rates))
            return Share(self.spec, route, self.transport.rank, self.request.shard.queries)

        return self.tables.derive(Share, make)

    def kernels(self, backend: str) -> Kernels:
        return Kernels(backends.load(backend), self.tables)

    def prepare(self, task: Pass, given: Memory, call: Call, **more: object) -> Ready:
        """One pass on the tensors that its Schedule is `given`."""
        self.tables.use()
        if self._may_hide_rows:
            sinks = call.sinks is not None
            given = zero_hidden_rows(given, self.spec, self.transport.rank, self.tables, sinks)
        key = task, *[(x.stride(), x.data_ptr() % ALIGNMENT) for x in given.values()]
        if (found := self._programs.get(key)) is None:
            found = self._programs[key] = self._bind(task, given)
        program, indices, unreadable, sizes = found
        memory = {**given, **indices, **more}
        for name in unreadable:
            memory[name] = _readable(name, given[name])
        if call.sinks is not None:
            memory["sinks"] = call.sinks.to(self.accum).contiguous()
        if call.alibi_slopes is not None:
            memory["slopes"] = self._slopes(call.alibi_slopes)
        return Ready(program, memory, sizes)

    def _bind(self, task: Pass, given: Memory) -> _Bound:
        """Compiles the kernels. This is the one place where "auto" steps down a back end."""
        share, scoring, spec = self.share, self.request.scoring, self.spec
        examples = {name: _readable(name, x) for name, x in given.items()}
        unreadable = [name for name in given if examples[name] is not given[name]]

        def bind(backend: str) -> _Bound:
            kernels = self.kernels(backend)
            finishes_dq = task.backward and kernels.backend.finishes_dq(spec.shape, scoring)
            own = task.under(spec)._replace(finishes_dq=finishes_dq)
            binder = Binder(share, kernels, scoring, self.transport, examples)
            program = binder.bind(schedule(share.route, spec.shape, own))
            sizes = peak(program) if share.world > 1 else []
            return _Bound(program, binder.indices, unreadable, sizes)

        return backends.bind_first(self.request.backends, self.tables.device, bind)

    def _slopes(self, slopes: Tensor) -> Tensor:
        """Each query's, laid out like lse. Where both would fit, given rows are batch rows."""
        shape, documents = self.spec.shape, self.share.queries.document
        if slopes.shape in ((shape.heads,), (shape.batch, shape.heads)):
            slopes = slopes[..., None]
        else:
            slopes = slopes.T[:, self.tables.upload("documents", lambda: documents)]
        each = slopes.new_empty((shape.batch, shape.heads, len(documents)), dtype=self.accum)
        return each.copy_(slopes)


def _readable(name: str, x: Tensor) -> Tensor:
    if name not in ("lse", "dlse"):
        return readable(x)
    usable = x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0
    return x if usable else x.clone(memory_format=torch.contiguous_format)
