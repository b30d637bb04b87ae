"""What "auto" takes on machines that our own kernels do not serve, and that it says so."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from ring_flash_attn import Layout, attention, decode_attention, moba_attention
from ring_flash_attn.kernels import backends, decode, launch
from ring_flash_attn.kernels.interface import Scoring
from ring_flash_attn.kernels.sparse import interface as sparse
from ring_flash_attn.kernels.vendor import library
from ring_flash_attn.planning.spec import Shape

GPU, SCORING = torch.device("cuda:0"), Scoring(0.1)
SHAPE = Shape(4, 2, 128, 128, dtype=torch.bfloat16)


def choose(name="auto", device=GPU, scoring=SCORING, **shape):
    return backends.candidates(name, device, SHAPE._replace(**shape), scoring)[0]


def said(recwarn):
    return [str(x.message) for x in recwarn if x.category is RuntimeWarning]


@pytest.fixture(autouse=True)
def fresh_caches():
    yield
    launch.card.cache_clear()
    backends._warn_once.cache_clear()


@pytest.fixture
def rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    monkeypatch.setattr(library, "can_use_flash_attention", lambda x: x.query.is_cuda)
    with FakeTensorMode():
        yield


@pytest.fixture
def nvidia(monkeypatch):
    def install(major, minor, kib):
        found = SimpleNamespace(major=major, minor=minor, multi_processor_count=1)
        found.shared_memory_per_block_optin = kib * 1024
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)

    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    launch.card.cache_clear()
    return install


@pytest.fixture
def no_triton(monkeypatch):
    load, error = backends._load, ImportError("No module named 'triton'")
    monkeypatch.setattr(
        backends, "_load", lambda x: error if x in ("hopper", "triton") else load(x)
    )


def test_rocm_takes_pytorchs_kernels(rocm, recwarn):
    assert choose() == choose(head_dim=208, v_head_dim=208) == "vendor"
    assert not said(recwarn)
    with pytest.raises(ValueError, match="no kernels for cpu"):
        choose("vendor", torch.device("cpu"))


@pytest.mark.parametrize(
    ("call", "reason"),
    [({"dtype": torch.float32}, "float32"), ({"scoring": Scoring(0.1, 30.0)}, "softcap")],
)
def test_rocm_warns_once_of_what_those_lack(rocm, recwarn, call, reason):
    assert choose(**call) == choose(**call) == "torch"
    (warning,) = said(recwarn)
    assert f"slow 'torch' back end on cuda:0: 'vendor' has no {reason}" in warning.replace(
        "torch.", ""
    )


def test_rocm_warns_of_a_card_without_kernels(rocm, monkeypatch, recwarn):
    monkeypatch.setattr(library, "can_use_flash_attention", lambda _: False)
    assert choose() == "torch"
    (warning,) = said(recwarn)
    assert "no kernels for cuda:0" in warning


def test_rocm_refuses_composable_kernel(rocm, monkeypatch):
    chosen = torch._C._ROCmFABackend.Ck
    monkeypatch.setattr(torch.backends.cuda, "preferred_rocm_fa_library", lambda: chosen)
    with pytest.raises(ValueError, match=r"'vendor', which needs AOTriton .* is 'ck'"):
        choose("vendor")


def test_rocm_runs_decode_and_chosen_chunks_in_pytorch(rocm, recwarn):
    q = SimpleNamespace(device=GPU)
    assert decode.choose("auto", q, SHAPE, SCORING).__name__.endswith("decode.torch")
    assert sparse.choose("vendor", GPU, SHAPE, SCORING).__name__.endswith("sparse.torch")
    (warning,) = said(recwarn)
    assert "slow 'torch' back end on cuda:0: 'triton' " in warning


def test_an_old_card_warns_once(nvidia, recwarn):
    nvidia(7, 5, kib=64)
    assert choose() == choose(dtype=torch.float16) == "torch"
    (warning,) = said(recwarn)
    assert "from sm_80 on" in warning


def test_without_triton_the_fall_to_pytorch_is_one_warning(nvidia, no_triton, recwarn):
    nvidia(9, 0, kib=227)
    assert choose(dtype=torch.float32) == "torch"
    (warning,) = said(recwarn)
    assert "slow 'torch'" in warning and "No module named 'triton'" in warning


def test_chosen_chunks_run_in_triton_beside_vendor(nvidia, recwarn):
    pytest.importorskip("triton")
    nvidia(8, 0, kib=163)
    assert sparse.choose("vendor", GPU, SHAPE, SCORING).__name__.endswith("sparse.triton")
    assert not said(recwarn)


def test_chosen_chunks_warn_without_triton(nvidia, no_triton, recwarn):
    nvidia(8, 0, kib=163)
    assert sparse.choose(choose(), GPU, SHAPE, SCORING).__name__.endswith("sparse.torch")
    (warning,) = said(recwarn)
    assert "No module named 'triton'" in warning


def test_fp64_the_cpu_and_a_named_back_end_are_silent(nvidia, no_triton, recwarn):
    nvidia(9, 0, kib=227)
    assert choose(dtype=torch.float64) == choose(device=torch.device("cpu")) == choose("torch")
    assert not said(recwarn)


CALLS = {
    "attention": lambda x: attention(x, x, x, Layout.contiguous(13, 1), scale=0.37),
    "decode": lambda x: decode_attention(x[:, :1], x, x, torch.tensor([13], dtype=torch.int32)),
    "moba": lambda x: moba_attention(x, x, x, Layout.contiguous(13, 1), chunk_size=3, top_k=2),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_function_warns_once_on_another_device_type(monkeypatch, recwarn, call):
    rule, xpu = backends.candidates, torch.device("xpu:0")
    monkeypatch.setattr(backends, "candidates", lambda x, _, *a, **k: rule(x, xpu, *a, **k))
    for heads in (5, 7):
        CALLS[call](torch.ones(1, 13, heads, 8))
    assert said(recwarn) == ["using the slow 'torch' back end on xpu:0: no other runs on xpu"]
