"""One decode step: each rank attends to its own share, and all merge everybody's parts.

An agreement would cost more than the step. So a rank that refuses its input still sends a part,
one that no result can be made of, and the others do not wait for it in vain.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm.transport import Transport
from ..kernels import decode as kernels
from ..kernels.decode import Backend, Result, Share
from ..kernels.interface import Scoring
from ..planning.spec import accum_dtype
from ..runtime.call import Arguments
from ..runtime.validate import check_heads, check_like, check_types, shape_of
from .checks import autocast_to, check_queries, read_inputs

Reader = Callable[[Tensor, Arguments], Share]

_REFUSED = torch.inf  # As an lse, it merges to NaN, and no scores give it.


class Options(NamedTuple):
    """As the caller gave them."""

    scale: Any
    softcap: Any
    sinks: Any
    backend: Any
    return_lse: Any


def step(
    q: Any, v: Any, read: Reader, names: tuple[str, str], options: Options, transport: Transport
) -> Any:
    """`read` checks and returns this rank's share, whose K and V are called `names`."""
    check_queries(q)  # Without their shape, a rank cannot even send a refusal.
    transport.check_device(q.device, "q", point_to_point=False)
    try:
        q, share, scoring, backend = _validate(q, read, names, options)
    except ValueError:
        if transport.size > 1:
            # A part of another size than the others' would abort the process.
            shaped = isinstance(v, Tensor) and not v.is_nested and v.dim() == 4
            head_dim = (v if shaped else q).shape[3]
            _exchange(kernels.new_parts(1, q, head_dim).fill_(_REFUSED), transport)
        raise

    (batch, queries, heads, _), head_dim = q.shape, share.v.shape[3]
    out, lse = q.new_empty((batch, queries, heads, head_dim)), None
    if options.return_lse:
        lse = q.new_empty((batch, heads, queries), dtype=accum_dtype(q.dtype))
    if batch:
        with torch.cuda.device_of(q):  # Triton launches on the current device.
            _run(q, share, scoring, backend, transport, Result(out, lse))
    return out if lse is None else (out, lse)


def _run(
    q: Tensor,
    share: Share,
    scoring: Scoring,
    backend: Backend,
    transport: Transport,
    result: Result,
) -> None:
    if transport.size == 1:
        backend.attend(q, share, scoring, result)
        return
    head_dim = share.v.shape[3]
    mine = kernels.new_parts(1, q, head_dim)
    backend.attend(q, share, Scoring(scoring.scale, scoring.softcap), Result(mine[0]))
    parts = _exchange(mine, transport)
    _check_refusals(parts, head_dim)
    backend.combine(parts, head_dim, scoring.sinks, result)


def _validate(
    q: Tensor, read: Reader, names: tuple[str, str], options: Options
) -> tuple[Tensor, Share, Scoring, Backend]:
    arguments = Arguments()
    read_inputs(arguments, q=q)
    scale, softcap = arguments.scale(options.scale), arguments.softcap(options.softcap)
    name = arguments.choice("backend", options.backend, kernels.NAMES)
    arguments.flag("return_lse", options.return_lse)
    share, sinks = read(q, arguments), options.sinks

    q = autocast_to(share.k.dtype, q)
    check_types(q=q, **{names[0]: share.k, names[1]: share.v})
    check_heads(q, share.k, share.v, ("q", *names))
    if sinks is not None:
        (sinks,) = read_inputs(arguments, sinks=sinks)
        check_like("sinks", sinks, (q.shape[2],), q.device)
        sinks = sinks.contiguous()
    scoring = Scoring(q.shape[3] ** -0.5 if scale is None else scale, softcap, sinks=sinks)
    return q, share, scoring, kernels.choose(name, q, shape_of(q, share.v), scoring)


def _exchange(mine: Tensor, transport: Transport) -> Tensor:
    """An all-gather, since an all-reduce would need the largest lse first: a second round."""
    parts = mine.new_empty((transport.size, *mine.shape[1:]))
    transport.all_gather(parts, mine)
    return parts


def _check_refusals(parts: Tensor, head_dim: int) -> None:
    if parts.device.type == "cpu":  # Elsewhere, reading them would wait for the device.
        if refused := (parts[:, 0, 0, 0, head_dim] == _REFUSED).nonzero()[:, 0].tolist():
            raise ValueError(
                f"rank {refused[0]} of the group refused its input; see the error there"
            )
