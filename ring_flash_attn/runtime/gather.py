"""Joining every rank's tokens in global order, as a differentiable collective."""

from typing import Any

import torch
from torch import Tensor

from ..comm.agreement import Fields, agreed
from ..comm.transport import Transport
from ..kernels.tables import Tables, capturing
from ..planning.cache import Cache
from ..planning.layout import Layout, check_length
from ..planning.spec import accum_dtype
from .call import unusable
from .eager import eager
from .shards import check_world

_tables: Cache[Tables] = Cache()


@eager
def gather(x: Tensor, layout: Layout, transport: Transport, dim: int, check: bool) -> Tensor:
    def validate() -> tuple[None, Fields]:
        if not isinstance(layout, Layout):
            raise ValueError(f"layout is a {type(layout).__name__}; pass a Layout")
        if fault := unusable(x):
            raise ValueError(f"x {fault}")
        check_world(layout, transport)
        check_length(x, "x", dim, layout._cut.counts[transport.rank], f"rank {transport.rank}")
        transport.check_device(x.device, "x", point_to_point=False)
        shape = ["tokens" if at == dim % x.dim() else str(n) for at, n in enumerate(x.shape)]
        return None, {
            "the call": "gather",
            "layout": layout,
            "shape": f"[{', '.join(shape)}]",
            "dtype": x.dtype,
            "device": x.device.type,
            "requires_grad": x.requires_grad and torch.is_grad_enabled(),
        }

    agreed(transport, check and not (isinstance(x, Tensor) and capturing(x.device)), validate)
    return _Gather.apply(x.movedim(dim, 0), layout, transport, check).movedim(0, dim)


class _Gather(torch.autograd.Function):
    """Tokens are along dimension 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout, transport: Transport, check: bool) -> Tensor:
        tables = _tables.get((layout, x.device), lambda: Tables(x.device), layout.num_tokens)
        padded = int(layout._cut.counts.max())
        ctx.state = layout, transport, check, tables, padded, len(x)
        part, whole = (x.new_empty((n * padded, *x.shape[1:])) for n in (1, transport.size))
        part[: len(x)] = x
        transport.all_gather(whole, part)
        return whole.index_select(0, _rows(layout, tables))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        layout, transport, check, tables, padded, tokens = ctx.state
        fields: Fields = {"the call": "gather's backward", "layout": layout}
        agreed(transport, check and not capturing(grad.device), lambda: (None, fields))
        shape, dtype = grad.shape[1:], accum_dtype(grad.dtype)
        whole = grad.new_zeros((transport.size * padded, *shape), dtype=dtype)
        whole.index_copy_(0, _rows(layout, tables), grad.to(dtype))
        transport.reduce_scatter(part := whole.new_empty((padded, *shape)), whole)
        return part[:tokens].to(grad.dtype), None, None, None


def _rows(layout: Layout, tables: Tables) -> Tensor:
    tables.use()
    return tables.upload("rows", layout._cut.gathered_rows)
