"""`merge`, `gather`, the registered op, and the reference itself."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from ring_flash_attn import Layout, attention, gather, merge, reference, zigzag_ring_flash_attn_func
from ring_flash_attn.runtime.call import Arguments, Sharding
from tests.support.cases import LAYOUTS, STRATEGIES, Case, assert_accurate, join, make_layout


def dense(q, k, v):
    scores = torch.einsum("...ihd,...jhd->...hij", q, k)
    return torch.einsum("...hij,...jhd->...ihd", scores.softmax(-1), v), scores.logsumexp(-1)


@pytest.mark.parametrize("lead", [(), (2,)])
def test_merged_halves_equal_the_whole_and_so_do_the_gradients(lead):
    q, k, v = (torch.randn(*lead, 6, 3, 4, dtype=torch.float64).requires_grad_() for _ in "qkv")
    halves = (dense(q, *kv) for kv in zip(k.chunk(2, -3), v.chunk(2, -3), strict=True))
    results = merge(*next(halves), *next(halves)), dense(q, k, v)
    torch.testing.assert_close(*results)
    losses = (out.square().sum() + lse.square().sum() for out, lse in results)
    torch.testing.assert_close(*(torch.autograd.grad(loss, (q, k, v)) for loss in losses))


@pytest.mark.parametrize("other_lse", [-torch.inf, 200.0])
def test_merging_with_an_empty_result_changes_nothing(other_lse):
    value = float(other_lse > 0)
    inputs = [
        torch.full(shape, fill).requires_grad_()
        for shape, fill in (
            ((2, 1, 4), 0.0),
            ((1, 2), -torch.inf),
            ((2, 1, 4), value),
            ((1, 2), other_lse),
        )
    ]
    results = merge(*inputs)
    torch.testing.assert_close(results, tuple(inputs[2:]), rtol=0, atol=0)
    grads = torch.autograd.grad(results, inputs, [torch.ones_like(x) for x in results])
    assert [grad.unique().item() for grad in grads] == [0, 0, value, value]


def test_merge_keeps_the_wider_type():
    out, lse = torch.ones(2, 1, 4), torch.zeros(1, 2)
    assert merge(out.half(), lse, out.half(), lse)[0].dtype == torch.float16
    assert merge(out, lse, out.half(), lse)[0].dtype == torch.float32


def test_merge_names_a_wrong_shape():
    out, lse = torch.ones(5, 2, 4), torch.zeros(2, 5)
    with pytest.raises(ValueError, match=r"lse_b is .* \(5, 2\).* shape \(2, 5\)"):
        merge(out, lse, out, lse.T)


def gather_and_differentiate(group, layout, dim):
    rank, whole = group.rank(), torch.arange(3.0 * layout.num_tokens).view(-1, 3).movedim(0, dim)
    x = layout.shard(whole, rank, dim).requires_grad_()
    gathered = gather(x, layout, group, dim)
    torch.testing.assert_close(gathered, whole)
    gathered.mul_(whole * (rank + 1)).sum().backward()
    torch.testing.assert_close(x.grad, x * sum(range(1, group.size() + 1)))
    assert gather(layout.indices(rank), layout, group).tolist() == [*range(layout.num_tokens)]


@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize(
    ("boundaries", "world", "dim"),
    [([0, 5, 18], 4, -1), ([0, 2], 3, 0), ([0, 4], 1, 0), ([0, 0], 2, 0)],
)
def test_gather_restores_the_order_and_sums_the_gradients(gloo, kind, boundaries, world, dim):
    gloo.run(world, gather_and_differentiate, make_layout(kind, boundaries, world), dim)


def gather_badly(group, x, message):
    with pytest.raises(ValueError, match=message):
        gather(x if group.rank() else torch.ones(2, 3), Layout.zigzag(4, 2), group)
    assert gather(torch.ones(2), Layout.zigzag(4, 2), group).shape == (4,)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(3, 3), "x has 3 tokens along dim 0"),
        (torch.ones(2, 4), r"shape: \[tokens, 3\] on rank 0, but \[tokens, 4\] on rank 1"),
        (torch.ones(2, 3).half(), "dtype"),
        (torch.ones(2, 3).requires_grad_(), "requires_grad"),
        (None, "x is None"),
        (torch.ones(2, 3).to_sparse(), "x is nested or sparse"),
        (torch.ones(2, 3, device="meta"), "x is on the meta device"),
    ],
)
def test_gather_refuses_on_every_rank(gloo, x, message):
    gloo.run(2, gather_badly, x, message)


@pytest.mark.parametrize("batch", [None, 2])
def test_the_op_keeps_pytorchs_contract(batch):
    case = Case(batch=batch, sinks=True, v_size=8, dropout_p=0.1)
    x = case.tensors()
    leaves = (x[name].requires_grad_() for name in "qkv")
    options = case.options(x) | {"group": None, "deterministic": False}
    call = Arguments().call(*leaves, Sharding("layout", case.make_layout()._code), **options)
    results = torch.library.opcheck(torch.ops.ring_flash_attn.attention, tuple(call))
    assert set(results.values()) == {"SUCCESS"}


def test_it_runs_in_inference_mode():
    case = Case(lengths=(41,))
    with torch.inference_mode():
        q, k, v = (case.tensors()[name] for name in "qkv")
        out = attention(q, k, v, case.make_layout(), causal=True)
    assert_accurate(case, {"out": out})


def test_a_layout_made_in_inference_mode_can_be_trained_with():
    with torch.inference_mode():
        layout = Layout.zigzag(5, 1)
    v = torch.ones(5, 1, 8, requires_grad=True)
    attention(v.detach(), v.detach(), v, layout).sum().backward()
    torch.testing.assert_close(v.grad, v.detach())


def test_tracers_and_batched_gradients_see_the_op():
    layout, x = Layout.zigzag(4, 1), torch.randn(4, 1, 8, requires_grad=True)

    def attend(x):
        return attention(x, x, x, layout)

    for pre_dispatch in (False, True):
        assert "ring_flash_attn.attention" in make_fx(attend, pre_dispatch=pre_dispatch)(x).code
    if hasattr(torch.jit, "trace"):  # It is gone in torch 2.16.
        with pytest.raises(RuntimeError):  # It cannot hold the op, and must not freeze the result.
            torch.jit.trace(attend, x)
    jacobians = (torch.autograd.functional.jacobian(attend, x, vectorize=v) for v in (False, True))
    torch.testing.assert_close(*jacobians)


def test_a_numpy_scale_compiles():
    layout, x, scale = Layout.zigzag(4, 1), torch.randn(4, 1, 8), 1 / np.sqrt(2)
    compiled = torch.compile(lambda: attention(x, x, x, layout, scale=scale), backend="eager")
    torch.testing.assert_close(compiled(), attention(x, x, x, layout, scale=float(scale)))


def test_forward_mode_is_refused():
    x = torch.randn(4, 1, 8)
    with pytest.raises(ValueError, match="q has a forward-mode tangent"):
        torch.func.jvp(lambda q: attention(q, x, x, Layout.zigzag(4, 1)), (x,), (x,))


def under_autocast(group, case):
    """The backward runs inside autocast too, where autocast's type is not the inputs'."""
    rank, layout, x = group.rank(), case.make_layout(), case.tensors()
    q, k, v, dout = (layout.shard(x[n], rank).requires_grad_() for n in ("q", "k", "v", "dout"))
    out = attention(q, k, v, layout, group=group, causal=True, strategy=case.strategy)
    with torch.autocast("cpu", torch.bfloat16):
        assert zigzag_ring_flash_attn_func(q[None], k[None], v[None], group=group).dtype == q.dtype
        grads = torch.autograd.grad(out, (q, k, v), dout)
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *grads), strict=True))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_autocast_leaves_the_backward_and_16_bit_drop_in_calls_alone(gloo, strategy):
    case = Case(lengths=(40,), world=2, dtype=torch.float16, strategy=strategy)
    assert_accurate(case, join(case.make_layout(), gloo.run(2, under_autocast, case)))


def test_a_second_derivative_is_refused():
    q = torch.randn(4, 1, 8, requires_grad=True)
    out = attention(q, q, q, Layout.zigzag(4, 1))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        torch.autograd.grad(out.sum(), q, create_graph=True)[0].sum().backward()


def test_the_package_needs_no_optional_dependency():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "transformers", "flash_attn", "matplotlib"]))
import torch, ring_flash_attn as r
x = torch.ones(1, 4, 1, 8)
print(r.zigzag_ring_flash_attn_func(x, x, x).sum().item())
r.attention(x, x, x, r.Layout.zigzag(4, 1), backend="triton")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "32.0\n", done.stderr
    assert "backend is 'triton', which does not load here" in done.stderr


@pytest.mark.parametrize("at_once", [50, 2**25])
def test_the_reference_equals_pytorchs_attention(monkeypatch, at_once):
    monkeypatch.setattr(reference, "SCORES_AT_ONCE", at_once)
    case = Case(lengths=(7, 9), batch=2, window=(3, 2), causal=False, alibi="all")
    x = case.tensors()
    leaves = [x[name].double().requires_grad_() for name in "qkv"]
    i, j = torch.arange(16)[:, None], torch.arange(16)
    seen = ((i < 7) == (j < 7)) & (i - j <= 3) & (j - i <= 2)
    bias = torch.where(seen, -x["alibi_slopes"].double()[:, None, None] * (i - j).abs(), -torch.inf)
    by_head = (leaf.transpose(1, 2) for leaf in leaves)
    out = F.scaled_dot_product_attention(*by_head, bias, enable_gqa=True).transpose(1, 2)
    expected = [out, *torch.autograd.grad(out, leaves, x["dout"].double())]
    results = case.reference()
    torch.testing.assert_close([results[name] for name in ("out", "dq", "dk", "dv")], expected)


@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv"])
@pytest.mark.parametrize(
    ("dtype", "slip"), [(torch.float32, 2e-3), (torch.bfloat16, 0.25), (torch.float16, torch.nan)]
)
def test_the_accuracy_rule_catches_one_wrong_element(name, dtype, slip):
    case = Case(dtype=dtype)
    results = {n: x.to(torch.float32 if n == "lse" else dtype) for n, x in case.reference().items()}
    assert_accurate(case, results)
    results[name].view(-1)[7] += slip
    with pytest.raises(AssertionError, match=name):
        assert_accurate(case, results)
