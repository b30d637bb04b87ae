"""Results stay exact where floating point makes that hard."""

import pytest
import torch

import accuracy
from ring_flash_attn import Layout, attention, reference
from tests.kernels.test_features import need
from tests.support.cases import STRATEGIES, Case, assert_accurate, run


def mean_errors(results, exact):
    return {name: reference.difference(results[name], exact[name]).mean().item() for name in exact}


def keys_scoring(scores, case):
    """Inputs in which every query gives key j the score `scores[j]`, at a scale of 1."""
    q, k = (torch.zeros(len(scores), heads, case.size) for heads in (case.heads, case.kv_heads))
    q[..., 0], k[..., 0] = 1.0, torch.as_tensor(scores)[:, None]
    return {"lengths": (len(scores),), "scale": 1.0, "given": {"q": q, "k": k}}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_error_does_not_grow_with_the_ranks(target, strategy):
    if target.interpreted or (target.case.device, target.case.dtype) == ("cuda", torch.float32):
        pytest.skip("is about bfloat16 and float16")
    dtype = target.case.dtype if target.case.device == "cuda" else torch.bfloat16
    case = target.case.but(lengths=(1024,), dtype=dtype, strategy=strategy)
    exact = case.reference()
    alone = mean_errors(run(case, target.pool), exact)
    # The vendor's kernels round each block's result. A second rounding is a factor of root 2.
    allowed = 1.1 * (2**0.5 if case.backend == "vendor" else 1)
    for world in (2, 4, 8):
        errors = mean_errors(run(case.but(world=world), target.pool), exact)
        for name in exact:
            assert errors[name] <= allowed * alone[name], (world, name)


@pytest.mark.parametrize("scores", [(0.0, 200.0), (200.0, 0.0)])
def test_merging_far_apart_scores_does_not_overflow(target, scores):
    inputs = keys_scoring(scores, target.case)
    case = target.case.but(world=2, layout="contiguous", causal=False, **inputs)
    results, high = run(case, target.pool), case.tensors()["v"][scores.index(200.0)].cpu()
    assert all(x.isfinite().all() for x in results.values())
    torch.testing.assert_close(results["out"][0], high.repeat_interleave(2, 0))
    torch.testing.assert_close(results["lse"], torch.full((4, 2), 200.0))


@pytest.mark.parametrize("lead", [30.0, 44.0, 88.0, 100.0, 10_000.0])
@pytest.mark.parametrize("world", [1, 2])
def test_a_late_key_may_far_outscore_the_first(target, lead, world):
    tokens = 4096 if target.case.device == "cuda" else 160 if target.interpreted else 1100
    inputs = keys_scoring([0.0] * (tokens - 1) + [lead], target.case)
    case = target.case.but(world=world, causal=False, **inputs)
    results, exact = run(case, target.pool), case.reference()
    plain = case.reference(case.dtype)
    verdicts = reference.judge(results, exact, plain)
    assert all(verdicts[name].passed for name in ("out", "lse", "dv")), verdicts
    assert all(x.isfinite().all() for x in results.values())


@pytest.mark.parametrize(("before", "after"), [(299, 0), (128, 500), (0, 299)])
def test_huge_values_survive_a_high_score(target, before, after):
    if target.case.dtype == torch.float16:
        pytest.skip("needs fp32's range")
    inputs = keys_scoring([0.0] * before + [40.0] + [0.0] * after, target.case)
    inputs["given"]["v"] = torch.full((before + 1 + after, 2, target.case.size), 2.0**100)
    out = run(target.case.but(causal=False, **inputs), target.pool)["out"]
    torch.testing.assert_close(out, torch.full_like(out, 2.0**100))


def test_a_last_high_score_does_not_hide_an_overflow_before_it(target):
    """Under the first keys' maximum, the middle ones' weights are just finite. The factor that
    brings them under the last one's is 0 in fp32."""
    inputs = keys_scoring([0.0] * 128 + [87.0] + [0.0] * 500 + [89.0], target.case)
    case = target.case.but(causal=False, **inputs)
    results = run(case, target.pool)
    assert_accurate(case, {name: results[name] for name in ("out", "lse")})


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("tokens", [300, 1024])
def test_the_nearest_keys_largest_weight_is_not_rounded(target, tokens, size):
    """Even where the first key outscores it. Rounded to bf16, it would cancel that key's value."""
    if (target.case.backend, target.case.dtype) != ("hopper", torch.bfloat16):
        pytest.skip("is about hopper's running maximum")
    inputs = keys_scoring([0.0] + [-50.0] * (tokens - 2) + [-1.0], target.case.but(size=size))
    inputs["given"]["v"] = v = torch.ones(tokens, 2, size)
    v[0] = -torch.tensor(-1.0).exp().bfloat16()
    case = target.case.but(size=size, causal=False, **inputs)
    out, exact = run(case, target.pool)["out"].double(), case.reference()["out"].cpu()
    torch.testing.assert_close(out, exact, rtol=0.01, atol=0)


def test_only_some_rows_of_a_tile_may_need_a_second_sweep(target):
    after = 800 if target.case.device == "cuda" else 0  # The nearest keys are never frozen.
    inputs = keys_scoring([0.0] * 300 + [90.0] * 100 + [0.0] * after, target.case)
    inputs["given"]["q"][::3] = 0.0
    target.check(world=2, layout="striped", **inputs)


@pytest.mark.parametrize("world", [1, 2])
def test_the_mask_is_minus_infinity_and_not_a_large_number(target, world):
    q, k = (torch.zeros(2, heads, target.case.size) for heads in (4, 2))
    q[..., :16], k[..., :16] = 64.0, -64.0
    case = target.case.but(lengths=(2,), world=world, scale=1.0, given={"q": q, "k": k})
    v = case.tensors()["v"].repeat_interleave(2, 1).cpu().float()
    out = run(case, target.pool)["out"].float()
    # An fp32 lse of -65,536 has 8 bits left for the weights, which 16-bit types also have.
    torch.testing.assert_close(out, torch.stack([v[0], v.mean(0)]), atol=2e-2, rtol=1e-2)


def test_the_backward_subtracts_all_of_a_large_lse(target):
    """Every score is 4,096 higher than usual, so 16 bits of the lse would not do."""
    case = target.case.but(lengths=(100,), size=128, scale=0.125)
    q, k = (case.tensors()[name].cpu() for name in "qk")
    q[..., 0], k[..., 0] = 256.0, 128.0
    case = case.but(given={"q": q, "k": k})
    exact = case.reference()["dv"].cpu()
    assert (run(case, target.pool)["dv"] - exact).abs().mean() < 0.005 * exact.abs().mean()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_whose_documents_never_meet_change_nothing(target, strategy):
    target.check(lengths=(20, 20), world=2, layout="contiguous", causal=False, strategy=strategy)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_the_scale_may_be_zero_or_negative(target, scale):
    target.check(world=2, scale=scale, backend=target.or_auto)


def test_the_scale_may_be_tiny(target):
    """`hopper` divides the lse by it."""
    target.check(size=128, scale=1e-30, backend=target.or_auto)


@pytest.mark.parametrize("softcap", [0.5, 50.0, 3e4])
def test_a_soft_cap_is_accurate_at_any_size(target, softcap):
    need(target, "softcap")
    target.check(world=2, softcap=softcap, scale=0.5)


def test_a_soft_cap_is_accurate_on_wide_heads(target):
    """On `hopper` their backward has another tanh than their forward."""
    if target.case.backend != "hopper":
        pytest.skip("is about hopper")
    target.check(lengths=(300,), size=512, softcap=30.0, scale=1.0)


def test_a_nan_stays_out_of_other_heads_and_batch_rows(target):
    case = target.case.but(batch=2, world=2)
    k, v = (case.tensors()[name].cpu() for name in "kv")
    k[0, 3, 0], v[0, 5, 0] = torch.nan, torch.inf
    clean, dirty = run(case, target.pool), run(case.but(given={"k": k, "v": v}), target.pool)
    for name in ("out", "dq", "dk", "dv"):
        assert dirty[name][0, :, 0].isnan().any()
        torch.testing.assert_close(dirty[name][1], clean[name][1])
        torch.testing.assert_close(dirty[name][0, :, -1], clean[name][0, :, -1])


def test_fp32_is_exact_when_the_program_allows_faster_products():
    case = Case(device="cuda" if torch.cuda.is_available() else "cpu", size=64, backend="torch")
    exact, before = case.reference(), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        results = run(case)
    finally:
        torch.set_float32_matmul_precision(before)
    assert all(verdict.passed for verdict in reference.judge(results, exact).values())


@pytest.mark.parametrize("features", [{}, {"softcap": 1.5, "dropout_p": 0.3, "seed": 1}])
def test_gradcheck_passes_in_fp64(features):
    case = Case(lengths=(3, 0, 4), heads=2, kv_heads=1, size=3, v_size=2, dtype=torch.float64)
    x, layout = case.but(sinks=True, alibi="document").tensors(), Layout.zigzag([0, 3, 3, 7], 1)
    options = {"window": (2, 1), "alibi_slopes": x["alibi_slopes"], "return_lse": True, **features}
    assert torch.autograd.gradcheck(
        lambda q, k, v, sinks: attention(q, k, v, layout, sinks=sinks, **options),
        [x[name].requires_grad_() for name in ("q", "k", "v", "sinks")],
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_deterministic_runs_give_the_same_bits(target, strategy):
    tokens = 3000 if target.case.device == "cuda" else 40
    backend = "auto" if target.case.backend == "vendor" else target.case.backend
    case = target.case.but(
        lengths=(tokens,), world=3, deterministic=True, strategy=strategy, backend=backend
    )
    first = run(case, target.pool)
    for _ in range(1 if target.case.device == "cpu" else 3):
        torch.testing.assert_close(run(case, target.pool), first, rtol=0, atol=0)


def test_summing_in_fp32_clearly_beats_summing_in_16_bits(gloo):
    ours, rounded = gloo.run(8, accuracy.errors, 4096, 32, torch.device("cpu"))[0]
    for name in ("dq", "dk", "dv"):
        assert ours[name] < 0.7 * rounded[name], (name, ours, rounded)
