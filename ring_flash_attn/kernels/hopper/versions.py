"""Gluon is experimental and its names move. Every difference between releases is here."""

import functools
import inspect
from typing import Any

from torch.torch_version import TorchVersion
from triton.backends.nvidia.compiler import get_ptxas
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

if hasattr(tma, "async_atomic_add"):
    tma_add = tma.async_atomic_add
else:
    from triton._C.libtriton import ir
    from triton.experimental.gluon.language._core import builtin

    @builtin
    def tma_add(desc: Any, corner: Any, tile: Any, _semantic: Any = None) -> None:
        """Triton 3.6 has the operation, but no name for it."""
        corner = _semantic._convert_to_ir_values(corner, require_i64=False)
        add = ir.DESCRIPTOR_REDUCE_KIND.ADD
        _semantic.builder.create_async_tma_reduce(add, desc.handle, corner, tile.handle)


_UNUSED = (None,) * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)  # One, since 3.8.


@functools.cache
def registers_are_scarce() -> bool:
    """Triton copies wgmma's register operands since 3.8, and 3.9's ptxas keeps the copies.

    That is CUDA 13.4. The bound is 13.3, which changed how ptxas treats those operands.
    """
    return TorchVersion(get_ptxas(90).version) >= "13.3"


def expand_descriptor(descriptor: Any, metadata: Any) -> list[Any]:
    return make_tensordesc_arg(descriptor, metadata, *_UNUSED)
