"""The rule that picks a back end."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from .interface import Backend, Scoring
from .launch import card

# Fastest first.
_MODULES = {"hopper": "hopper", "vendor": "vendor", "triton": "triton", "torch": "torch"}
NAMES = ("auto", *_MODULES)


def choose(
    name: str,
    q: Tensor,
    v: Tensor,
    scoring: Scoring,
    deterministic: bool,
    among: tuple[str, ...] = NAMES[1:],
) -> Backend:
    """The named back end or an error. For "auto", the fastest one that can do the call."""
    if name == "auto" and not q.is_cuda:
        name = "torch"
    guard = False
    for candidate in among if name == "auto" else [name]:
        backend = _load(candidate)
        if isinstance(backend, Exception):
            refusal: str | None = f"does not load here ({backend})"
            # Other cards lose nothing by doing without `hopper`.
            if name == "auto" and (candidate != "hopper" or card(q.device).capability == (9, 0)):
                _warn_once(f"the {candidate!r} back end {refusal}; using a slower one")
        elif (refusal := backend.refusal(q, v, scoring, deterministic)) is None:
            if name != "auto" or candidate != "hopper":
                return _guarded(candidate) if guard else backend
            guard = True  # Look on, for a spare.
    raise ValueError(f"backend is {name!r}, which {refusal}; pass backend='auto'")


def name_of(backend: Backend) -> str:
    module = cast(ModuleType, backend).__name__.rpartition(".")[2]
    return next(name for name in _MODULES if _MODULES[name] == module)


class _Guarded:
    """`hopper` until one of its kernels fails to compile, and `spare` from then on.

    A new Triton may import and yet reject the kernels. A kernel that does not compile has written
    nothing, and all back ends keep their sums alike, so `spare` can take over in mid-call.
    """

    def __init__(self, hopper: Backend, spare: Backend) -> None:
        self._backend, self._spare = hopper, spare

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def forward(self, *args: Any, **options: Any) -> Any:
        return self._run("forward", args, options)

    def backward(self, *args: Any, **options: Any) -> Any:
        return self._run("backward", args, options)

    def _run(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        try:
            return getattr(self._backend, name)(*args, **options)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            # A capture fails for reasons of its own, and follows a call that did the compiling.
            captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            if captured or self._backend is self._spare:
                raise
            # If this fails too, the fault is the call's, and `hopper` stays.
            result = getattr(self._spare, name)(*args, **options)
            self._backend = self._spare
            cause = " ".join([type(error).__name__, *str(error).strip().splitlines()[-1:]])
            _warn_once(f"the 'hopper' back end does not compile here ({cause}); using a slower one")
            return result


@functools.cache
def _guarded(spare: str) -> Backend:
    return _Guarded(cast(Backend, _load("hopper")), cast(Backend, _load(spare)))  # type: ignore[return-value]


@functools.cache
def _load(name: str) -> Backend | Exception:
    try:
        return cast(Backend, importlib.import_module(f".{_MODULES[name]}", __package__))
    except Exception as error:  # No Triton, or one whose Gluon has moved on.
        return error


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
