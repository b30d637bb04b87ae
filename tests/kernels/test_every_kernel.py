"""Every GPU kernel compiles and binds. `make later-tritons` runs this on each later release."""

import dataclasses
import functools
import importlib
import itertools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import ring_flash_attn
from ring_flash_attn import Layout, decode_attention, moba_attention
from ring_flash_attn.kernels import backends
from ring_flash_attn.kernels.interface import Sum, Term
from ring_flash_attn.kernels.launch import Ref
from tests.support.sass import overwritten_operands

offline = pytest.importorskip("tests.support.offline", reason="needs Triton")
binding = offline.hopper_binding

BF16, FP16 = torch.bfloat16, torch.float16
_NO_BRACKETS = str.maketrans("", "", "()[]")  # The launcher takes a list as it does a tuple.


def kernels_in_the_source():
    root = Path(ring_flash_attn.__file__).parent
    return {
        (".".join(path.relative_to(root.parent).with_suffix("").parts), name)
        for path in root.rglob("*.py")
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
    }


def test_every_kernel_compiles(monkeypatch):
    hopper, portable = backends.load("hopper"), backends.load("triton")
    monkeypatch.setattr(portable, "refusal", lambda *_: None)
    q, k = (torch.zeros(1, 1024, heads, 64, dtype=BF16, requires_grad=True) for heads in (4, 1))
    every_feature = {"softcap": 30.0, "sinks": True, "slopes": True, "dropout_p": 0.1}

    with offline.compiling(90, multiprocessors=132) as kernels:
        offline.bind_step(hopper, 128, 128, BF16)
        offline.bind_step(hopper, 136, 32, FP16, step="only", **every_feature)
        offline.bind_step(portable, 264, 16, BF16, step="only")
        offline.bind_step(portable, 16, 16, BF16, **every_feature)
        offline.bind_step(portable, 16, 16, torch.float32, step="only")
        # Sums with no term, with two, and through an index.
        x, index = offline.ref(torch.float32, 1, 1, 9, 2, 16), offline.ref(torch.int32, 1, 9)
        portable.move((Sum(x), Sum(x, (Term(x), Term(x, index)), 0.5)))
        lengths = torch.tensor([1000], dtype=torch.int32)
        decode_attention(q[:, :1].detach(), k.detach(), k.detach(), lengths, backend="triton")
        layout = Layout.contiguous(1024, 1)
        moba_attention(q, k, k, layout, chunk_size=256, top_k=3, backend="triton").sum().backward()

    assert {(x.src.fn.__module__, x.name) for x in kernels} == kernels_in_the_source()
    assert not [name for kernel in kernels for name in offline.idle_barriers(kernel)]
    listings = [offline.disassemble(x) for x in kernels if "wgmma" in x.asm["ptx"]]
    assert not [fault for sass in listings for fault in overwritten_operands(sass)]
    assert max(x.metadata.shared for x in kernels) <= offline.SHARED_MEMORY[90] * 1024


@pytest.mark.parametrize(("size", "deterministic"), [(128, False), (128, True), (192, False)])
def test_the_usual_heads_keep_their_products_asynchronous(size, deterministic):
    _, _, *backward = offline.compile_step("hopper", size, 128, BF16, deterministic=deterministic)
    versions = importlib.import_module("ring_flash_attn.kernels.hopper.versions")
    two_passes = deterministic or (size == 192 and versions.registers_are_scarce())
    assert [offline.inspect(x).warnings for x in backward] == [[]] * (1 + two_passes)


def test_kept_tensor_maps_are_those_that_triton_would_make():
    calls, refs = [], itertools.count()

    def moved(x, gap):
        """Each of the five descriptors gets an offset of its own."""
        if not isinstance(x, binding.Descriptor):
            return x
        base = dataclasses.replace(x.base, offset=next(refs) % 5 * 64)
        return dataclasses.replace(x, base=base, strides=(x.strides[0] + gap, *x.strides[1:]))

    def recording(gap, kernel, programs, *args, **options):
        args = tuple(moved(x, gap) for x in args)
        reference = binding.compile_for(kernel, args, options | binding.LAUNCH_OPTIONS)
        calls.append((binding.bind(kernel, programs, *args, **options), programs, *reference))

    def placed(x, memory):
        if isinstance(x, binding.Descriptor):
            return dataclasses.replace(x, base=x.base.tensor(memory))
        return x.tensor(memory).data_ptr() if isinstance(x, Ref) else x

    module = importlib.import_module("ring_flash_attn.kernels.hopper.backward")
    memories = [{"": torch.empty(2**17)} for _ in range(2)]
    with offline.compiling(90):
        in_c, fill = offline.triton.runtime.driver.active.utils, mock.Mock()
        in_c.fill_tma_descriptor = in_c.fill_tma_descriptor_tiled = fill
        fill.side_effect = lambda *fields: repr(fields)
        for dtype, tokens, gap in (BF16, 256, 0), (BF16, 256, 64), (BF16, 200, 0), (FP16, 200, 0):
            with mock.patch.object(module, "bind", functools.partial(recording, gap)):
                offline.bind_step(backends.load("hopper"), 128, 128, dtype, tokens=tokens)
        for memory, (launch, programs, kernel, args) in itertools.product(memories, calls):
            launch(memory)
            start = programs, 1, 1, 0, kernel.function, kernel.packed_metadata, None, None, None
            kernel.run(*start, *(placed(x, memory) for x in args))
        found = [repr(x.args).translate(_NO_BRACKETS) for x in in_c.launch.call_args_list]
        assert found[::2] == found[1::2] and len(set(found)) == 8
        fill.reset_mock()
        calls[0][0](memories[0])
        assert not fill.called


def test_a_triton_that_expands_descriptors_otherwise_fails_before_any_launch(monkeypatch):
    monkeypatch.setattr(binding, "expand_descriptor", lambda x, _: [None, *x.shape])
    with pytest.raises(TypeError, match=r"Triton passes \[2, 3, 5, 8\] for a descriptor"):
        offline.compile_step("hopper", 128, 128, BF16)


@pytest.mark.parametrize(
    ("while_running", "after", "fault"),
    [
        ("FADD R12, R1, R2", "FADD R7, R1, R2", None),
        ("LDS.64 R7, [R1]", "NOP", "R8 changes before the wait"),
        ("NOP", "@P1 F2FP.BF16.F32.PACK_AB R11, R1, R2", "R11 comes from ['F2FP', 'LDSM']"),
    ],
)
def test_the_search_for_overwritten_operands_finds_them(while_running, after, fault):
    loop = ["HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0", while_running]
    loop += ["WARPGROUP.DEPBAR.LE gsb0, 0x0", after, "@P0 BRA `(.L_x_0)", "EXIT"]
    first, *rest = (f"  /*0*/ {x} ;" for x in ("LDSM.16.M88.4 R8, [R1]", *loop))
    found = overwritten_operands("\n".join([first, ".L_x_0:", *rest]))
    assert any(x.endswith(fault) for x in found) if fault else not found
