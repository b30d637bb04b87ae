"""The rule that tells whether one pack explains all ranks' llama3 arguments."""

import random
from itertools import combinations, pairwise, product

import pytest
import torch

from ring_flash_attn import llama3_flash_attn_prepare_cu_seqlens as prepare
from ring_flash_attn.runtime.seams import Seams, mismatch


def stated(pack, causal, rank, world, length=None):
    """The boundaries of a rank's queries, and those of their keys in the whole pack."""
    queries, keys, _, _, part = prepare(
        torch.tensor(pack), causal, rank, world, padded_length=length
    )
    return queries.numpy(), keys.numpy() + part.start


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


@pytest.mark.parametrize(
    ("packs", "ranks", "prepared", "causal", "message"),
    [
        ([[0, 20, 32], [0, 10, 32]], (0, 1), True, True, "0 and 1: .*token 0 on .*token 10 on"),
        ([[0, 20, 32], [0, 24, 32]], (0, 1), False, False, "token 0 to 20 on .* 0 to 24 on"),
        ([[0, 14], [0, 32]], (0, 1), True, True, "none crosses on the first"),
        ([[0, 20, 32]] * 2, (0, 0), True, True, "on rank 1, cu_seqlens_k and local_k_slice"),
        ([[0, 20, 32]] * 2, (0, 1), False, True, "on rank 0, .*this call's causal"),
        ([[0, 20, 32]] * 2, (0, 1), True, False, "none crosses on the first.*this call's causal"),
    ],
)
def test_a_mismatch_names_the_ranks(packs, ranks, prepared, causal, message):
    arguments = [stated(x, prepared, rank, 2, 32) for x, rank in zip(packs, ranks, strict=True)]
    with pytest.raises(ValueError, match=message):
        raise ValueError(verdict(arguments, 16, causal))
