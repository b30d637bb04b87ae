"""Activation checkpointing around attention, with and without `torch.compile`."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ring_flash_attn import attention, zigzag_ring_flash_attn_varlen_func
from ring_flash_attn.runtime import run
from ring_flash_attn.training import keep_attention
from tests.runtime.test_compile import compiled, drop_in_arguments
from tests.support.cases import Case, assert_accurate, join

KINDS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "plain": partial(checkpoint, use_reentrant=False),
    "keep_attention": partial(checkpoint, use_reentrant=False, context_fn=keep_attention),
}


def _step(group, case, kind, backend, drop_in=False):
    """The results, and how often attention's forward ran."""
    rank, layout, x = group.rank(), case.make_layout(), case.tensors()
    *qkv, dout = (layout.shard(x[name], rank, -3) for name in ("q", "k", "v", "dout"))
    options = {"causal": True, "dropout_p": case.dropout_p, "group": group}
    boundaries, longest = drop_in_arguments("varlen", case, rank)
    boundaries = boundaries.to(case.device)

    def block(q, k, v):
        if drop_in:
            return -zigzag_ring_flash_attn_varlen_func(-q, -k, -v, boundaries, longest, **options)
        return -attention(-q, -k, -v, layout, **options)

    def step(q, k, v):
        return KINDS[kind](block, q, k, v)

    function = compiled(step, backend)[0] if backend else step
    torch.manual_seed(rank)
    with (
        mock.patch.object(run, "forward", wraps=run.forward) as forward,
        torch._inductor.config.patch(compile_threads=1),
    ):
        out = function(*(leaf.requires_grad_() for leaf in qkv))
        out.backward(dout)
    results = out.detach(), *(leaf.grad for leaf in qkv)
    names = "out", "dq", "dk", "dv"
    return {name: x.cpu() for name, x in zip(names, results, strict=True)}, forward.call_count


def run_step(pool, case, *how):
    parts, counts = zip(*pool.run(case.world, _step, case, *how), strict=True)
    return join(case.make_layout(), parts), set(counts)


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_only_keep_attention_spares_the_second_ring(gloo, kind, backend, drop_in):
    case = Case((20, 8), world=2)
    results, counts = run_step(gloo, case, kind, backend, drop_in)
    assert_accurate(case, results)
    assert counts == {1 if kind == "keep_attention" else 2}


def assert_dropout_is_replayed(pool, kind, backend, device):
    """With v the identity, out is the dropped weights themselves."""
    given = {"v": torch.eye(16)[:, None]}
    case = Case((16,), world=2, heads=1, kv_heads=1, dropout_p=0.5, given=given, device=device)
    results, _ = run_step(pool, case, kind, backend)
    weights, dout = results["out"][:, 0], case.tensors()["dout"][:, 0].cpu()
    assert 40 < weights.count_nonzero() < 96  # Of 136.
    torch.testing.assert_close(results["dv"][:, 0], weights.T @ dout, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_backward_drops_what_the_forward_dropped(gloo, kind, backend):
    assert_dropout_is_replayed(gloo, kind, backend, "cpu")


@pytest.mark.sweep
def test_the_backward_drops_what_the_forward_dropped_under_inductor(gloo):
    assert_dropout_is_replayed(gloo, "plain", "inductor", "cpu")


@pytest.mark.gpu
def test_the_backward_drops_what_the_forward_dropped_on_the_gpu(nccl):
    assert_dropout_is_replayed(nccl, "plain", "inductor", "cuda")
