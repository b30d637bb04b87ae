"""The four strategies. Each turns a Route and a Shape into a Schedule.

All are one pipeline of stages. While a stage's kernel runs, the next stage's inputs arrive and the
last one's results leave. The stages of "ring" and "direct" are other ranks' keys, and those of
"allgather" and "ulysses" are slices of the heads.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .fields import DKV, KV, LOCAL, OWN, Fields, Index, Link, Rows, Tensors
from .schedule import Attend, Delta, Exchange, Message, Move, Op, Schedule, Sum, Term
from .spec import Route, Shape

Sums = dict[str, tuple[Term, ...]]  # By tensor: results that are not added up yet.


class Pass(NamedTuple):
    backward: bool = False
    key_grads: bool = True  # Without them no gradients travel, and dk and dv hold anything.
    dlse: bool = False
    accumulate: bool = False  # As in `Spec`.


class _Stage(NamedTuple):
    work: Sequence[Op] = ()
    pack: Sequence[Sum] = ()
    fetch: Message | None = None
    unpack: Sequence[Sum] = ()
    back: Message | None = None
    collect: Sequence[Sum] = ()


def _pipeline(stages: Sequence[_Stage]) -> list[Op]:
    ops: list[Op] = []
    padded = [_Stage(), _Stage(), *stages, _Stage(), _Stage()]
    for before, now, after in zip(padded, padded[1:], padded[2:], strict=False):
        messages = [x for x in (after.fetch, before.back) if x]
        ops += Move(after.pack), Move(now.unpack), Exchange(messages)
        ops += *now.work, Move(before.collect)
    return ops


@functools.lru_cache(256)
def schedule(route: Route, shape: Shape, task: Pass) -> Schedule:
    build = _Builder(route, shape, task)
    if route.strategy == "allgather":
        ops = build.allgather()
    else:
        ops = build.ulysses() if route.team > 1 else build.in_place()
    return Schedule(ops, build.given, build.results)


class _Builder(Tensors):
    """Throughout, `x` holds the tensors that the kernels will read, for the query `heads`."""

    def __init__(self, route: Route, shape: Shape, task: Pass) -> None:
        super().__init__(shape)
        self.route, self.task = route, task
        given, results = ["q", *KV], ["out", "lse"]
        if task.backward:
            given += ["out", "lse", "dout", *["dlse"] * task.dlse]
            results = ["dq", *DKV, "delta"]
        self.given = self.dense("", given, LOCAL, shape.heads)
        self.results = self.dense("", results, LOCAL, shape.heads)
        self.caller = self.given | self.results
        # What a kernel reads and writes for each query, and the keys' gradients that must go home.
        self.per_query = ("q", "dout", "lse", "delta") if task.backward else ("q",)
        self.outputs = ("dq",) if task.backward else ("out", "lse")
        self.dkv = DKV if task.backward and task.key_grads else ()

    def in_place(self) -> list[Op]:
        """For "ring" and "direct", where queries stay on their rank."""
        heads = range(self.shape.heads)
        x = self.with_outputs(self.inputs(self.caller), heads, whole=True)
        ops, sums = self.visit(x, heads, "", self.task.accumulate)
        return [*self.delta(x), *ops, Move(_finish(self.caller, sums))]

    def visit(self, x: Fields, heads: range, buffer: str, wide: bool) -> tuple[list[Op], Sums]:
        """Own keys, and then the stages of other ranks'. A lone kernel's dk goes to `buffer`."""
        if not self.route.stages:
            own = self.attend(x, heads, OWN, buffer, wide)
            return [own], _terms(own.fields, self.outputs + self.dkv)
        # The backward does part of its own block last, to hide the last gradients' way home.
        own = self.attend(x, heads, Rows("early") if self.task.backward else OWN, "early ")
        late = [self.attend(x, heads, Rows("late"), "late ")] if self.task.backward else []
        strategy = self.direct if self.route.strategy == "direct" else self.ring
        stages, sums = strategy(x, heads, _terms(own.fields, self.dkv))
        for attend in late:
            sums = _plus(_terms(attend.fields, self.dkv), sums)
        return _pipeline([_Stage([own]), *stages, _Stage(late)]), _terms(x, self.outputs) | sums

    def ring(self, x: Fields, heads: range, sums: Sums) -> tuple[list[_Stage], Sums]:
        """K and V go from neighbour to neighbour. dK and dV follow a step later, and grow."""
        held = self.wire("kv 0", KV, Rows("sent", Link("ring", 1)), x)
        stages, pack = [], _copy(held, x)
        so_far: Fields = {}
        for step in range(1, self.route.stages + 1):
            link, onward = Link("ring", step), Link("sums", step)
            keys = self.wire(f"kv {step % 2}", KV, Rows("received", link), x)
            attend = self.attend(x | keys, heads, Rows("ordered", link), "remote ", carry=True)
            stage = _Stage([attend], pack, _message(held, keys, link))
            if self.dkv:
                leaving = so_far or self.wire("dkv 0", DKV, Rows("sent", onward), attend.fields)
                add = Move(_finish(leaving, _plus(_terms(attend.fields, DKV), _terms(so_far))))
                so_far = self.wire(f"dkv {step % 2}", DKV, Rows("received", onward), leaving)
                stage = stage._replace(work=[attend, add], back=_message(leaving, so_far, onward))
            stages.append(stage)
            held, pack = keys, []
        return stages, _plus(sums, _terms(so_far))

    def direct(self, x: Fields, heads: range, sums: Sums) -> tuple[list[_Stage], Sums]:
        """A stage fetches the rows that this rank sees from several owners, for one kernel."""
        stages = []
        for step in range(self.route.stages):
            link = Link("direct", step)
            sent, received, ordered = link.rows
            outgoing = self.wire("sent" if step else "first sent", KV, sent, x)
            arrived = self.wire("received", KV, received, x)
            keys = self.dense("remote ", KV, ordered, len(heads), aligned=True)
            attend = self.attend(x | keys, heads, ordered, "remote ", carry=True)
            pack, unpack = (
                _copy(outgoing, x, Index("pick", link)),
                _copy(keys, arrived, Index("order", link)),
            )
            stage = _Stage([attend], pack, _message(outgoing, arrived, link), unpack)
            if self.dkv:
                leaving = self.wire("leaving", DKV, received, attend.fields)
                home = self.wire("home", DKV, sent, attend.fields)
                work: list[Op] = [
                    attend,
                    Move(_copy(leaving, attend.fields, Index("unorder", link))),
                ]
                stage = stage._replace(work=work, back=_message(leaving, home, link, back=True))
                sums = _plus(sums, _terms(home, DKV, Index("collect", link)))
                if step + 1 < self.route.stages:  # The last is added as the result is rounded.
                    local = self.dense("local ", DKV, OWN, len(heads), self.accum)
                    stage, sums = stage._replace(collect=_finish(local, sums)), _terms(local)
            stages.append(stage)
        return stages, sums

    def allgather(self) -> list[Op]:
        """Every rank gets all keys, a slice of the heads at a time to bound the memory."""
        link, stages = Link("gather"), []
        padded, gathered, seen = link.rows
        for heads in self.slices(self.shape.heads):
            caller = self.sliced(self.caller, heads)
            outgoing = self.wire("sent" if heads.start else "first sent", KV, padded, caller)
            arrived = self.wire("received", KV, gathered, caller)
            keys = self.dense("remote ", KV, seen, len(heads), aligned=True)
            x = self.with_outputs(self.inputs(caller) | keys, heads, len(heads) == self.shape.heads)
            unpack = _copy(keys, arrived, Index("order", link))
            if self.task.backward:  # Kernels take these two only contiguous.
                statistics = self.dense("own ", ("lse", "delta"), LOCAL, len(heads))
                unpack += [*_copy(statistics, caller), Sum(x["dq"], ())]
                x |= statistics
            attend = self.attend(x, heads, seen, "remote ")
            done = _finish(caller, _terms(x, self.outputs))
            fetch = _message(outgoing, arrived, link)
            stage = _Stage([attend, Move(done)], _copy(outgoing, caller), fetch, unpack)
            if self.dkv:
                leaving = self.wire("leaving", DKV, gathered, attend.fields)
                home = self.wire("home", DKV, padded, attend.fields)
                work: list[Op] = [
                    attend,
                    Move([*done, *_copy(leaving, attend.fields, Index("unorder", link))]),
                ]
                back = _message(leaving, home, link, back=True)
                stage = stage._replace(work=work, back=back, collect=_copy(caller, home))
            stages.append(stage)
        return [*self.delta({}), *_pipeline(stages)]

    def ulysses(self) -> list[Op]:
        """A team trades its tokens for heads, a slice at a time, and a ring joins the teams."""
        link, team, stages = Link("team"), self.route.team, []
        received = Rows("received", link)
        x: Fields = {}
        pending: Sums = {}
        for heads in self.slices(self.shape.heads // team):
            # The slices of one group share a K/V head. It comes with the first of them, and its
            # gradients leave with the last.
            opens, closes = heads.start % self.group == 0, heads.stop % self.group == 0
            caller, names = self.sliced(self.caller, heads, team), self.per_query + KV * opens
            outgoing = self.wire(
                "sent" if heads.start else "first sent", names, LOCAL, caller, team
            )
            arrived = self.wire("received", names, received, caller)
            x |= self.dense("own ", names, OWN, len(heads), aligned=True)
            x = self.with_outputs(x, heads, whole=False)
            unpack = _copy(x, arrived, Index("order", link)) + [
                Sum(x["dq"], ()) for _ in x.keys() & {"dq"}
            ]

            work, sums = self.visit(
                x, heads, "local " if opens else "more ", not (opens and closes)
            )
            sums, pending = _plus(pending, sums), {}
            if not closes:
                local = self.dense("local ", self.dkv, OWN, len(heads), self.accum)
                work.append(Move(_finish(local, {name: sums.pop(name) for name in local})))
                pending = _terms(local)
            leaving = self.wire("leaving", list(sums), received, caller)
            home = self.wire("home", list(sums), LOCAL, caller, team)
            work.append(Move(_finish(leaving, sums, Index("unorder", link))))
            fetch, back = (
                _message(outgoing, arrived, link),
                _message(leaving, home, link, back=True),
            )
            pack, collect = _copy(outgoing, caller), _copy(caller, home)
            stages.append(_Stage(work, pack, fetch, unpack, back, collect))
        return [*self.delta({}), *_pipeline(stages)]

    def slices(self, heads: int) -> list[range]:
        return [
            range(heads)[at : at + self.route.heads] for at in range(0, heads, self.route.heads)
        ]

    def inputs(self, caller: Fields) -> Fields:
        """`out` is for the `vendor` back end, unless the gradient of lse has changed delta."""
        with_out = ("out",) if self.task.backward and not self.task.dlse else ()
        return {name: caller[name] for name in self.per_query + KV + with_out}

    def with_outputs(self, x: Fields, heads: range, whole: bool) -> Fields:
        """Kernels write to the `whole` results if they can, and else to buffers of their own."""
        types = {name: self.results[name].dtype for name in self.outputs}
        if self.task.backward:
            types = {"dq": self.accum}
        elif self.route.stages or self.task.accumulate:  # Or each merge would add a rounding.
            types = {"out": self.accum, "lse": torch.float64}
        for name, dtype in types.items():
            prefix = "" if whole and dtype == self.results[name].dtype else "total "
            x = x | self.dense(prefix, [name], OWN if prefix else LOCAL, len(heads), dtype)
        return x

    def attend(
        self,
        x: Fields,
        heads: range,
        keys: Rows,
        buffer: str,
        wide: bool = True,
        carry: bool = False,
    ) -> Attend:
        if self.task.backward:
            dtype = self.accum if wide else self.shape.dtype
            buffer = buffer or ("" if dtype == self.shape.dtype else "total ")
            x = x | self.dense(buffer, DKV, keys if buffer else LOCAL, len(heads), dtype)
        return Attend(x, keys, heads, carry)

    def delta(self, x: Fields) -> list[Op]:
        found = {n: self.caller[n] for n in ("out", "dout", "dlse", "delta") if n in self.caller}
        return [Delta(found | {name: x[name] for name in x.keys() & {"dq"}})] * self.task.backward


def _terms(fields: Fields, names: Sequence[str] | None = None, index: Index | None = None) -> Sums:
    return {name: (Term(fields[name], index),) for name in (fields if names is None else names)}


def _plus(a: Sums, b: Sums) -> Sums:
    return {name: a.get(name, ()) + b.get(name, ()) for name in b | a}


def _copy(targets: Fields, sources: Fields, index: Index | None = None) -> list[Sum]:
    return [Sum(targets[n], (Term(sources[n], index),)) for n in sources if n in targets]


def _finish(targets: Fields, sums: Sums, index: Index | None = None) -> list[Sum]:
    """Leaves out what is in its place already."""
    found = [
        Sum(targets[name], tuple(Term(x.source, x.through or index) for x in terms), name == "dq")
        for name, terms in sums.items()
    ]
    return [x for x in found if x.scaled or x.terms != (Term(x.target),)]


def _message(sources: Fields, targets: Fields, link: Link, back: bool = False) -> Message:
    source, target = (next(iter(x.values())) for x in (sources, targets))
    return Message(source.buffer, target.buffer, link, source.width, back)
