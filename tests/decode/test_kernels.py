"""The decode kernels, compiled for real cards with no GPU."""

import pytest
import torch

from ring_flash_attn.kernels.decode import Result, Share
from ring_flash_attn.kernels.interface import Scoring
from tests.support.decode_cases import Step

pytest.importorskip("triton")
from ring_flash_attn.kernels.decode import triton as portable
from tests.support import offline

BF16 = Step(((5, 9),), rows=4096, dtype=torch.bfloat16, heads=8, kv_heads=1, size=128)


def compiled(step, capability=90, spans=False):
    x = step.arguments(0)
    q, share = x["q"], Share(x["k_cache"], x["v_cache"], x["cache_seqlens"], None, x["block_table"])
    if spans:
        stop = share.stop[:, None].repeat(1, step.queries)
        share = share._replace(first=torch.zeros_like(stop), stop=stop)
    out, lse = q.new_zeros((*q.shape[:3], share.v.shape[3])), torch.zeros(q.shape[:3]).mT
    with offline.compiling(capability, multiprocessors=132) as kernels:
        portable.attend(q, share, Scoring(0.1, step.softcap, sinks=x["sinks"]), Result(out, lse))
    return kernels


@pytest.mark.parametrize(
    ("capability", "changes", "spans"),
    [
        (90, {"queries": 16, "softcap": 30.0, "sinks": True}, True),
        (90, {"queries": 16, "size": 256, "page_size": 16}, False),
        (80, {"size": 192, "v_size": 128, "dtype": torch.float16}, True),
        (86, {"queries": 16, "size": 512}, True),
        (86, {"queries": 16, "size": 64, "page_size": 5}, False),
        (89, {"size": 256, "dtype": torch.float32}, False),
        (120, {"page_size": 64}, False),
    ],
)
def test_the_kernels_fit_the_shared_memory(capability, changes, spans):
    for kernel in compiled(BF16.but(**changes), capability, spans):
        assert kernel.metadata.shared <= offline.SHARED_MEMORY[capability] * 1024, kernel.name
        assert ".tf32" not in kernel.asm["ptx"]
        assert ("griddepcontrol" in kernel.asm["ptx"]) == (capability >= 90)


@pytest.mark.parametrize("page_size", [None, 16])
def test_keys_arrive_by_wide_asynchronous_copies_and_only_after_the_wait(page_size):
    attend, combine = map(offline.inspect, compiled(BF16.but(page_size=page_size)))
    assert "LDGSTS.E.BYPASS.128" in attend.sass
    assert attend.spilled <= (4 if page_size else 0) and not combine.spilled
    for report in (attend, combine):
        assert not report.warnings
        assert report.sass.index("ACQBULK") < report.sass.index(" LDG")


def test_pages_of_no_rows_do_not_compile_to_a_trap():
    x = BF16.but(lengths=((0,),), page_size=16).arguments(0)
    q, k = x["q"], x["k_cache"][:, :0]
    share = Share(k, k, x["cache_seqlens"], block_table=x["block_table"])
    with offline.compiling(90) as kernels:
        portable.attend(q, share, Scoring(0.1), Result(q.clone()))
    assert "trap" not in kernels[0].asm["ptx"] and "st.global" in kernels[0].asm["ptx"]


def test_a_growing_cache_needs_no_new_kernels():
    steps = [BF16.but(lengths=((n,) * 9,), rows=2048 + n) for n in (0, 1, 16, 777)]
    assert len({kernel.hash for step in steps for kernel in compiled(step)}) == 2


def test_a_cache_with_other_strides_gets_a_kernel_of_its_own():
    steps = BF16.but(kv_heads=2), BF16.but(kv_heads=2, strides="head_major")
    assert len({compiled(step)[0].hash for step in steps}) == 2


@pytest.mark.parametrize(
    ("batch", "rows", "programs"),
    [
        (1, 2**20, 132),
        (16, 8192, 128),
        (16, 256, 64),
        (16, 128, 16),
        (72, 8192, 360),
        (1000, 8192, 1000),
    ],
)
def test_splits_fill_the_card_in_one_wave_unless_the_cache_is_short(batch, rows, programs):
    k = torch.zeros(1, 1, 1, 128, dtype=torch.bfloat16).expand(batch, rows, 1, 128)
    with offline.compiling(90, multiprocessors=132):
        assert batch * portable.configure(k[:, :1], Share(k, k, None)).splits == programs


def test_the_benchmark_compares_with_the_best_peer_of_each_cell():
    import decode as benchmark

    def figures(ours, *peers):
        times = dict(zip((benchmark.OURS, *benchmark.PEERS), (ours, *peers), strict=True))
        return {name: {"us": us, "gbs": 800 / us} for name, us in times.items()}

    rows = figures(1, 8, 9, 9), figures(4, 9, 9, 2), figures(10, 1, 1, 1)
    cells = benchmark.GRID[0], benchmark.GRID[-1], benchmark.LONG[-1]
    text = benchmark.report(dict(zip(cells, rows, strict=True)), copy_rate=200)
    assert "over the grid: 2.000, target 1.1: met" in text
    assert "Worst cell (1 x 1048576): 0.100, target 0.95: missed" in text
    assert "128 x 8192 over the copy: 1.000, target 0.9: met" in text
