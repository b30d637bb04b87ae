"""Any length, head size and arrangement in memory."""

import pytest
import torch

from ring_flash_attn import Layout, attention
from ring_flash_attn.kernels.launch import readable
from tests.support.cases import LAYOUTS, STRATEGIES, STRIDES, Case, assert_accurate, run_rank


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [2999, 29, 5, 3, 1, 0])
def test_lengths_need_not_divide_by_the_ranks(target, tokens, layout):
    if target.case.device == "cpu" and layout != "zigzag" and (tokens > 100 or target.interpreted):
        pytest.skip("is slow here, and no back end knows about layouts")
    slow = target.case.device == "cpu" and target.case.backend != "torch"
    target.check(lengths=(tokens % 400 if slow else tokens,), world=4, layout=layout)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_documents_may_be_empty_or_one_token_long(target, strategy):
    target.check(lengths=(0, 1, 0, 0, 19, 1, 1, 0), world=4, strategy=strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_empty_batch_gives_empty_results(target, strategy):
    assert target.check(batch=0, world=2, strategy=strategy)["out"].shape[:2] == (0, 37)


@pytest.mark.parametrize("strides", STRIDES)
def test_inputs_may_have_any_strides(target, strides):
    target.check(batch=2, world=2, strides=strides)


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (5, 5), (6, 2), (8, 1)])
def test_heads_may_be_grouped_in_any_way(target, heads, kv_heads):
    target.check(heads=heads, kv_heads=kv_heads, world=2, causal=False)


@pytest.mark.parametrize(
    ("size", "v_size"),
    [
        (1, 1),
        (4, 4),
        (40, 40),
        (80, 80),
        (88, 88),
        (96, 96),
        (192, 128),
        (64, 136),
        (256, 256),
        (512, 512),
        (64, 264),
    ],
)
def test_head_sizes_need_not_be_round(target, size, v_size):
    general = size % 8 or ((size != v_size or size > 256) and target.case.backend == "vendor")
    backend = target.or_auto if general else target.case.backend
    backend = "auto" if v_size > 256 and target.case.dtype == torch.float32 else backend
    tokens = 30 if target.case.device == "cpu" else 600
    target.check(size=size, v_size=v_size, world=2, lengths=(tokens,), backend=backend)


def test_every_head_size_up_to_the_limit_works():
    for size in range(1, 257):  # The other 256 are those of v.
        case = Case(lengths=(5,), size=size, v_size=513 - size)
        assert_accurate(case, run_rank(None, case))


def test_slices_of_a_fused_qkv_are_read_in_place():
    for part in torch.zeros(2, 9, 3, 4, 64, dtype=torch.bfloat16).unbind(2):
        assert readable(part) is part


def expanded_inputs(group, case):
    """K is one head seen twice, and the gradient from `sum` has strides of 0."""
    x = case.tensors()
    q, k, v = (t.requires_grad_() for t in (x["q"], x["k"][:, :1], x["v"]))
    k = k.expand(-1, 2, -1)
    out = attention(q, k, v, case.make_layout(), group=group, causal=True, backend=case.backend)
    grads = torch.autograd.grad(out.sum(), (q, k, v))
    results = dict(zip(("out", "dq", "dk", "dv"), (out, *grads), strict=True))
    assert_accurate(case.but(given={"k": k.detach(), "dout": torch.ones_like(out)}), results)


def test_strides_may_be_zero(target):
    target.pool.run(1, expanded_inputs, target.case)


def far_apart_tokens(group, case):
    x = case.tensors()
    room = torch.empty(2048 * 2**20 + 4 * case.size, dtype=case.dtype, device=case.device)
    spread = {}
    for n, name in enumerate(("q", "k", "v", "dout")):
        spread[name] = room.as_strided(x[name].shape, (2**20, case.size, 1), n * case.size)
        spread[name].copy_(x[name])
    leaves = [spread[name].detach().requires_grad_() for name in "qkv"]
    options = {"causal": True, "window": case.window, "backend": case.backend}
    out = attention(*leaves, case.make_layout(), group=group, **options)
    grads = torch.autograd.grad(out, leaves, spread["dout"])
    assert_accurate(case, dict(zip(("out", "dq", "dk", "dv"), (out, *grads), strict=True)))
    del room, spread, leaves, out, grads
    torch.cuda.empty_cache()


def test_offsets_may_pass_32_bits(target):
    if target.interpreted:
        pytest.skip("the interpreter would copy all of the memory between the tokens")
    case = target.case.but(lengths=(2049,), heads=1, kv_heads=1, window=(300, 0))
    target.pool.run(1, far_apart_tokens, case)


def many_short_sequences(group, case, count, as_batch):
    """Compared with the reference as a batch, which it computes all at once."""
    case = case.but(batch=count, lengths=(2,))
    x = case.tensors()
    q, k, v, dout = (x[n] if as_batch else x[n].flatten(0, 1) for n in ("q", "k", "v", "dout"))
    leaves = [t.requires_grad_() for t in (q, k, v)]
    layout = Layout.contiguous(2 if as_batch else range(0, 2 * count + 1, 2), 1)
    out = attention(*leaves, layout, group=group, causal=True, backend=case.backend)
    results = (
        t.view(count, 2, -1, case.size) for t in (out, *torch.autograd.grad(out, leaves, dout))
    )
    assert_accurate(case, dict(zip(("out", "dq", "dk", "dv"), results, strict=True)))


@pytest.mark.parametrize(("count", "heads", "as_batch"), [(65536, 1, False), (2048, 32, True)])
def test_counts_may_pass_the_limits_of_a_grid(target, count, heads, as_batch):
    if target.case.device == "cpu" and target.case.backend != "torch":
        pytest.skip("is too slow in the interpreter, and on stand-ins")
    case = target.case.but(heads=heads, kv_heads=heads)
    target.pool.run(1, many_short_sequences, case, count, as_batch)


def some_gradients(group, case, wanted):
    rank, layout, x = group.rank(), case.make_layout(), case.tensors()
    local = {name: layout.shard(x[name], rank).requires_grad_(name in wanted) for name in "qkv"}
    options = {"causal": True, "strategy": case.strategy}
    attention(*local.values(), layout, group=group, **options).backward(
        layout.shard(x["dout"], rank)
    )
    exact = case.reference()
    for name, tensor in local.items():
        expected = layout.shard(exact[f"d{name}"], rank).float() if name in wanted else None
        torch.testing.assert_close(tensor.grad, expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("wanted", ["q", "k", "v", "qv"])
def test_only_some_inputs_may_need_gradients(gloo, wanted, strategy):
    gloo.run(4, some_gradients, Case(world=4, strategy=strategy), wanted)
