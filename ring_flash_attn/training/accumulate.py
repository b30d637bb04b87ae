"""Adds up a weight's gradients in fp32, where a loop uses the weight many times.

Autograd adds them in the weight's own type, or in autocast's. In bf16 that loses 1% over 80 uses.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ..planning.eager import eager
from ..planning.spec import accum_dtype


def for_many_uses(weight: Tensor) -> Callable[[], Tensor]:
    """A function that returns a view of `weight`. Call it for each use."""
    total: list[Tensor] = []
    shared = _ReturnTotal.apply(weight, total)
    return lambda: _AddToTotal.apply(shared, total)


class ManyUses(TorchFunctionMode):
    """A block, to be entered again and again, that applies `for_many_uses` to every parameter."""

    def __init__(self) -> None:
        super().__init__()
        self._views: dict[Tensor, Callable[[], Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(nn.Parameter, self._view, (args, kwargs or {}))
        return func(*args, **kwargs)

    @eager
    def _view(self, weight: Tensor) -> Tensor:
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return weight
        if weight not in self._views:
            self._views[weight] = for_many_uses(weight)
        return self._views[weight]()


class _AddToTotal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.total = total
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is not None and ctx.total:
            ctx.total[0].add_(grad)
        elif grad is not None:
            ctx.total.append(grad.to(accum_dtype(grad.dtype), copy=True))
        return None, None


class _ReturnTotal(_AddToTotal):
    """Its backward runs after those of all the uses. Autograd rounds what it returns."""

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        return ctx.total.pop() if ctx.total else None, None
