"""The ring engine, for "ring" and "direct": post the next transfers, run a kernel, wait.

    phase      kernel              keys in flight     gradients in flight (backward)
    0          own keys            for step 0
    s + 1      step s's visitors   for step s + 1     of step s - 1
    last       rest of own keys                       of the last step

The backward keeps part of its own block for the end, so that the last gradients travel behind a
kernel too.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.interface import Kernels, Saved, accum_dtype, cast, out_dtype
from ..planning.plans import RingPlan, Step
from . import rows
from .profiling import profiled
from .transport import Message, Ranks

_KEYS_TAG, _SUMS_TAG = 1, 2


def forward(
    q: Tensor, k: Tensor, v: Tensor, plan: RingPlan, ranks: Ranks, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = q.shape
    merges = any(step.block and step.block.spans.pairs for step in plan.steps)
    dtype = out_dtype(q.dtype, kernels.scoring.dropout_p)
    # Both are kept wider than their results, or each step would add a rounding.
    out = q.new_empty((*q.shape[:3], v.shape[3]), dtype=accum_dtype(dtype) if merges else dtype)
    lse = q.new_empty(
        (batch, heads, tokens), dtype=torch.float64 if merges else accum_dtype(q.dtype)
    )

    if plan.steps:
        _visit(q, k, v, plan, ranks, kernels, out, lse)
    else:
        kernels.forward(q, k, v, plan.own, out, lse, carry=False)
    return cast(out, dtype), cast(lse, accum_dtype(q.dtype))


def _visit(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: RingPlan,
    ranks: Ranks,
    kernels: Kernels,
    out: Tensor,
    lse: Tensor,
) -> None:
    keys = _Keys(k, v, plan)
    for phase, block in enumerate([plan.own, *(step.block for step in plan.steps)]):
        with profiled("forward step", phase):
            transfers = ranks.post(*keys.messages(phase))
            if block:
                kernels.forward(q, *keys.held(phase), block, out, lse, carry=phase > 0)
            transfers.wait()


def backward(
    saved: Saved,
    k: Tensor,
    v: Tensor,
    plan: RingPlan,
    ranks: Ranks,
    kernels: Kernels,
    key_grads: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Without `key_grads` no gradients travel, and dk and dv are incomplete."""
    dq = saved.q.new_zeros(saved.q.shape, dtype=accum_dtype(k.dtype))
    if plan.steps:
        dk, dv = _circulate(saved, k, v, plan, ranks, kernels, key_grads, dq)
        dk, dv = dk.to(k.dtype, copy=True), dv.to(v.dtype, copy=True)
    else:
        dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
        kernels.backward(saved, k, v, plan.own, dq, dk, dv)
    return kernels.finish_dq(dq, saved.q.new_empty(dq.shape)), dk, dv


def _circulate(
    saved: Saved,
    k: Tensor,
    v: Tensor,
    plan: RingPlan,
    ranks: Ranks,
    kernels: Kernels,
    key_grads: bool,
    dq: Tensor,
) -> tuple[Tensor, Tensor]:
    keys, sums = _Keys(k, v, plan), _Buffers(k, v, plan, dq.dtype)
    early, late = plan.own.early_and_late
    steps = [*plan.steps, Step(late)]

    with profiled("backward step", 0):
        transfers = ranks.post(*keys.messages(0))
        # Own keys' gradients wait here for the last phase: at first, only those of the early block.
        own = [x[:, : len(early.keys)] for x in (k, v)]
        home = [x.new_empty(x.shape, dtype=dq.dtype) for x in own]
        kernels.backward(saved, own[0], own[1], early, dq, *home)
        transfers.wait()

    before, part = Step(), sums.get(0, 0)
    for phase, step in enumerate(steps, 1):
        with profiled("backward step", phase):
            sends, receives = keys.messages(phase)
            count = len(step.block.keys) if step.block else 0
            so_far = arrived = None
            if key_grads and before.sums_to is not None:
                sends.append(Message(part.flat, before.sums_to, _SUMS_TAG))
            if key_grads and step.sums_from is not None:
                so_far = sums.get("in", count)
                receives.append(Message(so_far.flat, step.sums_from, _SUMS_TAG))
            if key_grads and before.collect:
                arrived = sums.get("in too" if so_far else "in", len(before.collect.rows))
                receives.append(Message(arrived.flat, before.collect.peer, _SUMS_TAG))
            transfers = ranks.post(sends, receives)

            part = sums.get(phase % 2, count)
            if step.block:
                kernels.backward(saved, *keys.held(phase), step.block, dq, part.k, part.v)
            transfers.wait()

            if so_far:
                part.flat.add_(so_far.flat)
            if arrived and before.collect:
                if step is not steps[-1] and (missing := k.shape[1] - home[0].shape[1]):
                    home = [F.pad(x, (0, 0, 0, 0, 0, missing)) for x in home]
                targets = part[1:] if step is steps[-1] else home
                for target, source in zip(targets, arrived[1:], strict=True):
                    rows.add(target, before.collect.rows, source)
            before = step
    for total, x in zip(part[1:], home, strict=True):
        total[:, : x.shape[1]].add_(x)
    return part.k, part.v


class _Pair(NamedTuple):
    """K and V, or their gradients, side by side so that they travel as one message."""

    flat: Tensor
    k: Tensor
    v: Tensor


class _Buffers:
    """Named buffers for pairs. Each is allocated on first use, to fit any step of the plan."""

    def __init__(self, k: Tensor, v: Tensor, plan: RingPlan, dtype: torch.dtype) -> None:
        self._k, self._v, self._dtype = k, v, dtype
        self._capacity = max([k.shape[1], *(len(s.block.keys) for s in plan.steps if s.block)])
        self._storage: dict[object, Tensor] = {}
        self._pairs: dict[tuple[object, int], _Pair] = {}  # Views take host time too.

    def get(self, name: object, count: int) -> _Pair:
        if (name, count) not in self._pairs:
            self._pairs[name, count] = self._cut(name, count)
        return self._pairs[name, count]

    def _cut(self, name: object, count: int) -> _Pair:
        (batch, _, heads, k_size), v_size = self._k.shape, self._v.shape[3]
        if name not in self._storage:
            size = batch * self._capacity * heads * (k_size + v_size)
            self._storage[name] = self._k.new_empty(size, dtype=self._dtype)
        storage, vectors = self._storage[name], batch * count * heads

        def part(size: int, start: int) -> Tensor:
            strides = count * heads * size, heads * size, size, 1
            return storage.as_strided((batch, count, heads, size), strides, start)

        flat = storage[: vectors * (k_size + v_size)]
        return _Pair(flat, part(k_size, 0), part(v_size, vectors * k_size))


class _Keys:
    """The keys on the move. Two buffers take turns: one is read while the other is filled."""

    def __init__(self, k: Tensor, v: Tensor, plan: RingPlan) -> None:
        self._own, self._steps = (k, v), plan.steps
        self._buffers = _Buffers(k, v, plan, k.dtype)

    def held(self, phase: int) -> tuple[Tensor, Tensor]:
        return self._visitors(phase - 1)[1:] if 0 < phase <= len(self._steps) else self._own

    def messages(self, phase: int) -> tuple[list[Message], list[Message]]:
        """What to send and receive in this phase, for the step that runs in the next."""
        sends, receives = [], []
        step = self._steps[phase] if phase < len(self._steps) else Step()
        if step.lend:
            # In phase 0 the second visitors' buffer is still free.
            lent = self._buffers.get("lent" if phase else 1, len(step.lend.rows))
            for target, source in zip(lent[1:], self._own, strict=True):
                target.copy_(rows.take(source, step.lend.rows))
            sends.append(Message(lent.flat, step.lend.peer, _KEYS_TAG))
        if step.relay_to is not None:
            sends.append(Message(self._visitors(phase - 1).flat, step.relay_to, _KEYS_TAG))
        if step.keys_from is not None:
            receives.append(Message(self._visitors(phase).flat, step.keys_from, _KEYS_TAG))
        return sends, receives

    def _visitors(self, step: int) -> _Pair:
        block = self._steps[step].block
        return self._buffers.get(step % 2, len(block.keys) if block else 0)
