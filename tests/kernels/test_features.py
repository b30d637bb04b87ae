"""Masks and score features act on global positions, however the tokens are split."""

import pytest
import torch

from ring_flash_attn import attention
from tests.support.cases import LAYOUTS, STRATEGIES, Case, check, run


def need(target, feature):
    if target.case.backend == "vendor":
        pytest.skip(f"{target.case.backend} has no {feature}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_window_reaches_across_ranks(target, layout):
    size = target.case.size
    given = {"q": torch.zeros(8, 4, size), "v": torch.arange(8.0).view(8, 1, 1).repeat(1, 2, size)}
    out = target.check(lengths=(8,), world=2, layout=layout, window=(2, 0), given=given)["out"]
    assert out[:, 0, 0].tolist() == pytest.approx([0, 0.5, 1, 2, 3, 4, 5, 6], rel=1e-6)


@pytest.mark.parametrize("window", [(0, 0), (130, 0), (-1, 70), (200, 129), (2**40, 1)])
def test_windows_may_have_either_side(target, window):
    lengths = (180, 50) if target.case.device == "cpu" else (1500, 300, 700)
    heads = {"heads": 1, "kv_heads": 1}
    target.check(lengths=lengths, world=2, causal=False, window=window, strategy="direct", **heads)


@pytest.mark.parametrize("layout", ["zigzag", "striped"])
def test_balanced_causal_layouts_also_do_full_attention(target, layout):
    target.check(lengths=(8,), world=2, layout=layout, causal=False)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_sink_counts_once(target, strategy):
    size = target.case.size
    given = {"q": torch.zeros(4, 4, size), "v": torch.ones(4, 2, size), "sinks": torch.zeros(4)}
    case = {"lengths": (4,), "world": 2, "causal": False, "sinks": True, "strategy": strategy}
    out = target.check(given=given, **case)["out"]
    torch.testing.assert_close(out, torch.full_like(out, 0.8))


def test_sinks_may_be_extreme(target):
    sinks = torch.tensor([-torch.inf, -1e4, 0.0, 1e4])
    target.check(world=2, sinks=True, dlse=True, given={"sinks": sinks})


def test_gradients_flow_through_lse(target):
    target.check(world=3, dlse=True)


@pytest.mark.parametrize("rows", ["all", "batch", "document"])
def test_alibi_slopes_go_by_head_batch_row_or_document(target, rows):
    need(target, "ALiBi")
    target.check(lengths=(9, 0, 20), batch=2, world=2, layout="striped", alibi=rows, causal=False)


def test_the_backward_replays_the_dropout_mask(target):
    need(target, "dropout")
    size = target.case.size
    shape = {
        "lengths": (size,),
        "heads": 1,
        "kv_heads": 1,
        "given": {"v": torch.eye(size)[:, None]},
    }
    results = target.check(world=2, dropout_p=0.5, causal=False, **shape)
    out, dout = results["out"][:, 0].float(), target.case.but(**shape).tensors()["dout"][:, 0]
    assert 0.4 < (out == 0).float().mean() < 0.6
    tolerance = 8 * torch.finfo(target.case.dtype).eps
    expected = out.T @ dout.float().cpu()
    torch.testing.assert_close(
        results["dv"][:, 0].float(), expected, atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("p", [1e-9, 2**-17, 1 - 2**-12, 1 - 1e-9])
def test_dropout_may_keep_nearly_all_or_nothing(target, p):
    """Near the ends, the low half of the hash decides. At them, the limit needs all its bits."""
    need(target, "dropout")
    tokens = 500 if target.case.device == "cuda" else 100
    target.check(lengths=(tokens,), world=2, causal=False, dropout_p=p)


def dropped_weights(pool=None, **changes):
    """With v the identity, the output is the weights."""
    v = torch.eye(64)[None, :, None].repeat(2, 1, 2, 1)
    case = Case(lengths=(64,), batch=2, v_size=64, causal=False, dropout_p=0.25, given={"v": v})
    return run(case.but(**changes), pool)["out"].transpose(1, 2) == 0


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_dropout_mask_does_not_depend_on_the_split(gloo, strategy):
    for layout, world in (("zigzag", 4), ("scattered", 3)):
        split = dropped_weights(gloo, world=world, layout=layout, strategy=strategy)
        assert torch.equal(split, dropped_weights())


def test_dropout_decisions_are_independent():
    mask = dropped_weights().float()
    assert mask.mean() == pytest.approx(0.25, abs=0.01)
    others = [mask.roll(1, dim) for dim in range(4)]
    others += [dropped_weights(seed=seed).float() for seed in (1, 2**32)]
    for other in others:
        assert (mask * other).mean() == pytest.approx(0.25**2, abs=0.006)


def unseeded_dropout(group, case, seed_of_rank):
    rank, layout, x = group.rank(), case.make_layout(), case.tensors()
    torch.manual_seed(seed_of_rank[rank])
    q, k, v = (layout.shard(x[name], rank).requires_grad_() for name in "qkv")
    out = attention(q, k, v, layout, group=group, dropout_p=0.5)
    return out.detach(), torch.autograd.grad(out, v, layout.shard(x["dout"], rank))[0]


def test_without_a_seed_the_first_rank_draws_it(gloo):
    case = Case(world=2)
    first, same, other = (
        gloo.run(2, unseeded_dropout, case, seeds) for seeds in ((1, 1), (1, 2), (2, 1))
    )
    torch.testing.assert_close(same, first, rtol=0, atol=0)
    assert not torch.equal(other[1][0], first[1][0])


def test_a_seed_may_be_an_int_or_a_tensor():
    case = Case(dropout_p=0.5, seed=2**63 + 5)
    x, out = case.tensors(), check(case)["out"]
    seed = torch.tensor(case.seed - 2**64)
    again = attention(
        x["q"], x["k"], x["v"], case.make_layout(), **case.options(x) | {"seed": seed}
    )
    assert torch.equal(again, out)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_dropout_leaves_no_gradient_in_rows_of_one_key(target, strategy):
    """Such a row's output is v / (1 - p). Rounding that would show in dq and dk, which are 0."""
    need(target, "dropout")
    dtype = torch.bfloat16 if target.case.dtype == torch.float32 else target.case.dtype
    results = target.check(
        world=2, window=(0, 0), dropout_p=0.25, scale=1.0, dtype=dtype, strategy=strategy
    )
    assert results["out"].dtype == dtype
    assert max(results[name].abs().max() for name in ("dq", "dk")) < 1e-4
