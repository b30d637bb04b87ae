"""The ops that PyTorch sees, with their fake kernels and autograd formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..planning.boundaries import to_host
from ..planning.layout import Layout
from ..planning.mask import Mask
from ..planning.spec import accum_dtype, out_dtype
from . import run
from .call import Call
from .plan import Plan

_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Tensor | Layout | None: "Tensor?",
    Tensor | Mask | None: "Tensor?",
    int | None: "SymInt?",
    Sequence[int]: "SymInt[]",
    Sequence[bool]: "bool[]",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
}
_CALL = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in Call.__annotations__.items())
_TENSORS = _CALL.count("Tensor")  # They are a call's leading fields.
# The ops read CPU tensors and talk to other hosts, which a replayed graph would skip.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """`out` and `lse`, both differentiable."""
    if _watched(call.q):
        out, lse, _ = _attention(*_for_the_op(call))
    elif any(call.needs_grad):
        out, lse = _Unwatched.apply(*call[:4], call)
    else:
        out, lse, _, _ = run.forward(call)
    return run.as_type(out, call.q.dtype), lse


def attend_by_hand(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """What `attend_backward` needs: `out`, perhaps unrounded, `lse`, and the `seed_tensor`."""
    with torch.no_grad():
        return _attention(*_for_the_op(call)) if _watched(call.q) else _keeping_the_plan(call)


def attend_backward(
    call: Call, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None = None
) -> tuple[Tensor, ...]:
    """dq, dk and dv, whatever `requires_grad` says."""
    call = call._replace(needs_grad=[True, True, True, False])
    return _gradients(call, out, lse, dout, dlse)[:3]


def _for_the_op(call: Call) -> Call:
    """As a tensor, a new layout or mask is new data and not a new graph."""
    given = call.boundaries, call.key_boundaries, call.mask
    queries, keys, mask = (x._code if isinstance(x, (Layout, Mask)) else x for x in given)
    return call._replace(boundaries=queries, key_boundaries=keys, mask=mask)


def _keeping_the_plan(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Only tensors reach such a backward. So its Plan lives, and is found, as long as lse does."""
    out, lse, seed, plan = run.forward(call)
    lse.untyped_storage()._plan = plan  # type: ignore[attr-defined]
    return out, lse, out.new_empty(0, dtype=torch.int64) if seed is None else seed


def snapshot(boundaries: Tensor) -> Tensor:
    """A CPU copy, which the backward can rely on even if the caller refills the tensor."""
    return _snapshot(boundaries) if torch.compiler.is_compiling() else to_host(boundaries)


@torch.library.custom_op("ring_flash_attn::snapshot", mutates_args=(), tags=_TAGS)
def _snapshot(boundaries: Tensor) -> Tensor:
    return to_host(boundaries).contiguous()


@_snapshot.register_fake
def _(boundaries: Tensor) -> Tensor:
    return torch.empty(boundaries.shape, dtype=boundaries.dtype, device="cpu")


@torch.library.custom_op(
    "ring_flash_attn::attention",
    mutates_args=(),
    schema=f"({_CALL}) -> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
def _attention(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _keeping_the_plan(Call(*fields))


@_attention.register_fake
def _(*fields: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Call(*fields)
    out, lse = run.result_shapes(call.q, call.v)
    seed = call.q.new_empty(1 if call.dropout_p else 0, dtype=torch.int64)
    dtype = out_dtype(call.q.dtype, call.dropout_p)
    return call.q.new_empty(out, dtype=dtype), call.q.new_empty(lse, dtype=accum_dtype(dtype)), seed


@torch.library.custom_op(
    "ring_flash_attn::attention_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_CALL})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
def _attention_backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *fields: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv, dsinks = run.backward(Call(*fields), out, lse, dout, dlse)
    return dq, dk, dv, dq.new_empty(0) if dsinks is None else dsinks


@_attention_backward.register_fake
def _(out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *fields: Any) -> Any:
    q, k, v, sinks = fields[:4]
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in (q, k, v, sinks))


def _save(
    ctx: Any, call: Call, out: Tensor, lse: Tensor, seed: Tensor | None, plan: Plan | None
) -> None:
    tensors = _TENSORS if plan is None else Call._fields.index("boundaries")
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(out, lse, *call[:5], seed, *call[6:tensors])
    ctx.options, ctx.plan = call[tensors:], plan


def _gradients(
    call: Call,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    plan: Plan | None = None,
) -> Any:
    # With gradients on, only the op can refuse the second derivative that may follow.
    if _watched(dout) or torch.is_grad_enabled():
        return _attention_backward(out, lse, dout, dlse, *_for_the_op(call))
    return run.backward(call, out, lse, dout, dlse, plan)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, inputs: int) -> Any:
    out, lse, *tensors = ctx.saved_tensors
    call = Call(*tensors, *ctx.options)
    dout = torch.zeros_like(out) if dout is None else dout
    grads = _gradients(call, out, lse, dout, dlse, ctx.plan)
    wanted = [grad if needed else None for grad, needed in zip(grads, call.needs_grad, strict=True)]
    return *wanted, *[None] * (inputs - len(wanted))


_attention.register_autograd(
    lambda ctx, dout, dlse, _: _differentiate(ctx, dout, dlse, len(Call._fields)),
    setup_context=lambda ctx, inputs, output: _save(ctx, Call(*inputs), *output, plan=None),  # type: ignore[misc]
)


def _watched(x: Tensor) -> bool:
    """Whether a tracer, a dispatch mode, a transform or a tensor subclass must see the op."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(x)
    )


class _Unwatched(torch.autograd.Function):
    """The same steps without the dispatcher, which costs more host time than a ring step."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        out, lse, seed, plan = run.forward(inputs[-1])
        _save(ctx, inputs[-1], out, lse, seed, plan)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        return _differentiate(ctx, dout, dlse, 5)
