"""What only a GPU shows of decode: its compiled kernels, real NCCL, and CUDA graphs."""

import pytest
import torch

from ring_flash_attn import decode_attention
from tests.support.cases import Case, rank_in
from tests.support.decode_cases import (
    Generation,
    Step,
    assert_out_of_range_is_nan,
    assert_right,
    check_generation,
    check_step,
    joined,
)

pytestmark = pytest.mark.gpu
# Few head counts and sizes, since each costs a compile.
HOW = {"device": "cuda", "dtype": torch.bfloat16, "heads": 8, "kv_heads": 2, "size": 128}
UNEVEN = ((3000, 0, 0, 1), (0, 0, 9, 0), (0, 0, 0, 0), (150, 0, 777, 0))
REALISTIC = Step(UNEVEN[:1], **HOW)
PROMPTS = Case(lengths=(2000, 3), window=(1500, -1), **HOW)


@pytest.mark.parametrize("world", [1, 2, 3, 4])
@pytest.mark.parametrize("sinks", [False, True])
def test_uneven_and_empty_shards_merge_over_nccl(nccl, world, sinks):
    check_step(REALISTIC.but(lengths=UNEVEN[:world], sinks=sinks), nccl)


@pytest.mark.parametrize(
    "changes",
    [
        {"lengths": ((40000,),), "queries": 4},
        {"lengths": (range(140),), "strides": "head_major"},
        {"lengths": ((5000, 70),), "page_size": 16},
        {"queries": 16, "heads": 10, "size": 256, "dtype": torch.float16, "softcap": 5.0},
        {"queries": 16, "size": 512, "page_size": 16},
        {"queries": 7, "size": 20, "v_size": 72, "page_size": 3, "strides": "offset"},
        {"dtype": torch.float32, "size": 64, "sinks": True},
        {"dtype": torch.float64, "page_size": 16},
    ],
    ids=["many splits", "no splits", "pages", "wide", "widest", "odd", "fp32", "torch"],
)
def test_the_compiled_kernels_are_accurate(changes):
    check_step(REALISTIC.but(**changes))


def test_lengths_and_pages_out_of_range_give_nan():
    assert_out_of_range_is_nan(None, REALISTIC)


def test_offsets_past_32_bits_reach_the_right_page():
    arguments = REALISTIC.but(lengths=((30,),), page_size=16).arguments(0)
    expected, gap = decode_attention(**arguments), 2**31 // arguments["k_cache"][0].numel()
    both = torch.stack([arguments["k_cache"], arguments["v_cache"]])
    pages = expected.new_empty((gap + 2 * both.shape[1], *both.shape[2:]))
    pages[gap:] = both.flatten(0, 1)
    arguments |= {"k_cache": pages[: -both.shape[1]], "v_cache": pages[both.shape[1] :]}
    arguments["block_table"][:, :2] += gap
    assert torch.equal(decode_attention(**arguments), expected)


def captured(call):
    """A graph of `call`, which has to have run before, and its results."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, call()


def replay_steps(group, steps):
    arguments = steps[0].arguments(rank_in(group)) | {"group": group, "return_lse": True}
    decode_attention(**arguments)
    graph, (out, lse) = captured(lambda: decode_attention(**arguments))
    results = []
    for step in steps:
        for name, x in step.arguments(rank_in(group)).items():
            if isinstance(x, torch.Tensor):
                arguments[name].copy_(x)
        graph.replay()
        assert torch.equal(out, decode_attention(**arguments)[0])
        results.append({"out": out.cpu(), "lse": lse.cpu()})
    return results


@pytest.mark.parametrize(("world", "page_size"), [(1, None), (1, 16), (2, None)])
def test_a_graph_follows_lengths_that_change_between_replays(nccl, world, page_size):
    lengths = [((5, 0), (1, 2)), ((2048, 900), (0, 2048)), ((0, 17), (0, 0))]
    steps = [REALISTIC.but(lengths=x[:world], rows=2048, page_size=page_size) for x in lengths]
    for step, *results in zip(steps, *nccl.run(world, replay_steps, steps), strict=True):
        assert_right(results, step.but(device="cpu").reference, step.dtype)


def test_a_cache_continues_a_prompt_over_nccl(nccl):
    check_generation(Generation(PROMPTS.but(world=4), (1, 4, 1)), nccl)


def replay_generation(group, generation):
    """One eager step that may not wait for the GPU, then replays, and then one too many."""
    cache, new, options = generation.start(group)
    q, k, v = token = [x[:, :1].clone() for x in new]

    def step():
        cache.append(k, v)
        return cache.attend(q, **options)

    cache.attend(q, **options)  # Compiles.
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [step()]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph, result = captured(step)
    for at in range(1, len(generation.chunks)):
        for x, source in zip(token, new, strict=True):
            x.copy_(source[:, at : at + 1])
        graph.replay()
        results.append([x.clone() for x in result])

    with pytest.raises(ValueError, match="the cache is full"):
        cache.append(k, v)
    graph.replay()
    assert all(x[0].isnan().all() and x[1].isfinite().all() for x in result)  # The short one fits.
    return joined(results)


@pytest.mark.parametrize("world", [1, 2])
def test_a_graph_appends_and_attends_until_the_cache_is_full(nccl, world):
    check_generation(Generation(PROMPTS.but(world=world), (1,) * 5), nccl, replay_generation)


def refused_on_rank_1(group, step):
    arguments = step.arguments(rank_in(group))
    if rank_in(group) == 1:
        arguments["cache_seqlens"] = arguments["cache_seqlens"].cpu()
    with pytest.raises(ValueError, match=r"cache_seqlens is .* on cpu"):
        decode_attention(**arguments, group=group)


def test_one_ranks_bad_cache_raises_on_all(nccl):
    nccl.run(2, refused_on_rank_1, REALISTIC.but(lengths=UNEVEN[:2]))


def test_calls_that_feed_each_other_do_not_overtake():
    """Each kernel is launched before the one that writes its input has finished."""
    arguments = REALISTIC.but(lengths=((4000, 3000),)).arguments(0)

    def chain(between=lambda: None):
        q = arguments["q"]
        for _ in range(20):
            q = decode_attention(**arguments | {"q": q, "scale": 3.0})
            between()
        return q

    expected = chain(torch.cuda.synchronize)
    graph, out = captured(chain)
    for _ in range(5):
        graph.replay()
        assert torch.equal(out, expected)
