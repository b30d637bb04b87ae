"""One decode step: each rank attends to its own share, and all merge everybody's parts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.agreement import Fields, agreed
from ..comm.transport import Transport
from ..kernels import decode as kernels
from ..kernels.decode import Backend, Result, Share
from ..kernels.interface import Scoring
from ..kernels.tables import capturing
from ..planning.spec import accum_dtype
from ..runtime.call import Arguments
from ..runtime.validate import check_heads, check_like, check_types, shape_of
from .checks import autocast_to, check_queries, read_inputs

Reader = Callable[[Tensor, Arguments], tuple[Share, Fields]]


class Options(NamedTuple):
    """As the caller gave them."""

    scale: Any
    softcap: Any
    sinks: Any
    backend: Any
    check: Any
    return_lse: Any


def step(
    q: Any, read: Reader, names: tuple[str, str], options: Options, transport: Transport
) -> Any:
    """`read` checks and returns this rank's share, whose K and V are called `names`."""
    arguments = Arguments()
    check = arguments.flag("check", options.check)
    check = check and transport.peers and not (isinstance(q, Tensor) and capturing(q.device))

    def prepare() -> tuple[Callable[[], Any], Fields]:
        check_queries(q)
        transport.check_device(q.device, "q", point_to_point=False)
        cast, share, scoring, backend, fields = _validate(q, read, names, options, arguments)
        with torch.cuda.device_of(q):  # Triton launches on the current device.
            return _attend(cast, share, scoring, backend, options.return_lse, transport), fields

    return agreed(transport, check, prepare, lambda merge: merge())


def _attend(
    q: Tensor, share: Share, scoring: Scoring, backend: Backend, with_lse: bool,
    transport: Transport,
) -> Callable[[], Any]:  # fmt: skip
    """Does this rank's part. Returns what merges all ranks' parts, and gives the result."""
    (batch, queries, heads, _), head_dim = q.shape, share.v.shape[3]
    out = q.new_empty((batch, queries, heads, head_dim))
    lse = q.new_empty((batch, heads, queries), dtype=accum_dtype(q.dtype)) if with_lse else None
    result = out if lse is None else (out, lse)
    if transport.size == 1 or not batch:
        if batch:
            backend.attend(q, share, scoring, Result(out, lse))
        return lambda: result
    mine, parts = (kernels.new_parts(count, q, head_dim) for count in (1, transport.size))
    backend.attend(q, share, Scoring(scoring.scale, scoring.softcap), Result(mine[0]))

    def merge() -> Any:
        # Not an all-reduce, before which the ranks would have to exchange their largest lse.
        transport.all_gather(parts, mine)
        with torch.cuda.device_of(q):
            backend.combine(parts, head_dim, scoring.sinks, Result(out, lse))
        return result

    return merge


def _validate(
    q: Tensor, read: Reader, names: tuple[str, str], options: Options, arguments: Arguments
) -> tuple[Tensor, Share, Scoring, Backend, Fields]:
    read_inputs(arguments, q=q)
    scale, softcap = arguments.scale(options.scale), arguments.softcap(options.softcap)
    name = arguments.choice("backend", options.backend, kernels.NAMES)
    arguments.flag("return_lse", options.return_lse)
    (share, fields), sinks = read(q, arguments), options.sinks

    q = autocast_to(share.k.dtype, q)
    check_types(q=q, **{names[0]: share.k, names[1]: share.v})
    check_heads(q, share.k, share.v, ("q", *names))
    if sinks is not None:
        (sinks,) = read_inputs(arguments, sinks=sinks)
        check_like("sinks", sinks, (q.shape[2],), q.device)
        sinks = sinks.contiguous()
    scoring = Scoring(q.shape[3] ** -0.5 if scale is None else scale, softcap, sinks=sinks)
    fields |= {
        "the shape of q": tuple(q.shape),
        "head size of v": share.v.shape[3],
        "dtype": q.dtype,
        "device": q.device.type,
        "scale": scoring.scale,
        "softcap": softcap,
        "sinks": "none" if sinks is None else "given",
    }
    return q, share, scoring, kernels.choose(name, q, shape_of(q, share.v), scoring), fields
