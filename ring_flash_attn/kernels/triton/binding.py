"""Compiles a kernel for its Refs, and launches it past Triton's dispatcher, which is slow."""

from typing import Any

import triton

from ..launch import Launch, Memory, Number, on_tensors, reader
from ..tables import raw_stream

Arguments = tuple[Any, ...]
FUSED = {"enable_fp_fusion": True}  # Triton 3.10 changes the default, and 3.9 warns of that.
_compiled: dict[tuple[Any, ...], Any] = {}


def bind(kernel: Any, programs: int, *args: Any, **options: Any) -> Launch:
    """`options` are Triton's own, and the kernel's last parameters."""
    if triton.knobs.runtime.interpret:
        return on_tensors(kernel[(programs,)])(*args, **options)
    compiled, args = compile_for(kernel, args, options)
    return launch_of(compiled, compiled.run, programs, args)


def compile_for(kernel: Any, args: Arguments, options: dict[str, Any]) -> tuple[Any, Arguments]:
    """The compiled kernel, and its arguments with those among the options."""
    key = kernel.fn, _device(), _kinds(args), *options.values()
    if (compiled := _compiled.get(key)) is None:
        compiled = _compiled[key] = kernel.run(
            *_unremarkable(args), grid=None, warmup=True, **FUSED | options
        )
    return compiled, (*args, *(options[name] for name in kernel.arg_names[len(args) :]))


def launch_of(compiled: Any, run: Any, programs: int, args: Arguments) -> Launch:
    """`run` is `compiled.run` or made from it. Reading that is what loads the kernel."""
    device, function, metadata = _device(), compiled.function, compiled.packed_metadata
    read: Any = reader(args, "address")

    def launch(memory: Memory) -> None:
        run(programs, 1, 1, raw_stream(device), function, metadata, None, None, None, *read(memory))

    return launch


def _device() -> int:
    return triton.runtime.driver.active.get_current_device()


def _kinds(args: Arguments) -> tuple[Any, ...]:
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
