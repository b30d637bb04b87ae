"""Joining every rank's tokens in global order, as a differentiable collective."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import accum_dtype
from ..kernels.upload import capturing
from ..planning.cache import Cache
from ..planning.layout import Layout, check_length
from ..planning.plans import Rows, gathered_rows
from . import rows
from .agreement import Fields, agreed
from .transport import Ranks, unusable

_orders: Cache[Rows] = Cache()


def check_world(layout: Layout, ranks: Ranks) -> None:
    if layout.world_size == ranks.size:
        return
    if ranks.group is None:
        raise ValueError(
            f"layout is for {layout.world_size} ranks, but there is no process group; "
            "call torch.distributed.init_process_group first"
        )
    raise ValueError(
        f"layout has world_size {layout.world_size}, but the group has {ranks.size} ranks; "
        "make the layout for this group, or pass the group that it was made for"
    )


def gather(x: Tensor, layout: Layout, ranks: Ranks, dim: int, check: bool) -> Tensor:
    def examine() -> tuple[None, Fields]:
        if not isinstance(layout, Layout):
            raise ValueError(f"layout is a {type(layout).__name__}; pass a Layout")
        if fault := unusable(x):
            raise ValueError(f"x {fault}")
        check_world(layout, ranks)
        check_length(x, "x", dim, layout._runs.counts[ranks.rank], f"rank {ranks.rank}")
        ranks.check_device(x.device, "x", point_to_point=False)
        shape = ["tokens" if at == dim % x.dim() else str(n) for at, n in enumerate(x.shape)]
        return None, {
            "the call": "gather",
            "layout": layout,
            "shape": f"[{', '.join(shape)}]",
            "dtype": x.dtype,
            "device": x.device.type,
            "requires_grad": x.requires_grad and torch.is_grad_enabled(),
        }

    agreed(ranks, check and not (isinstance(x, Tensor) and capturing(x.device)), examine)
    return _Gather.apply(x.movedim(dim, 0), layout, ranks, check).movedim(0, dim)


class _Gather(torch.autograd.Function):
    """Tokens are along dimension 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout, ranks: Ranks, check: bool) -> Tensor:
        order = _orders.get(layout, lambda: Rows(gathered_rows(layout._runs)), layout.num_tokens)
        padded = int(layout._runs.counts.max())
        ctx.state = layout, ranks, check, order, padded, len(x)
        part, whole = (x.new_empty((n * padded, *x.shape[1:])) for n in (1, ranks.size))
        part[: len(x)] = x
        ranks.all_gather(whole, part).wait()
        return rows.take(whole, order, dim=0).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        layout, ranks, check, order, padded, tokens = ctx.state
        fields: Fields = {"the call": "gather's backward", "layout": layout}
        agreed(ranks, check and not capturing(grad.device), lambda: (None, fields))
        whole = grad.new_zeros(
            (ranks.size * padded, *grad.shape[1:]), dtype=accum_dtype(grad.dtype)
        )
        rows.put(whole, order, grad.to(whole.dtype), dim=0)
        part = whole.new_empty((padded, *grad.shape[1:]))
        ranks.reduce_scatter(part, whole).wait()
        return part[:tokens].to(grad.dtype), None, None, None
