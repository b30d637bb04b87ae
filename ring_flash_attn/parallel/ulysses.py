"""The "ulysses" strategy: a team of ranks trades tokens for heads, and a ring joins the teams."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.profiler import record_function

from ..kernels.interface import Kernels, Saved
from ..planning.plans import UlyssesPlan
from . import ring, rows
from .transport import Message, Ranks


def forward(
    q: Tensor, k: Tensor, v: Tensor, plan: UlyssesPlan, ranks: Ranks, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    kernels = kernels.for_heads(_share(q.shape[2], plan, plan.member))
    q, k, v = _to_heads([q, k, v], plan, ranks)
    out, lse = ring.forward(q, k, v, plan.ring, ranks.every(len(plan.team)), kernels)
    out, lse = _to_tokens([out, lse.mT], plan, ranks)
    return out, lse.mT.contiguous()


def backward(
    saved: Saved,
    k: Tensor,
    v: Tensor,
    plan: UlyssesPlan,
    ranks: Ranks,
    kernels: Kernels,
    key_grads: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    kernels = kernels.for_heads(_share(saved.q.shape[2], plan, plan.member))
    dout, q, lse, delta, all_k, all_v = _to_heads(
        [saved.dout, saved.q, saved.lse.mT, saved.delta.mT, k, v], plan, ranks
    )
    saved = Saved(dout, q, lse.mT.contiguous(), delta.mT.contiguous())
    across = ranks.every(len(plan.team))
    grads = ring.backward(saved, all_k, all_v, plan.ring, across, kernels, key_grads)
    dq, *rest = _to_tokens(grads if key_grads else grads[:1], plan, ranks)
    dk, dv = rest or (k.new_empty(k.shape), v.new_empty(v.shape))
    return dq, dk, dv


def _share(heads: int, plan: UlyssesPlan, member: int) -> slice:
    each = heads // len(plan.team)
    return slice(member * each, (member + 1) * each)


def _to_heads(tensors: Sequence[Tensor], plan: UlyssesPlan, ranks: Ranks) -> list[Tensor]:
    """From this rank's tokens with all heads, to the team's tokens with this rank's heads."""
    members, results = range(len(plan.team)), []
    parts = [[x[:, :, _share(x.shape[2], plan, m)] for m in members] for x in tensors]
    for received in _all_to_all(parts, [len(own.rows) for own in plan.team], plan, ranks):
        batch, _, *rest = received[0].shape
        results.append(received[0].new_empty((batch, len(plan.ring.own.keys), *rest)))
        for own, part in zip(plan.team, received, strict=True):
            rows.put(results[-1], own.rows, part)
    return results


def _to_tokens(tensors: Sequence[Tensor], plan: UlyssesPlan, ranks: Ranks) -> list[Tensor]:
    """The inverse of `_to_heads`."""
    parts = [[rows.take(x, own.rows) for own in plan.team] for x in tensors]
    counts = [len(plan.team[plan.member].rows)] * len(plan.team)
    return [torch.cat(received, 2) for received in _all_to_all(parts, counts, plan, ranks)]


def _all_to_all(
    parts: list[list[Tensor]], counts: list[int], plan: UlyssesPlan, ranks: Ranks
) -> list[list[Tensor]]:
    """Send `parts[i][m]` to member m, who sends `counts[m]` tokens of tensor i in return."""
    sends, receives, results = [], [], []
    for tag, outgoing in enumerate(parts):
        results.append(list(outgoing))
        for member, (own, x) in enumerate(zip(plan.team, outgoing, strict=True)):
            if member != plan.member:
                results[tag][member] = x.new_empty((len(x), counts[member], *x.shape[2:]))
                sends.append(Message(x.contiguous(), own.peer, tag))
                receives.append(Message(results[tag][member], own.peer, tag))
    with record_function("ring_flash_attn all-to-all"):
        ranks.post(sends, receives).wait()
    return results
