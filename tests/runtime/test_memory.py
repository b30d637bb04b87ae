"""The memory that `plan` models is what the ring engine allocates on real ranks.

The other strategies are left out: gloo's collectives allocate and free on threads of their own.
"""

from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ring_flash_attn.planning.costs import Model
from ring_flash_attn.planning.needs import Demand

from ring_flash_attn import attention
from ring_flash_attn.kernels import torch as plain
from ring_flash_attn.kernels.interface import Kernels
from ring_flash_attn.planning.spans import Window
from ring_flash_attn.planning.strategies import Rates, Route, Shape
from tests.support.cases import Case

CASES = {
    "one rank": Case((256,), 1),
    "two ranks": Case((512,), 2),
    "eight ranks": Case((2048,), 8),
    "full": Case((1024,), 4, causal=False),
    "contiguous": Case((1024,), 4, "contiguous"),
    "window": Case((1024,), 4, "contiguous", window=(50, 0)),
    "balanced": Case((1500, 1100, 600, 128, 128, 640), 8, "balanced"),
    "short documents": Case((128,) * 8, 4),
}


def backward_peak(group, case):
    """The most bytes held at once, without the scratch space that only a CPU's kernels need."""
    layout, x = case.make_layout(), case.tensors()
    *qkv, dout = (layout.shard(x[name], dist.get_rank(group)) for name in ("q", "k", "v", "dout"))
    options = {"causal": case.causal, "window": case.window, "strategy": case.strategy}
    with (
        mock.patch.multiple(Kernels, forward=lambda *_, **__: None, backward=lambda *_: None),
        mock.patch.object(Kernels, "finish_dq", lambda _, total, dq: dq),
        mock.patch.object(plain, "delta", lambda out, _: torch.empty(out.shape[:3]).mT),
    ):
        out = attention(*(x.requires_grad_() for x in qkv), layout, group=group, **options)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            torch.autograd.grad(out, qkv, dout)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize("strategy", ["ring", "direct"])
@pytest.mark.parametrize("name", CASES)
def test_the_modelled_peak_is_close_to_the_real_one(gloo, name, strategy):
    case = CASES[name].but(heads=8, kv_heads=2, size=64, dtype=torch.bfloat16, strategy=strategy)
    demand = Demand.of(case.make_layout(), Window.of(case.causal, case.window))
    shape = Shape(case.heads, case.kv_heads, case.size, case.size)
    cost = Model(demand, shape, [0] * case.world, Rates()).cost(Route(strategy))
    real = max(gloo.run(case.world, backward_peak, case))
    # The model sizes the early block for a causal mask.
    assert cost.memory.max() == pytest.approx(real, rel=0.04 if case.causal else 0.08)
