"""Compiles a kernel for its Refs, and launches it past Triton's dispatcher, which is slow."""

from typing import Any

import triton

from ..launch import Launch, Memory, on_tensors, reader
from ..tables import raw_stream


def bind(kernel: Any, programs: int, *args: Any, **options: Any) -> Launch:
    """`options` are Triton's own, and the kernel's last parameters."""
    if triton.knobs.runtime.interpret:
        return on_tensors(kernel[(programs,)])(*args, **options)
    device = triton.runtime.driver.active.get_current_device()
    compiled = kernel.run(*_unremarkable(args), grid=None, warmup=True, **options)
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    constants = (options[name] for name in kernel.arg_names[len(args) :])
    read: Any = reader((*args, *constants), "address")

    def launch(memory: Memory) -> None:
        run(programs, 1, 1, raw_stream(device), function, metadata, None, None, None, *read(memory))

    return launch


def _unremarkable(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Triton compiles anew for integers that are 1 or multiples of 16. It is shown neither."""
    shown = [
        (3 if x < 2**31 else 2**31 + 3)
        if type(x) is int
        else _unremarkable(x)
        if isinstance(x, tuple)
        else x
        for x in args
    ]
    return getattr(args, "_make", tuple)(shown)
