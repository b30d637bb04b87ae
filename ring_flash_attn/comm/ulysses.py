"""The "ulysses" strategy: a team of ranks trades tokens for heads, and a ring joins the teams.

Tensors of one type travel together, as [tokens, batch, all their columns for one member].
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Saved
from ..planning.plans import UlyssesPlan
from . import ring, rows
from .profiling import profiled
from .transport import Ranks


def forward(
    q: Tensor, k: Tensor, v: Tensor, plan: UlyssesPlan, ranks: Ranks, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    team, kernels = _Team(plan, ranks), _for_member(kernels, q, plan)
    q, k, v = team.to_heads(q, k, v)
    out, lse = ring.forward(q, k, v, plan.ring, ranks.every(team.size), kernels)
    (out,), (lse,) = team.to_tokens(out), team.to_tokens(lse.mT)
    return out, lse.mT.clone(memory_format=torch.contiguous_format)


def backward(
    saved: Saved,
    k: Tensor,
    v: Tensor,
    plan: UlyssesPlan,
    ranks: Ranks,
    kernels: Kernels,
    key_grads: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    team, kernels = _Team(plan, ranks), _for_member(kernels, saved.q, plan)
    dout, q, *keys = team.to_heads(saved.dout, saved.q, k, v)
    lse, delta = (x.mT.contiguous() for x in team.to_heads(saved.lse.mT, saved.delta.mT))
    saved, across = Saved(dout, q, lse, delta), ranks.every(team.size)
    grads = ring.backward(saved, keys[0], keys[1], plan.ring, across, kernels, key_grads)
    del saved, dout, q, keys  # Frees them before the results are allocated.
    dq, *rest = team.to_tokens(*(grads if key_grads else grads[:1]))
    dk, dv = rest or (k.new_empty(k.shape), v.new_empty(v.shape))
    return dq, dk, dv


def _for_member(kernels: Kernels, q: Tensor, plan: UlyssesPlan) -> Kernels:
    each = q.shape[2] // len(plan.counts)
    return kernels.for_heads(slice(plan.member * each, (plan.member + 1) * each))


class _Team:
    """The two trades. Tensors are [batch, tokens, heads, ...]."""

    def __init__(self, plan: UlyssesPlan, ranks: Ranks) -> None:
        self.plan, self.ranks, self.size = plan, ranks, len(plan.counts)
        self.tokens = plan.counts[plan.member]

    def to_heads(self, *tensors: Tensor) -> list[Tensor]:
        """From this rank's tokens with all heads, to the team's tokens with this rank's heads."""
        shapes = [(x.shape[2] // self.size, *x.shape[3:]) for x in tensors]
        by_member = [
            x.reshape(len(x), self.tokens, self.size, math.prod(shape)).transpose(0, 2)
            for x, shape in zip(tensors, shapes, strict=True)
        ]
        mine, theirs = [self.tokens] * self.size, self.plan.counts
        wire = self._trade(torch.cat(by_member, 3).flatten(0, 1), mine, theirs)
        wire = rows.take(wire, self.plan.to_order, dim=0).transpose(0, 1)
        parts = wire.split([x.shape[3] for x in by_member], 2)
        return [x.unflatten(2, shape) for x, shape in zip(parts, shapes, strict=True)]

    def to_tokens(self, *tensors: Tensor) -> list[Tensor]:
        """The inverse, into contiguous tensors."""
        flat, batch = [x.flatten(2).transpose(0, 1) for x in tensors], len(tensors[0])
        wire = rows.take(torch.cat(flat, 2) if flat[1:] else flat[0], self.plan.to_members, dim=0)
        wire = self._trade(wire, self.plan.counts, [self.tokens] * self.size)
        wire = wire.unflatten(0, (self.size, self.tokens)).transpose(0, 2)
        results = [
            x.new_empty((batch, self.tokens, self.size * x.shape[2], *x.shape[3:])) for x in tensors
        ]
        for result, part in zip(results, wire.split([x.shape[2] for x in flat], 3), strict=True):
            result.view(part.shape).copy_(part)
        return results

    def _trade(self, wire: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        with profiled("all-to-all"):
            first = self.ranks.rank - self.plan.member
            return self.ranks.all_to_all(wire.contiguous(), [*sent], [*received], first)
