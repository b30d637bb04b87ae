"""The definition of attention, in plain PyTorch on one device, and the rule for matching it.

This shares no code with the rest of the package, so that it can judge it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SCORES_AT_ONCE = 2**25


@dataclass(frozen=True)
class Options:
    """As `attention` takes them, with global boundaries in place of the layouts.

    `mask` gets a column of query indices and a row of key indices, and says which pairs are seen.
    """

    cu_seqlens: Sequence[int] | None = None
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    scale: float | None = None
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0.0
    seed: int = 0
    kv_cu_seqlens: Sequence[int] | None = None
    mask: Callable[[Tensor, Tensor], Tensor] | None = None


def evaluate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    dout: Tensor | None = None,
    dlse: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> dict[str, Tensor]:
    """out and lse of the whole sequence; given `dout`, also dq, dk, dv and any dsinks.

    Every operation runs in `dtype`, so a 16-bit one gives the error of plain PyTorch attention.
    Queries are taken a few at a time, which keeps the memory linear.
    """
    if q.dim() == 3:
        dout, dlse = (None if x is None else x[None] for x in (dout, dlse))
        results = evaluate(q[None], k[None], v[None], options, dout, dlse, dtype)
        return {name: x if name == "dsinks" else x[0] for name, x in results.items()}

    batch, tokens, heads, _ = q.shape
    shapes = {"out": (batch, tokens, heads, v.shape[3]), "lse": (batch, heads, tokens)}
    if dout is not None:
        shapes |= {"dq": q.shape, "dk": k.shape, "dv": v.shape}
        shapes |= {} if options.sinks is None else {"dsinks": (heads,)}
    results = {name: q.new_zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    results["lse"] -= torch.inf

    boundaries = [0, tokens] if options.cu_seqlens is None else options.cu_seqlens
    key_boundaries = [0, k.shape[1]] if options.cu_seqlens is None else boundaries
    key_boundaries = key_boundaries if options.kv_cu_seqlens is None else options.kv_cu_seqlens
    documents = zip(*(pairwise(map(int, x)) for x in (boundaries, key_boundaries)), strict=True)
    for document, ((start, stop), (key_start, key_stop)) in enumerate(documents):
        shift = key_stop - stop  # The last query lines up with the last key.
        if options.mask is not None:
            key_start, key_stop = 0, k.shape[1]
        step = max(1, SCORES_AT_ONCE // max(1, batch * heads * (key_stop - key_start)))
        for first in range(start, stop, step):
            rows = slice(first, min(first + step, stop))
            keys = slice(
                key_start, max(key_start, rows.stop + shift) if options.causal else key_stop
            )
            inputs = {"dq": q[:, rows], "dk": k[:, keys], "dv": v[:, keys]}
            inputs |= {} if options.sinks is None else {"dsinks": options.sinks}
            inputs = {n: x.detach().to(dtype).requires_grad_() for n, x in inputs.items()}
            with torch.set_grad_enabled(dout is not None):
                out, lse = _attend(rows, keys, document, shift, options, *inputs.values())
            results["out"][:, rows], results["lse"][:, :, rows] = out.detach(), lse.detach()
            if dout is None:
                continue
            dlse_rows = torch.zeros_like(lse) if dlse is None else dlse[:, :, rows].to(dtype)
            upstream = dout[:, rows].to(dtype), dlse_rows
            grads = torch.autograd.grad((out, lse), list(inputs.values()), upstream)
            every = slice(None)
            places = [(every, rows), (every, keys), (every, keys), (every,)]
            for name, place, grad in zip(inputs, places, grads, strict=False):
                results[name][place] += grad
    return {name: x.to(dtype) for name, x in results.items()}


def _attend(
    rows: slice,
    keys: slice,
    document: int,
    shift: int,
    options: Options,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    batch, _, heads, head_dim = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    i, j = (torch.arange(x.start, x.stop, device=q.device) for x in (rows, keys))
    ahead = j - (i[:, None] + shift)

    scale = head_dim**-0.5 if options.scale is None else options.scale
    scores = torch.einsum("bihd,bjhd->bhij", q * scale, k)
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if (slopes := options.alibi_slopes) is not None:
        if slopes.dim() == 2 and len(slopes) != batch:
            slopes = slopes[document]
        scores = scores - (slopes.double()[..., None, None] * ahead.abs()).to(scores.dtype)
    left, right = options.window[0], 0 if options.causal else options.window[1]
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    if options.mask is not None:
        seen = seen & options.mask(i[:, None], j[None, :])
    # A row that sees nothing keeps its scores for now, since a softmax of only -inf is NaN.
    blind = ~seen.any(1) & (sinks is None)
    scores = scores.masked_fill(~(seen | blind[:, None]), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)

    weights = scores.softmax(3)[..., : len(j)].masked_fill(blind[:, None], 0.0)
    if options.dropout_p:
        kept = dropout_mask(options.seed, options.dropout_p, batch, heads, rows, keys)
        weights = weights * kept.to(q.device) / (1 - options.dropout_p)
    lse = scores.logsumexp(3).masked_fill(blind, -torch.inf)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse


def dropout_mask(seed: int, p: float, batch: int, heads: int, rows: slice, keys: slice) -> Tensor:
    """Which weights are kept, as [batch, heads, rows, keys]."""

    def mix(x: np.ndarray) -> np.ndarray:
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x ^ (x >> np.uint32(shift))) * np.uint32(factor)
        return x

    def chain(state: int, *words: np.ndarray) -> np.ndarray:
        result = np.array([state], np.uint32)
        for word in words:
            result = mix(result + word.astype(np.uint32))
        return result

    low, high = (np.array([seed >> shift & 0xFFFFFFFF]) for shift in (0, 32))
    b, h, i, j = np.ogrid[:batch, :heads, rows, keys]
    bits = mix(chain(0x243F6A88, low, high, b, h, i) ^ chain(0x13198A2E, low, high, b, h, j))
    return torch.from_numpy(bits // 256 >= round(p * 2**24))


class Verdict(NamedTuple):
    """The largest error of one result, and the most that the accuracy rule allows."""

    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # False for NaN.


def judge(
    ours: dict[str, Tensor], exact: dict[str, Tensor], plain: dict[str, Tensor] | None = None
) -> dict[str, Verdict]:
    """Apply the accuracy rule. 16-bit results need `plain`: `evaluate` in their own type."""
    dtype = ours["out"].dtype
    gradients = max(
        (largest(exact[name]) for name in ("dq", "dk", "dv") if name in exact), default=0
    )
    verdicts = {}
    for name, value in ours.items():
        error = difference(value, exact[name])
        size = largest(exact[name]) if name == "out" else max(gradients, largest(exact[name]))
        tolerance = 1e-10 if dtype == torch.float64 else 1e-4
        if name == "lse":
            error, allowed = error / exact[name].abs().clamp(min=1).to(error.device), tolerance
        elif dtype.itemsize > 2:
            allowed = tolerance * size
        elif plain is None:
            raise ValueError(f"plain is None; results in {dtype} need evaluate(dtype={dtype})")
        else:
            # Where plain attention overflows, it earns no allowance.
            plain_error = largest(difference(plain[name], exact[name]).nan_to_num(0.0, 0.0))
            allowed = (2 if name == "out" else 3) * plain_error + torch.finfo(dtype).eps * size
        verdicts[name] = Verdict(largest(error), allowed)
    return verdicts


def difference(a: Tensor, b: Tensor) -> Tensor:
    """|a - b| in fp64, where equal infinities do not differ."""
    a, b = a.detach().double(), b.to(a.device, torch.float64)
    return (a - b).abs().masked_fill(a == b, 0.0)


def largest(x: Tensor) -> float:
    return x.abs().max().item() if x.numel() else 0.0
