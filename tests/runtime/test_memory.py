"""The memory that `plan` models is what the executor allocates."""

from itertools import accumulate

import pytest
import torch

from ring_flash_attn import attention
from tests.support.cases import STRATEGIES, Case, modelled, steering, without_kernels
from tests.support.transports import Silent

CASES = {
    "one rank": Case((256,), 1),
    "two ranks": Case((512,), 2),
    "eight ranks": Case((2048,), 8),
    "stages and slices": Case((2048,), 8, stages=3, slices=2, per_host=2),
    "full": Case((1024,), 4, causal=False),
    "contiguous": Case((1024,), 4, "contiguous"),
    "window": Case((1024,), 4, "contiguous", window=(50, 0)),
    "balanced": Case((1500, 1100, 600, 128, 128, 640), 8, "balanced"),
    "short documents": Case((128,) * 8, 4),
}


def backward_peak(group, case):
    """The most bytes held at once, without the scratch space that only a CPU's kernels need."""
    layout, x = case.make_layout(), case.tensors()
    *qkv, dout = (layout.shard(x[name], group.rank()) for name in ("q", "k", "v", "dout"))
    options = {"causal": case.causal, "window": case.window, "strategy": case.strategy}
    with steering(group, case, Silent) as where, without_kernels():
        out = attention(*(x.requires_grad_() for x in qkv), layout, **where, **options)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            torch.autograd.grad(out, qkv, dout)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", CASES)
def test_the_modelled_peak_is_close_to_the_real_one(gloo, name, strategy):
    case = CASES[name].but(heads=8, kv_heads=2, size=64, dtype=torch.bfloat16, strategy=strategy)
    real = max(gloo.run(case.world, backward_peak, case))
    # The model sizes the early block for a causal mask.
    assert modelled(case).memory().max() == pytest.approx(real, rel=0.04 if case.causal else 0.08)
