"""`decode_attention` and `ShardedKVCache` on CPU ranks, and their kernels in the interpreter."""

import random

import pytest
import torch

from ring_flash_attn import Layout, ShardedKVCache, attention, decode_attention
from ring_flash_attn.kernels import decode as kernels
from ring_flash_attn.kernels.interface import Scoring
from ring_flash_attn.runtime.validate import shape_of
from tests.support.cases import LAYOUTS, STRIDES, Case, rank_in
from tests.support.decode_cases import (
    Generation,
    Step,
    assert_out_of_range_is_nan,
    check_generation,
    check_step,
    run_step,
)

UNEVEN = ((40, 0, 0, 1), (0, 0, 9, 0), (0, 0, 0, 0), (150, 0, 2, 0))


@pytest.fixture(params=["torch", "triton"])
def how(request):
    """The settings of a `Step` or a `Case` for each back end."""
    if request.param == "torch":
        return {"backend": "torch"}
    pytest.importorskip("triton")
    return {"backend": "triton", "dtype": torch.float16}


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_uneven_and_empty_shards_give_every_rank_the_whole_result(gloo, how, world):
    check_step(Step(UNEVEN[:world], **how), gloo)


@pytest.mark.parametrize(
    "changes",
    [
        {"lengths": ((1100, 0, 3), (0, 0, 300)), "sinks": True, "heads": 2, "kv_heads": 1},
        {"lengths": ((1100, 0, 3),), "sinks": True, "heads": 2, "kv_heads": 1},
        {"lengths": ((1100,), (70,)), "page_size": 3, "heads": 2, "kv_heads": 1},
        {"lengths": ((0, 0), (4, 0)), "rows": 4, "softcap": 1.5, "scale": -0.7},
        {"queries": 16, "heads": 10, "size": 20, "v_size": 7, "index_dtype": torch.int64},
        {"size": 512, "v_size": 192, "page_size": 16, "strides": "head_major"},
        {"dtype": torch.float32, "scale": 40.0, "lengths": UNEVEN[::3]},
    ],
    ids=["sinks", "sinks, one rank", "pages", "softcap", "tiles", "wide", "large scores"],
)
def test_features_hold_across_splits_and_ranks(gloo, how, changes):
    check_step(Step(**how).but(**changes), gloo)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_other_types_run_on_the_cpu(gloo, dtype):
    check_step(Step(UNEVEN, dtype=dtype, sinks=True), gloo)


def test_the_torch_back_end_takes_a_long_cache_in_steps():
    check_step(Step(((2**14 + 5, 7),), heads=2, size=128, v_size=4, page_size=100))


@pytest.mark.parametrize("seed", range(6))
def test_a_drawn_step_is_accurate(gloo, how, seed):
    rng = random.Random(seed)
    batch, kv_heads, pick = rng.randint(1, 2), rng.randint(1, 2), rng.choice
    step = Step(
        [[pick([0, 1, 64, rng.randrange(300)]) for _ in range(batch)] for _ in range(1 + seed % 4)],
        queries=pick([1, 2, 7]),
        heads=kv_heads * pick([1, 3, 8]),
        kv_heads=kv_heads,
        size=pick([1, 24, 64]),
        v_size=pick([None, 5]),
        page_size=pick([None, 1, 48]),
        strides=pick(STRIDES),
        softcap=pick([0.0, 2.0]),
        sinks=pick([False, True]),
        **how,
    )
    check_step(step, gloo)


def without_rows(group, step, shape):
    arguments = step.arguments(0)
    for name in ("k_cache", "v_cache"):
        arguments[name] = arguments[name][: shape[0], : shape[1]]
    if not shape[0] and not step.page_size:
        arguments |= {name: arguments[name][:0] for name in ("q", "cache_seqlens")}
    return decode_attention(**arguments, group=group, return_lse=True)


@pytest.mark.parametrize(
    ("page_size", "shape", "batch"),
    [(None, (2, 0), 2), (4, (0, 4), 2), (4, (2, 0), 2), (None, (0, 3), 0)],
)
def test_a_cache_may_have_no_rows_no_pages_or_no_sequences(gloo, how, page_size, shape, batch):
    step = Step(((0, 0),), page_size=page_size, **how)
    for out, lse in gloo.run(2, without_rows, step, shape):
        assert out.shape == (batch, 1, 4, 16) and not out.any() and lse.isneginf().all()


def test_the_kernels_turn_lengths_and_pages_out_of_range_into_nan(gloo, how):
    gloo.run(1, assert_out_of_range_is_nan, Step(**how))


def combined(group, backend, parts):
    out, lse = torch.zeros(1, 1, 2, 5), torch.zeros(1, 2, 1)
    chosen = kernels.choose(backend, out, shape_of(out, out), Scoring(1.0))
    chosen.combine(parts, 5, None, kernels.Result(out, lse))
    return out, lse


def test_more_parts_than_one_step_takes_are_all_combined(gloo, how):
    parts = torch.randn(37, 1, 1, 2, 8, generator=torch.Generator().manual_seed(0))
    parts[..., 6:], parts[:20, ..., 0, 5] = torch.nan, -torch.inf
    ((out, lse),) = gloo.run(1, combined, how["backend"], parts)
    outs, lses = parts[..., :5].double(), parts[..., 5].double()
    torch.testing.assert_close(out, (outs * lses.softmax(0)[..., None]).sum(0).float())
    torch.testing.assert_close(lse, lses.logsumexp(0).mT.float())


def count_collectives(group, step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_step(group, step)
    return [event.name for event in profile.events() if event.name.startswith("c10d::")]


def test_a_step_is_one_collective(gloo):
    assert [len(names) for names in gloo.run(2, count_collectives, Step(UNEVEN))] == [1, 1]


def test_autocast_gives_new_tokens_the_type_of_the_cache():
    q, k, v = torch.randn(3, 1, 9, 2, 16)
    with torch.autocast("cpu", torch.bfloat16):
        cache = ShardedKVCache(k[:, :8], v[:, :8], Layout.zigzag(8, 1), capacity=9)
        cache.append(k[:, 8:], v[:, 8:])
        out = cache.attend(q[:, 8:])
    expected = attention(*(x.bfloat16() for x in (q, k, v)), Layout.zigzag(9, 1))[:, 8:]
    torch.testing.assert_close(out, expected, rtol=2**-7, atol=1e-6)


def test_a_compiled_function_may_decode():
    arguments = Step().arguments(0)
    doubled = torch.compile(lambda x: decode_attention(**x) * 2, backend="eager")
    assert torch.equal(doubled(arguments), decode_attention(**arguments) * 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cache_continues_every_layout(gloo, layout):
    case = Case(lengths=(29, 0, 2), world=3, layout=layout, batch=2, window=(6, -1))
    check_generation(Generation(case), gloo)


@pytest.mark.parametrize(
    ("changes", "chunks"),
    [
        ({"world": 4, "lengths": (2,), "sinks": True}, (1, 16, 2)),
        ({"world": 1, "lengths": (1100,), "window": (900, 0), "heads": 2, "kv_heads": 1}, (3,)),
        ({"world": 3, "window": (0, 0), "size": 20, "v_size": 6, "strides": "fused"}, (1, 5)),
        ({"world": 2, "causal": False, "window": (9, 2), "softcap": 2.0}, (7,)),
        ({"world": 2, "causal": False, "lengths": (0,)}, (3,)),
    ],
    ids=["empty ranks", "splits", "only itself", "both sides", "no prompt"],
)
def test_new_tokens_see_what_they_would_in_the_whole_sequence(gloo, how, changes, chunks):
    check_generation(Generation(Case(**how).but(**changes), chunks), gloo)


def test_queries_before_the_start_of_a_short_sequence_see_no_key():
    q, (k, v) = torch.randn(2, 3, 2, 8), torch.randn(2, 5, 2, 8)
    cache = ShardedKVCache(k, v, Layout.zigzag([0, 1, 5], 1), capacity=4)
    out, lse = cache.attend(q, return_lse=True)
    assert (out[0, :2] == 0).all() and (lse[0, :, :2] == -torch.inf).all()
    torch.testing.assert_close(out[0, 2], v[0])
    assert lse[1].isfinite().all()


def rows_held(group, prompt, chunks):
    layout, x = Layout.zigzag(prompt, group.size()), torch.ones(1, 100, 1, 4)
    mine = layout.shard(x[:, :prompt], rank_in(group), 1)
    cache, counts = ShardedKVCache(mine, mine, layout, capacity=100, group=group), []
    for tokens in chunks:
        cache.append(x[:, :tokens], x[:, :tokens])
        rows = cache._rows
        counts.append(int((rows.k[rows.positions < cache.lengths][:, 0, 0] == 1).sum()))
    return counts


def test_every_rank_holds_an_even_share(gloo):
    counts = gloo.run(4, rows_held, 10, (1, 1, 0, 1, 30, 2))
    assert [sum(each) for each in zip(*counts, strict=True)] == [11, 12, 12, 13, 43, 45]
    assert all(max(each) - min(each) <= 1 for each in zip(*counts, strict=True))


def test_a_full_cache_refuses_more_and_stays_usable():
    q, k, v = torch.randn(3, 1, 6, 2, 8)
    with torch.inference_mode():
        cache = ShardedKVCache(k[:, :4], v[:, :4], Layout.zigzag(4, 1), capacity=6)
    cache.append(k[:, 4:5], v[:, 4:5])
    with pytest.raises(
        ValueError, match=r"full: sequence 0 has 5 tokens, and 2 more .* capacity of 6"
    ):
        cache.append(k[:, :2], v[:, :2])
    cache.append(k[:, 5:], v[:, 5:])
    expected = attention(q, k, v, Layout.zigzag(6, 1), causal=True)
    torch.testing.assert_close(cache.attend(q), expected)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": None}, "q is None"),
        ({"q": zeros(2, 4, 16)}, r"q has shape \(2, 4, 16\); pass \[batch, queries"),
        ({"q": zeros(2, 17, 4, 16)}, "q has 17 queries .* limit of 16"),
        ({"q": zeros(2, 0, 4, 16)}, "q has 0 queries"),
        ({"q": zeros(2, 1, 3, 16)}, "q has 3 heads and k_cache has 2"),
        ({"q": zeros(2, 1, 4, 8)}, "k_cache has head size 16, but q 8"),
        ({"q": zeros(2, 1, 4, 16).half()}, "k_cache is torch.float32, but q is torch.float16"),
        ({"q": zeros(2, 1, 4, 16).requires_grad_()}, "q requires a gradient.* inference only"),
        ({"v_cache": zeros(2, 40, 2, 16).requires_grad_()}, "v_cache requires a gradient"),
        ({"sinks": zeros(4).requires_grad_()}, "sinks requires a gradient"),
        ({"k_cache": zeros(3, 40, 2, 16)}, r"k_cache has shape \(3, 40, 2, 16\).* block_table"),
        ({"v_cache": zeros(2, 39, 2, 16)}, r"v_cache has shape \(2, 39, 2, 16\)"),
        ({"v_cache": zeros(2, 40, 2, 513)}, "v_cache has head size 513.* limit of 512"),
        ({"cache_seqlens": 5}, "cache_seqlens is a int"),
        ({"cache_seqlens": zeros(2)}, "cache_seqlens is torch.float32 .* pass int32 or int64"),
        ({"cache_seqlens": torch.tensor([1])}, r"of shape \[2\] on cpu"),
        ({"cache_seqlens": torch.tensor([1, 41])}, "cache_seqlens holds 41.* the 40"),
        ({"cache_seqlens": torch.tensor([-1, 4])}, "cache_seqlens holds -1"),
        ({"block_table": torch.tensor([0, 1])}, r"block_table is .* of shape \[2, entries\]"),
        ({"block_table": torch.tensor([[0], [2]])}, "block_table holds 2 .* has 2 pages"),
        ({"block_table": torch.tensor(0).expand(2, 2**25)}, "past the limit of 1073741824"),
        ({"sinks": zeros(2)}, r"sinks is .* of shape \(4,\)"),
        ({"scale": torch.nan}, "scale is nan"),
        ({"softcap": -1}, "softcap is -1"),
        ({"backend": "hopper"}, "backend is 'hopper'; pass one of"),
        ({"backend": "triton"}, "backend is 'triton', which"),
        ({"return_lse": "no"}, "return_lse is 'no'"),
        ({"group": 0}, "group is 0"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        decode_attention(**Step().arguments(0) | changes)


def refused_on_rank_1(group, step, changes):
    rank = rank_in(group)
    with pytest.raises(ValueError) as caught:
        decode_attention(**step.arguments(rank) | (changes if rank == 1 else {}), group=group)
    return str(caught.value), run_step(group, step)["out"].isfinite().all().item()


@pytest.mark.parametrize(
    "changes",
    [
        {"cache_seqlens": torch.tensor([99] * 4)},
        {"v_cache": None},
        {"v_cache": zeros(0)},
        {"v_cache": zeros(4, 12, 2 * 16)},
        {"q": zeros(4, 1, 4, 16).requires_grad_()},
        {"v_cache": zeros(4, 12, 24)},
        {"q": None},
    ],
)
def test_one_ranks_bad_input_raises_on_all_and_leaves_the_group_usable(gloo, changes):
    errors, usable = zip(*gloo.run(3, refused_on_rank_1, Step(UNEVEN), changes), strict=True)
    assert errors[1].startswith(*changes) and all(usable)
    assert errors[0] == errors[2] == f"on rank 1: {errors[1]}"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(4, 1, 4, 16).double()}, "but q is torch.float64"),
        ({"q": zeros(4, 2, 4, 16)}, "disagree on the shape of q"),
        ({"q": zeros(4, 1, 8, 16)}, "disagree on the shape of q"),
        ({"scale": 3.0}, "disagree on scale"),
        ({"sinks": zeros(4)}, "disagree on sinks"),
    ],
)
def test_a_rank_whose_part_would_differ_raises_on_all(gloo, changes, message):
    errors, usable = zip(*gloo.run(3, refused_on_rank_1, Step(UNEVEN), changes), strict=True)
    assert all(message in error for error in errors) and all(usable)


def appended_on_rank_1(group):
    x = zeros(4, 2, 8)
    cache = ShardedKVCache(x, x, Layout.zigzag(8, 2), capacity=20, group=group)
    for _ in range(rank_in(group)):
        cache.append(x[None, :1], x[None, :1])
    with pytest.raises(ValueError, match=r"lengths: \[8\] on rank 0, but \[9\] on rank 1"):
        cache.attend(x[None, :1])


def test_an_append_that_one_rank_missed_is_noticed(gloo):
    gloo.run(2, appended_on_rank_1)


def made_differently_on_rank_1(group, changes):
    arguments = {"k": zeros(4, 2, 8), "v": zeros(4, 2, 8), "layout": Layout.zigzag(8, 2)}
    arguments |= {"capacity": 20} | (changes if rank_in(group) == 1 else {})
    with pytest.raises(ValueError) as caught:
        ShardedKVCache(**arguments, group=group)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"capacity": 21}, "capacity: 20 on rank 0, but 21 on rank 1"),
        ({"layout": Layout.striped(8, 2)}, "disagree on layout"),
        ({"v": zeros(4, 2, 4)}, "disagree on head size of v"),
        ({"capacity": 7}, "capacity is 7"),
        ({"layout": 8}, "layout is a int"),
        ({"layout": Layout.zigzag(8, 3)}, "layout has world_size 3"),
        ({"layout": Layout.zigzag(10, 2)}, "k has 4 tokens"),
        ({"v": zeros(1, 4, 2, 8)}, "k has shape (4, 2, 8) and v (1, 4, 2, 8)"),
        ({"v": zeros(4, 2, 8).double()}, "v is torch.float64"),
        ({"k": zeros(4, 2, 8).requires_grad_()}, "inference only"),
    ],
)
def test_making_a_cache_raises_on_every_rank(gloo, changes, message):
    assert all(message in error for error in gloo.run(2, made_differently_on_rank_1, changes))


def test_a_caches_methods_name_bad_input():
    cache = ShardedKVCache(zeros(5, 2, 8), zeros(5, 2, 4), Layout.zigzag([0, 2, 5], 1), capacity=9)
    k, v = zeros(2, 1, 2, 8), zeros(2, 1, 2, 4)
    for call, message in [
        (lambda: cache.append(k[:, 0], v), r"k has shape \(2, 2, 8\); pass \[2, tokens, 2, 8\]"),
        (lambda: cache.append(k, k), r"v has shape \(2, 1, 2, 8\); pass \[2, 1, 2, 4\]"),
        (lambda: cache.append(k.half(), v), "k is torch.float16, but the cache is torch.float32"),
        (lambda: cache.append(k.clone().requires_grad_(), v), "inference only"),
        (lambda: cache.attend(k[:1]), "the cache holds 2 sequences"),
        (lambda: cache.attend(v), "the cached k has head size 8, but q 4"),
        (lambda: cache.attend(k, window=3), "window is 3"),
        (lambda: cache.attend(k, causal="yes"), "causal is 'yes'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert cache.lengths.tolist() == [2, 3]
