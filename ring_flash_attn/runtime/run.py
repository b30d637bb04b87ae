"""The forward and backward of a call: find its Plan, have the ranks agree, and run it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..comm.agreement import SEAMS, Fields, agreed, last_call
from ..comm.transport import Transport, transport_named
from ..kernels.tables import capturing
from ..planning.cache import Cache
from ..planning.layout import digest_of
from ..planning.strategies import Pass
from .call import OPTIONS, Call
from .padding import padded
from .plan import Plan, Ready
from .program import execute
from .validate import check_like

Function = TypeVar("Function", bound=Callable[..., Any])
SomePlan = TypeVar("SomePlan", bound=Plan)
FORWARD = Pass()

# Every plan that is in use, as by a backward to come; and those of the last few layouts, which
# stay in use. A layout may have a plan for each layer, as where each has a scale of its own.
_plans: "weakref.WeakValueDictionary[object, Any]" = weakref.WeakValueDictionary()
_recent: Cache[Cache[Plan]] = Cache()
_last: tuple[object, Any] = None, None  # The signature and Plan that most calls repeat.
_PLANS_A_LAYOUT = 256


def result_shapes(q: Tensor, v: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of `out` and `lse`. Never raises, as it also runs on unchecked input under torch.compile."""
    return (*q.shape[:-1], *v.shape[-1:]), (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2])


def on_its_device(function: Function) -> Function:
    """Makes q's device the current one, which Triton launches on, and turns autocast off."""

    @functools.wraps(function)
    def wrapper(call: Call, *args: Any, **options: Any) -> Any:
        q = call.q
        elsewhere = q.is_cuda and q.get_device() != torch._C._cuda_getDevice()
        if not (elsewhere or torch._C._is_any_autocast_enabled()):
            return function(call, *args, **options)
        with torch.cuda.device_of(q), torch.autocast(q.device.type, enabled=False):
            return function(call, *args, **options)

    return cast(Function, wrapper)


@on_its_device
def forward(call: Call) -> tuple[Tensor, Tensor, Tensor | None, Plan]:
    """`out` in `out_dtype`, `lse`, the dropout seed that all ranks used, and the Plan."""

    def prepare(plan: Plan) -> Ready:
        q, seed = call.q, None
        if call.dropout_p and call.seed_tensor is None:
            seed = q.new_full((1,), call.seed, dtype=torch.int64)  # type: ignore[arg-type]
        elif call.dropout_p and call.seed_tensor is not None:
            seed = call.seed_tensor.reshape(1).to(q.device, non_blocking=q.is_cuda, copy=True)
        return plan.prepare(FORWARD, {"q": q, "k": call.k, "v": call.v}, call, seed=seed)

    def finish(plan: Plan, ready: Ready) -> Any:
        program, memory, _ = ready
        if (seed := memory["seed"]) is not None and call.seed_tensor is not None:
            plan.transport.broadcast(seed)
        execute(program, memory, plan.transport)
        out, lse = memory["out"], memory["lse"]
        if plan.padding:
            out, lse = padded(out, plan.padding), padded(lse, plan.padding, -1, -torch.inf)
        if plan.transport.peers and call.check:  # Only tensors reach a compiled backward.
            lse.untyped_storage()._call = last_call(plan.transport)  # type: ignore[attr-defined]
        return out, lse, seed, plan

    return together(call, "attention", transport_named(call.group), find_plan, prepare, finish)


@on_its_device
def backward(
    call: Call, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None,
    plan: Plan | None = None, of: str = "attention",
    **more: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    """The gradients of q, k, v and sinks. `call.seed_tensor` is what `forward` returned."""

    def find(call: Call, transport: Transport) -> Plan:
        if plan:
            return plan
        found = find_plan(call, transport)
        for name, x in (("out", out), ("dout", dout), ("lse", lse)):  # They may be the user's.
            check_like(name, x, result_shapes(call.q, call.v)[name == "lse"], call.q.device)
        return found

    def prepare(plan: Plan) -> Ready:
        shape, given = plan.spec.shape, {"q": call.q, "k": call.k, "v": call.v}
        given |= {"out": as_type(out, shape.out_dtype), "dout": as_type(dout, shape.dtype)}
        for name, x in (("lse", lse), ("dlse", dlse)):
            if x is not None:
                given[name] = as_type(x[..., : plan.rows] if plan.padding else x, plan.accum)
        task = Pass(True, any(call.needs_grad[1:3]), dlse is not None)
        return plan.prepare(task, given, call, seed=call.seed_tensor, **more)

    def finish(plan: Plan, ready: Ready) -> Any:
        execute(ready.program, memory := ready.memory, plan.transport)
        dq = padded(memory["dq"], plan.padding)
        dk, dv = padded(memory["dk"], plan.key_padding), padded(memory["dv"], plan.key_padding)
        if call.sinks is None:
            return dq, dk, dv, None
        lse = memory["lse"]  # A sink is a key whose value is 0.
        weights = (memory["sinks"][:, None] - lse).exp().masked_fill(lse == -torch.inf, 0.0)
        dsinks = -(weights * memory["delta"]).movedim(-2, 0).flatten(1).sum(1)
        return dq, dk, dv, dsinks.to(call.sinks.dtype)

    storage = lse.untyped_storage()
    # A new group may have the name of the forward's.
    if forwards := plan or getattr(storage, "_plan", None):
        forwards.transport.check_alive()
    transport = plan.transport if plan else transport_named(call.group)
    number = getattr(storage, "_call", None)
    return together(call, f"{of}'s backward", transport, find, prepare, finish, number)


def as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which takes a microsecond even to do nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def together(
    call: Call, what: str, transport: Transport, find: Callable[[Call, Transport], SomePlan],
    prepare: Callable[[SomePlan], Ready], finish: Callable[[SomePlan, Ready], Any],
    forward: int | None = None,
) -> Any:  # fmt: skip
    """`finish`, once all ranks have found their calls valid and the same, and are ready."""
    if not (transport.peers and call.check) or capturing(call.q.device):
        plan = find(call, transport)
        return finish(plan, prepare(plan))

    def describe() -> tuple[tuple[SomePlan, Ready | None], Fields]:
        plan, seed = find(call, transport), call.seed if call.dropout_p else None
        if ready := prepare(plan) if plan.connected else None:
            ready.reserve()
        return (plan, ready), {
            "the call": what,
            **plan.fields,
            "seed": seed,
            "requires_grad of (q, k, v, sinks)": tuple(call.needs_grad),
            SEAMS: plan.request.shard.seams,
        }

    def go(found: tuple[SomePlan, Ready | None]) -> Any:
        plan, ready = found
        return finish(plan, ready) if ready else plan.connect()

    # Planning needs the ranks' machines. So a group's first call agrees twice: once to connect,
    # which returns None, and once to run.
    attempt = functools.partial(agreed, transport, True, describe, go, forward)
    return attempt() or attempt()


def find_plan(call: Call, transport: Transport, kind: Any = Plan) -> Any:
    global _last
    if call.error:
        raise ValueError(call.error)
    (last, plan), key = _last, _signature(call, transport.name)
    if key != last:
        if (plan := _plans.get(key)) is None:
            plan = _plans[key] = kind(call, transport)
        spec, _last = plan.spec, (key, plan)
        pack = spec.layout, spec.kv_layout, digest_of(call.mask)
        siblings = _recent.get(pack, lambda: Cache(_PLANS_A_LAYOUT), plan.size)
        siblings.get(plan, lambda: plan, plan.weight)
    return plan


def _signature(call: Call, transport: str) -> tuple[object, ...]:
    """All that `validate` reads."""
    tensors = [x if x is None else (x.shape, x.dtype, x.device) for x in call[:5]]
    given: Any = call.boundaries, call.key_boundaries
    pack = map(digest_of if call.sharding == "layout" else _contents, given)
    settings = transport, torch._C._get_deterministic_algorithms(), call[OPTIONS]
    return *settings, *pack, digest_of(call.mask), *tensors, *call.window, *call.numbers


def _contents(x: Tensor | None) -> object:
    if x is None or x.is_floating_point():  # The latter will be refused.
        return x is None
    return x.dtype, x.shape, x.numpy().tobytes()
