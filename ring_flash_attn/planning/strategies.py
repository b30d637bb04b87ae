"""The four strategies. Each turns a Route and a Shape into a Schedule.

All are one pipeline of stages. While a stage's kernel runs, the next stage's inputs arrive and the
last one's results leave. The stages of "ring" and "direct" are other ranks' keys, and those of
"allgather" and "ulysses" are slices of the heads.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .fields import DKV, KV, LOCAL, LOCAL_KEYS, OWN, OWN_KEYS, Fields, Index, Link, Rows, Tensors
from .schedule import Attend, Delta, Exchange, Message, Move, Op, Schedule, Sum, Term
from .spec import Route, Shape, Spec, is_sum

Sums = dict[str, tuple[Term, ...]]  # By tensor: results that are not added up yet.


class Pass(NamedTuple):
    backward: bool = False
    key_grads: bool = True  # Without them no gradients travel, and dk and dv hold anything.
    dlse: bool = False
    accumulate: bool = False  # Kernels add to their own results, which are then in `accum_dtype`.
    cross: bool = False  # The keys are not the queries' tokens.
    finishes_dq: bool = False  # A lone kernel can scale and round dq itself, to 16 bits.

    def under(self, spec: Spec) -> "Pass":
        accumulate = spec.accumulate or len(spec.layers) > 1
        return self._replace(accumulate=accumulate, cross=spec.kv_layout is not None)


class _Stage(NamedTuple):
    work: Sequence[Op] = ()
    pack: Sequence[Sum] = ()
    fetch: Sequence[Message] = ()
    unpack: Sequence[Sum] = ()
    back: Sequence[Message] = ()
    collect: Sequence[Sum] = ()


def _pipeline(stages: Sequence[_Stage]) -> list[Op]:
    ops: list[Op] = []
    padded = [_Stage(), _Stage(), *stages, _Stage()]
    for before, now, after in zip(padded, padded[1:], padded[2:], strict=False):
        ops += Move(after.pack), Move(now.unpack), Exchange([*after.fetch, *before.back])
        ops += *now.work, Move(before.collect)
    # No kernel hides the last results' way, so they leave before those ahead of them are collected.
    return [*ops[:-1], Exchange(stages[-1].back), ops[-1], Move(stages[-1].collect)]


@functools.lru_cache(256)
def schedule(route: Route, shape: Shape, task: Pass) -> Schedule:
    build = _Builder(route, shape, task)
    by_heads = build.ulysses if route.team > 1 else build.allgather
    return Schedule(by_heads() if route.heads else build.in_place(), build.given, build.results)


class _Builder(Tensors):
    """Throughout, `x` holds the tensors that the kernels will read, for the query `heads`."""

    def __init__(self, route: Route, shape: Shape, task: Pass) -> None:
        super().__init__(shape)
        self.route, self.task = route, task
        given, results = ["q", *KV], ["out", "lse"]
        if task.backward:
            given += ["out", "lse", "dout", *["dlse"] * task.dlse]
            results = ["dq", *DKV, "delta"]
        self.given, self.results = self.callers(given), self.callers(results)
        self.caller = self.given | self.results
        # What a kernel reads and writes for each query, and the keys' gradients that must go home.
        self.per_query = ("q", "dout", "lse", "delta") if task.backward else ("q",)
        self.outputs = ("dq",) if task.backward else ("out", "lse")
        self.dkv = DKV if task.backward and task.key_grads else ()

    def in_place(self) -> list[Op]:
        """For "ring" and "direct", where queries stay on their rank."""
        heads = range(self.shape.heads)
        x = self.inputs(self.caller) | self.totals(self.outputs, heads, whole=True)
        ops, sums = self.visit(x, heads, partial=self.task.accumulate)
        # Without stages the peak is here, so the sums of dk and dv make room for dq.
        apart = self.task.accumulate and not self.route.stages
        early = {name: sums.pop(name) for name in self.dkv if apart}
        return [*self.delta(x), *ops, *(Move(_finish(self.caller, y)) for y in (early, sums))]

    def visit(self, x: Fields, heads: range, partial: bool) -> tuple[list[Op], Sums]:
        """Own keys, and then the stages of other ranks'."""
        if not self.route.stages:
            own = self.attend(x, heads, OWN_KEYS, partial)
            return [own], _terms(own.fields, self.outputs + self.dkv)
        # The backward does part of its own block last, to hide the last gradients' way home.
        own = self.attend(x, heads, Rows("early") if self.task.backward else OWN_KEYS)
        late = [self.attend(x, heads, Rows("late"))] if self.task.backward else []
        strategy = self.direct if self.route.strategy == "direct" else self.ring
        stages, sums = strategy(x, heads, _terms(own.fields, self.dkv))
        for attend in late:
            sums = _plus(_terms(attend.fields, self.dkv), sums)
        return _pipeline([_Stage([own]), *stages, _Stage(late)]), _terms(x, self.outputs) | sums

    def ring(self, x: Fields, heads: range, sums: Sums) -> tuple[list[_Stage], Sums]:
        """K and V go from neighbour to neighbour. dK and dV follow a step later, and grow."""
        held = self.wire(KV, Rows("sent", Link("ring", 1)), x)
        stages, pack = [], _copy(held, x)
        so_far: Fields = {}
        for step in range(1, self.route.stages + 1):
            link, onward = Link("ring", step), Link("sums", step)
            keys = self.wire(KV, Rows("received", link), x)
            attend = self.attend(x | keys, heads, Rows("ordered", link))
            stage = _Stage([attend], pack, [_message(held, keys, link)])
            if self.dkv:
                leaving = so_far or self.wire(DKV, Rows("sent", onward), attend.fields)
                add = Move(_finish(leaving, _plus(_terms(attend.fields, DKV), _terms(so_far))))
                so_far = self.wire(DKV, Rows("received", onward), leaving)
                stage = stage._replace(work=[attend, add], back=[_message(leaving, so_far, onward)])
            stages.append(stage)
            held, pack = keys, []
        return stages, _plus(sums, _terms(so_far))

    def direct(self, x: Fields, heads: range, sums: Sums) -> tuple[list[_Stage], Sums]:
        """A stage fetches the rows that this rank sees from several owners, for one kernel."""
        stages = []
        for step in range(self.route.stages):
            link = Link("direct", step)
            rows, pick = Rows("ordered", link), Index("pick", link)
            stage, keys = self.fetch(_Stage(), KV, x, link, rows, heads, pick)
            attend = self.attend(x | keys, heads, rows)
            stage = stage._replace(work=[attend])
            stage, home = self.send_back(stage, _terms(attend.fields, self.dkv), link)
            sums = _plus(sums, _terms(home, self.dkv, Index("collect", link)))
            if step + 1 < self.route.stages:  # The last is added as the result is rounded.
                local = self.dense(self.dkv, OWN, heads, self.accum)
                stage, sums = stage._replace(collect=_finish(local, sums)), _terms(local)
            stages.append(stage)
        return stages, sums

    def allgather(self) -> list[Op]:
        """Every rank gets all keys, a slice of the heads at a time to bound the memory."""
        link, stages = Link("gather"), []
        for heads in self.slices(self.shape.heads):
            caller, seen = self.sliced(self.caller, heads), Rows("ordered", link)
            stage, keys = self.fetch(_Stage(), KV, caller, link, seen, heads)
            x = self.inputs(caller) | keys
            x |= self.totals(self.outputs, heads, whole=len(heads) == self.shape.heads)
            # Kernels take these two only contiguous.
            copies = self.dense(("lse", "delta") * self.task.backward, LOCAL, heads)
            stage = stage._replace(unpack=[*stage.unpack, *_copy(copies, caller), *_zero_dq(x)])
            attend = self.attend(x | copies, heads, seen)
            stage = stage._replace(work=[attend, Move(_finish(caller, _terms(x, self.outputs)))])
            stage, home = self.send_back(stage, _terms(attend.fields, self.dkv), link)
            stages.append(stage._replace(collect=_copy(caller, home)))
        return [*self.delta({}), *_pipeline(stages)]

    def ulysses(self) -> list[Op]:
        """A team trades its tokens for heads, a slice at a time, and a ring joins the teams."""
        team, stages = self.route.team, []
        x: Fields = {}
        pending: Sums = {}
        for heads in self.slices(self.shape.heads // team):
            # The slices of one group share a K/V head. It comes with the first of them, and its
            # gradients leave with the last.
            opens, closes = heads.start % self.group == 0, heads.stop % self.group == 0
            caller, stage = self.sliced(self.caller, heads, team), _Stage()
            for link, names in self.team_links(self.per_query + KV * opens).items():
                stage, arrived = self.fetch(stage, names, caller, link, OWN, heads)
                x = x | arrived
            x = x | self.totals(self.outputs, heads, whole=False)
            work, sums = self.visit(x, heads, self.task.accumulate or not (opens and closes))
            stage = stage._replace(work=work, unpack=[*stage.unpack, *_zero_dq(x)])
            sums = _plus(pending, sums)
            pending = {} if closes else {name: sums.pop(name) for name in self.dkv}
            for link, names in self.team_links(list(sums)).items():
                stage, home = self.send_back(stage, {n: sums[n] for n in names}, link, caller)
                stage = stage._replace(collect=[*stage.collect, *_copy(caller, home)])
            stages.append(stage)
        return [*self.delta({}), *_pipeline(stages)]

    def team_links(self, names: Sequence[str]) -> dict[Link, list[str]]:
        """Tensors that have the same rows travel as one message."""
        links: dict[Link, list[str]] = {}
        for name in names:
            apart = self.task.cross and name in KV + DKV
            links.setdefault(Link("key team" if apart else "team"), []).append(name)
        return links

    def fetch(
        self, stage: _Stage, names: Sequence[str], x: Fields, link: Link, rows: Rows, heads: range,
        pick: Index | None = None,
    ) -> tuple[_Stage, Fields]:  # fmt: skip
        """Has the stage bring these tensors over `link`, and put their `rows` in order."""
        outgoing = self.outgoing(names, link, x)
        arrived = self.wire(names, Rows("received", link), x)
        ordered = self.dense(names, rows, heads, aligned=True)
        return stage._replace(
            pack=[*stage.pack, *_copy(outgoing, x, pick)],
            fetch=[*stage.fetch, _message(outgoing, arrived, link)],
            unpack=[*stage.unpack, *_copy(ordered, arrived, Index("order", link))],
        ), ordered

    def send_back(
        self, stage: _Stage, sums: Sums, link: Link, like: Fields | None = None
    ) -> tuple[_Stage, Fields]:
        """After the stage's work, returns sums to their rows' owners, in the types of `like`."""
        if not sums:
            return stage, {}
        like = like or {name: terms[0].source for name, terms in sums.items()}
        leaving = self.wire(list(sums), Rows("received", link), like)
        home = self.outgoing(list(sums), link, like)
        return stage._replace(
            work=[*stage.work, Move(_finish(leaving, sums, Index("unorder", link)))],
            back=[*stage.back, _message(leaving, home, link, back=True)],
        ), home

    def outgoing(self, names: Sequence[str], link: Link, like: Fields) -> Fields:
        if link.kind in ("team", "key team"):
            rows = LOCAL if link.kind == "team" else LOCAL_KEYS
            return self.wire(names, rows, like, self.route.team)
        return self.wire(names, Rows("sent", link), like)

    def slices(self, heads: int) -> list[range]:
        size = self.route.heads
        return [range(first, min(first + size, heads)) for first in range(0, heads, size)]

    def inputs(self, caller: Fields) -> Fields:
        """`out` is for the `vendor` back end, unless the gradient of lse has changed delta."""
        with_out = ("out",) if self.task.backward and not self.task.dlse else ()
        return {name: caller[name] for name in self.per_query + KV + with_out}

    def totals(self, names: Sequence[str], heads: range, whole: bool) -> Fields:
        """Kernels write to the `whole` results if they can, and else to buffers of their own."""
        summed_in = {} if self.task.finishes_dq else {"dq": self.accum}
        if self.route.stages or self.task.accumulate:  # Or each merge would add a rounding.
            summed_in = {"dq": self.accum, "out": self.accum, "lse": torch.float64}
        found = {name: self.results[name] for name in names}
        for name, result in found.items():
            if (dtype := summed_in.get(name, result.dtype)) != result.dtype or not whole:
                found |= self.dense([name], OWN, heads, dtype)
        return found

    def attend(self, x: Fields, heads: range, keys: Rows, partial: bool = True) -> Attend:
        """If its dk and dv are `partial`, more will be added to them, so they are not rounded."""
        if self.task.backward and partial:
            x = x | self.dense(DKV, keys, heads, self.accum)
        elif self.task.backward:
            x = x | self.totals(DKV, heads, whole=self.route.team == 1)
        return Attend(x, keys, heads, carry=keys.link is not None and self.route.stages > 0)

    def delta(self, x: Fields) -> list[Op]:
        found = {n: self.caller[n] for n in ("out", "dout", "dlse", "delta") if n in self.caller}
        return [Delta(found | _dq_sum(x))] * self.task.backward


def _terms(fields: Fields, names: Sequence[str] | None = None, index: Index | None = None) -> Sums:
    return {name: (Term(fields[name], index),) for name in (fields if names is None else names)}


def _plus(a: Sums, b: Sums) -> Sums:
    return {name: a.get(name, ()) + b.get(name, ()) for name in b | a}


def _dq_sum(x: Fields) -> Fields:
    return {"dq": x["dq"]} if "dq" in x and is_sum(x["dq"].dtype) else {}


def _zero_dq(x: Fields) -> list[Sum]:
    return [Sum(dq, ()) for dq in _dq_sum(x).values()]


def _copy(targets: Fields, sources: Fields, index: Index | None = None) -> list[Sum]:
    return [Sum(targets[n], (Term(sources[n], index),)) for n in sources if n in targets]


def _finish(targets: Fields, sums: Sums, index: Index | None = None) -> list[Sum]:
    """Leaves out what is in its place already."""
    scaled = _dq_sum({name: terms[0].source for name, terms in sums.items()})
    found = [
        Sum(targets[name], tuple(Term(x.source, x.through or index) for x in terms), name in scaled)
        for name, terms in sums.items()
    ]
    return [x for x in found if x.scaled or x.terms != (Term(x.target),)]


def _message(sources: Fields, targets: Fields, link: Link, back: bool = False) -> Message:
    source, target = (next(iter(x.values())) for x in (sources, targets))
    return Message(source.buffer, target.buffer, link, source.width, back)
