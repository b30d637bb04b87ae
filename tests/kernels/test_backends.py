"""Which back end does what, and that every GPU kernel compiles and fits its card."""

import contextlib
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from ring_flash_attn.kernels import backends
from ring_flash_attn.kernels.interface import Scoring
from ring_flash_attn.kernels.launch import Card
from ring_flash_attn.planning.spec import Shape
from tests.support.cases import Case, check
from tests.support.vendor_stand_in import imitating

pytest.importorskip("triton")

from ring_flash_attn.kernels.triton import stored
from tests.support import offline

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CPU = torch.device("cpu")
EVERY_FEATURE = {"softcap": 30.0, "sinks": True, "slopes": True, "dropout_p": 0.1}
# A call for each row of the table in docs/backends.md.
FEATURES = {
    "bf16 and fp16": {"dtype": FP16},
    "fp32": {"dtype": FP32},
    "fp64": {"dtype": torch.float64},
    "head sizes that are multiples of 8": {"size": 200},
    "other head sizes": {"size": 100},
    "another head size for `v`": {"size": 192, "v_size": 128},
    "`softcap`": {"softcap": 30.0},
    "`sinks`": {"sinks": True},
    "`alibi_slopes`": {"slopes": True},
    "`dropout_p`": {"dropout_p": 0.1},
    "`deterministic`": {"deterministic": True},
    "`scale` of 0 or less": {"scale": 0.0},
}


def candidates(name, dtype=BF16, size=128, v_size=None, scale=0.1, **features):
    """The back ends for a call on a GPU."""
    shape, scoring = Shape(2, 2, size, v_size or size, dtype=dtype), Scoring(scale, **features)
    return backends.candidates(name, torch.device("cuda:0"), shape, scoring)


def choose(name, **call):
    return candidates(name, **call)[0]


@pytest.fixture
def card(monkeypatch):
    def install(capability, kib=99, fa4_on=None):
        stack.enter_context(imitating(capability, kib, fa4_on))
        for module in (backends, *map(backends.load, ("hopper", "triton"))):
            monkeypatch.setattr(module, "card", lambda _: Card(capability, 1, kib * 1024))

    with contextlib.ExitStack() as stack:
        yield install
    backends._retired.clear()
    backends._warn_once.cache_clear()


def test_the_table_in_the_docs_is_true(card):
    card((9, 0), kib=227)
    text = (Path(__file__).parents[2] / "docs/backends.md").read_text()
    assert "| feature | `hopper` | `vendor` | `triton` | `torch` |" in text
    rows = re.findall(r"^\| (.+?)" + r" \| (yes|no)" * 4 + r" \|$", text, re.MULTILINE)
    assert [row[0] for row in rows] == list(FEATURES)
    for feature, *cells in rows:
        claims = dict(zip(("hopper", "vendor", "triton", "torch"), cells, strict=True))
        assert choose("auto", **FEATURES[feature]) == next(n for n in claims if claims[n] == "yes")
        for name, claim in claims.items():
            if claim == "yes":
                assert choose(name, **FEATURES[feature]) == name
            else:
                with pytest.raises(ValueError, match=f"backend is '{name}', which .*'auto'"):
                    choose(name, **FEATURES[feature])


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (10, 0), (12, 0)])
def test_other_cards_get_pytorchs_kernels_or_else_the_portable_ones(card, capability):
    card(capability)
    assert choose("auto") == "vendor"
    assert choose("auto", softcap=30.0) == choose("auto", size=200) == "triton"


@pytest.mark.parametrize(
    ("capability", "size", "expected"),
    [((10, 0), 128, "vendor"), ((10, 0), 256, "triton"), ((12, 0), 64, "triton")],
)
def test_auto_avoids_what_flash_attention_4_would_refuse(card, capability, size, expected):
    card(capability, kib=227, fa4_on="2.13.0")
    assert choose("auto", size=size) == expected


@pytest.mark.parametrize(("capability", "count"), [((9, 0), 1), ((8, 0), 0), ((10, 0), 0)])
def test_auto_warns_once_if_this_cards_back_end_does_not_load(
    card, monkeypatch, recwarn, capability, count
):
    card(capability)
    load = backends._load
    monkeypatch.setattr(
        backends, "_load", lambda n: ImportError("moved") if n == "hopper" else load(n)
    )
    assert [choose("auto"), choose("auto")] == ["vendor", "vendor"]
    warning = "the 'hopper' back end does not load here (moved); using a slower one"
    assert [(x.category, str(x.message)) for x in recwarn] == [(RuntimeWarning, warning)] * count


@pytest.fixture
def broken_gluon(monkeypatch):
    """It imports, and rejects every kernel."""

    def reject(*args, **options):
        raise TypeError("unexpected keyword 'worker_num_regs'")

    monkeypatch.setattr("triton.experimental.gluon._runtime.GluonJITFunction.run", reject)


def test_auto_warns_once_and_goes_on_if_gluon_fails_to_compile(card, broken_gluon):
    card((9, 0))
    names = candidates("auto", softcap=30.0)
    assert names[0] == "hopper"
    with (
        pytest.warns(RuntimeWarning, match="'hopper' .* not compile .*worker_num_regs") as caught,
        offline.compiling(90) as kernels,
    ):
        backends.bind_first(
            names, CPU, lambda x: offline.bind_step(backends.load(x), 128, 128, BF16)
        )
    assert len(caught) == 1 and choose("auto", softcap=30.0) == "triton"
    assert {"_forward_kernel", "_dq_kernel", "_dkdv_kernel"} <= {x.name for x in kernels}


def test_a_named_back_end_that_fails_to_compile_raises(broken_gluon):
    with pytest.raises(TypeError, match="worker_num_regs"):
        offline.compile_step("hopper", 128, 128, BF16)


def test_a_call_that_fails_on_both_back_ends_does_not_retire_hopper(card):
    card((9, 0))
    with pytest.raises(TypeError):
        backends.bind_first(candidates("auto"), CPU, lambda name: backends.load(name).refusal())
    assert choose("auto") == "hopper"


@pytest.mark.parametrize(
    ("size", "v_size", "dtype", "options", "may_spill"),
    [
        (128, 128, BF16, {}, 8),  # An address makes way for the half of K that stays in registers.
        (128, 128, BF16, {"softcap": 30.0}, 88),  # 4 KiB if P is rounded too late.
        (128, 128, BF16, {"slopes": True}, 84),  # With turns it spills less, and is slower.
        (128, 128, BF16, {"dropout_p": 0.1}, 60),
        (128, 128, BF16, {"step": "only", "deterministic": True}, 12),
        (64, 64, BF16, {"step": "only", "sinks": True}, 60),
        (80, 40, FP16, {"step": "first", "softcap": 30.0}, 24),
        (192, 128, BF16, {"step": "only"}, 84),
        (512, 512, BF16, {"step": "only"}, 196),
        (256, 256, FP16, {}, 64),  # In the epilogue, where the old output is read.
        (256, 256, FP16, {"step": "only", **EVERY_FEATURE}, 256),  # The most shared memory,
        (512, 256, FP16, {"step": "only", **EVERY_FEATURE}, 256),  # and the forward's most.
    ],
)
@pytest.mark.sweep
def test_hopper_kernels_keep_their_products_asynchronous(size, v_size, dtype, options, may_spill):
    kernels = offline.compile_step("hopper", size, v_size, dtype, **options)
    assert not [name for kernel in kernels for name in offline.idle_barriers(kernel)]
    for report in map(offline.inspect, (x for x in kernels if "hopper" in x.src.fn.__module__)):
        assert "STG.E.U16" not in report.sass  # So Triton knows that the rows are aligned.
        assert "HGMMA" in report.sass and not report.warnings
        if offline.triton.__version__.startswith("3.6."):  # The kernels were tuned on it.
            assert report.spilled <= may_spill
        assert report.shared <= offline.SHARED_MEMORY[90] * 1024


@pytest.mark.parametrize(
    ("capability", "size", "dtype", "features"),
    [
        *((86, size, BF16, EVERY_FEATURE) for size in (64, 128, 256)),
        *((86, size, FP32, {}) for size in (64, 128, 256)),
        *((80, size, FP16, {}) for size in (128, 256)),
        *((120, size, BF16, {}) for size in (64, 128, 256)),
        (89, 1, FP16, {}),
        (90, 128, BF16, {}),
        (90, 256, BF16, {}),
        pytest.param(90, 512, BF16, {}, marks=pytest.mark.slow),
        (86, 512, BF16, {}),
        (90, 128, FP32, {}),
        (100, 64, FP32, {}),
    ],
)
@pytest.mark.sweep
def test_portable_kernels_fit_the_shared_memory(capability, size, dtype, features):
    for kernel in offline.compile_step("triton", size, size, dtype, capability, **features):
        assert kernel.metadata.shared <= offline.SHARED_MEMORY[capability] * 1024, kernel.name
        assert kernel.metadata.tmem_size <= 512  # The columns of sm_100's tensor memory.
        assert ".tf32" not in kernel.asm["ptx"]


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_new_lengths_need_no_new_kernels(backend):
    kernels = [
        kernel
        for tokens in (1, *range(1000, 1080, 4))
        for kernel in offline.compile_step(backend, 128, 128, BF16, tokens=tokens)
    ]
    assert len({kernel.hash for kernel in kernels}) == len({kernel.name for kernel in kernels})


def in_small_squares(group, function, *args):
    with mock.patch.object(stored, "_PAIRS", 1):
        return function(group, *args)


@pytest.mark.parametrize(
    "changes",
    [
        {"lengths": (290, 3, 40), "heads": 2, "dropout_p": 0.2, "softcap": 3.0},
        {"lengths": (400,), "window": (20, 90), "causal": False, "alibi": "all"},
        {"lengths": (140, 0, 9), "kv_lengths": (30, 150, 200), "batch": 2},
    ],
)
def test_stored_weights_are_right_over_many_squares(gloo, changes):
    case = Case(backend="triton", dtype=FP16, size=264, v_size=24, heads=1, kv_heads=1)
    check(case.but(**changes), gloo.through(in_small_squares))


@pytest.mark.sweep
def test_stored_weights_bind_no_more_launches_for_more_squares():
    """A Plan keeps all that is bound, and the squares are quadratic in number."""
    with offline.compiling(90), mock.patch.object(stored, "_PAIRS", 1):
        counts = []
        for tokens in (512, 4096):
            with mock.patch.object(stored, "bind", wraps=stored.bind) as bind:
                offline.bind_step(backends.load("triton"), 512, 512, BF16, tokens=tokens)
            counts.append(bind.call_count)
    assert 0 < counts[0] == counts[1]


@pytest.mark.sweep
def test_a_stored_tile_that_sees_nothing_loads_nothing():
    """Such a load is out of bounds, and yet changes no result."""
    kernels = offline.compile_step("triton", 512, 512, BF16)
    products = [x.asm["llir"] for x in kernels if x.name == "_product_kernel"]
    copies = [line for ir in products for line in ir.splitlines() if "cp.async.cg" in line]
    assert copies and not [line for line in copies if "i32 16)" in line]


def test_wide_heads_are_right_with_a_kernel_each_for_dk_and_dv(gloo):
    check(Case(backend="triton", dtype=FP32, world=2, size=136, v_size=24, dropout_p=0.2), gloo)
