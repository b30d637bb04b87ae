"""MoBA against its oracle, on CPU ranks: the `torch` back end, and Triton's interpreter."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from ring_flash_attn import Layout, reference_moba
from ring_flash_attn.compat import moba_attn_varlen
from ring_flash_attn.moba import plan
from tests.support import cases
from tests.support.moba_cases import MobaCase, check, check_with_weights, draw, listed, run
from tests.support.transports import Counting

INTERPRETED = MobaCase(backend="triton", heads=2, kv_heads=1)
BOTH = pytest.mark.parametrize("base", [MobaCase(), INTERPRETED], ids=["torch", "interpreter"])


def past_chunks(results, token, head=0):
    return results["chunks"][0, token, head].tolist()


def scoring(chunk_scores, chunk_size, base, **changes):
    """A case in which every query gives the chunks these scores."""
    case = base.but(lengths=(len(chunk_scores) * chunk_size,), chunk_size=chunk_size, **changes)
    q, k = (torch.zeros_like(case.tensors()[name], dtype=torch.float64) for name in "qk")
    q[..., 0] = 1.0
    k[..., 0] = torch.tensor(chunk_scores).repeat_interleave(chunk_size)[:, None]
    return case.but(given={"q": q, "k": k})


def test_the_oracle_agrees_with_a_case_worked_by_hand():
    q, v = torch.ones(1, 7, 1, 1), torch.eye(7)[None, :, None]
    k = torch.tensor([1.0, 3.0, 9.0, 1.0, 5.0, 5.0, 2.0]).view(1, 7, 1, 1)  # Means 2, 5 and 5.
    options = reference_moba.Options([0, 7], chunk_size=2, top_k=2, scale=1.0)
    chosen = reference_moba.choose(q, k, options)
    assert chosen.flatten().tolist() == [-1, -1, 0, 0, 1, 1, 1]
    weights = reference_moba.evaluate(q, k, v, options, chosen, v)["out"][0, 6, 0]
    expected = k.flatten().double().exp() * torch.tensor([0, 0, 1, 1, 0, 0, 1])
    torch.testing.assert_close(weights, expected / expected.sum())

    for last, passes in ((2, True), (0, False), (3, False), (-1, False)):
        chosen[0, 6] = last
        assert reference_moba.judge_choice(q, k, options, chosen).passed == passes


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_small_shapes_match_in_output_weights_and_gradients(gloo, world):
    for case in listed(world):
        check_with_weights(case, gloo)


def test_drawn_cases_match_the_oracle(gloo):
    rng = random.Random(7)
    for _ in range(40):
        kv_heads, size = rng.randint(1, 3), rng.randint(1, 40)
        kernel = MobaCase(
            dtype=rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64]),
            kv_heads=kv_heads,
            heads=kv_heads * rng.randint(1, 3),
            size=size,
            v_size=rng.choice([size, 7]),
        )
        check(draw(rng, kernel, 60), gloo, exact_choice=True)


def test_lists_chunks_and_pasts_may_be_longer_than_a_tile():
    check(MobaCase((2100,), heads=2, kv_heads=1, size=4, chunk_size=600, top_k=2))
    check(MobaCase((1100,), heads=1, kv_heads=1, size=4, chunk_size=2, top_k=4))


@pytest.mark.parametrize(
    "changes",
    [
        {"lengths": (40, 0, 3, 17), "chunk_size": 9, "size": 20, "v_size": 5, "strides": "fused"},
        {"lengths": (21,), "chunk_size": 6, "world": 2, "batch": 2, "top_k": 2, "kv_heads": 2},
        {"lengths": (26,), "chunk_size": 7, "world": 2, "strategy": "ring", "layout": "striped"},
        {"lengths": (150,), "chunk_size": 70, "top_k": 2, "dtype": torch.float16},
    ],
    ids=["pack", "batch", "ring", "fp16"],
)
def test_the_triton_kernels_match_the_oracle(gloo, changes):
    check(INTERPRETED.but(**changes), gloo, exact_choice=True)


def selected(group, case):
    """Without the attention that would follow, which is slow here."""
    with cases.steering(group, case, Counting) as where, cases.without_kernels():
        with mock.patch.object(plan._ChunkKernels, "_then", lambda *_: None):
            return case.call(*case.batched()[:3], return_chunks=True, **where)[1]


def test_the_triton_kernel_fills_many_slots_in_rounds(gloo):
    case = INTERPRETED.but(lengths=(36,), heads=1, size=2, chunk_size=1, top_k=19)
    expected = reference_moba.choose(*case.batched()[:2], case.definition)
    assert torch.equal(gloo.run(1, selected, case)[0], expected)


@BOTH
def test_a_tie_goes_to_the_earlier_chunk(gloo, base):
    case = scoring([-1.0, -0.0, 0.0, 2.0, 0.0, 0.0], 3, base, world=2, layout="scattered")
    results = check(case, gloo, exact_choice=True)
    expected = [[-1, -1], [0, -1], [0, 1], [1, 2], [1, 3], [1, 3]]
    assert [past_chunks(results, token) for token in range(0, 18, 3)] == expected


@BOTH
def test_scores_are_finer_than_16_bits(gloo, base):
    """The second chunk's mean is the larger by 2^-22, which two fp16 digits would lose."""
    case = scoring([0.0] * 3, 4, base, dtype=torch.float16, top_k=2)
    keys = [[4.0, 2.0**-9 + 2.0**-19, 0.0, 0.0], [4.0, 2.0**-9 + 2.0**-19, 2.0**-21, 0.0]]
    case.given["k"][:8, :, 0] = torch.tensor(keys).view(8, 1)
    assert past_chunks(check(case, gloo, exact_choice=True), 8) == [1]


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_the_choice_is_the_same_however_the_tokens_are_split(gloo, layout):
    case = MobaCase((45, 9, 30), chunk_size=5, dtype=torch.bfloat16)
    split = check(case.but(world=4, layout=layout), gloo)
    assert torch.equal(split["chunks"], run(case)["chunks"])


@pytest.mark.parametrize("top_k", [0, 10, 10**12])
def test_reading_every_chunk_is_dense_causal_attention(gloo, top_k):
    case = MobaCase((37, 6), world=2, top_k=top_k)
    results = run(case, gloo)
    assert past_chunks(results, 36) == list(range(9))
    cases.assert_accurate(case, {name: x[0] for name, x in results.items() if name != "chunks"})


@pytest.mark.parametrize("strategy", ["ring", "direct", "allgather"])
@pytest.mark.parametrize("changes", [{"lengths": (0,)}, {"lengths": (3,)}, {"batch": 0}])
def test_ranks_may_hold_nothing(gloo, strategy, changes):
    check(MobaCase(world=4, chunk_size=1, top_k=2, strategy=strategy, **changes), gloo)


def traffic(group, case):
    """The sizes of the sums over the ranks, and how many numbers were gathered or received."""
    with cases.steering(group, case, Counting) as where:
        *qkv, dout = case.shards(group.rank())
        case.call(*(x.requires_grad_() for x in qkv), **where).backward(dout)
    log = where["group"].log
    sums = [size // 8 for kind, size, _ in log if kind == "all_reduce"]
    # A gather's bytes are counted for the three other ranks.
    gathered = sum(size // 3 for kind, _, size in log if kind == "all_gather")
    return sums, gathered, sum(size // 4 for kind, _, size in log if kind == "all_to_all")


def test_means_travel_once_and_keys_no_further_than_they_must(gloo):
    case = MobaCase((400,), world=4, layout="contiguous", chunk_size=10)
    vector = case.kv_heads * case.size
    sums, gathered, received = gloo.run(4, traffic, case)[3]
    assert (sums, gathered, received) == ([39 * vector], 2 * 400 * 2 * vector, 0)
    sums, gathered, received = gloo.run(4, traffic, case.but(lengths=(70, 80, 90, 80, 80)))[3]
    assert (len(sums), gathered, received) == (1, 0, 2 * 60 * 2 * vector)
    sums, gathered, received = gloo.run(4, traffic, case.but(top_k=1))[3]
    assert (sums, gathered, received) == ([], 0, 2 * 9 * 2 * vector)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = (x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.elements = max([self.elements, *sizes])
        return result


def test_no_tensor_has_a_number_for_each_token_and_chunk():
    case = MobaCase((2048,), heads=1, kv_heads=1, size=2, chunk_size=8, top_k=2)
    *qkv, dout = case.shards(0)
    with Largest() as largest:
        case.call(*(x.requires_grad_() for x in qkv)).backward(dout)
    assert 0 < largest.elements <= 2048 * 256 // 8


def wrapped(group, case, how):
    """Whether the results are those of a plain call."""
    *qkv, dout = case.shards(group.rank())
    layout = case.make_layout()

    def model(q, k, v):
        return -case.call(-q, k, v, group, layout)

    def results(function):
        out = function(*(x.requires_grad_() for x in qkv))
        return out, *torch.autograd.grad(out, qkv, dout)

    torch.compiler.reset()
    wrappers = {
        "checkpoint": partial(checkpoint, model, use_reentrant=False),
        "compile": torch.compile(model, backend="aot_eager"),
    }
    return all(map(torch.equal, results(wrappers[how]), results(model)))


@pytest.mark.parametrize("how", ["checkpoint", "compile"])
@pytest.mark.sweep
def test_checkpointing_and_compiling_change_nothing(gloo, how):
    assert all(gloo.run(2, wrapped, MobaCase(world=2), how))


def only_one_gradient(group, case, which):
    *qkv, dout = case.shards(group.rank())
    leaf = qkv[which].requires_grad_()
    return torch.autograd.grad(case.call(*qkv, group), leaf, dout)[0]


@pytest.mark.parametrize(("which", "name"), [(0, "dq"), (2, "dv")])
def test_some_inputs_may_be_frozen(gloo, which, name):
    case = MobaCase(world=3)
    found = case.make_layout().unshard(gloo.run(3, only_one_gradient, case, which))
    assert torch.equal(found, run(case, gloo)[name][0])


def test_autocast_narrows_the_inputs():
    case = MobaCase()
    q, k, v, _ = case.shards(0)
    with torch.autocast("cpu", torch.bfloat16):
        out = case.call(q, k, v)
    assert torch.equal(out, case.call(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def published(_, case):
    *qkv, dout = case.shards(0)
    pack = torch.tensor(case.boundaries, dtype=torch.int32), max(case.lengths)
    leaves = [x.requires_grad_() for x in qkv]
    out = moba_attn_varlen(*leaves, *pack, moba_chunk_size=case.chunk_size, moba_topk=case.top_k)
    _, chunks = moba_attn_varlen(*qkv, *pack, case.chunk_size, case.top_k, return_chunks=True)
    return [x.detach() for x in (out, chunks, *torch.autograd.grad(out, leaves, dout))]


def test_the_published_function_keeps_to_its_device_beside_a_process_group(gloo):
    case = MobaCase((30, 2, 19))
    expected = [x[0] for x in check(case).values()]
    torch.testing.assert_close(gloo.run(1, published, case)[0], expected)


def refused(group, change):
    """The error that this rank gets when rank 1 makes the change. Afterwards the group works."""
    case = MobaCase(world=3)
    arguments = dict(zip("qkv", case.shards(group.rank()), strict=False), group=group)
    with pytest.raises(ValueError) as error:
        case.call(**arguments | (change if group.rank() == 1 else {}))
    assert case.call(**arguments).isfinite().all()
    return str(error.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chunk_size": 0}, "chunk_size is 0; pass a whole number of tokens, 1 or more"),
        ({"chunk_size": 4.0}, "chunk_size is 4.0; pass"),
        ({"chunk_size": None}, "chunk_size is None; pass"),
        ({"top_k": -1}, "top_k is -1; pass a whole number of chunks"),
        ({"top_k": True}, "top_k is True; pass"),
        ({"strategy": "ulysses"}, "strategy is 'ulysses'; pass one of"),
        ({"return_chunks": "yes"}, "return_chunks is 'yes'; pass True or False"),
        ({"layout": 37}, "layout is 37; pass a Layout"),
        ({"layout": Layout.zigzag(60, 3)}, "but the layout gives rank 1 20"),
        ({"v": torch.ones(12, 2, 264)}, "and 264; pass at most MoBA's limit of 256"),
        ({"k": None}, "k is None; pass a dense tensor"),
        ({"chunk_size": 5}, "disagree on chunk_size: 4 on ranks 0, 2, but 5 on rank 1"),
        ({"top_k": 0}, "disagree on top_k: 3 on ranks 0, 2, but 0 on rank 1"),
    ],
)
def test_bad_input_on_one_rank_is_named_on_all(gloo, change, message):
    for error in gloo.run(3, refused, change):
        assert message in error


def test_the_published_function_names_its_own_arguments():
    q, pack = torch.ones(6, 2, 8), torch.tensor([0, 6])
    with pytest.raises(ValueError, match="moba_topk is -2"):
        moba_attn_varlen(q, q, q, pack, 6, 2, -2)
    with pytest.raises(ValueError, match="moba_chunk_size is 0"):
        moba_attn_varlen(q, q, q, pack, 6, 0, 2)
    with pytest.raises(ValueError, match=r"shape \(6, 2, 8\), and cu_seqlens ends at 5"):
        moba_attn_varlen(q, q, q, torch.tensor([0, 5]), 5, 2, 2)


def test_too_many_choices_are_refused_before_any_work():
    q = torch.ones(1, 1, 1).expand(2**16, 1, 1)
    with pytest.raises(ValueError, match=r"top_k is 30000 .* past the limit of .*2\^30"):
        MobaCase((2**16,), chunk_size=1, top_k=30000).call(q, q, q)
