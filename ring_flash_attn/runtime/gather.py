"""Joining every rank's tokens in global order, as a differentiable collective."""

from typing import Any

import torch
from torch import Tensor

from ..comm.agreement import Fields, agreed
from ..comm.transport import Transport
from ..kernels.tables import Tables, capturing
from ..planning.cache import Cache
from ..planning.eager import eager
from ..planning.layout import Layout, check_length
from ..planning.spec import accum_dtype
from .call import unusable
from .shards import check_world

_tables: Cache[Tables] = Cache()


@eager
def gather(x: Tensor, layout: Layout, transport: Transport, dim: int, check: bool) -> Tensor:
    def validate() -> Fields:
        if not isinstance(layout, Layout):
            raise ValueError(f"layout is a {type(layout).__name__}; pass a Layout")
        if fault := unusable(x):
            raise ValueError(f"x {fault}")
        check_world(layout, transport)
        check_length(x, "x", dim, layout._cut.counts[transport.rank], f"rank {transport.rank}")
        transport.check_device(x.device, "x", point_to_point=False)
        shape = ["tokens" if at == dim % x.dim() else str(n) for at, n in enumerate(x.shape)]
        return {
            "the call": "gather",
            "layout": layout,
            "shape": f"[{', '.join(shape)}]",
            "dtype": x.dtype,
            "device": x.device.type,
            "requires_grad": x.requires_grad and grad_enabled,
        }

    grad_enabled = torch.is_grad_enabled()
    return _Gather.apply(x, layout, transport, dim, check, validate).movedim(0, dim)


class _Gather(torch.autograd.Function):
    """The result has its tokens along dimension 0."""

    @staticmethod
    def forward(ctx: Any, x: Any, *options: Any) -> Tensor:
        layout, transport, dim, check, validate = options

        def prepare() -> tuple[tuple[Tensor, ...], Fields]:
            fields, mine = validate(), x.movedim(dim, 0)
            tables = tables_of(layout, x.device)
            padded = int(layout._cut.counts.max())
            ctx.state = layout, transport, dim, check, tables, padded, len(mine), fields
            counts = padded, transport.size * padded, layout.num_tokens
            part, whole, result = (x.new_empty((n, *mine.shape[1:])) for n in counts)
            part[: len(mine)] = mine
            return (part, whole, _rows(layout, tables), result), fields

        def finish(buffers: tuple[Tensor, ...]) -> Tensor:
            part, whole, rows, result = buffers
            transport.all_gather(whole, part)
            return torch.index_select(whole, 0, rows, out=result)

        captured = isinstance(x, Tensor) and capturing(x.device)
        return agreed(transport, check and not captured, prepare, finish)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        layout, transport, dim, check, tables, padded, tokens, fields = ctx.state

        def prepare() -> tuple[tuple[Tensor, Tensor], Fields]:
            shape, dtype = grad.shape[1:], accum_dtype(grad.dtype)
            whole = grad.new_zeros((transport.size * padded, *shape), dtype=dtype)
            whole.index_copy_(0, _rows(layout, tables), grad.to(dtype))
            part = whole.new_empty((padded, *shape))
            return (part, whole), fields | {"the call": "gather's backward"}

        def finish(buffers: tuple[Tensor, Tensor]) -> Tensor:
            transport.reduce_scatter(*buffers)
            return buffers[0][:tokens].to(grad.dtype).movedim(0, dim)

        transport.check_alive()
        checked = check and not capturing(grad.device)
        return agreed(transport, checked, prepare, finish), *[None] * 5


def tables_of(layout: Layout, device: torch.device) -> Tables:
    (tables := _tables.get((layout, device), lambda: Tables(device), layout.num_tokens)).use()
    return tables


def _rows(layout: Layout, tables: Tables) -> Tensor:
    tables.use()
    return tables.upload("rows", layout._cut.gathered_rows)
