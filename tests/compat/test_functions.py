"""The drop-in functions' results, on real ranks."""

import pytest
import torch
import torch.distributed as dist

import ring_flash_attn as package
from tests.support.cases import Case, assert_accurate
from tests.support.drop_in import (
    FAMILIES,
    LLAMA3,
    ON_GPU,
    RING,
    RING_VARLEN,
    STRIPE,
    ZIGZAG,
    ZIGZAG_VARLEN,
    check,
    find,
    inputs,
    make_case,
    results,
    through,
    verify,
)


@pytest.mark.parametrize("way", ["func", "kvpacked_func", "qkvpacked_func"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_function_matches_the_reference(gloo, family, way):
    kv_heads = 4 if way == "qkvpacked_func" else 2
    for world, causal in ((3, True), (2, False)):
        check(
            gloo, through, family, make_case(family, world, causal=causal, kv_heads=kv_heads), way
        )


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_window_alibi_and_dropout_act_on_global_positions(gloo, family, causal):
    options = {"window": (17, 5), "alibi": "all", "dropout_p": 0.3, "scale": 0.4}
    check(gloo, through, family, make_case(family, 4, causal=causal, **options))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("family", [RING, ZIGZAG, STRIPE, LLAMA3])
def test_keys_may_have_another_length(gloo, family, causal):
    lengths = [((24,), (36,)), ((24,), (6,))] if family != LLAMA3 else [((8, 8, 8), (3, 20, 7))]
    for queries, keys in lengths:
        case = make_case(family, 3, lengths=queries, kv_lengths=keys, causal=causal, alibi="all")
        check(gloo, through, family, case, "kvpacked_func")


@pytest.mark.parametrize("family", FAMILIES)
def test_one_rank_and_16_bits_work(gloo, family):
    check(gloo, through, family, make_case(family, 1, dtype=torch.float16))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_autograd_class_can_be_applied_and_subclassed(gloo, family):
    case = make_case(family, 2, alibi="all", dropout_p=0.2)
    for way in ("class", "subclass"):
        check(gloo, through, family, case, way)


def by_hand(group, family, case):
    q, k, v, dout, extra, (_, *options) = inputs(group, family, case)
    q.requires_grad_(dist.get_rank(group) == 0)  # Makes no graph, and no disagreement.
    if family == ZIGZAG_VARLEN:
        extra += [find(family, "get_half_index")(extra[0], front=x) for x in (True, False)]
    rest = *extra, options[0], 0, *options[1:]
    out, lse = find(family, f"{family}_forward")(group, q, k, v, *rest)
    grads = find(family, f"{family}_backward")(group, dout, q, k, v, out, lse, *rest)
    assert not any(x.requires_grad for x in (out, lse, *grads))
    return results(out, lse, grads)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_raw_pair_gives_all_gradients_and_no_graph(gloo, family):
    check(gloo, by_hand, family, make_case(family, 3, window=(20, -1), scale=0.3))


def in_own_group(group, family, cases):
    return through(group, family, cases[dist.get_rank() % 2])


@pytest.mark.parametrize("family", [ZIGZAG, RING_VARLEN, LLAMA3])
def test_subgroups_each_match_their_own_reference(gloo, family):
    cases = make_case(family, 2, seed=1), make_case(family, 2, unit=2, seed=2)
    parts = gloo.run([[0, 2], [1, 3]], in_own_group, family, cases)
    verify(family, cases[0], parts[:2])
    verify(family, cases[1], parts[2:])


def with_stride(group, family, case, heads_k_stride):
    q, k, v, dout, extra, options = inputs(group, family, case)
    extra[2:5] = object(), object(), heads_k_stride  # The longest lengths are never read.
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out, lse, _ = package.llama3_flash_attn_varlen_func(*leaves, *extra, *options, True, group)
    return results(out, lse, torch.autograd.grad(out, leaves, dout))


@pytest.mark.parametrize("heads_k_stride", [2, 3, 8])
def test_any_heads_k_stride_gives_the_same_result(gloo, heads_k_stride):
    case = make_case(LLAMA3, 2, heads=6, kv_heads=3, alibi="all", dropout_p=0.1)
    check(gloo, with_stride, LLAMA3, case, heads_k_stride)


def test_a_causal_llama3_document_ends_with_its_keys():
    q, v = torch.zeros(6, 1, 1), torch.arange(6.0).view(6, 1, 1)
    # Two queries on four keys, then four queries on two: the first two of those see nothing.
    boundaries = torch.tensor([0, 2, 6]), torch.tensor([0, 4, 6])
    out = package.llama3_flash_attn_varlen_func(
        q, q, v, *boundaries, 4, 4, 1, slice(None), causal=True
    )
    torch.testing.assert_close(out.flatten(), torch.tensor([1, 1.5, 0, 0, 4, 4.5]))


def test_a_lone_rank_may_hold_an_odd_zigzag_length():
    case = Case(lengths=(7,), batch=1)
    x = case.tensors()
    out = package.zigzag_ring_flash_attn_func(x["q"], x["k"], x["v"], causal=True)
    assert_accurate(case, {"out": out})


@pytest.mark.gpu
@pytest.mark.parametrize(("world", "way"), [(2, "qkvpacked_func"), (4, "func")])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_the_reference_over_nccl(nccl, family, world, way):
    kv_heads = 4 if way == "qkvpacked_func" else 2
    case = make_case(family, world, unit=19, kv_heads=kv_heads, **ON_GPU)
    check(nccl, through, family, case, way)
