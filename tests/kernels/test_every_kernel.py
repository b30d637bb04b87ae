"""Every GPU kernel compiles and binds. `make later-tritons` runs this on each later release."""

import dataclasses
import importlib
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

BF16 = torch.bfloat16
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
        offline.bind_step(hopper, 136, 32, torch.float16, step="only", **every_feature)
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


def test_kept_tensor_maps_are_those_that_triton_would_make():
    module = importlib.import_module("ring_flash_attn.kernels.hopper.backward")
    calls, bind = [], module.bind

    def recording(kernel, programs, *args, **options):
        calls.append((bind(kernel, programs, *args, **options), programs, *args, *options.values()))

    def placed(x, memory):
        if hasattr(x, "block_shape"):
            return dataclasses.replace(x, base=x.base.tensor(memory))
        return x.tensor(memory).data_ptr() if isinstance(x, Ref) else x

    memories = [{"": torch.empty(2**17)} for _ in range(2)]
    with offline.compiling(90) as kernels, mock.patch.object(module, "bind", recording):
        in_c = offline.triton.runtime.driver.active.utils
        in_c.fill_tma_descriptor = in_c.fill_tma_descriptor_tiled = lambda *fields: repr(fields)
        for tokens in (256, 200):
            offline.bind_step(backends.load("hopper"), 128, 128, BF16, tokens=tokens)
        (kernel,) = (x for x in kernels if x.name == "_backward_kernel")
        for memory in memories * 2:
            for launch, programs, *args in calls:
                launch(memory)
                start = programs, 1, 1, 0, kernel.function, kernel.packed_metadata, None, None, None
                kernel.run(*start, *(placed(x, memory) for x in args))
    found = [repr(x.args).translate(_NO_BRACKETS) for x in in_c.launch.call_args_list]
    assert found[::2] == found[1::2] and len(set(found)) == 4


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
