"""Groups, and what happens when ranks disagree, pass bad input or die."""

import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ring_flash_attn import Layout, Mask, attention, gather
from ring_flash_attn.kernels import torch as plain
from tests.support.cases import STRATEGIES, Case, assert_accurate, check, join, run_rank
from tests.support.pool import Pool


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_backward_sees_the_right_keys_at_every_step(gloo, strategy):
    check(Case(lengths=(6,), world=3, layout="contiguous", causal=False, strategy=strategy), gloo)


def seeded_by_group(group, case):
    return run_rank(group, case.but(seed=dist.get_process_group_ranks(group)[0]))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_interleaved_subgroups_keep_apart(gloo, strategy):
    case = Case(world=2, strategy=strategy)
    parts = gloo.run([[0, 2], [1, 3]], seeded_by_group, case)
    for first in (0, 1):
        assert_accurate(case.but(seed=first), join(case.make_layout(), parts[2 * first :][:2]))


def on_default_group_and_mesh(_, case):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "cp"))
    with pytest.raises(ValueError, match=r"DeviceMesh of 2 dimensions.*mesh\['cp'\]"):
        attention(**good_arguments(), group=mesh)
    return run_rank(None, case.but(world=8)), run_rank(mesh["cp"], case.but(world=4))


def test_the_group_may_be_the_default_or_a_mesh(gloo):
    whole, halves = zip(*gloo.run(8, on_default_group_and_mesh, Case()), strict=True)
    for parts in (whole, halves[:4], halves[4:]):
        case = Case(world=len(parts))
        assert_accurate(case, join(case.make_layout(), parts))


def good_arguments():
    q, k, v = (torch.ones(4, heads, 8) for heads in (4, 2, 2))
    return {"q": q, "k": k, "v": v, "layout": Layout.zigzag(12, 3)}


def qkv(*shape, **options):
    return {name: torch.ones(shape, **options) for name in "qkv"}


def refused(group, change, culprits, warm_up=1):
    """The error that this rank gets. Before and after it, the group works."""
    for _ in range(warm_up):
        attention(**good_arguments(), group=group)
    arguments = good_arguments() | (change if group.rank() in culprits else {})
    with pytest.raises(ValueError) as error:
        attention(**arguments, group=group)
    out = attention(**good_arguments(), group=group)
    torch.testing.assert_close(out, torch.ones_like(out))
    return str(error.value)


BAD_INPUT = {
    "q is a list; pass a dense tensor": {"q": [1.0] * 9},
    "v is None": {"v": None},
    "k is .*; pass a dense tensor": {"k": torch.ones(4, 2, 8).to_sparse()},
    r"q has shape \(4, 8\)": {"q": torch.ones(4, 8)},
    "q is torch.int64": qkv(4, 2, 8, dtype=torch.int64),
    "k is torch.float16, but q is torch.float32": {"k": torch.ones(4, 2, 8).half()},
    r"v has shape \(4, 2, 8\), but k \(5, 2, 8\)": {"k": torch.ones(5, 2, 8)},
    "k has 5 tokens.*or pass kv_layout": dict.fromkeys("kv", torch.ones(5, 2, 8)),
    "k has 4 tokens.*the kv_layout gives rank . 5": {"kv_layout": Layout.zigzag(15, 3)},
    "kv_layout has 2 documents, but layout 1": {"kv_layout": Layout.zigzag([0, 6, 12], 3)},
    "kv_layout has world_size 2": {"kv_layout": Layout.zigzag(8, 2)},
    "kv_layout is 12; pass a Layout": {"kv_layout": 12},
    "mask is a torch.bool tensor .* pass a Mask": {"mask": Mask.causal(12).dense()},
    r"mask has shape \(4, 4\), but the call has 12 queries": {"mask": Mask.causal(4)},
    "causal is True, but there is a mask": {"mask": Mask.full(12), "causal": True},
    r"window is \(2, 0\), but there is a mask": {"mask": Mask.full(12), "window": (2, 0)},
    "v has 1 heads, but k has 2": {"v": torch.ones(4, 1, 8)},
    "q has 3 heads and k has 2": {"q": torch.ones(4, 3, 8)},
    "q has 0 heads": qkv(4, 0, 8),
    "k has head size 4, but q 8": {"k": torch.ones(4, 2, 4)},
    "v has head size 513.*limit of 512": {"v": torch.ones(4, 2, 513)},
    "q has 3 tokens.*gives rank . 4": qkv(3, 2, 8),
    "layout is 12; pass a Layout": {"layout": 12},
    "world_size 2, but the group has 3": {"layout": Layout.zigzag(8, 2)},
    r"window is \(-2, 0\)": {"window": (-2, 0)},
    "window is 5": {"window": 5},
    r"window is \(1.5, 0\)": {"window": (1.5, 0)},
    "causal is 'yes'": {"causal": "yes"},
    "scale is nan": {"scale": float("nan")},
    "softcap is -1": {"softcap": -1},
    "dropout_p is 1.0": {"dropout_p": 1.0},
    "seed is 0.5": {"seed": 0.5},
    r"sinks is .* of shape \(2,\).*\(4,\)": {"sinks": torch.ones(2)},
    r"alibi_slopes has shape \(3, 4\)": {"alibi_slopes": torch.ones(3, 4)},
    "alibi_slopes .* gets no gradient": {"alibi_slopes": torch.ones(4, requires_grad=True)},
    "strategy is 'star'; pass one of": {"strategy": "star"},
    "backend is 'cuda'; pass one of": {"backend": "cuda"},
    "backend is 'hopper', which ": {"backend": "hopper"},
    "k is on the meta device": {"k": torch.ones(4, 2, 8, device="meta")},
    "sinks is on the meta device": {"sinks": torch.ones(4, device="meta")},
}


@pytest.mark.parametrize("culprits", [(1,), (0, 1, 2)], ids=["one rank", "all ranks"])
@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named_on_every_rank(gloo, message, culprits):
    for rank, error in enumerate(gloo.run(3, refused, BAD_INPUT[message], culprits)):
        assert re.search(message, error), error
        assert rank in culprits or error.startswith("on rank 1:")


def test_a_short_shard_is_caught_although_the_plan_is_cached(gloo):
    errors = gloo.run(3, refused, qkv(3, 2, 8), (2,), warm_up=9)
    assert all("q has 3 tokens" in error for error in errors)


DISAGREEMENTS = [
    ("layout", {"layout": Layout.striped(12, 3)}),
    ("layout", {"layout": Layout.zigzag([0, 6, 12], 3)}),
    ("query heads", {"q": torch.ones(4, 2, 8)}),
    ("head size of v", {"v": torch.ones(4, 2, 4)}),
    ("batch size", qkv(2, 4, 2, 8)),
    ("dtype", qkv(4, 2, 8, dtype=torch.float64)),
    ("requires_grad", {"k": torch.ones(4, 2, 8, requires_grad=True)}),
    ("causal", {"causal": True}),
    ("window", {"window": (3, 0)}),
    ("mask", {"mask": Mask.causal(12)}),
    ("kv_layout", {"kv_layout": Layout.striped(12, 3)}),
    ("scale", {"scale": 1.0}),
    ("softcap", {"softcap": 5.0}),
    ("sinks", {"sinks": torch.ones(4)}),
    ("alibi_slopes", {"alibi_slopes": torch.ones(4)}),
    ("dropout_p", {"dropout_p": 0.5}),
    ("deterministic", {"deterministic": True}),
    *(("strategy", {"strategy": strategy}) for strategy in STRATEGIES),
]


@pytest.mark.parametrize(("field", "change"), DISAGREEMENTS)
def test_a_disagreement_names_the_field_and_the_ranks(gloo, field, change):
    for error in gloo.run(3, refused, change, (1,)):
        assert re.search(f"on {field}[^;]* on ranks 0, 2, but [^;]* on rank 1;", error), error


def lone_dissenter(group, culprit):
    arguments = qkv(1, 1, 2) | {"layout": Layout.striped(group.size(), group.size())}
    with pytest.raises(ValueError, match=f"seed: .*1 on rank {culprit}"):
        attention(**arguments, group=group, dropout_p=0.5, seed=int(group.rank() == culprit))


@pytest.mark.parametrize("world", [2, 5, 7, 8])
def test_every_rank_hears_of_any_one_dissenter(gloo, world):
    for culprit in range(world):
        gloo.run(world, lone_dissenter, culprit)


def different_calls(group):
    arguments = good_arguments()
    arguments["q"].requires_grad_()
    out = attention(**arguments, group=group)
    with pytest.raises(ValueError, match="the call: attention's backward on rank 0, but attention"):
        if group.rank() == 0:
            out.sum().backward()
        elif group.rank() == 1:
            attention(**arguments, group=group)
        else:
            gather(out, arguments["layout"], group)


def test_ranks_that_make_different_calls_are_told_so(gloo):
    gloo.run(3, different_calls)


def unchecked(group):
    attention(**good_arguments(), group=group)
    # The values differ, which only the check would mind.
    return attention(**good_arguments(), group=group, scale=1.0 + group.rank(), check=False)


def test_the_check_can_be_turned_off(gloo):
    for out in gloo.run(3, unchecked):
        torch.testing.assert_close(out, torch.ones_like(out))


def test_a_layout_for_many_ranks_needs_a_process_group():
    with pytest.raises(ValueError, match=r"no process group.*init_process_group"):
        attention(**good_arguments())


def fails_on_rank_1(group, how):
    arguments = good_arguments() | {"group": group, "strategy": "ring"}
    attention(**arguments)
    if group.rank() == 1:
        if how == "dies in the ring":
            with mock.patch.object(plain._Tiles, "scores", lambda *_: os._exit(0)):
                attention(**arguments)
        return os._exit(0) if how == "dies" else None
    with pytest.raises(RuntimeError, match=None if "ring" in how else "has died, or did not"):
        attention(**arguments)
        attention(**arguments)
    return "raised"


@pytest.mark.parametrize("how", ["dies", "dies in the ring", "never calls"])
@pytest.mark.sweep
def test_a_lost_rank_gives_the_others_an_error(how):
    pool = Pool(3, timeout=10)
    try:
        assert pool.run(3, fails_on_rank_1, how, may_die=[1]) == ["raised", None, "raised"]
    finally:
        pool.close()
