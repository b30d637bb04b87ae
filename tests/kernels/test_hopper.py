"""What the host gives the `hopper` kernels: descriptors, pointers, grids and tables."""

import os
import random

import pytest
import torch

from tests.support.cases import Case, check
from tests.support.drawing import draw_call, draw_hopper_kernel, draw_masked_call
from tests.support.hopper_stand_in import run_as_on_hopper

pytest.importorskip("triton")


@pytest.mark.parametrize("seed", range(12 * int(os.environ.get("DRAWN_ROUNDS", 1))))
@pytest.mark.parametrize("draw", [draw_call, draw_masked_call])
def test_drawn_cases_match_the_reference(gloo, draw, seed):
    rng = random.Random(seed)
    case = draw(rng, draw_hopper_kernel(rng), [1, 2, 2, 3, 4, 8], 500)
    check(case.but(crowded=bool(seed % 2)), gloo.through(run_as_on_hopper))


def test_both_launches_for_a_wide_v_merge_with_the_old_lse(gloo):
    case = Case(backend="hopper", dtype=torch.float16, world=2, size=24, v_size=264, sinks=True)
    check(case, gloo.through(run_as_on_hopper))
