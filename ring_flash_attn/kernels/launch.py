"""A launch is bound once, to tensors that do not exist yet, and then run on each call's buffers."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor

from ..planning.fields import ALIGNMENT

Memory = dict[str, Any]  # A call's buffers, by name.
Launch = Callable[[Memory], object]
P = ParamSpec("P")


@dataclass(slots=True)
class Ref:
    """Stands for a view of a buffer. Strides and `offset` are in elements."""

    buffer: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def data_ptr(self) -> int:
        """Buffers are aligned, so this tells Triton all that it asks of an address."""
        return self.offset * self.dtype.itemsize

    def address(self, memory: Memory) -> int:
        return memory[self.buffer].data_ptr() + self.offset * self.dtype.itemsize

    def tensor(self, memory: Memory) -> Tensor:
        base = memory[self.buffer]
        base = base if base.dtype == self.dtype else base.view(self.dtype)
        if len(self.shape) == 1 and base.shape == self.shape:  # As a rule, a transfer's buffer.
            return base
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


@dataclass(slots=True)
class Number:
    """Stands for a 32-bit integer that differs from run to run, and is in the memory by name."""

    name: str

    def tensor(self, memory: Memory) -> int:
        return memory[self.name]

    address = tensor  # A kernel is given the value either way.


def reader(x: Any, method: str) -> Callable[[Memory], Any] | None:
    """What rebuilds `x`, a Ref or nested tuples, with each Ref read by `method`. None if none."""
    if not isinstance(x, tuple):
        return getattr(x, method, None)
    readers = [
        (n, read) for n, y in enumerate(x) if type(y) is not int and (read := reader(y, method))
    ]
    if not readers:
        return None
    rebuild = getattr(x, "_make", tuple)
    if rebuild is tuple and len(readers) == len(x):
        return lambda memory: tuple([read(memory) for _, read in readers])

    def read_all(memory: Memory) -> Any:
        items = list(x)
        for n, read in readers:
            items[n] = read(memory)
        return rebuild(items)

    return read_all


def on_tensors(function: Callable[P, object]) -> Callable[..., Launch]:
    """Turns a function of tensors into one that takes Refs, and binds it to them."""

    @functools.wraps(function)
    def bind(*args: Any, **options: Any) -> Launch:
        read: Any = reader(args, "tensor")
        return lambda memory: function(*read(memory), **options)

    return bind


def in_turn(*launches: Launch | None) -> Any:
    """One launch for all of them, or None if all are."""
    some = [launch for launch in launches if launch]
    if len(some) < 2:
        return some[0] if some else None
    return lambda memory: [run(memory) for run in some]


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(m, 1) for m in shape[n + 1 :]) for n in range(len(shape)))


def with_scratch(
    name: str, dtype: torch.dtype, shapes: Sequence[tuple[int, ...]], bind: Callable[..., Any]
) -> Launch:
    """`bind` gets a contiguous Ref of each shape, in a buffer that lives while its launch runs."""
    refs, size = [], 0
    for shape in shapes:
        refs.append(Ref(name, dtype, shape, contiguous_strides(shape), size))
        size += math.prod(shape) + -math.prod(shape) % ALIGNMENT
    launch = bind(*refs)

    def run(memory: Memory) -> None:
        launch(memory | {name: memory["q"].new_empty(size, dtype=dtype)})

    return launch and run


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


def outer_strides(x: Tensor | Ref) -> list[int]:
    """All but the last. PyTorch leaves those of dimensions of size 1 arbitrary."""
    step = ALIGNMENT // x.dtype.itemsize
    return [stride if n > 1 else step for n, stride in zip(x.shape[:-1], x.stride(), strict=False)]


def readable(x: Tensor) -> Tensor:
    """`x` with every head's vector contiguous and aligned. Slices of a fused QKV already are."""
    step, outer = ALIGNMENT // x.itemsize, outer_strides(x)
    aligned = x.stride(-1) == 1 and x.data_ptr() % ALIGNMENT == 0 and math.gcd(*outer) % step == 0
    if (aligned and 0 not in outer) or not x.numel():
        return x
    *lead, head_dim = x.shape
    return x.new_empty((*lead, head_dim + -head_dim % step))[..., :head_dim].copy_(x)
