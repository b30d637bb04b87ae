"""Tile sizes, and loading and storing tiles."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import Ref, card, outer_strides, readable


class Config(NamedTuple):
    rows: int  # Owned by a program.
    columns: int  # Visited in one step of its loop.
    warps: int
    stages: int


LEAST_SHARED_MEMORY = 99 * 1024  # That of sm_86, sm_89 and sm_120.
# By kernel and padded head size.
_HALF = {
    "forward": {
        64: Config(128, 64, 4, 3), 128: Config(128, 64, 8, 2), 256: Config(64, 32, 4, 2),
        512: Config(32, 16, 8, 2),
    },
    "dq": {64: Config(128, 64, 8, 3), 128: Config(64, 64, 4, 2), 256: Config(32, 32, 4, 2)},
    "dkdv": {64: Config(128, 32, 4, 3), 128: Config(64, 32, 4, 2), 256: Config(32, 32, 8, 2)},
    "weights": {512: Config(128, 64, 8, 3)},
    "product": {512: Config(128, 128, 8, 2)},
}  # fmt: skip
# For cards with 160 KiB or more: sm_80, sm_90 and sm_100.
_HALF_ROOMY = {
    "forward": {128: Config(128, 64, 8, 3), 256: Config(128, 32, 8, 2), 512: Config(32, 32, 8, 2)},
    "dq": {128: Config(128, 64, 8, 2), 256: Config(64, 32, 4, 2)},
    "dkdv": {128: Config(128, 32, 8, 3), 256: Config(64, 32, 8, 2)},
}
_HALF_SM_90 = {
    "forward": {256: Config(128, 64, 8, 2), 512: Config(64, 64, 8, 1)},
    "dq": {128: Config(128, 64, 8, 3), 256: Config(128, 32, 8, 2)},
    "dk": {256: Config(128, 32, 8, 2)},
    "dv": {256: Config(128, 64, 8, 2)},
    "weights": {512: Config(128, 128, 8, 4)},
    "product": {512: Config(128, 256, 8, 4)},
}
# From 64 rows on, fp32 tiles spill before sm_90, and outgrow the tensor memory of sm_100.
_SINGLE = {64: Config(16, 64, 4, 1), 128: Config(16, 64, 4, 1), 256: Config(16, 32, 4, 1)}
# One stage: operands are split in registers, so a second program hides loads better than a buffer.
_SINGLE_SM_90 = {
    "forward": {64: Config(64, 64, 4, 1), 128: Config(128, 64, 8, 1), 256: Config(64, 32, 4, 1)},
    "dq": {64: Config(64, 64, 4, 1), 128: Config(128, 32, 8, 1)},
    "dkdv": {64: Config(64, 64, 4, 1), 128: Config(128, 32, 8, 1)},
    "dv": {256: Config(64, 32, 4, 1)},
}
# Three bf16 numbers hold all 24 bits of an fp32 one, and six products of those parts all that
# matter. The interpreter lacks that.
_EXACT = tl.constexpr("ieee" if triton.knobs.runtime.interpret else "bf16x6")


def padded(head_dim: int) -> int:
    return max(16, 1 << (head_dim - 1).bit_length())


def key_kernels(q: Ref, v: Ref, device: torch.device) -> tuple[str, ...]:
    """At the widest, dK and dV crowd each other out of the registers, and get a kernel each."""
    if max(q.shape[3], v.shape[3]) > 128:
        if q.dtype.itemsize == 4 or card(device).capability == (9, 0):
            return "dk", "dv"
    return ("dkdv",)


def configure(
    kernel: str, q: Tensor | Ref, v: Tensor | Ref, device: torch.device
) -> tuple[Config, dict[str, Any]]:
    """A kernel's tile sizes, and the keyword arguments of its launch."""
    head_dim, v_head_dim, single = q.shape[3], v.shape[3], q.dtype.itemsize == 4
    gpu, width, config = card(device), max(64, padded(head_dim), padded(v_head_dim)), None
    if gpu.capability == (9, 0):
        config = (_SINGLE_SM_90 if single else _HALF_SM_90).get(kernel, {}).get(width)
    if not config and not single and gpu.shared_memory >= 160 * 1024:
        config = _HALF_ROOMY.get(kernel, {}).get(width)
    config = config or (_SINGLE if single else _HALF[kernel])[width]
    return config, {
        "ROWS": config.rows,
        "COLUMNS": config.columns,
        "HEAD_DIM": head_dim,
        "V_HEAD_DIM": v_head_dim,
        "num_warps": config.warps,
        "num_stages": config.stages,
        # Fusing `product * scale - lse` would skip a rounding that the lse went through, which
        # shows in fp32 gradients once scores reach the thousands.
        "enable_fp_fusion": not single,
    }


class View(NamedTuple):
    """An input. Strides are in bytes, always a multiple of 16, so one compile serves them all."""

    pointer: Any
    batch: Any
    token: Any
    head: Any


def view(x: Tensor | Ref) -> View:
    x = readable(x) if isinstance(x, Tensor) else x
    return View(x, *(stride * x.dtype.itemsize for stride in outer_strides(x)))


@triton.jit
def vectors_of(x, batch, head, tokens):
    start = x.pointer.to(tl.pointer_type(tl.int8))
    start += batch.to(tl.int64) * x.batch + tl.cast(head, tl.int64) * x.head
    return tl.multiple_of((start + tokens.to(tl.int64) * x.token).to(x.pointer.dtype), 16)


@triton.jit
def load_tile(x, batch, head, tokens, count, HEAD_DIM: tl.constexpr):
    """[tokens, HEAD_DIM rounded up], with zeros past `count` tokens and past HEAD_DIM."""
    columns = _columns(HEAD_DIM)[None, :]
    vectors = vectors_of(x, batch, head, tokens)
    return tl.load(
        vectors[:, None] + columns, (tokens < count)[:, None] & (columns < HEAD_DIM), 0.0
    )


@triton.jit
def result_tile(pointer, batch, head, tokens, count, heads, HEAD_DIM: tl.constexpr):
    """The addresses and mask of a tile in a contiguous [batch, count, heads, HEAD_DIM] tensor."""
    columns = _columns(HEAD_DIM)[None, :]
    vectors = (batch.to(tl.int64) * count + tokens[:, None]) * heads + head
    return pointer + vectors * HEAD_DIM + columns, (tokens < count)[:, None] & (columns < HEAD_DIM)


@triton.jit
def zeros(ROWS: tl.constexpr, HEAD_DIM: tl.constexpr):
    return tl.zeros([ROWS, _width(HEAD_DIM)], tl.float32)


@triton.jit
def dot(a, b, total=None):
    precision: tl.constexpr = _EXACT if b.dtype == tl.float32 else "ieee"
    return tl.dot(a.to(b.dtype), b, total, input_precision=precision)


@triton.jit
def _columns(HEAD_DIM: tl.constexpr):
    return tl.arange(0, _width(HEAD_DIM))


_width = triton.constexpr_function(padded)
