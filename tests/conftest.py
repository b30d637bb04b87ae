import os
import sys
from pathlib import Path

import hypothesis
import pytest
import torch

from tests.support.cases import Case, Target
from tests.support.pool import Pool, poison_fresh_buffers
from tests.support.vendor_stand_in import run_standing_in

# Last, or benchmarks/kernels.py would hide the package of that name from transformers.
sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
poison_fresh_buffers()


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("slow") and not os.environ.get("RING_FLASH_ATTN_SLOW"):
            item.add_marker(pytest.mark.skip(reason="slow; run `make models`"))


def _serve(pool):
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def gloo():
    """Eight CPU ranks. Their Triton kernels run in the interpreter."""
    yield from _serve(Pool(8, env={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}))


@pytest.fixture(scope="session")
def nccl():
    """Four GPU ranks, which share cards if there are fewer than four."""
    yield from _serve(Pool(4, device="cuda"))


@pytest.fixture(scope="session")
def staged():
    """Eight GPU ranks that talk through the host, for tests of the kernels."""
    yield from _serve(Pool(8, device="cuda", backend="gloo"))


@pytest.fixture
def standing_in(gloo):
    """The CPU ranks, with stand-ins for the kernels that `vendor` calls."""
    return gloo.through(run_standing_in)


def _on_gpu(name, **settings):
    case = Case(device="cuda", size=64, **settings)
    return pytest.param(("staged", case), id=name, marks=pytest.mark.gpu)


@pytest.fixture(
    params=[
        pytest.param(("gloo", Case(backend="torch")), id="torch"),
        pytest.param(("gloo", Case(backend="triton", dtype=torch.float16)), id="interpreter"),
        pytest.param(("standing_in", Case(backend="vendor", dtype=torch.bfloat16)), id="vendor"),
        _on_gpu("vendor-bf16", backend="vendor", dtype=torch.bfloat16),
        _on_gpu("triton-fp32", backend="triton"),
        _on_gpu("triton-bf16", backend="triton", dtype=torch.bfloat16),
        _on_gpu("hopper-bf16", backend="hopper", dtype=torch.bfloat16),
        _on_gpu("hopper-fp16", backend="hopper", dtype=torch.float16),
    ]
)
def target(request):
    """Each back end in turn, with ranks to run it on."""
    pool, case = request.param
    if case.backend in ("triton", "hopper"):
        pytest.importorskip("triton")
    if case.backend == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")
    return Target(request.getfixturevalue(pool), case)
