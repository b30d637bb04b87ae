"""How long a Plan lives, and what calls may share one."""

import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ring_flash_attn import Layout, attention, moba_attention
from ring_flash_attn.kernels import torch as plain
from ring_flash_attn.planning import routes
from ring_flash_attn.planning.cluster import RATES_VARIABLE
from ring_flash_attn.ring_flash_attn_varlen import (
    RingFlashAttnVarlenFunc,
    ring_flash_attn_varlen_func,
)
from ring_flash_attn.runtime import run
from ring_flash_attn.training import keep_attention
from tests.support.cases import STRATEGIES, Case, assert_accurate, join, run_rank

DEFAULTS = 0.0, None, True, (-1, -1), None, False, False, None


def attend(x, edges):
    return attention(x, x, x, Layout.zigzag(edges, 1))


WAYS = {
    "attention": attend,
    "drop-in": lambda x, edges: ring_flash_attn_varlen_func(x, x, x, edges, None),
    "class": lambda x, edges: RingFlashAttnVarlenFunc.apply(x, x, x, edges, None, *DEFAULTS),
    "MoBA": lambda x, edges: moba_attention(
        x, x, x, Layout.zigzag(edges, 1), chunk_size=9, top_k=2
    ),
    "keep_attention": partial(checkpoint, attend, use_reentrant=False, context_fn=keep_attention),
    "compiled": lambda x, edges: _compiled(x, x, x, Layout.zigzag(edges, 1)),
}
_compiled = torch.compile(attention, backend="aot_eager", fullgraph=True, dynamic=True)


@pytest.fixture
def planned():
    """Counts the plans that are made."""
    with mock.patch.object(routes, "choose", wraps=routes.choose) as choose:
        yield choose


@pytest.mark.parametrize("way", WAYS)
def test_no_backward_plans_again_however_many_packs_came_between(planned, way):
    x = torch.randn(70, 1, 3 + list(WAYS).index(way), requires_grad=True)
    outs = [WAYS[way](x, torch.tensor([0, n, 70])) for n in range(1, 41)]
    assert planned.call_count == 40
    gc.collect()
    for out in outs:
        out.sum().backward()
    assert planned.call_count == 40


def test_equal_layouts_share_a_plan_and_new_packs_do_not_pile_up(planned):
    x = torch.randn(200, 1, 2)
    for _ in range(2):
        attend(x[:50], 50)
    assert planned.call_count == 1
    for tokens in range(100, 200):
        attend(x[:tokens], tokens)
    assert sum(plan.spec.shape.head_dim == 2 for plan in run._plans.values()) <= 32
    attend(x[:50], 50)
    assert planned.call_count == 102


def test_layers_with_scales_of_their_own_plan_once_and_bind_once(planned):
    x, layout = torch.randn(77, 1, 2), Layout.zigzag([0, 5, 77], 1)
    with mock.patch.object(plain, "forward", wraps=plain.forward) as bound:
        steps = [[attention(x, x, x, layout, scale=1 / n) for n in range(1, 49)] for _ in range(2)]
    assert (planned.call_count, bound.call_count) == (1, 48)
    for n, out in enumerate(steps[1], 1):
        case = Case((5, 72), heads=1, kv_heads=1, size=2, causal=False, scale=1 / n)
        assert_accurate(case.but(given=dict.fromkeys("qkv", x)), {"out": out})


def test_a_plan_keeps_none_of_a_calls_tensors():
    x = torch.randn(9, 1, 8, requires_grad=True)
    out = attend(x, 9)
    out.sum().backward()
    references = [weakref.ref(tensor) for tensor in (x, out, x.grad)]
    del x, out
    assert [reference() for reference in references] == [None] * 3


def with_other_strides(group, cases):
    return [run_rank(group, case) for case in cases]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_plan_serves_tensors_of_any_strides(gloo, strategy):
    strides = "contiguous", "fused", "offset", "head_major", "contiguous"
    cases = [
        Case(world=2, batch=2, strategy=strategy, strides=x, seed=n) for n, x in enumerate(strides)
    ]
    for case, parts in zip(
        cases, zip(*gloo.run(2, with_other_strides, cases), strict=True), strict=True
    ):
        assert_accurate(case, join(case.make_layout(), parts))


def states_other_speeds(group):
    with mock.patch.dict("os.environ", {RATES_VARIABLE: f"link={100 + group.rank()}"}):
        with pytest.raises(
            ValueError, match=f"disagree on {RATES_VARIABLE}: .*link=101.* on rank 1"
        ):
            run_rank(group, Case((23,), world=2, size=5))


def test_ranks_that_state_different_speeds_are_told_so(gloo):
    gloo.run(2, states_other_speeds)


def fails_once(group, case):
    """On every rank, in the first kernel, while a transfer is under way."""
    with mock.patch.object(plain._Tiles, "scores", side_effect=torch.OutOfMemoryError):
        with pytest.raises(torch.OutOfMemoryError):
            run_rank(group, case)
    torch.distributed.all_reduce(total := torch.ones(1), group=group)
    assert total == case.world
    return run_rank(group, case)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_failed_kernel_abandons_no_transfer(gloo, strategy):
    case = Case(world=3, strategy=strategy)
    assert_accurate(case, join(case.make_layout(), gloo.run(3, fails_once, case)))
