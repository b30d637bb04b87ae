"""Compiles a kernel for its Refs, and launches it past Triton's dispatcher, which is slow."""

from typing import Any

import triton

from ..launch import Launch, Memory, Number, on_tensors, reader
from ..tables import raw_stream

FUSED = {"enable_fp_fusion": True}  # Triton 3.10 changes the default, and 3.9 warns of that.
_compiled: dict[tuple[Any, ...], Any] = {}


def bind(kernel: Any, programs: int, *args: Any, **options: Any) -> Launch:
    """`options` are Triton's own, and the kernel's last parameters."""
    if triton.knobs.runtime.interpret:
        return on_tensors(kernel[(programs,)])(*args, **options)
    device = triton.runtime.driver.active.get_current_device()
    key = kernel.fn, device, _kinds(args), *options.values()
    if (compiled := _compiled.get(key)) is None:
        compiled = _compiled[key] = kernel.run(
            *_unremarkable(args), grid=None, warmup=True, **FUSED | options
        )
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    constants = (options[name] for name in kernel.arg_names[len(args) :])
    read: Any = reader((*args, *constants), "address")

    def launch(memory: Memory) -> None:
        run(programs, 1, 1, raw_stream(device), function, metadata, None, None, None, *read(memory))

    return launch


def _kinds(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that tells one compiled kernel from another. Pointers are aligned, or not assumed so."""
    return tuple([x >> 31 != 0 if type(x) is int else _kind(x) for x in args])


def _kind(x: Any) -> Any:
    if isinstance(x, tuple):
        return _kinds(x)
    if hasattr(x, "block_shape"):
        return x.base.dtype, *x.block_shape
    return (x.value,) if isinstance(x, triton.language.constexpr) else getattr(x, "dtype", type(x))


def _unremarkable(x: Any) -> Any:
    """Triton compiles anew for integers that are 1 or multiples of 16. It is shown neither."""
    if isinstance(x, tuple):
        return getattr(x, "_make", tuple)(map(_unremarkable, x))
    if isinstance(x, Number):
        return 3
    return (3 if x < 2**31 else 2**31 + 3) if type(x) is int else x
