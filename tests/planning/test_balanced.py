"""`Layout.balanced`: equal work, few cuts, little traffic."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import workloads
from ring_flash_attn import Layout
from ring_flash_attn.planning.mask import Window
from ring_flash_attn.planning.share import Share
from ring_flash_attn.planning.spec import Route, Shape, Spec
from tests.support.cases import STRATEGIES, Case, check

TOKENS, WORLD = 65536, 8


def lognormal_pack(seed, tokens=TOKENS):
    return np.cumsum([0, *workloads.lognormal_pack(tokens, seed)]).tolist()


def owners(layout):
    """For each document, its tokens' ranks."""
    owner = np.full(layout.num_tokens, -1)
    for rank in range(layout.world_size):
        owner[layout.indices(rank)] = rank
    return np.split(owner, layout.cu_seqlens[1:-1].tolist())


def slowest_over_mean(layout, causal=True, window=(-1, -1)):
    left, right = (np.inf if side < 0 else side for side in window)
    work = np.zeros(layout.world_size)
    for owner in owners(layout):
        at = np.arange(len(owner))
        keys = np.minimum(at, left) + 1 + np.minimum(at[::-1], 0 if causal else right)
        work += np.bincount(owner, keys, layout.world_size)
    return work.max() / work.mean()


def test_the_slowest_rank_is_within_3_percent_in_every_lognormal_pack():
    layouts = (Layout.balanced(lognormal_pack(seed), WORLD) for seed in range(300))
    assert max(map(slowest_over_mean, layouts)) <= 1.03


@pytest.mark.parametrize(
    "mask", [(False, (-1, -1)), (True, (4096, 0)), (True, (128, 0)), (False, (0, -1))]
)
def test_work_is_equal_under_the_mask_that_was_given(mask):
    for boundaries in (TOKENS, *map(lognormal_pack, range(30))):
        assert slowest_over_mean(Layout.balanced(boundaries, WORLD, *mask), *mask) <= 1.03


@pytest.mark.parametrize("world", [3, 7, 64])
def test_work_is_equal_on_other_numbers_of_ranks(world):
    for seed in range(5):
        layout = Layout.balanced(lognormal_pack(seed, 4096 * world + seed), world)
        assert slowest_over_mean(layout) <= 1.03


def test_direct_moves_at_most_40_percent_of_a_full_rings_rows():
    rows, packs = 0, 40
    for seed in range(packs):
        layout = Layout.balanced(lognormal_pack(seed), WORLD)
        spec = Spec(layout, Window.of(True), Shape(1, 1, 1, 1))
        rows += sum(Share(spec, Route("direct", 1), rank).sent.sum() for rank in range(WORLD))
    assert 0 < rows / packs <= 0.4 * (WORLD - 1) * TOKENS


def test_short_documents_stay_whole_and_a_long_one_lies_on_neighbours():
    for seed in range(50):
        for owner in owners(Layout.balanced(lognormal_pack(seed), WORLD)):
            ranks = np.unique(owner)
            assert len(ranks) == 1 or len(owner) > 1024
            assert ranks[-1] - ranks[0] == len(ranks) - 1


def test_equal_documents_that_divide_are_never_cut():
    layout = Layout.balanced(range(0, TOKENS + 1, 1024), WORLD)
    assert all(len(set(owner)) == 1 for owner in owners(layout))
    assert len(layout._cut.runs) == WORLD


def test_a_long_document_spreads_over_only_the_ranks_that_it_needs():
    # The first document is half of the work, and each of the next four an eighth.
    layout = Layout.balanced([0, *accumulate([16384] + [8192] * 4 + [16] * 1024)], WORLD)
    assert [len(set(owner)) for owner in owners(layout)] == [4] + [1] * 1028
    assert slowest_over_mean(layout) <= 1.03


@given(
    st.lists(st.integers(0, 3) | st.integers(0, 300), min_size=1, max_size=12),
    st.integers(1, 12),
    st.booleans(),
    st.tuples(st.integers(-1, 50), st.integers(-1, 50)),
)
def test_any_pack_and_mask_give_equal_counts_in_few_runs(lengths, world, causal, window):
    layout = Layout.balanced([0, *accumulate(lengths)], world, causal, window)
    by_document = owners(layout)
    assert np.ptp(np.bincount(np.concatenate(by_document), minlength=world)) <= 1
    assert sum(a != b for owner in by_document for a, b in pairwise(owner)) <= 4 * (world - 1)


def make_in_this_rank(group, boundaries):
    return Layout.balanced(boundaries, WORLD)


def test_every_process_finds_the_same_cut(gloo):
    boundaries = lognormal_pack(1)
    assert set(gloo.run(3, make_in_this_rank, boundaries)) == {Layout.balanced(boundaries, WORLD)}


@pytest.mark.parametrize("strategy", [*STRATEGIES, "auto"])
@pytest.mark.parametrize("mask", [{}, {"causal": False, "window": (9, 4)}])
def test_attention_matches_the_reference_under_any_mask(gloo, strategy, mask):
    lengths = 3, 90, 0, 11, 1, 41, 17, 6
    check(Case(lengths, world=6, layout="balanced", strategy=strategy, **mask), gloo)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", [*STRATEGIES, "auto"])
def test_attention_matches_the_reference_on_nccl(nccl, strategy):
    case = Case((130, 900, 7, 610, 64, 300, 41), world=4, layout="balanced", strategy=strategy)
    check(case.but(size=128, dtype=torch.bfloat16, device="cuda"), nccl)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"window": 128}, "window is 128"),
        ({"window": (-2, 0)}, r"window is \(-2, 0\)"),
        ({"window": (1.5, 0)}, r"window is \(1.5, 0\)"),
        ({"causal": (128, 0)}, r"causal is \(128, 0\)"),
    ],
)
def test_a_bad_mask_is_named(mask, message):
    with pytest.raises(ValueError, match=message):
        Layout.balanced(16, 2, **mask)
