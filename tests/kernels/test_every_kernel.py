"""Every GPU kernel compiles. `make newest-triton` runs this file on a second Triton."""

import re
from pathlib import Path

import pytest
import torch

import ring_flash_attn
from ring_flash_attn import Layout, decode_attention, moba_attention
from ring_flash_attn.kernels import backends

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
    hopper, portable = backends._load("hopper"), backends._load("triton")
    monkeypatch.setattr(portable, "refusal", lambda *_: None)
    q, k = (torch.zeros(1, 1024, heads, 64, dtype=BF16, requires_grad=True) for heads in (4, 1))
    every_feature = {"softcap": 30.0, "sinks": torch.ones(2), "slopes": torch.ones(1, 1, 2)}
    every_feature |= {"dropout_p": 0.1, "seed": torch.tensor([1])}

    with offline.compiling(90, multiprocessors=132) as kernels:
        offline.launch_step(hopper, 128, 128, BF16)
        offline.launch_step(portable, 16, 16, BF16, **every_feature)
        offline.launch_step(portable, 16, 16, torch.float32, step="only")
        lengths = torch.tensor([1000], dtype=torch.int32)
        decode_attention(q[:, :1].detach(), k.detach(), k.detach(), lengths, backend="triton")
        layout = Layout.contiguous(1024, 1)
        moba_attention(q, k, k, layout, chunk_size=256, top_k=3, backend="triton").sum().backward()

    assert {(x.src.fn.__module__, x.name) for x in kernels} == kernels_in_the_source()
    assert max(x.metadata.shared for x in kernels) <= offline.SHARED_MEMORY[90] * 1024
