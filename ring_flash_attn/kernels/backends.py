"""The back ends, fastest first, and the rule that picks one."""

import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import torch

from ..planning.spec import Shape
from .interface import Backend, Scoring
from .launch import card
from .tables import capturing

T = TypeVar("T")


class _Entry(NamedTuple):
    """A back end's module has its name."""

    tried_on: Callable[[torch.device], bool]  # Where "auto" tries it, and warns if it is broken.
    may_step_down: bool = False  # A new Triton may import its kernels, and yet reject them.


_TABLE = {
    "hopper": _Entry(lambda device: card(device).capability == (9, 0), may_step_down=True),
    "vendor": _Entry(lambda device: device.type == "cuda"),
    "triton": _Entry(lambda device: device.type == "cuda"),
    "torch": _Entry(lambda device: True),
}
NAMES = ("auto", *_TABLE)
_retired: set[str] = set()


def candidates(
    name: str,
    device: torch.device,
    shape: Shape,
    scoring: Scoring,
    among: Sequence[str] = NAMES[1:],
) -> list[str]:
    """The named back end, or an error. For "auto", the fastest that can, and any spare."""
    found: list[str] = []
    refusals: dict[str, str] = {}
    for candidate in [x for x in among if _TABLE[x].tried_on(device)] if name == "auto" else [name]:
        if isinstance(backend := _load(candidate), Exception):
            refusals[candidate] = f"does not load here ({backend})"
        elif refusal := backend.refusal(device, shape, scoring):
            refusals[candidate] = refusal
        elif name != "auto":
            return [name]
        elif candidate not in _retired:
            found.append(candidate)
            if not _TABLE[candidate].may_step_down:
                _warn_if_slow(found[0], device, shape, refusals)
                return found
    raise ValueError(f"backend is {name!r}, which {refusals[name]}; pass backend='auto'")


def _warn_if_slow(name: str, device: torch.device, shape: Shape, refusals: dict[str, str]) -> None:
    if name != "torch":
        for broken in (x for x in refusals if isinstance(_load(x), Exception)):
            _warn_once(f"the {broken!r} back end {refusals[broken]}; using a slower one")
    elif device.type != "cpu" and shape.dtype != torch.float64:
        reasons = "; ".join(f"{x!r} {refusal}" for x, refusal in refusals.items())
        reasons = reasons or f"no other runs on {device.type}"
        _warn_once(f"using the slow 'torch' back end on {device}: {reasons}")


def bind_first(names: Sequence[str], device: torch.device, bind: Callable[[str], T]) -> T:
    """`bind` of the first back end whose kernels compile. All keep their sums alike."""
    name, *spares = names
    try:
        return bind(name)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        # A capture fails for reasons of its own, and follows a call that did the compiling.
        if not spares or capturing(device):
            raise
        bound = bind_first(spares, device, bind)  # If this fails too, the fault is the call's.
        _retired.add(name)
        cause = " ".join([type(error).__name__, *str(error).strip().splitlines()[-1:]])
        _warn_once(f"the {name!r} back end does not compile here ({cause}); using a slower one")
        return bound


def load(name: str) -> Backend:
    """One of the `candidates`."""
    return cast(Backend, _load(name))


@functools.cache
def _load(name: str) -> Backend | Exception:
    try:
        return cast(Backend, importlib.import_module(f".{name}", __package__))
    except Exception as error:  # No Triton, or one whose Gluon has moved on.
        return error


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
