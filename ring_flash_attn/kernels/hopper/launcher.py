"""Launches past Triton's dispatcher, which takes longer than a short kernel runs."""

from typing import Any

from torch import Tensor

from ..launch import ALIGNMENT
from ..upload import raw_stream
from .tiles import LAUNCH_OPTIONS, Descriptor


class Launcher:
    """Remembers which compiled kernel Triton chose for each kind of arguments.

    The kernel must list all its integers, which fit 32 bits, in `do_not_specialize`.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, programs: int, *args: Any, **constants: Any) -> None:
        """`args` begin with a descriptor. `constants` are the kernel's last parameters."""
        kinds = [_kind(x) if type(x) is not int else int for x in args]
        device = args[0].base.get_device()
        key = device, *kinds, *constants.values()
        if (compiled := self._compiled.get(key)) is None:
            self._compiled[key] = self._kernel[(programs,)](*args, **constants, **LAUNCH_OPTIONS)
        else:
            compiled[programs, 1, 1](*args, *constants.values(), stream=raw_stream(device))


def _kind(x: Any) -> Any:
    if type(x) is Descriptor:
        return x.base.dtype, *x.block_shape
    if isinstance(x, Tensor):
        return x.dtype, x.data_ptr() % ALIGNMENT == 0
    return type(x)
