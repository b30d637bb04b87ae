"""Recurrent and convolutional layers: gated delta nets, KDA, Mamba and short convolutions.

Such a layer works token by token, but for a few functions of its module. Its own `forward` runs
with those names bound to ours, which trade tokens for heads and then call the model's own.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..planning.eager import eager
from ..runtime.trade import Trade
from ..training.accumulate import for_many_uses
from ..training.packing import COLLATED
from ..training.patching import StandIn, names_in_forward, with_globals
from ..training.split import Split, upload

Function = Callable[..., Any]
# As a log decay, it leaves 4e-18 of a state. Minus infinity would make NaN of the kernels' sums.
_FORGET = -40.0
_OWN_GATES = ("use_gate_in_kernel", "safe_gate", "lower_bound")


def _convolution(
    own: Function, split: Split, conv: Any, x: Tensor, *args: Any, **options: Any
) -> Tensor:
    """`x` is [1, channels, tokens]. Zeros between the documents keep them apart."""
    edges, gap = split.layout._boundaries, (conv.kernel_size[0] - 1) * conv.dilation[0]

    def whole(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        part = StandIn(
            conv, weight=weight.flatten(0, 1), bias=None if bias is None else bias.flatten()
        )
        flat, rows = x.flatten(1), None
        if len(edges) > 2:
            spread = np.arange(edges[-1]) + gap * np.arange(len(edges) - 1).repeat(np.diff(edges))
            rows = upload(spread, x.device)
            flat = flat.new_zeros(spread[-1] + 1, flat.shape[1]).index_copy_(0, rows, flat)
        found = own(part, flat.T[None], *args, **options)[0].T
        return (found if rows is None else found[rows]).reshape(x.shape)

    by_eights = -1, math.gcd(x.shape[1], 8)  # As the CUDA kernel needs them.
    weights = [y if y is None else y.unflatten(0, by_eights) for y in (conv.weight, conv.bias)]
    return (
        _trade(split).by_heads(whole, [x[0].T.unflatten(1, by_eights)], weights).flatten(1).T[None]
    )


def _delta_rule(
    own: Function, split: Split, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """[1, tokens, heads, ...]. A document's first token forgets all before it."""
    for name in (x for x in _OWN_GATES if options.get(x)):
        raise ValueError(f"a layer passes {name} to its delta rule, which cannot then be sharded")
    opens = upload(np.flatnonzero(np.isin(split.mine, split.layout._boundaries[1:])), g.device)

    def whole(v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return own(q[None], k[None], v[None], g=g[None], beta=beta[None], **options)[0][0]

    given = v[0], q[0], k[0], g[0].index_fill(0, opens, _FORGET), beta[0]
    return _trade(split).by_heads(whole, given)[None], None


def _mamba_2(
    own: Function, split: Split, layer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor,
    *args: Any, **options: Any,
) -> Tensor:  # fmt: skip
    """[1, tokens, width]."""

    def whole(x: Tensor, b: Tensor, c: Tensor, dt: Tensor, *weights: Tensor) -> Tensor:
        sizes = {"num_heads": x.shape[1], "n_groups": b.shape[1], "intermediate_size": x[0].numel()}

        def scan(tokens: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
            part = StandIn(layer, **sizes, **dict(zip(names, weights, strict=True)))
            return own(part, *tokens, *args, **options)

        flat = [y.flatten(1) for y in (x, b, c, dt)]
        return _by_document(split, scan, flat, weights).view(x.shape)

    names, counts = ("A_log", "D", "dt_bias"), (layer.num_heads, layer.n_groups, layer.n_groups)
    given = [y[0].unflatten(1, (n, -1)) for y, n in zip((x, b, c), counts, strict=True)]
    weights = [getattr(layer, name) for name in names]
    return _trade(split).by_heads(whole, [*given, dt[0]], weights).flatten(1)[None]


def _mamba_1(
    own: Function, split: Split, layer: Any, x: Tensor, dt: Tensor, b: Tensor, c: Tensor,
    gate: Tensor, *args: Any, **options: Any,
) -> Tensor:  # fmt: skip
    """Each channel is a head. `b` and `c` are [1, tokens, width], and the others transposed."""

    def scan(tokens: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        (x, dt, gate, b, c), (a_log, d, bias) = tokens, weights
        part = StandIn(layer, A_log=a_log, D=d, dt_proj=StandIn(layer.dt_proj, bias=bias))
        return own(part, x.mT, dt.mT, b[:, :, 0], c[:, :, 0], gate.mT, *args, **options).mT

    def whole(*given: Tensor) -> Tensor:
        return _by_document(split, scan, given[:-3], given[-3:])

    given = x[0].T, dt[0].T, gate[0].T, b[0, :, None], c[0, :, None]
    return _trade(split).by_heads(whole, given, (layer.A_log, layer.D, layer.dt_proj.bias)).T[None]


def _by_document(
    split: Split, scan: Function, tokens: Sequence[Tensor], weights: Sequence[Any]
) -> Tensor:
    """A call for each document. Mamba's decay also scales its input, so cannot reset the state."""
    lengths = [n for n in np.diff(split.layout._boundaries).tolist() if n]
    documents = zip(*(x[None].split(lengths, 1) for x in tokens), strict=True)
    views = [None if x is None else for_many_uses(x) for x in weights]
    return torch.cat([scan(x, [view and view() for view in views])[0] for x in documents])


_FUNCTIONS: dict[str, Function] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba_scan_forward": _mamba_1,
    "mamba2_scan_forward": _mamba_2,
    # Whole layers as one kernel. None says that there is no such kernel.
    **dict.fromkeys(["mamba_inner_fn", "mamba2_split_conv1d_scan_combined"], lambda *_, **__: None),
}


def is_recurrent(module: nn.Module) -> bool:
    """Whether it mixes tokens through those functions, and through no others of their kind."""
    names = names_in_forward(module) - {"chunk_size"}
    others = (x for x in names - _FUNCTIONS.keys() if "scan" in x or x.startswith("chunk_"))
    # Before transformers 5.27 the convolution went by other names.
    return "causal_conv1d_forward" in names and not any(others)


@eager
def forward(layer: nn.Module, split: Split | None, inputs: dict[str, Any]) -> Any:
    if split is None or split.pack.parents is not None:
        raise ValueError(
            f"{type(layer).__name__} is recurrent, and needs each document whole and in order; "
            "call the model on a batch, with share_prefixes=False"
        )
    inputs = {name: x for name, x in inputs.items() if name not in (*COLLATED, "cu_seqlens")}
    seen, device = split.pack.seen, next(filter(torch.is_tensor, inputs.values())).device
    for name in inputs.keys() & {"attention_mask", "conv_mask"}:
        inputs[name] = None if seen is None else upload(seen[split.mine][None], device)
    theirs = inspect.unwrap(type(layer).forward).__globals__
    ours = {name: partial(x, theirs.get(name), split) for name, x in _FUNCTIONS.items()}
    return with_globals(type(layer).forward, ours)(layer, **inputs)


def _trade(split: Split) -> Trade:
    return Trade(split.layout, split.transport, split.check)
