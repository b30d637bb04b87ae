"""Layouts against definitions that go token by token."""

import copy
import pickle
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ring_flash_attn import Layout
from ring_flash_attn.planning.layout import decode
from tests.support.cases import LAYOUTS, make_layout

packs = st.lists(st.integers(0, 40), min_size=1, max_size=6).map(lambda x: [0, *accumulate(x)])
worlds = st.integers(1, 9)


def held(layout):
    return [layout.indices(rank).tolist() for rank in range(layout.world_size)]


def owners_by_definition(kind, boundaries, world):
    if kind == "striped":
        return [token % world for token in range(boundaries[-1])]
    owners = []
    for start, stop in pairwise([0, boundaries[-1]] if kind == "contiguous" else boundaries):
        dealt = [token % world for token in range(start, stop)]
        out = [(rank, dealt.count(rank)) for rank in range(world)]
        if kind == "zigzag":
            out = [(r, n - n // 2) for r, n in out] + [(r, n // 2) for r, n in reversed(out)]
        owners += [rank for rank, count in out for _ in range(count)]
    return owners


# People shard in their data loaders, so these may never change.
@pytest.mark.parametrize(
    ("kind", "boundaries", "indices"),
    [
        ("contiguous", [0, 8], [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("contiguous", [0, 4, 11], [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]),
        ("contiguous", [0, 2], [[0], [1], [], []]),
        ("per_document", [0, 4, 11], [[0, 1, 4, 5], [2, 6, 7, 8], [3, 9, 10]]),
        ("per_document", [0, 2, 2, 4], [[0, 2], [1], [3]]),
        ("zigzag", [0, 8], [[0, 1, 6, 7], [2, 3, 4, 5]]),
        ("zigzag", [0, 4, 12], [[0, 3, 4, 5, 10, 11], [1, 2, 6, 7, 8, 9]]),
        ("zigzag", [0, 4, 11], [[0, 3, 4, 10], [1, 5, 6, 9], [2, 7, 8]]),
        ("zigzag", [0, 1, 2, 5], [[0, 2], [1], [3], [4]]),
        ("striped", [0, 4, 11], [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8]]),
    ],
)
def test_released_indices_stay_the_same(kind, boundaries, indices):
    assert held(make_layout(kind, boundaries, len(indices))) == indices


@pytest.mark.parametrize("kind", ["contiguous", "per_document", "zigzag", "striped"])
@given(packs, worlds)
def test_indices_follow_the_definition(kind, boundaries, world):
    owners = owners_by_definition(kind, boundaries, world)
    expected = [[t for t, owner in enumerate(owners) if owner == rank] for rank in range(world)]
    layout = make_layout(kind, boundaries, world)
    assert held(layout) == expected
    assert layout._cut.counts.tolist() == [len(x) for x in expected]


@given(st.sampled_from([x for x in LAYOUTS if x != "scattered"]), packs, worlds)
def test_every_token_has_one_rank_and_counts_differ_by_at_most_one(kind, boundaries, world):
    indices = held(make_layout(kind, boundaries, world))
    assert sorted(t for own in indices for t in own) == list(range(boundaries[-1]))
    assert all(own == sorted(own) for own in indices)
    assert max(map(len, indices)) - min(map(len, indices)) <= 1


@given(st.sampled_from(LAYOUTS), packs, worlds, st.sampled_from([1, -2]))
def test_unshard_undoes_shard_and_positions_restart_in_each_document(kind, boundaries, world, dim):
    layout = make_layout(kind, boundaries, world)
    x = torch.arange(6 * boundaries[-1]).view(2, boundaries[-1], 3)
    assert torch.equal(layout.unshard([layout.shard(x, r, dim) for r in range(world)], dim), x)
    positions = layout.unshard([layout.positions(rank) for rank in range(world)])
    assert positions.tolist() == [n for a, b in pairwise(boundaries) for n in range(b - a)]


@given(st.sampled_from(LAYOUTS), packs, worlds)
def test_a_layout_survives_pickling_copying_and_the_op(kind, boundaries, world):
    layout = make_layout(kind, boundaries, world)
    indices = held(layout)
    for twin in (pickle.loads(pickle.dumps(layout)), copy.deepcopy(layout), decode(layout._code)):
        assert (twin, hash(twin), held(twin)) == (layout, hash(layout), indices)


def test_layouts_that_differ_in_anything_are_unequal():
    layouts = [make_layout(kind, [0, 5, 12], 2) for kind in LAYOUTS]
    layouts += [Layout.zigzag([0, 6, 12], 2), Layout.zigzag([0, 5, 12], 3)]
    layouts += [Layout.from_indices(2, [[0], [1]]), Layout.from_indices(2, [[1], [0]])]
    assert len(set(layouts)) == len(layouts)


def test_boundaries_are_copied_from_any_container():
    expected = Layout.zigzag([0, 9], 2)
    for boundaries in (9, np.int32(9), (0, 9), np.uint8([0, 9]), torch.tensor([0, 9]).int()):
        assert Layout.zigzag(boundaries, 2) == expected
    for boundaries in (np.array([0, 9]), torch.tensor([0, 9])):
        layout = Layout.zigzag(boundaries, 2)
        boundaries[1] = layout.cu_seqlens[1] = 4
        assert held(layout) == held(expected)


@pytest.mark.parametrize("kind", ["contiguous", "zigzag", "striped", "balanced"])
@pytest.mark.parametrize(
    ("boundaries", "world", "message"),
    [
        ([3, 8], 2, "cu_seqlens starts at 3"),
        ([0, 8, 5], 2, "falls from 8 to 5 at index 2"),
        (-4, 2, "falls from 0 to -4"),
        ([0], 2, "no document"),
        ([0.0, 8.0], 2, "holds float64"),
        ([[0, 8]], 2, r"has shape \(1, 2\)"),
        (True, 2, "cu_seqlens is True"),
        (None, 2, "cu_seqlens is None"),
        (2**31, 2, "limit of 2147483647"),
        (np.arange(2**20 + 2), 2, "limit of 1048576"),
        (8, 0, "world_size is 0"),
        (8, 2.0, "world_size is 2.0"),
        (8, 4097, "limit of 4096"),
    ],
)
def test_bad_arguments_are_named(kind, boundaries, world, message):
    with pytest.raises(ValueError, match=message):
        getattr(Layout, kind)(boundaries, world)


@pytest.mark.parametrize("kind", ["contiguous", "zigzag", "striped", "balanced"])
def test_the_most_tokens_on_the_most_ranks_are_accepted(kind):
    layout = getattr(Layout, kind)(2**31 - 1, 4096)
    assert set(layout._cut.counts.tolist()) == {2**19 - 1, 2**19}
    assert len(layout.indices(4095)) == layout._cut.counts[4095]


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([], "one list of indices for each rank"),
        ([[0, 1], [2, 4]], r"indices_by_rank\[1\] holds 4"),
        ([[1, 0], [2, 3]], "goes from 1 to 0"),
        ([[0, 1, 2], [2, 3]], "token 2, and so does rank 0"),
        ([[0], [2, 3]], "leaves out token 1"),
    ],
)
def test_indices_must_cover_the_pack_once_and_in_order(indices, message):
    with pytest.raises(ValueError, match=message):
        Layout.from_indices(4, indices)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda layout: layout.indices(2), "rank is 2"),
        (lambda layout: layout.positions(-1), "rank is -1"),
        (lambda layout: layout.shard(torch.zeros(7), 0), "x has 7 tokens"),
        (lambda layout: layout.shard(torch.zeros(8), 0, dim=1), "dim is 1"),
        (lambda layout: layout.unshard([torch.zeros(4)]), "parts has 1"),
        (lambda layout: layout.unshard([torch.zeros(4), torch.zeros(3)]), r"parts\[1\] has 3"),
    ],
)
def test_ranks_and_tensors_that_do_not_fit_are_refused(use, message):
    with pytest.raises(ValueError, match=message):
        use(Layout.zigzag(8, 2))
