"""Binds the kernels that read through TMA descriptors.

Triton would turn each descriptor into the driver's tensor map on every launch, which takes longer
than the launch. Here maps are kept by address, since PyTorch's allocator repeats those.
"""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..launch import Launch, Memory, Ref, outer_strides
from ..triton.binding import compile_for, launch_of
from .tiles import LAUNCH_OPTIONS
from .versions import expand_descriptor


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`describe` meets Triton's conditions already, and checking them is slow."""


def describe(x: Ref, rows: int, width: int) -> Descriptor:
    """For the pieces of tiles of one head, addressed as (batch row, head, token, column)."""
    by_batch, by_token, by_head = outer_strides(x)
    batch, tokens, heads, head_dim = x.shape
    shape, strides = (batch, heads, tokens, head_dim), (by_batch, by_head, by_token, 1)
    columns = min(width & -width, 256)
    return Descriptor(x, shape, strides, [1, 1, rows, columns], _layout(columns, x.dtype.itemsize))


@functools.cache
def _layout(columns: int, itemsize: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, columns * itemsize), 8 * itemsize, rank=4)


def bind(kernel: Any, programs: int, *args: Any, **options: Any) -> Launch:
    """`options` are the kernel's last parameters."""
    compiled, args = compile_for(kernel, args, options | LAUNCH_OPTIONS)
    expanded: list[Any] = []
    count = itertools.count()
    for x in args:
        if isinstance(x, Descriptor):
            expand = functools.partial(_expand, compiled, next(count), x.shape, x.strides)
            expanded += _TensorMap(x.base, expand), *x.shape, *x.strides
        else:
            expanded.append(x)
    return launch_of(compiled, _taking_maps(compiled), programs, tuple(expanded))


@functools.cache
def _taking_maps(compiled: Any) -> Any:
    """Triton's launcher, less the wrapper that expands descriptors."""
    launcher = copy.copy(compiled.run)
    # A later Triton must fail here, where "auto" can step down, and not at a launch.
    shape, strides = (2, 3, 5, 8), (120, 40, 8, 1)
    if (rest := _expand(compiled, 0, shape, strides, 1024)[1:]) != [*shape, *strides]:
        raise TypeError(f"Triton passes {rest} for a descriptor of {shape} with strides {strides}")
    launcher.launch = inspect.getclosurevars(launcher.launch).nonlocals["launcher"]
    return launcher


@dataclass(slots=True)
class _TensorMap:
    base: Ref
    expand: Callable[[int], list[Any]]

    def address(self, memory: Memory) -> Any:
        return self.expand(self.base.address(memory))[0]


class _Address(int):
    data_ptr = int.__int__  # All that Triton asks of a descriptor's tensor.


@functools.lru_cache(4096)
def _expand(compiled: Any, number: int, shape: Any, strides: Any, address: int) -> list[Any]:
    """Its tensor map, shape and strides. A map depends only on these, so it is never stale."""
    placed = Descriptor(_Address(address), shape, strides, None, None)
    return expand_descriptor(placed, compiled.metadata.tensordesc_meta[number])
