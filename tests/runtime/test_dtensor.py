"""Tensor parallel beside context parallel, on 2 x 2 ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from ring_flash_attn import Layout, attention
from tests.runtime.test_compile import compiled
from tests.support.cases import Case, assert_accurate, join

CASE = Case(lengths=(13, 7), world=2, heads=8, kv_heads=4, v_size=6, sinks=True, alibi="document")


def mesh_of_the_pool():
    """Two replicas of 2 x 2."""
    if not hasattr(mesh_of_the_pool, "mesh"):
        names = "dp", "cp", "tp"
        mesh_of_the_pool.mesh = dist.init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=names)
    return mesh_of_the_pool.mesh


def split_by_heads(_, case, compile):
    mesh, x, layout = mesh_of_the_pool(), case.tensors(), case.make_layout()
    group, rank = mesh["cp"].get_group(), mesh["cp"].get_local_rank()
    mine = (layout.shard(x[name], rank, -3) for name in ("q", "k", "v", "dout"))
    q, k, v, dout = (distribute_tensor(y, mesh["tp"], [Shard(y.dim() - 2)]) for y in mine)
    x["sinks"] = distribute_tensor(x["sinks"], mesh["tp"], [Shard(0)])
    leaves = [y.requires_grad_() for y in (q, k, v, x["sinks"])]
    options = case.options(x) | {"group": group, "return_lse": True}

    def attend(q, k, v):
        out, lse = attention(q, k, v, layout, **options)
        return out, lse.detach()  # A compiled function's DTensors must all get gradients.

    out, lse = (compiled(attend)[0] if compile else attend)(q, k, v)
    assert out.placements == q.placements
    results = out, lse, *torch.autograd.grad(out, leaves, dout)
    names = "out", "lse", "dq", "dk", "dv", "dsinks"
    return {name: y.full_tensor().detach() for name, y in zip(names, results, strict=True)}


@pytest.mark.parametrize(
    ("batch", "compile"),
    [(None, False), (3, False), pytest.param(3, True, marks=pytest.mark.slow)],
)
def test_dtensors_that_are_split_by_heads_come_back_so(gloo, batch, compile):
    case = CASE.but(batch=batch)
    parts = gloo.run(8, split_by_heads, case, compile)
    for first in (0, 1):
        assert_accurate(case, join(case.make_layout(), parts[first:4:2]))


def split_both_ways(_, case):
    mesh, x = mesh_of_the_pool()["cp", "tp"], case.tensors()
    names = "q", "k", "v", "dout"
    q, k, v, dout = (distribute_tensor(x[name], mesh, [Shard(0), Shard(1)]) for name in names)
    leaves = [y.requires_grad_() for y in (q, k, v, x["sinks"])]
    options = case.options(x) | {"group": mesh["cp"], "return_lse": True}
    out, lse = attention(q, k, v, case.make_layout(), **options)
    *results, dsinks = out, lse, *torch.autograd.grad(out, leaves, dout)
    found = dict(zip(("out", "lse", "dq", "dk", "dv"), results, strict=True))
    return {name: y.full_tensor().detach() for name, y in found.items()} | {"dsinks": dsinks}


def test_the_mesh_may_split_the_tokens_too(gloo):
    case = CASE.but(lengths=(13, 8), layout="contiguous")
    assert_accurate(case, gloo.run(8, split_both_ways, case)[3])


def drop_twice(_):
    mesh, x = mesh_of_the_pool(), torch.eye(16)[:, None]
    q = DTensor.from_local(x, mesh["tp"], [Shard(1)])
    options = {"group": mesh["cp"], "dropout_p": 0.5, "seed": 3}
    return attention(q, q, q, Layout.zigzag(32, 2), **options).full_tensor()


def test_each_ranks_heads_drop_other_weights(gloo):
    out, *_, replica, _, _, _ = gloo.run(8, drop_twice)
    assert not torch.equal(out[:, 0], out[:, 1]) and torch.equal(out, replica)


def refusals(_):
    mesh, layout = mesh_of_the_pool(), Layout.zigzag(8, 2)

    def placed(placement, heads=2, on="tp"):
        x = torch.ones(4, heads, 8)
        if placement == Partial():
            return DTensor.from_local(x, mesh[on], [placement])
        return distribute_tensor(x, mesh[on], [placement])

    good = placed(Shard(1))
    for q, k, message in [
        *((x := placed(p), x, "q has placements") for p in (Shard(0), Shard(2), Partial())),
        (x := placed(Shard(1), on="cp"), x, "over ranks outside the group"),
        (good, placed(Replicate()), "k has placements .* split them alike"),
        (good, placed(Shard(1), heads=1), "k has 1 heads, which 2 ranks cannot share equally"),
        (good, good.to_local(), "q is a DTensor, but k is not"),
        (good.to_local(), good, "k is a DTensor"),
    ]:
        with pytest.raises(ValueError, match=message):
            attention(q, k, k, layout, group=mesh["cp"])
    for sinks in (torch.ones(1), distribute_tensor(torch.ones(2), mesh["dp"])):
        with pytest.raises(ValueError, match=r"sinks has shape .* each of the 2 heads"):
            attention(good, good, good, layout, group=mesh["cp"], sinks=sinks)


def test_any_other_split_is_refused_on_every_rank(gloo):
    gloo.run(8, refusals)
