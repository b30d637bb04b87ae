"""Makes a family's functions and its autograd class. All of them come down to `_call`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.call import Arguments, Call
from ..runtime.registered import attend, attend_backward, attend_for_backward
from .families import Family, Given

Function = Callable[..., Any]

_ALIASES = {"scale": "softmax_scale", "window": "window_size"}
_SHARED = "window_size=(-1, -1)", "alibi_slopes=None", "deterministic=False"
_OPTIONS = (
    *("dropout_p=0.0", "softmax_scale=None", "causal=False"),
    *_SHARED,
    *("return_attn_probs=False", "group=None"),
)
_RAW_OPTIONS = "softmax_scale", "dropout_p=0", "causal=True", *_SHARED
_INPUTS = {"func": ("q", "k", "v"), "kvpacked_func": ("q", "kv"), "qkvpacked_func": ("qkv",)}

_DOC = """Exact attention over a sequence of which rank r of W holds {holds}.

Takes {inputs}.{extra}
`window_size`, `alibi_slopes` and `dropout_p` act on global positions, as in `attention`.

Returns `out`, or with `return_attn_probs`, `(out, lse, None)`. If any rank's input is bad, or the
ranks disagree, all ranks of `group` raise a ValueError.
"""


def functions(family: Family) -> tuple[Function, ...]:
    """`_func`, `_kvpacked_func` and `_qkvpacked_func`."""

    def run(given: Given) -> Any:
        arguments = Arguments(_ALIASES)
        with_lse = arguments.flag("return_attn_probs", given["return_attn_probs"])
        out, lse = attend(_call(family, arguments, given, given["group"]))
        return (out, lse, None) if with_lse else out

    def define(suffix: str, inputs: Sequence[str]) -> Function:
        doc = _DOC.format(
            holds=family.holds,
            inputs=", ".join(f"`{name}` as `{_shape(family, name)}`" for name in inputs),
            extra="\nBoundaries are this rank's own; the longest length is never read."
            * bool(family.extra),
        )
        parameters = *inputs, *family.extra, *_OPTIONS
        return _define(family, f"{family.prefix}_{suffix}", parameters, run, doc)

    return tuple(define(suffix, inputs) for suffix, inputs in _INPUTS.items())


def raw_pair(family: Family) -> tuple[Function, Function]:
    """`_forward` and `_backward`, for callers that have an autograd function of their own."""

    def raw_call(arguments: Arguments, given: Given) -> Call:
        remedy = f"no seed reaches the backward, so pass 0, or use {family.prefix}_func"
        if arguments.number("dropout_p", given["dropout_p"], 0.0, 1.0, remedy):
            arguments.complain("dropout_p", given["dropout_p"], remedy)
        return _call(family, arguments, {**given, "dropout_p": 0.0}, given["process_group"])

    def forward(given: Given) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return attend(raw_call(Arguments(_ALIASES), given))

    def backward(given: Given) -> tuple[Tensor, ...]:
        arguments = Arguments(_ALIASES)
        out, lse, dout = (arguments.tensor(x, given[x]) for x in ("out", "softmax_lse", "dout"))
        with torch.no_grad():
            grads = attend_backward(raw_call(arguments, given), out, lse, dout)
        # Autocast may have narrowed the inputs.
        return tuple(grad.to(given[x].dtype) for grad, x in zip(grads, "qkv", strict=True))

    rest = *family.extra, *family.raw_extra, *_RAW_OPTIONS
    return (
        _define(
            family,
            f"{family.prefix}_forward",
            ("process_group", "q", "k", "v", *rest),
            forward,
            f"`(out, lse)` as `{family.prefix}_func` gives them, with no graph and no dropout.",
        ),
        _define(
            family,
            f"{family.prefix}_backward",
            ("process_group", "dout", "q", "k", "v", "out", "softmax_lse", *rest),
            backward,
            f"`(dq, dk, dv)`, given the arguments and the results of `{family.prefix}_forward`.",
        ),
    )


def autograd_class(family: Family) -> Any:
    """A true `autograd.Function`, so that a subclass can wrap its `forward` and `backward`."""
    parameters = "q", "k", "v", *family.extra, *_OPTIONS

    def forward(given: Given) -> Any:
        ctx, arguments = given["ctx"], Arguments(_ALIASES)
        with_lse = arguments.flag("return_attn_probs", given["return_attn_probs"])
        call = _call(family, arguments, given, given["group"])
        # Gradients are switched off in here, but the ranks must still agree on who will need them.
        needs_grad = [isinstance(given[x], Tensor) and given[x].requires_grad for x in "qkv"]
        out, lse, seed = attend_for_backward(call._replace(needs_grad=[*needs_grad, False]))
        ctx.save_for_backward(call.q, call.k, call.v, out, lse, call.alibi_slopes, seed)
        ctx.call = call._replace(q=None, k=None, v=None)  # type: ignore[arg-type]
        out = out.to(call.q.dtype)
        return (out, lse, None) if with_lse else out

    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None = None, *_: None) -> Any:
        q, k, v, out, lse, slopes, seed = ctx.saved_tensors
        call = ctx.call._replace(q=q, k=k, v=v, alibi_slopes=slopes, seed_tensor=seed)
        return *attend_backward(call, out, lse, dout, dlse), *[None] * (len(parameters) - 3)

    doc = f"`apply` takes the arguments of `{family.prefix}_func`, by position."
    name = f"{family.class_name}.forward"
    members = {
        "__doc__": doc,
        "__module__": _module(family),
        "forward": staticmethod(_define(family, name, ("ctx", *parameters), forward, doc)),
        "backward": staticmethod(backward),
    }
    return type(family.class_name, (torch.autograd.Function,), members)


def _call(family: Family, arguments: Arguments, given: Given, group: Any) -> Call:
    if "qkv" in given:
        q, k, v = _unpack(family, arguments, "qkv", given["qkv"])
    elif "kv" in given:
        q, k, v = given["q"], *_unpack(family, arguments, "kv", given["kv"])
    else:
        q, k, v = given["q"], given["k"], given["v"]
    return arguments.call(
        q,
        k,
        v,
        family.describe(arguments, given),
        group=group,
        causal=given["causal"],
        window=given["window_size"],
        scale=given["softmax_scale"],
        dropout_p=given["dropout_p"],
        alibi_slopes=given["alibi_slopes"],
        deterministic=given["deterministic"],
        keep_16_bits=True,  # FlashAttention takes no notice of autocast.
    )


def _unpack(family: Family, arguments: Arguments, name: str, value: Any) -> Sequence[Tensor]:
    """Views of a packed tensor, one for each letter of its name."""
    packed = arguments.tensor(name, value)
    if packed.dim() == len(family.dims()) + 3 and packed.shape[-3] == len(name):
        return packed.unbind(-3)
    arguments.complain(name, value, f"pass {_shape(family, name)}")
    return [packed] * len(name)


def _shape(family: Family, name: str) -> str:
    packing = [str(len(name))] if len(name) > 1 else []
    return f"[{', '.join([*family.dims(), *packing, 'heads', 'size'])}]"


def _module(family: Family) -> str:
    return f"{__name__.removesuffix('.compat.functions')}.{family.prefix}"


def _define(
    family: Family, qualname: str, parameters: Sequence[str], run: Callable[[Given], Any], doc: str
) -> Function:
    """A function with these parameters, which hands `run` its arguments by name.

    It is compiled from source, as a dataclass's methods are. So Python itself binds the arguments,
    every kind of introspection finds them, and `torch.compile` keeps a cache for each function.
    """
    name = qualname.rpartition(".")[2]
    given = ", ".join(f"{x!r}: {x}" for x in (p.partition("=")[0] for p in parameters))
    source = (
        "def bind(run):\n"
        f"    def {name}({', '.join(parameters)}):\n"
        f"        return run({{{given}}})\n"
        f"    return {name}"
    )
    scope: dict[str, Any] = {}
    exec(compile(source, f"<{qualname}>", "exec"), globals(), scope)
    function = scope["bind"](run)
    function.__qualname__, function.__module__, function.__doc__ = qualname, _module(family), doc
    return function
