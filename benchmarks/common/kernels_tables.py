"""The shapes that `kernels.py` times, and the speed that each table should reach."""

import random
from itertools import product
from typing import NamedTuple

import torch

from .workloads import HEADS, KV_HEADS, SIZE, forward_flop

NAIVE, EFFICIENT, SDPA = "naive", "memory-efficient", "SDPA"
FLASH_2, FLASH_3, CUDNN = "FlashAttention-2", "FlashAttention-3", "cuDNN"
OURS, TRITON, VENDOR = "ours", "triton", "vendor"
EVERYONE = OURS, TRITON, VENDOR, FLASH_3, CUDNN, FLASH_2, EFFICIENT, NAIVE


class Row(NamedTuple):
    lengths: tuple[int, ...]  # Of the documents in a batch row.
    dtype: torch.dtype
    batch: int = 1
    heads: int = HEADS
    kv_heads: int = KV_HEADS
    size: int = SIZE
    causal: bool = False
    backward: bool = False  # Alone, unless `with_forward`.
    with_forward: bool = False
    v_size: int = 0  # If it is not `size`.

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def flop(self) -> float:
        full = 4 * self.size * self.heads * sum(n * n for n in self.lengths)
        forward = forward_flop(self.lengths, self.heads, self.size) if self.causal else full
        passes = 2.5 + self.with_forward if self.backward else 1
        return self.batch * forward * passes * (1 + (self.v_size or self.size) / self.size) / 2

    @property
    def name(self) -> str:
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        size = f"{self.size}/{self.v_size}" if self.v_size else self.size
        return f"({self.batch}, {self.tokens}, {heads}, {size})" + " causal" * self.causal


class Table(NamedTuple):
    title: str
    rows: list[Row]
    rival: str
    target: float | None  # The geometric mean of the rival's time over ours.
    beats: str | None = None  # Who must be slower in every row.
    enough_ms: float = 0.0  # Times under this meet the target too.
    contestants: tuple[str, ...] = EVERYONE


def _long(dtype: torch.dtype, backward: bool = False) -> list[Row]:
    cases = product((8192, 32768), (True, False))
    return [Row((tokens,), dtype, causal=causal, backward=backward) for tokens, causal in cases]


def _models(dtype: torch.dtype) -> list[Row]:
    """Those of vision transformers and diffusion models, and every head size."""
    shapes = [(32, 197, 80), (32, 197, 88), (1, 4096, 40), (2, 4096, 64), (1, 16384, 40)]
    shapes += [(16, 1024, size) for size in (16, 32, 64, 128, 256)]
    return [Row((n,), dtype, batch, 16, 16, size, backward=True) for batch, n, size in shapes]


def _wide(size: int, v_size: int, rival: str, target: float) -> Table:
    row = Row((16384,), BF16, 1, 16, 16, size, True, True, with_forward=True, v_size=v_size)
    title = f"Forward plus backward, bf16, heads of {size}"
    return Table(title, [row], rival, target, contestants=(OURS, rival))


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
_DOCUMENTS = tuple(random.Random(0).choices(range(50, 1001), k=64))
_SHORT = [Row((1024,), FP16, 32, n, n, size) for size in (32, 64, 128) for n in (4, 8, 16, 32)]
_FASTEST = OURS, FLASH_3, CUDNN

TABLES = {
    "forward": Table("Forward, bf16", _long(BF16), FLASH_3, 1.03),
    "forward-fp16": Table("Forward, fp16", _long(FP16), CUDNN, None, contestants=_FASTEST),
    "backward": Table("Backward, bf16", _long(BF16, True), CUDNN, 1.15),
    "backward-fp16": Table("Backward, fp16", _long(FP16, True), CUDNN, 1.15, contestants=_FASTEST),
    "documents": Table(
        "Forward, bf16, 64 documents of 50 to 1,000 tokens",
        [Row(_DOCUMENTS, BF16, causal=True)],
        FLASH_3,
        1.05,
    ),
    "192": _wide(192, 128, CUDNN, 1.05),
    "256": _wide(256, 0, CUDNN, 1.25),
    "512": _wide(512, 0, EFFICIENT, 6.0),
    "short": Table("Forward, fp16, 1,024 tokens", _SHORT, CUDNN, 1.0),
    "models": Table("Backward, fp16, models' shapes", _models(FP16), CUDNN, 1.0, beats=FLASH_2),
    "models-fp32": Table("Backward, fp32, models' shapes", _models(FP32), EFFICIENT, 1.0),
    # The GPU is done with these long before the host has launched the next.
    "host": Table(
        "Host time of a forward, bf16",
        [Row((128,), BF16, causal=True)],
        SDPA,
        0.5,
        enough_ms=0.06,
        contestants=(OURS, TRITON, VENDOR, SDPA, FLASH_3),
    ),
}
