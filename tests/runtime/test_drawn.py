"""Everything at once: drawn cases on real ranks, against the reference."""

import random

import pytest
import torch

from tests.support.cases import check
from tests.support.drawing import ALL_DTYPES, draw_call, draw_kernel, draw_masked_call


@pytest.mark.parametrize("seed", range(120))
@pytest.mark.parametrize("draw", [draw_call, draw_masked_call])
def test_torch_backend_matches_the_reference(gloo, draw, seed):
    rng = random.Random(seed)
    kernel = draw_kernel(rng, ALL_DTYPES, backend="torch")
    check(draw(rng, kernel, worlds=[1, 2, 3, 4, 5, 8], longest=700 if seed < 5 else 80), gloo)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("draw", [draw_call, draw_masked_call])
@pytest.mark.sweep
def test_triton_backend_matches_the_reference_in_the_interpreter(gloo, draw, seed):
    pytest.importorskip("triton")
    rng = random.Random(seed)
    # The interpreter's bf16 products are wrong.
    kernel = draw_kernel(rng, [torch.float16, torch.float32], backend="triton")
    check(draw(rng, kernel, worlds=[1, 2, 3], longest=300 if seed < 2 else 60), gloo)
