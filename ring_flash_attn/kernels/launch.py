"""Host-side steps that the two GPU back ends share."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16  # Bytes: the widest load, and what TMA asks of addresses and strides.


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # Bytes that one program may use.


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda" or torch.version.hip:  # The interpreter, or no card of NVIDIA's.
        return Card((0, 0), 16, 64 * 1024)
    found: Any = torch.cuda.get_device_properties(device)
    capability = found.major, found.minor
    return Card(capability, found.multi_processor_count, found.shared_memory_per_block_optin)


def readable(x: Tensor) -> Tensor:
    """`x` with every head's vector contiguous and aligned. Slices of a fused QKV already are."""
    return readable_with_strides(x)[0]


def readable_with_strides(x: Tensor) -> tuple[Tensor, list[int]]:
    """Also the strides of batch, tokens and heads, which PyTorch leaves arbitrary for size 1."""
    step, (batch, tokens, heads, head_dim) = ALIGNMENT // x.element_size(), x.shape
    by_batch, by_token, by_head, inner = x.stride()
    outer = [
        by_batch if batch > 1 else step,
        by_token if tokens > 1 else step,
        by_head if heads > 1 else step,
    ]
    aligned = inner == 1 and x.data_ptr() % ALIGNMENT == 0 and math.gcd(*outer) % step == 0
    if (aligned and 0 not in outer) or not x.numel():
        return x, outer
    copy = x.new_empty((batch, tokens, heads, head_dim + -head_dim % step))[..., :head_dim].copy_(x)
    return copy, list(copy.stride()[:3])


@contextlib.contextmanager
def key_gradients(dk: Tensor, dv: Tensor, group: int, tiles: int) -> Iterator[list[Tensor]]:
    """Where the backward's programs write dK and dV.

    A program owns a tile of keys for one head of these tensors. With few K/V heads that would
    leave the GPU part idle, so a group's query heads are then dealt to several owners, whose
    results are summed here.
    """
    batch, tokens, kv_heads, _ = dk.shape
    wanted = 1.5 * card(dk.device).multiprocessors / (tiles * batch * kv_heads)
    owners = next((n for n in range(1, group) if group % n == 0 and n >= wanted), group)
    if owners == 1:
        yield [dk, dv]
        return
    shape = batch, tokens, kv_heads * owners
    parts = [x.new_empty((*shape, x.shape[3]), dtype=torch.float32) for x in (dk, dv)]
    yield parts
    for total, part in zip((dk, dv), parts, strict=True):
        total.copy_(part.unflatten(2, (kv_heads, owners)).sum(3))
