"""What only a GPU shows: real NCCL, streams, graphs, and a long run of drawn cases."""

import os
import random
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from ring_flash_attn import Layout, Mask, attention, gather
from ring_flash_attn.comm.transport import ALONE
from ring_flash_attn.kernels import backends
from tests.support.cases import STRATEGIES, Case, assert_accurate, check, rank_in, run, run_rank
from tests.support.drawing import draw_call, draw_hopper_kernel, draw_kernel, draw_masked_call

pytestmark = pytest.mark.gpu
REALISTIC = Case(device="cuda", dtype=torch.bfloat16, heads=8, kv_heads=2, size=128)
EVERY_FEATURE = {"softcap": 30.0, "alibi": "all", "sinks": True, "dropout_p": 0.25}
DRAWS = [draw_call, draw_masked_call]
HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
on_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs an sm_90 GPU")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize(
    "changes",
    [
        {"lengths": (4001,)},
        {"lengths": (900, 3, 2100), "layout": "striped", "causal": False, "strides": "fused"},
        {"lengths": (3000,), "layout": "contiguous", "window": (500, 0), "batch": 2},
        {"lengths": (1,)},
    ],
    ids=["causal", "pack", "window", "idle ranks"],
)
def test_every_strategy_runs_on_nccl(nccl, world, strategy, changes):
    check(REALISTIC.but(world=world, strategy=strategy, **changes), nccl)


def test_a_fresh_nccl_group_may_begin_with_an_idle_rank(nccl):
    case = REALISTIC.but(world=3, lengths=(200, 100), layout="contiguous")
    parts = nccl.run([[0, 1, 3]], run_rank, case)
    assert_accurate(case, {"out": case.make_layout().unshard([part["out"] for part in parts])})


def calls_without_waiting(group, case):
    rank, x = dist.get_rank(group), case.tensors()
    q, k, v = (case.make_layout().shard(x[name], rank).requires_grad_() for name in "qkv")
    options = {"group": group, "strategy": case.strategy}
    attention(q, k, v, case.make_layout(), **options).sum().backward()  # Connects and compiles.
    torch.cuda.set_sync_debug_mode("error")
    try:
        fresh = Layout.zigzag([0, 256, sum(case.lengths)], case.world)
        gather(attention(q, k, v, fresh, **options), fresh, group).sum().backward()
        mask = Mask.tree([0, 256, 512, 1000, 1024], [-1, 0, 0, -1]) & Mask.causal([0, 1, 1024])
        attention(q, k, v, fresh, mask=mask, **options).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return q.grad.isfinite().all().item()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_even_a_new_plan_never_waits_for_the_gpu(nccl, strategy):
    case = REALISTIC.but(world=2, lengths=(1024,), strategy=strategy)
    assert all(nccl.run(2, calls_without_waiting, case))


def test_boundaries_refilled_behind_pytorchs_back_stop_the_program():
    script = """
import torch, ring_flash_attn
boundaries = torch.tensor([0, 2, 8], device="cuda")
ring_flash_attn.Layout.zigzag(boundaries, 1)
boundaries.data[1] = 6
ring_flash_attn.Layout.zigzag(boundaries, 1)
torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode and "cu_seqlens was refilled" in done.stdout + done.stderr


def test_a_plan_may_be_used_from_another_stream():
    case = REALISTIC.but(lengths=(777,))
    check(case)
    with torch.cuda.stream(torch.cuda.Stream()):
        check(case)


def test_a_cuda_graph_outlives_its_plan():
    case = REALISTIC.but(lengths=(300, 500))
    x = case.tensors()
    q = torch.zeros_like(x["q"])
    attention(q, x["k"], x["v"], case.make_layout(), causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(q, x["k"], x["v"], case.make_layout(), causal=True)
    for tokens in range(700, 740):  # Pushes the plan out of the cache.
        attention(q[:tokens], x["k"][:tokens], x["v"][:tokens], Layout.zigzag(tokens, 1))
    q.copy_(x["q"])
    graph.replay()
    assert_accurate(case, {"out": out})


@on_hopper
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    ("size", "dtype"), [(24, torch.float16), *((n, torch.bfloat16) for n in (64, 128, 256, 512))]
)
def test_a_program_of_many_heads_sweeps_again_just_those_that_overflow(staged, world, size, dtype):
    shape = {"lengths": (600, 1, 290), "batch": 5, "heads": 3, "kv_heads": 3, "size": size}
    case = REALISTIC.but(**shape, world=world, dtype=dtype, backend="hopper", crowded=True)
    check(case, staged)
    k = case.tensors()["k"].cpu()
    k[1, 420, 2] *= 60  # Rows after it score up to about 150 on it, and overflow from 44 on.
    k[4, 150, 0] *= 60
    case = case.but(given={"k": k})
    results = run(case, staged)
    assert_accurate(case, {name: results[name] for name in ("out", "lse", "dv")})


@pytest.mark.parametrize(
    ("size", "v_size"),
    [(32, 32), (64, 64), (64, 128), (128, 40), (128, 128), (192, 128), (256, 256)],
)
def test_a_pack_with_more_tiles_than_run_at_once(size, v_size):
    lengths = tuple(random.Random(size).choices(range(1, 900), k=12))
    case = REALISTIC.but(lengths=lengths, heads=32, kv_heads=16, size=size, v_size=v_size)
    check(case)


@pytest.mark.parametrize(("size", "v_size"), [(128, 128), (192, 128), (256, 256), (512, 512)])
def test_deterministic_bits_hold_while_another_kernel_competes(size, v_size):
    case = REALISTIC.but(lengths=(5000, 700), size=size, v_size=v_size, deterministic=True)
    first, rival = check(case), torch.cuda.Stream()
    x, layout = case.tensors(), case.make_layout()
    qkv = [x[name].requires_grad_() for name in "qkv"]
    for number in range(20):
        with torch.cuda.stream(rival):  # Of many lengths, so that it frees the card unevenly.
            torch.ones(7 * number + 1, 2**20, device="cuda").cumsum(1)
        out = attention(*qkv, layout, causal=True, deterministic=True)
        found = out, *torch.autograd.grad(out, qkv, x["dout"])
        for name, result in zip(("out", "dq", "dk", "dv"), found, strict=True):
            assert torch.equal(result.cpu(), first[name]), (name, number)


def repeat_a_step(group, case):
    x, layout = case.tensors(), case.make_layout()
    qkv = [x[name].requires_grad_() for name in "qkv"]

    def step():
        out = attention(*qkv, layout, group=ALONE, causal=True)
        return out, *torch.autograd.grad(out, qkv[1:], x["dout"])

    first = step()
    dist.barrier(group.group)
    same = [(a == b).all() for _ in range(300) for a, b in zip(step(), first, strict=True)]
    return torch.stack(same).all().item()


def test_results_hold_while_processes_take_turns_on_the_card(staged):
    """A switch saves and restores running programs. Short ones are often caught at their start."""
    assert all(staged.run(3, repeat_a_step, REALISTIC.but(lengths=(200,) * 160, kv_heads=8)))


def compile_for(group, kernels):
    """Each rank compiles for one case, and the others then find its kernels on disk."""
    from tests.support.offline import bind_step

    case = kernels[rank_in(group)]
    features = {"softcap": case.softcap, "dropout_p": case.dropout_p}
    features |= {"slopes": case.alibi, "sinks": case.sinks or None}
    features |= {"deterministic": case.deterministic}
    for step in ("only", "first", "later"):
        backend = backends.load(case.backend)
        bind_step(backend, case.size, case.v_size, case.dtype, "cuda", step, **features)


def draw_gpu_kernel(rng, hopper):
    if hopper:
        return draw_hopper_kernel(rng)
    return draw_kernel(rng, [torch.float16, torch.bfloat16, torch.float32], backend="triton")


def check_all(cases, pool):
    failures = []
    for case in cases:
        try:
            check(case.but(crowded=case.backend == "hopper" and case.seed % 2), pool)
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, f"{len(failures)} failed:\n" + "\n".join(failures[:5])


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWN_ROUNDS", 1))))
@pytest.mark.parametrize("draw", DRAWS)
def test_drawn_cases_match_the_reference(staged, draw, seed):
    """A round is 4 sets of kernels with 84 calls each, of which half run on `hopper`."""
    rng = random.Random(100 + seed)
    kernels = [draw_gpu_kernel(rng, HAS_HOPPER and n % 2).but(device="cuda") for n in range(4)]
    staged.run(4, compile_for, kernels)
    check_all(
        [draw(rng, k, [1, 2, 2, 3, 4, 5, 8], 900) for k in kernels for _ in range(84)], staged
    )


@on_hopper
@pytest.mark.parametrize("features", [{}, EVERY_FEATURE], ids=["plain", "every feature"])
@pytest.mark.parametrize(
    ("size", "v_size"), [(128, 128), (192, 128), (136, 40), (512, 512), (320, 72), (64, 264)]
)
def test_drawn_cases_match_the_reference_in_split_tiles(staged, size, v_size, features):
    """A halved last step, heads in pieces, and V in two launches."""
    rng = random.Random(size + v_size)
    kernel = REALISTIC.but(backend="hopper", heads=4, size=size, v_size=v_size, **features)
    check_all([draw(rng, kernel, [1, 2, 3], 900) for draw in DRAWS * 12], staged)


@pytest.mark.parametrize("draw", DRAWS)
def test_drawn_cases_match_the_reference_on_nccl(nccl, draw):
    rng = random.Random(5)
    for _ in range(40):
        check(draw(rng, REALISTIC, [2, 3, 4], 900), nccl)
