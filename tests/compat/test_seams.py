"""The rule that tells whether one pack explains all ranks' llama3 arguments."""

import random
from itertools import combinations, pairwise, product

import pytest
import torch

from ring_flash_attn import llama3_flash_attn_prepare_cu_seqlens as prepare
from ring_flash_attn import llama3_flash_attn_varlen_func
from ring_flash_attn.planning.seams import Seams


def stated(pack, causal, rank, world, length=None):
    """The boundaries of a rank's queries, and those of their keys in the whole pack."""
    queries, keys, _, _, part = prepare(
        torch.tensor(pack), causal, rank, world, padded_length=length
    )
    return queries.numpy(), keys.numpy() + part.start


def mismatch(everyones):
    pairs = zip(everyones, [everyones[-1], *everyones], strict=False)
    return [mine.mismatch(before) for mine, before in pairs if not mine.follows(before)] or None


def verdict(arguments, rows, causal):
    return mismatch(
        [Seams.of(*x, rank * rows, (rank + 1) * rows, causal) for rank, x in enumerate(arguments)]
    )


@pytest.mark.parametrize("causal", [True, False])
def test_exactly_the_arguments_of_one_pack_pass(causal):
    """Any rank may have prepared any pack of six tokens, for any rank and either mask."""
    packs = [[0, *inner, 6] for n in range(6) for inner in combinations(range(1, 6), n)]

    def documents(x):
        return tuple(tuple(pairwise(side.tolist())) for side in x)

    right = {tuple(documents(stated(x, causal, rank, 3)) for rank in range(3)) for x in packs}
    drawn = (stated(*x, 3) for x in product(packs, (True, False), range(3)))
    choices = {documents(x): x for x in drawn}
    seams = [
        {name: Seams.of(*x, 2 * rank, 2 * rank + 2, causal) for name, x in choices.items()}
        for rank in range(3)
    ]
    passed = {
        names
        for names in product(choices, repeat=3)
        if not mismatch([seams[rank][name] for rank, name in enumerate(names)])
    }
    assert passed == right


def test_packs_with_padding_and_empty_documents_pass():
    draw = random.Random(0)
    for _ in range(200):
        world, rows, causal = draw.randint(2, 6), draw.randint(1, 5), draw.random() < 0.5
        pack = [0, *sorted(draw.choices(range(world * rows + 1), k=draw.randint(1, 6)))]
        arguments = [stated(pack, causal, rank, world, world * rows) for rank in range(world)]
        assert verdict(arguments, rows, causal) is None, (pack, world, rows, causal)


def call(group, pack, prepared, rank, causal, rows):
    queries, keys, *_, part = prepare(
        torch.tensor(pack), prepared, rank, group.size(), padded_length=rows * group.size()
    )
    x, options = torch.ones(rows, 1, 8), {"causal": causal, "group": group}
    return llama3_flash_attn_varlen_func(x, x, x, queries, keys, 0, 0, 1, part, **options)


def refused(group, packs, ranks, prepared, causal, message):
    with pytest.raises(ValueError, match=message):
        call(group, packs[group.rank()], prepared, ranks[group.rank()], causal, 16)
    assert (call(group, [0, 20, 32], causal, group.rank(), causal, 16) == 1).all()


@pytest.mark.parametrize(
    "case",
    [
        ([[0, 20, 32], [0, 10, 32]], (0, 1), True, True, "rank 1: .*token 10 here, .*token 0 on"),
        ([[0, 20, 32], [0, 24, 32]], (0, 1), False, False, "0 to 24 here, .* 0 to 20 on"),
        ([[0, 14], [0, 32]], (0, 1), True, True, "there is none on the rank before"),
        ([[0, 20, 32]] * 2, (0, 0), True, True, "on rank 1: .*other keys than its own"),
        ([[0, 20, 32]] * 2, (0, 1), False, True, "on rank 0: .*this call's causal"),
        ([[0, 20, 32]] * 2, (0, 1), True, False, "none on the rank before.*this call's causal"),
    ],
)
def test_a_mismatch_is_named_on_every_rank(gloo, case):
    gloo.run(2, refused, *case)


def each_seam_in_turn(group):
    world, rank = group.size(), group.rank()
    for seam in range(1, world):  # The ranks from here on begin a document a token later.
        pack = [0, 4 * seam - 2 + (rank >= seam), 4 * seam + 1, 4 * world]
        with pytest.raises(ValueError, match=f"on rank {seam}: cu_seqlens_k"):
            call(group, pack, True, rank, True, 4)


@pytest.mark.parametrize("world", [3, 4, 7, 8])
def test_every_rank_hears_of_any_one_seam(gloo, world):
    gloo.run(world, each_seam_in_turn)
