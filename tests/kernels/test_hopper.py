"""What the host gives the `hopper` kernels: descriptors, pointers, grids and tables."""

import os
import random

import pytest
import torch

from tests.support.cases import STRATEGIES, Case, check
from tests.support.drawing import draw_call, draw_hopper_kernel, draw_masked_call
from tests.support.hopper_stand_in import run_as_on_hopper

pytest.importorskip("triton")


@pytest.mark.parametrize("seed", range(12 * int(os.environ.get("DRAWN_ROUNDS", 1))))
@pytest.mark.parametrize("draw", [draw_call, draw_masked_call])
def test_drawn_cases_match_the_reference(gloo, draw, seed):
    rng = random.Random(seed)
    case = draw(rng, draw_hopper_kernel(rng), [1, 2, 2, 3, 4, 8], 500)
    check(case.but(crowded=bool(seed % 2)), gloo.through(run_as_on_hopper))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kv_lengths", [(0, 40), (0, 0)], ids=["some keys", "no keys"])
def test_a_finished_dq_is_written_for_queries_that_see_nothing_too(gloo, strategy, kv_lengths):
    case = Case(backend="hopper", dtype=torch.float16, world=2, deterministic=True, causal=False)
    case = case.but(lengths=(300, 20), kv_lengths=kv_lengths, strategy=strategy, slices=2)
    check(case, gloo.through(run_as_on_hopper))


@pytest.mark.parametrize("tokens", [64, 520])
def test_a_program_may_take_more_heads_than_a_group_has(gloo, tokens):
    case = Case(backend="hopper", dtype=torch.float16, heads=16, kv_heads=8, causal=False)
    check(case.but(lengths=(tokens,), crowded=True), gloo.through(run_as_on_hopper))


def test_both_launches_for_a_wide_v_merge_with_the_old_lse(gloo):
    case = Case(backend="hopper", dtype=torch.float16, world=2, size=24, v_size=264, sinks=True)
    check(case, gloo.through(run_as_on_hopper))
