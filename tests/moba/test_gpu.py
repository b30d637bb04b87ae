"""MoBA's kernels: compiled for several cards with no GPU, and run where there is one."""

import random

import numpy as np
import pytest
import torch

from ring_flash_attn import Layout
from ring_flash_attn.kernels.interface import Operands
from ring_flash_attn.kernels.sparse.interface import Readers, Task
from ring_flash_attn.kernels.tables import Tables
from ring_flash_attn.planning.chunks import Chunks
from tests.support.moba_cases import MobaCase, check, check_with_weights, draw, listed, run

offline = pytest.importorskip("tests.support.offline", reason="needs Triton")
gathered = pytest.importorskip("ring_flash_attn.kernels.sparse.triton")

REALISTIC = MobaCase(
    (3000,), device="cuda", dtype=torch.bfloat16, heads=8, kv_heads=2, size=128, chunk_size=256
)
SINGLE = MobaCase(device="cuda", size=64)
HALF = MobaCase(device="cuda", dtype=torch.float16, heads=3, kv_heads=1, size=64)


def compile_all(capability, dtype, size, tokens=1024, chunk_size=256, slots=2, batch=1):
    chunks = Chunks(np.array([0, tokens]), chunk_size, np.arange(tokens))
    q, k = (torch.zeros(batch, tokens, heads, size, dtype=dtype) for heads in (4, 1))
    sums, lse = torch.zeros(batch, chunks.count, 1, size), torch.zeros(batch, 4, tokens)
    readers = Readers.of(torch.zeros(1, batch, tokens, 4, slots, dtype=torch.int32), chunks.count)
    tables = Tables(q.device)
    task = Task(chunks.held, readers, 0.1, False, tables)
    with offline.compiling(capability) as kernels:
        gathered.add_up(k, chunks.held, sums.double(), tables)
        gathered.select(q, sums, chunks.candidates, slots, tables)
        gathered.forward(Operands(q, k, k, q.float(), lse.double()), task)
        gradients = q.float(), k.float(), k.float()
        gathered.backward(Operands(q, k, k, None, lse, q, None, lse, *gradients), task)
    return set(kernels)


@pytest.mark.parametrize(
    ("capability", "dtype", "size"), [(90, torch.bfloat16, 128), (86, torch.float16, 256)]
)
@pytest.mark.sweep
def test_the_kernels_fit_the_card_and_serve_any_length(capability, dtype, size):
    kernels = compile_all(capability, dtype, size)
    assert len(kernels) == 6
    assert max(x.metadata.shared for x in kernels) <= offline.SHARED_MEMORY[capability] * 1024
    assert compile_all(capability, dtype, size, 777, chunk_size=33, slots=1, batch=3) == kernels


def compile_alone(group, cases):
    """Each rank compiles for one case, and the others then find its kernels on disk."""
    case = cases[torch.distributed.get_rank()]
    *qkv, dout = case.shards(0)
    case.call(*(x.requires_grad_() for x in qkv), group).backward(dout)


@pytest.fixture(scope="module")
def ranks(staged):
    narrow, _, sparse, *_ = listed(1, device="cuda")
    cases = [REALISTIC, SINGLE, SINGLE.but(top_k=0), HALF, HALF.but(top_k=0), sparse]
    cases += [narrow, REALISTIC.but(chunk_size=16, top_k=20)]
    staged.run([[rank] for rank in range(8)], compile_alone, cases)
    return staged


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_small_shapes_match_in_output_weights_and_gradients(ranks, world):
    for case in listed(world, device="cuda"):
        check_with_weights(case, ranks)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [SINGLE, REALISTIC, HALF], ids=["fp32", "bf16", "fp16"])
def test_drawn_cases_match_the_oracle(ranks, kernel):
    rng = random.Random(str(kernel.dtype))
    for _ in range(12):
        check(draw(rng, kernel, 900), ranks)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [
        {"world": 4},
        {"world": 3, "strategy": "ring", "lengths": (900, 3, 2100), "strides": "fused"},
        {"world": 2, "strategy": "direct", "layout": "contiguous", "batch": 2},
        {"world": 4, "lengths": (3,), "chunk_size": 1, "top_k": 2},
    ],
    ids=["allgather", "ring", "direct", "idle rank"],
)
def test_every_strategy_runs_on_nccl(ranks, nccl, changes):
    check(REALISTIC.but(**changes), nccl)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [
        {"lengths": (9000,), "chunk_size": 4096, "top_k": 2},
        {"chunk_size": 16, "top_k": 20},
        {"backend": "torch"},
        {"backend": "vendor", "lengths": (1000, 2000)},
    ],
    ids=["long chunks", "many slots", "torch", "vendor"],
)
def test_other_sizes_and_back_ends_match_the_oracle(ranks, changes):
    check(REALISTIC.but(**changes))


def crowded(case):
    """Every query chooses the first chunks, whose lists are then cut into many jobs."""
    q, k = (case.tensors()[name].cpu() for name in "qk")
    q[..., 0], k[: 2 * case.chunk_size, :, 0] = 4.0, 4.0
    return case.but(given={"q": q, "k": k})


@pytest.mark.gpu
def test_all_queries_may_choose_the_same_chunks(ranks):
    results = check(crowded(REALISTIC.but(lengths=(9000,))))
    assert (results["chunks"][0, 512:] == torch.tensor([0, 1])).all()


@pytest.mark.gpu
def test_a_deterministic_call_gives_the_same_bits(ranks):
    case = crowded(SINGLE.but(lengths=(9000,), chunk_size=128, deterministic=True))
    torch.testing.assert_close(check(case), run(case), rtol=0, atol=0)


@pytest.mark.gpu
def test_even_a_new_pack_never_waits_for_the_gpu(ranks):
    *qkv, dout = REALISTIC.shards(0)
    REALISTIC.call(*(x.requires_grad_() for x in qkv)).backward(dout)
    torch.cuda.set_sync_debug_mode("error")
    try:
        fresh = Layout.contiguous([0, 1234, 3000], 1)
        REALISTIC.call(*qkv, None, fresh, return_chunks=True)[0].backward(dout)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert qkv[0].grad.isfinite().all()
