"""The `vendor` back end: its pieces, its launches and its results."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ring_flash_attn import llama3_flash_attn_prepare_cu_seqlens
from ring_flash_attn.kernels.tables import Tables
from ring_flash_attn.kernels.vendor import bands, library
from ring_flash_attn.planning.mask import Window
from ring_flash_attn.planning.schedule import Attend
from ring_flash_attn.planning.share import Share
from ring_flash_attn.planning.spans import Spans
from ring_flash_attn.planning.spec import Route, Shape, Spec
from ring_flash_attn.planning.strategies import Pass, schedule
from ring_flash_attn.runtime import shards
from tests.support.cases import (
    LAYOUTS,
    STRATEGIES,
    Case,
    assert_accurate,
    check,
    join,
    make_layout,
    run_rank,
)
from tests.support.drawing import draw_call
from tests.support.transports import Wrapper
from tests.support.vendor_stand_in import ROCM, imitating, standing_in, visible

VENDOR = Case(backend="vendor", dtype=torch.bfloat16)


def assert_every_pair_once(spans, work=None):
    counts = np.zeros((len(spans.first), spans.columns), int)
    for launch in bands.launches(spans, 1) if work is None else work:
        row, column = launch.rows.start, launch.columns.start
        for queries, keys in launch.lengths.T.tolist():
            mask = visible(queries, keys, launch.left, launch.right).numpy()
            assert mask.any(1).all() or not keys
            counts[row : row + queries, column : column + keys] += mask
            row, column = row + queries, column + keys
        assert (row, column) == (launch.rows.stop, launch.columns.stop)
    columns = np.arange(spans.columns)
    assert (counts == (spans.first[:, None] <= columns) & (columns < spans.stop[:, None])).all()


def blocks_of(layout, window, route, ranks=None):
    """Of both passes."""
    spec = Spec(layout, window, Shape(1, 1, 8, 8))
    for share in (Share(spec, route, rank) for rank in ranks or range(layout.world_size)):
        for task in (Pass(), Pass(backward=True)):
            ops = (step.op for step in schedule(route, spec.shape, task).steps)
            blocks = (share.blocks(op.keys)[0] for op in ops if type(op) is Attend)
            yield from (block for block in blocks if block.spans.pairs)


def ring_blocks(layout, window):
    return blocks_of(layout, window, Route("ring", layout.world_size - 1))


steps = st.sampled_from([0, 0, 0, 1, 1, 1, 2, 7])


@settings(max_examples=300)
@given(
    runs=st.lists(st.tuples(steps, steps, st.integers(1, 6)), min_size=1, max_size=12),
    width=st.integers(0, 50),
    most_layers=st.sampled_from([0, 32]),
    batch=st.sampled_from([1, 500]),
)
def test_any_spans_are_covered_exactly_once(runs, width, most_layers, batch):
    first, stop, repeats = np.array(runs, np.int32).T
    first, stop = (x.repeat(repeats).cumsum(dtype=np.int32) for x in (first, stop))
    stop = np.maximum(first, stop + width)
    spans = Spans(first, stop, int(stop[-1]) + 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bands, "MOST_LAYERS", most_layers)
        assert_every_pair_once(spans, bands.launches(spans, batch))


@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (9, 0), (5, 12), (0, 0), (-1, 3), (4, -1)])
def test_a_rings_blocks_are_covered_exactly_once(kind, window):
    layout = make_layout(kind, [0, 1, 2, 90, 90, 97, 160], 3)
    for block in ring_blocks(layout, Window.of(False, window)):
        assert_every_pair_once(block.spans)
        apart = [x for launch in bands.launches(block.spans, 1) for x in bands.squares(launch)]
        assert_every_pair_once(block.spans, apart)
        for x in apart:
            assert x.lengths.shape[1] == 1
            assert x.left == x.right == -1 or (
                x.longest[0] == x.longest[1] and not x.left * x.right
            )


@pytest.mark.parametrize("kind", ["per_document", "zigzag", "striped"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [[64], [8, 8, 160, 16, 8, 48], [4, 8, 4, 4, 32]])
def test_a_step_of_a_ring_is_one_launch(kind, causal, lengths):
    layout = make_layout(kind, np.cumsum([0, *lengths]), 4)
    counts = {len(bands.launches(x.spans, 1)) for x in ring_blocks(layout, Window.of(causal))}
    assert counts == {1}


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (10, 0)])
def test_a_llama3_block_is_one_launch(window):
    causal, boundaries = window[1] == 0, torch.tensor([0, 1, 7, 50, 51, 90, 96])
    for rank in range(4):
        queries, keys, _, _, ends = llama3_flash_attn_prepare_cu_seqlens(
            boundaries, causal, rank, 4
        )
        call = SimpleNamespace(
            q=range(24), k=range(24), causal=causal, window=window, key_boundaries=keys
        )
        call.numbers, place = (1, ends.start, ends.stop), SimpleNamespace(rank=rank, size=4)
        stated = shards._from_ranges(queries.numpy(), call, place).queries
        spans = stated.among(np.arange(stated.first[0], stated.stop[-1]))
        assert len(bands.launches(spans, 1)) == 1
        assert_every_pair_once(spans)


def test_a_mask_that_is_no_band_takes_few_launches():
    """Striped queries over all keys: each row sees 8 more than the one before."""
    layout, route = make_layout("striped", [0, 2**15], 8), Route("allgather", heads=1)
    assert len(bands.launches(next(blocks_of(layout, Window.of(True), route, [3])).spans, 1)) <= 16


def test_rocm_warns_of_a_mask_that_takes_thousands_of_launches():
    layout, q = make_layout("striped", [0, 4400], 4), torch.empty(1, 1100, 1, 8)
    gathered = next(blocks_of(layout, Window.of(True), Route("allgather", heads=1), [3]))
    with imitating(ROCM), pytest.warns(RuntimeWarning, match="strategy='ring'") as caught:
        for block in (gathered, *ring_blocks(layout, Window.of(True))):
            library.work(block.spans, q, Tables(q.device))
    assert len(caught) == 1


def run_standing_in(group, case, *machine):
    with standing_in(*machine) as launched:  # A wrapper keeps each machine's plans apart.
        return run_rank(group, case, Wrapper if machine else None), launched


def check_standing_in(gloo, case, *machine):
    parts, launched = zip(*gloo.run(case.world, run_standing_in, case, *machine), strict=True)
    assert_accurate(case, join(case.make_layout(), parts))
    return launched


def drawn_cases(seed, count, longest, **fixed):
    rng = random.Random(seed)
    for _ in range(count):
        kernel = VENDOR.but(
            dtype=rng.choice([torch.bfloat16, torch.float16]),
            size=rng.choice([8, 40, 64, 128, 256]),
            kv_heads=rng.choice([1, 2, 4]),
            sinks=rng.random() < 0.3,
        )
        yield draw_call(rng, kernel.but(**fixed), [1, 2, 2, 3, 4], longest)


def test_drawn_cases_match_the_reference(gloo):
    for case in drawn_cases(0, 60, 90):
        check_standing_in(gloo, case)


OTHER_KERNELS = {
    "rocm": (ROCM,),
    "fa4 without windows": ((10, 0), "2.11.0"),
    "fa4": ((10, 0), "2.13.0"),
    "blackwell": ((10, 0),),
}


@pytest.mark.parametrize("machine", OTHER_KERNELS)
@pytest.mark.parametrize("window", [(-1, 0), (9, 0), (21, 5)])
def test_other_kernels_match_the_reference(gloo, machine, window):
    case = VENDOR.but(lengths=(48, 1, 23), world=3, batch=2, causal=False, window=window)
    check_standing_in(gloo, case.but(strategy="direct", stages=1), *OTHER_KERNELS[machine])


@pytest.mark.parametrize("machine", OTHER_KERNELS)
@pytest.mark.sweep
def test_drawn_cases_match_the_reference_on_other_kernels(gloo, machine):
    for case in drawn_cases(2, 40, 90, size=32):
        check_standing_in(gloo, case, *OTHER_KERNELS[machine])


@pytest.mark.parametrize(("capability", "kernel"), [((9, 0), "flash"), ((10, 0), "cudnn")])
def test_on_blackwell_cudnn_takes_a_document_over_gathered_keys(gloo, capability, kernel):
    case = VENDOR.but(lengths=(64,), world=2, layout="contiguous", strategy="allgather")
    launched = check_standing_in(gloo, case, capability)[1]
    assert launched and all(kernel in name for name in launched)


@pytest.mark.parametrize(("capability", "kernel"), [((8, 9), "flash"), ((9, 0), "cudnn")])
def test_cudnn_takes_the_round_shapes_on_cards_where_it_is_faster(gloo, capability, kernel):
    case = VENDOR.but(lengths=(64,), world=2, batch=2, strides="head_major", kv_heads=4)
    for launched in check_standing_in(gloo, case, capability):
        forward = [name for name in launched if "backward" not in name]
        assert len(forward) == 2 and all(kernel in name for name in forward)
        assert len(launched) == 2 + 3  # The backward does its own block in two parts.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dout", [0.0, 1e-6])
def test_gradients_flow_through_lse_alone(gloo, dtype, dout):
    given = {"dout": torch.full((37, 4, 16), dout)}
    check_standing_in(gloo, VENDOR.but(dtype=dtype, world=2, dlse=True, given=given))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("route", [{"strategy": "ulysses"}, {"dlse": True}], ids=str)
def test_a_lone_key_gets_no_gradient_where_the_backward_lacks_out(gloo, dtype, route):
    case = VENDOR.but(lengths=(1,) * 32, dtype=dtype, world=2, size=64, **route)
    given = {"v": case.tensors()["v"] + 3, "dout": torch.ones(32, 4, 64)}
    check_standing_in(gloo, case.but(given=given))


@pytest.mark.parametrize(
    ("dtype", "name", "factor"),
    [(torch.bfloat16, "dout", 1e-22), (torch.bfloat16, "dout", 1e20), (torch.float16, "v", 1e3)],
)
def test_the_backward_that_lacks_out_keeps_the_types_range(gloo, dtype, name, factor):
    case = VENDOR.but(dtype=dtype, world=2, size=128, strategy="ulysses")
    given = {"dout": torch.full((37, 4, 128), 2.0**-6), "v": case.tensors()["v"] + 3}
    check_standing_in(gloo, case.but(given=given | {name: given[name] * factor}))


@pytest.mark.gpu
def test_drawn_cases_match_the_reference_on_a_gpu(staged):
    for case in drawn_cases(1, 60, 900, device="cuda"):
        check(case, staged)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_round_shapes_match_the_reference_on_a_gpu(staged, strategy):
    case = VENDOR.but(device="cuda", lengths=(2048,), world=2, size=128, strategy=strategy)
    check(case.but(batch=2, strides="fused") if strategy == "ring" else case, staged)
