import hypothesis
import pytest
import torch
from pool import Pool, poison_fresh_buffers

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
poison_fresh_buffers()


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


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
