"""A call's arguments, in the flat form that a registered op takes.

A rank that raised here would strand the others. So a bad argument is replaced by a harmless one,
and its complaint rides along in `Call.error` until all ranks can raise together.
"""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..comm.transport import group_name
from ..kernels.backends import NAMES as BACKENDS
from ..planning.layout import Layout
from ..planning.limits import MAX_TOKENS, WINDOW_REMEDY, is_integer, is_window
from ..planning.mask import MASK_REMEDY, Mask
from ..planning.spec import STRATEGIES

_REAL, _FLAGS = (int, float, np.number), (int, np.bool_)
_LARGEST = torch.finfo(torch.float32).max


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    seed_tensor: Tensor | None
    boundaries: Tensor | Layout | None  # A layout or mask enters the op as its `_code`.
    key_boundaries: Tensor | Layout | None
    mask: Tensor | Mask | None
    numbers: Sequence[int]
    window: Sequence[int]
    sharding: str  # "layout", or the prefix of a drop-in function. See `shards.read`.
    causal: bool
    scale: float | None
    softcap: float
    dropout_p: float
    deterministic: bool
    strategy: str
    backend: str
    group: str
    seed: int | None
    check: bool
    needs_grad: Sequence[bool]  # Of q, k, v and sinks.
    error: str


OPTIONS = slice(Call._fields.index("sharding"), Call._fields.index("group"))


class Sharding(NamedTuple):
    """The fields of a `Call` that say which tokens it holds. The tensors are on the CPU."""

    name: str
    boundaries: Tensor | Layout | None = None
    key_boundaries: Tensor | Layout | None = None
    numbers: Sequence[int] = ()


class Arguments:
    """Converts arguments to their types, and keeps the first complaint."""

    def __init__(self, aliases: dict[str, str] | None = None) -> None:
        self.error, self._aliases = "", aliases or {}

    def complain(self, name: str, value: Any, remedy: str) -> None:
        if isinstance(value, Tensor):
            shown = f"a {value.dtype} tensor of shape {tuple(value.shape)}"
        elif value is None or isinstance(value, str | numbers.Number | slice):
            shown = repr(value)
        elif isinstance(value, tuple | list) and len(value) < 5:
            shown = repr(value)[:80]
        else:
            shown = f"a {type(value).__name__}"
        self.error = self.error or f"{self._aliases.get(name, name)} is {shown}; {remedy}"

    def tensor(self, name: str, value: Any) -> Tensor:
        if (fault := unusable(value)) is None:
            return value
        self.error = self.error or f"{name} {fault}"
        return torch.empty(0, 0, 0, device="cpu")

    def optional(self, name: str, value: Any) -> Tensor | None:
        return None if value is None else self.tensor(name, value)

    def layout(self, value: Any, name: str = "layout") -> Layout | None:
        if isinstance(value, Layout):
            return value
        self.complain(name, value, "pass a Layout, such as Layout.zigzag(tokens, ranks)")
        return None

    def mask(self, value: Any) -> Mask | None:
        if value is None or isinstance(value, Mask):
            return value
        self.complain("mask", value, MASK_REMEDY)
        return None

    def flag(self, name: str, value: Any) -> bool:
        if value is None or isinstance(value, _FLAGS):
            return bool(value)
        self.complain(name, value, "pass True or False")
        return True

    def number(self, name: str, value: Any, low: float, high: float, remedy: str) -> float:
        """A float in [low, high)."""
        if type(value) is float and low <= value < high:
            return value
        # This is how torch.compile shows a NumPy scalar.
        scalar = isinstance(value, np.ndarray) and value.ndim == 0
        if scalar or (isinstance(value, _REAL) and not isinstance(value, bool)):
            if low <= float(value) < high:
                return float(value)
        self.complain(name, value, remedy)
        return 0.0

    def scale(self, value: Any) -> float | None:
        if value is None:
            return None
        return self.number("scale", value, -_LARGEST, _LARGEST, "pass a finite number or None")

    def softcap(self, value: Any) -> float:
        return self.number("softcap", value, 0.0, _LARGEST, "pass a positive number, or 0 for none")

    def choice(self, name: str, value: Any, choices: tuple[str, ...]) -> str:
        if isinstance(value, str) and value in choices:
            return value
        self.complain(name, value, f"pass one of {choices}")
        return choices[0]

    def window(self, value: Any) -> list[int]:
        if value is None:
            return [-1, -1]
        if is_window(value):
            return [min(int(value[0]), MAX_TOKENS), min(int(value[1]), MAX_TOKENS)]
        self.complain("window", value, WINDOW_REMEDY)
        return [-1, -1]

    def seed(self, value: Any, q: Tensor, dropout_p: float) -> tuple[Tensor | None, int | None]:
        if value is None:
            # Drawn outside the op, so that checkpointing replays it under torch.compile too.
            return torch.randint(2**62, (1,), device=q.device) if dropout_p else None, None
        if isinstance(value, Tensor) and value.dtype == torch.int64 and value.numel() == 1:
            return self.tensor("seed", value), None
        if is_integer(value) and -(2**63) <= value < 2**64:
            return None, int(value) - 2**64 if value >= 2**63 else int(value)
        self.complain("seed", value, "pass a 64-bit int, or an int64 tensor of one element")
        return None, None

    def call(
        self, q: Any, k: Any, v: Any, sharding: Sharding, *, group: Any, causal: Any, window: Any,
        scale: Any, dropout_p: Any, alibi_slopes: Any, deterministic: Any, softcap: Any = 0.0,
        sinks: Any = None, seed: Any = None, strategy: Any = "auto", backend: Any = "auto",
        check: Any = True, mask: Any = None, keep_16_bits: bool = False,
    ) -> Call:  # fmt: skip
        q, k, v = self.tensor("q", q), self.tensor("k", k), self.tensor("v", v)
        if not (keep_16_bits and q.dtype == k.dtype == v.dtype and q.element_size() == 2):
            q, k, v = autocast(q, k, v)
        sinks, slopes = self.optional("sinks", sinks), self.optional("alibi_slopes", alibi_slopes)
        if (grad := torch.is_grad_enabled()) and slopes is not None and slopes.requires_grad:
            self.complain("alibi_slopes", slopes, "it gets no gradient, so detach it")
        scale, softcap = self.scale(scale), self.softcap(softcap)
        dropout_p = self.number("dropout_p", dropout_p, 0.0, 1.0, "pass at least 0 and less than 1")
        (seed_tensor, seed), window = self.seed(seed, q, dropout_p), self.window(window)
        causal, check = self.flag("causal", causal), self.flag("check", check)
        deterministic = self.flag("deterministic", deterministic)
        strategy = self.choice("strategy", strategy, STRATEGIES)
        backend = self.choice("backend", backend, BACKENDS)
        needs_grad = [grad and x is not None and x.requires_grad for x in (q, k, v, sinks)]
        (name, boundaries, key_boundaries, numbers), mask = sharding, self.mask(mask)
        return Call(
            q, k, v, sinks, slopes, seed_tensor, boundaries, key_boundaries, mask, list(numbers),
            window, name, causal, scale, softcap, dropout_p, deterministic, strategy, backend,
            group_name(group), seed, check, needs_grad, self.error,
        )  # fmt: skip


def is_dtensor(x: object) -> bool:
    return type(x) is not Tensor and isinstance(x, Tensor) and hasattr(x, "device_mesh")


def unusable(x: object) -> str | None:
    """What keeps `x` from being read and sent, and the remedy."""
    if not isinstance(x, Tensor):
        found = "None" if x is None else f"a {type(x).__name__}"
        return f"is {found}; pass a dense tensor"
    if x.is_nested or x.layout != torch.strided:
        return "is nested or sparse; pass a dense tensor"
    if is_dtensor(x):
        return "is a DTensor; pass its to_local()"
    if x.is_meta:  # An op would be skipped, and return uninitialised memory.
        return "is on the meta device; pass a tensor that has values"
    if forward_ad._current_level >= 0 and not torch.compiler.is_compiling():
        if forward_ad.unpack_dual(x).tangent is not None:
            return "has a forward-mode tangent, which is not supported; use reverse mode"
    return None


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """As `scaled_dot_product_attention` does."""
    kind = "cuda" if tensors[0].is_cuda else tensors[0].device.type  # The latter builds a string.
    if not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return [
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    ]
