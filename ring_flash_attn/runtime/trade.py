"""Trading tokens for heads, so that any layer whose heads are independent sees whole sequences."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..comm.agreement import Fields, agreed
from ..comm.transport import Transfer, Transport
from ..kernels.tables import capturing
from ..planning.layout import Layout
from ..planning.runs import by_rank
from .gather import tables_of


class Trade(NamedTuple):
    layout: Layout
    transport: Transport
    check: bool

    def by_heads(
        self, function: Callable[..., Tensor], tokens: Sequence[Tensor], weights: Sequence[Any] = ()
    ) -> Tensor:
        """`function(*tokens, *weights)` over the whole pack, each rank doing some of the heads.

        `tokens` are this rank's [tokens, heads, ...], and `weights` [heads, ...] or None. The
        result is like the first of `tokens`. The others may have fewer heads, which serve groups.
        """
        world, heads = self.transport.size, tokens[0].shape[1]
        groups = math.gcd(*(x.shape[1] for x in tokens))
        # Groups are dealt whole. Where they are too few for the ranks, each is halved or so.
        choices = (n for n in range(groups, heads + 1, groups) if heads % n == 0)
        parts = next(n for n in choices if n >= min(world, heads))
        tokens = [_repeated(x, math.lcm(parts, x.shape[1])) for x in tokens]
        edges = np.arange(world + 1) * parts // world
        sizes = [np.diff(edges) * (x.shape[1] // parts) for x in tokens]

        whole = _Exchange.apply(self, sizes, True, *tokens)
        mine = slice(*edges[self.transport.rank :][:2] * (heads // parts))
        weights = [None if x is None else x[mine] for x in weights]
        if mine.start < mine.stop:
            result = function(*whole, *weights)
        else:  # The backward must still reach the exchange, and every weight.
            result = whole[0] + sum(x.sum() for x in weights if x is not None)
        return _Exchange.apply(self, sizes[:1], False, result.to(whole[0].dtype))[0]

    def exchange(self, sizes: list[Any], to_heads: bool, given: Sequence[Tensor]) -> list[Tensor]:
        """`sizes` has, for each tensor, the heads of each rank."""
        counts, rank = self.layout._cut.counts, self.transport.rank

        def prepare() -> tuple[list[tuple[Transfer, Tensor]], Fields]:
            found = []
            for x, heads in zip(given, sizes, strict=True):
                width = math.prod(x.shape[2:])
                each = counts[rank] * heads * width, counts * heads[rank] * width
                sent, received = (
                    dict(enumerate(n.tolist())) for n in each[:: 1 if to_heads else -1]
                )
                source, target = (x.new_empty(sum(n.values())) for n in (sent, received))
                lead = (counts.sum(), heads[rank]) if to_heads else (counts[rank], heads.sum())
                result = x.new_empty((*lead, *x.shape[2:]))
                self._move(x, source, heads, whole=not to_heads, outward=True)
                found.append((Transfer("all_to_all", source, target, sent, received), result))
            shapes = [
                (int(n.sum()), *x.shape[2:], x.dtype) for x, n in zip(given, sizes, strict=True)
            ]
            call = "a trade of tokens for heads" if to_heads else "a trade of heads for tokens"
            fields = {"the call": call, "layout": self.layout, "heads": shapes}
            return found, {**fields, "device": given[0].device.type}

        def finish(found: list[tuple[Transfer, Tensor]]) -> list[Tensor]:
            self.transport.connect(given[0].device)
            for work in self.transport.exchange([transfer for transfer, _ in found]):
                work.wait()
            for (transfer, result), heads in zip(found, sizes, strict=True):
                self._move(result, transfer.target, heads, whole=to_heads, outward=False)
            return [result for _, result in found]

        check = self.check and not capturing(given[0].device)
        return agreed(self.transport, check, prepare, finish)

    def _move(self, x: Tensor, wire: Tensor, heads: Any, whole: bool, outward: bool) -> None:
        """Between `x` and the wire, on which a `whole` pack lies by owner, and a shard by head."""
        if not whole:
            parts = x.split(heads.tolist(), 1)
            for part, flat in zip(parts, wire.split([y.numel() for y in parts]), strict=True):
                source, target = (part, flat.view(part.shape))[:: 1 if outward else -1]
                target.copy_(source)
            return
        tables, cut = tables_of(self.layout, x.device), self.layout._cut

        def owners_order() -> Any:
            return by_rank(cut.gathered_rows() // max(cut.counts.max(), 1))

        if outward:
            torch.index_select(
                x, 0, tables.upload("by owner", owners_order), out=wire.view(x.shape)
            )
        else:
            rows = tables.upload("in order", lambda: owners_order().argsort())
            torch.index_select(wire.view(x.shape), 0, rows, out=x)


class _Exchange(torch.autograd.Function):
    """Each way is the other's backward."""

    @staticmethod
    def forward(ctx: Any, trade: Trade, sizes: Any, to_heads: bool, *given: Tensor) -> Any:
        ctx.state = trade, sizes, to_heads
        return tuple(trade.exchange(sizes, to_heads, given))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        trade, sizes, to_heads = ctx.state
        return None, None, None, *trade.exchange(sizes, not to_heads, grads)


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)
