"""Masks against their definitions, and what they refuse."""

import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch

from ring_flash_attn import Layout, Mask
from ring_flash_attn.planning.spans import Spans
from tests.support.masks import boundaries, draw_mask, made, visible
from tests.support.problems import dense

STORED = (
    "80049579000000000000008c1d72696e675f666c6173685f6174746e2e706c616e6e696e672e6d61736b948c0664"
    "65636f64659493945d94288a085f73c1eab6aab31f8a08a1b88488d42655b54b034b034b004b024b024b024b034b"
    "034b004b004b024b024b014b034affffffff4afeffffff4b004b014affffffff4b0165859452942e"
)


def drawn(count, longest=40):
    rng = random.Random(count)
    for _ in range(count):
        queries = rng.randint(0, longest)
        recipe = draw_mask(rng, queries, rng.choice([queries, rng.randint(0, longest)]), depth=3)
        yield recipe, made(recipe), visible(recipe)


def test_a_mask_shows_the_pairs_of_its_definition_in_disjoint_monotone_layers():
    for recipe, mask, seen in drawn(400):
        assert mask.shape == seen.shape and torch.equal(mask.dense(), seen), recipe
        total, rows = np.zeros(mask.shape, int), np.arange(mask.shape[0], dtype=np.int32)
        for layer in mask._layers:
            first, stop = layer.spans(rows)
            assert (np.diff(first) >= 0).all() and (np.diff(stop) >= 0).all(), recipe
            assert (first <= stop).all(), recipe
            total += dense(Spans(first, stop, mask.shape[1]))
        assert np.array_equal(total, seen), recipe


def test_masks_are_equal_just_if_they_show_the_same_pairs():
    for recipe, mask, seen in drawn(150):
        for same in (
            Mask.from_dense(seen),
            mask | mask,
            mask & mask,
            pickle.loads(pickle.dumps(mask)),
        ):
            assert same == mask and hash(same) == hash(mask), recipe
        if seen.numel():
            seen[-1, 0] = ~seen[-1, 0]
            assert Mask.from_dense(seen) != mask, recipe
    assert Mask.from_ranges((2, 3), []) != Mask.from_ranges((3, 2), [])


def test_a_stored_mask_opens():
    mask = pickle.loads(bytes.fromhex(STORED))
    assert mask.dense().int().tolist() == [[1, 0, 0], [1, 1, 0], [1, 0, 1]]


def test_inputs_stay_the_callers_own():
    seen, rectangles = torch.eye(3, dtype=torch.bool), np.array([[0, 1, 0, 3]])
    mask = Mask.from_dense(seen) | Mask.from_ranges((3, 3), rectangles)
    seen[:], rectangles[:], mask.dense()[:] = False, 0, False
    assert mask.dense().int().tolist() == [[1, 1, 1], [0, 1, 0], [0, 0, 1]]


def test_a_mask_costs_memory_for_its_corners_and_not_for_its_tokens():
    tokens = 2**31 - 1
    tracemalloc.start()
    mask = Mask.window(tokens, 4095, 0) | Mask.from_ranges((tokens, tokens), [(0, tokens, 0, 64)])
    mask &= Mask.tree([0, 2**30, 2**30 + 2**29, tokens], [-1, 0, 0])
    layout = Layout.balanced(tokens, 8, mask=mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 and len(pickle.dumps(mask)) < 1024 and layout.num_tokens == tokens
    last = np.array([tokens - 1], np.int32)
    spans = sorted(
        (int(first[0]), int(stop[0])) for first, stop in (x.spans(last) for x in mask._layers)
    )
    assert [x for x in spans if x[0] < x[1]] == [(0, 64), (tokens - 4096, tokens)]


def images(tokens, size, every):
    rectangles = [(at, at + size) * 2 for at in range(every // 2, tokens, every)]
    return Mask.causal(tokens) | Mask.from_ranges((tokens, tokens), rectangles)


def frames(tokens, size):
    return Mask.causal(tokens) | Mask.full([*range(0, tokens, size), tokens])


def answers(prompt, answer, count, groups=1):
    parents = [
        -1 if n % (count + 1) == 0 else n - n % (count + 1) for n in range(groups * (count + 1))
    ]
    return Mask.tree(boundaries([prompt, *[answer] * count] * groups), parents)


def with_global_tokens(tokens, reach, count):
    rectangles = [(0, count, 0, tokens), (0, tokens, 0, count)]
    return Mask.window(tokens, reach, reach) | Mask.from_ranges((tokens, tokens), rectangles)


@pytest.mark.parametrize(
    ("mask", "layers"),
    [
        (images(65536, 1024, 4096), 1),
        (frames(65536, 1560), 1),
        (answers(16384, 6144, 8), 2),
        (answers(900, 300, 16, groups=50), 2),
        (with_global_tokens(65536, 2048, 64), 3),
        (Mask.tree(range(0, 65537, 16), range(-1, 4095)), 1),
        (Mask.from_ranges((4000, 4000), [(n, 4000, n, n + 1) for n in range(4000)]), 1),
    ],
    ids=["images", "frames", "answers", "groups", "global", "chain", "strips"],
)
@pytest.mark.parametrize("world", [3, 8])
def test_models_masks_have_few_layers_and_are_balanced(mask, layers, world):
    assert len(mask._layers) == layers
    tokens = mask.shape[0]
    spans = (layer.spans(np.arange(tokens, dtype=np.int32)) for layer in mask._layers)
    work, layout = (
        sum(stop - first for first, stop in spans),
        Layout.balanced(tokens, world, mask=mask),
    )
    held = [layout.indices(rank).numpy() for rank in range(world)]
    assert np.ptp([len(x) for x in held]) <= 1
    assert max(work[x].sum() for x in held) <= 1.03 * work.sum() / world


def test_drawn_masks_are_balanced_but_for_a_few_rows():
    for recipe, mask, seen in drawn(100, longest=600):
        tokens, work = mask.shape[0], seen.sum(1)
        layout = Layout.balanced([0, tokens // 7, tokens // 5, tokens], 4, mask=mask)
        most = max(work[layout.indices(rank)].sum() for rank in range(4))
        assert most <= 1.03 * work.sum() / 4 + 2 * mask.shape[1], recipe


def test_even_work_stays_together_and_so_do_groups_that_see_only_themselves():
    tokens = 2**20
    window, groups = Mask.window(tokens, 1023, 0), answers(900, 300, 8, groups=300)
    rectangles = [(at, at + 256) * 2 for at in range(0, tokens, 700) if at + 256 < tokens]
    for mask, most in [
        (window | Mask.from_ranges((tokens, tokens), rectangles), 8),
        (window | Mask.from_ranges((tokens, tokens), rectangles[:700]), 8 * 12),
        (groups, 8),
    ]:
        assert Layout.balanced(mask.shape[0], 8, mask=mask)._cut.runs.sum() <= most


def test_block_sparse_masks_stay_under_the_limit():
    chosen = torch.rand(256, 256, generator=torch.Generator().manual_seed(0)).topk(8).indices
    blocks = [(i, i + 1, j, j + 1) for i, row in enumerate(chosen.tolist()) for j in row]
    assert len(Mask.from_ranges((2**15, 2**15), 128 * np.array(blocks))._layers) < 100


def test_a_mask_leaves_short_documents_whole():
    edges = range(0, 64001, 500)
    rectangles = [(at + 50, at + 50 + at // 200) * 2 for at in edges[:-1]]
    mask = Mask.causal(edges) | Mask.from_ranges((64000, 64000), rectangles)
    layout = Layout.balanced(edges, 8, mask=mask)
    assert sum(len(torch.unique(layout.indices(rank) // 500)) for rank in range(8)) <= 128 + 14


CAUSAL, COMB = Mask.causal(8), torch.arange(514).expand(3, -1) % 2 == 0
FALLING = [(n, n + 1, 300 - n, 301 - n) for n in range(300)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mask.causal([0, 5, 3]), "cu_seqlens falls from 5 to 3"),
        (lambda: Mask.full([0, 4], [1, 4]), "kv_cu_seqlens starts at 1"),
        (lambda: Mask.full([0, 4], [0, 2, 4]), "kv_cu_seqlens has 2 documents, but cu_seqlens 1"),
        (lambda: Mask.window(8, -2, 0), "left is -2; pass"),
        (lambda: Mask.window(8, 1, 0.5), "right is 0.5; pass"),
        (lambda: Mask.tree([0, 2, 4], [-1]), "parents has 1 entries, but cu_seqlens 2"),
        (lambda: Mask.tree([0, 2, 4], [-1, 1]), r"parents\[1\] is 1; pass an earlier"),
        (lambda: Mask.tree([0, 2, 4], [-2, 0]), r"parents\[0\] is -2; pass an earlier"),
        (lambda: Mask.from_ranges((4,), []), r"shape is \(4,\); pass \(queries, keys\)"),
        (lambda: Mask.from_ranges((4, -1), []), r"shape is \(4, -1\)"),
        (lambda: Mask.from_ranges((4, 4), (0, 1, 0, 1)), r"rectangles has shape \(4,\); pass rows"),
        (lambda: Mask.from_ranges((4, 4), [(0, 1, 0, 1.5)]), "rectangles holds float64"),
        (lambda: Mask.from_ranges((4, 6), [(0, 5, 0, 1)]), r"rectangles\[0\] is \(0, 5, 0, 1\)"),
        (lambda: Mask.from_ranges((4, 6), [(0, 1, 3, 2)]), r"rectangles\[0\] is \(0, 1, 3, 2\)"),
        (lambda: Mask.from_ranges((4, 6), [(0, 1, -1, 2)]), "0 <= k_start <= k_stop <= 6"),
        (lambda: Mask.from_dense(torch.ones(2, 2)), "visible is torch.float32 of shape"),
        (lambda: Mask.from_dense([[True]]), "visible is a list; pass a bool tensor"),
        (lambda: Mask.from_dense(COMB.to("meta")), "visible is sparse or on the meta device"),
        (lambda: CAUSAL | Mask.causal(9), r"shapes \(8, 8\) and \(9, 9\)"),
        (lambda: Mask.from_dense(COMB), "too ragged: it needs 257 or more layers, past the limit"),
        (lambda: Mask.from_ranges((301, 301), FALLING), "too ragged: it needs 257 or more layers"),
        (lambda: Mask.tree(range(1001), [-1, -1, *range(998)]), "too ragged"),
        (lambda: Layout.balanced(9, 2, mask=CAUSAL), r"mask has shape \(8, 8\), but cu_seqlens"),
        (lambda: Layout.balanced(8, 2, False, mask=CAUSAL), "causal is False, but there is a mask"),
        (lambda: Layout.balanced(8, 2, window=(1, 0), mask=CAUSAL), r"window is \(1, 0\), but"),
        (lambda: Layout.balanced(8, 2, mask=CAUSAL.dense()), "mask is a Tensor; pass a Mask"),
    ],
)
def test_bad_masks_name_their_fault(make, message):
    with pytest.raises(ValueError, match=message):
        make()
