"""The rule that picks a back end."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import cast

from torch import Tensor

from .interface import Backend, Scoring

# Fastest first.
_MODULES = {"hopper": "hopper", "triton": "portable", "torch": "plain"}
NAMES = ("auto", *_MODULES)


def choose(name: str, q: Tensor, v: Tensor, scoring: Scoring, deterministic: bool) -> Backend:
    """The named back end or an error. For "auto", the fastest one that can do the call."""
    if name == "auto" and not q.is_cuda:
        name = "torch"
    for candidate in _MODULES if name == "auto" else [name]:
        backend = _load(candidate)
        if isinstance(backend, Exception):
            refusal: str | None = f"does not load here ({backend})"
            if name == "auto":
                _warn_once(f"the {candidate!r} back end {refusal}; using a slower one")
        elif (refusal := backend.refusal(q, v, scoring, deterministic)) is None:
            return backend
    raise ValueError(f"backend is {name!r}, which {refusal}; pass backend='auto'")


def name_of(backend: Backend) -> str:
    module = cast(ModuleType, backend).__name__.rpartition(".")[2]
    return next(name for name in _MODULES if _MODULES[name] == module)


@functools.cache
def _load(name: str) -> Backend | Exception:
    try:
        return cast(Backend, importlib.import_module(f".{_MODULES[name]}", __package__))
    except (ImportError, AttributeError) as error:  # No Triton, or one whose Gluon has moved on.
        return error


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
