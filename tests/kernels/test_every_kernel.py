"""Every GPU kernel compiles. `make later-tritons` runs this file on each later release."""

import re
from pathlib import Path

import pytest
import torch

import ring_flash_attn
from ring_flash_attn import Layout, decode_attention, moba_attention
from ring_flash_attn.kernels import backends
from ring_flash_attn.kernels.interface import Sum, Term

offline = pytest.importorskip("tests.support.offline", reason="needs Triton")

BF16 = torch.bfloat16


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
    assert max(x.metadata.shared for x in kernels) <= offline.SHARED_MEMORY[90] * 1024
