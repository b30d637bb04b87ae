"""The calls that `check` makes: ours on each rank's shard, and FlashAttention-2 on the whole."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import ring_flash_attn

from ..kernels import backends
from ..kernels.interface import Scoring
from ..planning.layout import Layout
from ..runtime.validate import shape_of
from .check_inputs import Problem

Results = dict[str, Tensor]
TOKEN_DIMS = {"out": 1, "lse": 2, "chunks": 1, "dq": 1, "dk": 1, "dv": 1}

_PREFIXES = {
    "ring_flash_attn": "contiguous",
    "zigzag_ring_flash_attn": "zigzag",
    "stripe_flash_attn": "striped",
    "ring_flash_attn_varlen": "per-document",
    "zigzag_ring_flash_attn_varlen": "zigzag",
    "llama3_flash_attn_varlen": "contiguous",
}
# The layout that each drop-in function expects.
FUNCTIONS = {
    f"{prefix}{packing}_func": layout
    for prefix, layout in _PREFIXES.items()
    for packing in ("", "_kvpacked", "_qkvpacked")
}


class Trial(NamedTuple):
    name: str  # Of a function or a layout.
    problem: Problem
    layout: Layout
    kv_layout: Layout | None

    def layout_of(self, name: str) -> Layout:
        return self.kv_layout if self.kv_layout and name in ("k", "v", "dk", "dv") else self.layout


def prepare(name: str, problem: Problem, world_size: int) -> Trial:
    if name in FUNCTIONS:
        if "varlen" not in name:
            whole = problem.pattern._replace(boundaries=[0, problem.q.shape[1]])
            problem = problem._replace(pattern=whole)
        _check_fit(name, problem, world_size)
    return Trial(name, problem, *problem.pattern.layouts(FUNCTIONS.get(name, name), world_size))


def _check_fit(name: str, problem: Problem, world_size: int) -> None:
    q, k, v = (tuple(x.shape) for x in problem[:3])
    remedy = "or pass --layout, which takes any"
    if ("qkvpacked" in name and q != k) or ("packed" in name and k != v):
        raise ValueError(f"{name} cannot stack shapes {q}, {k} and {v}; make them equal, {remedy}")
    if "varlen" in name and q[0] > 1:
        raise ValueError(f"{name} takes no batch, and this one is {q[0]}; make it 1, {remedy}")
    chunks = world_size * (2 if FUNCTIONS[name] == "zigzag" else 1)
    for start, stop in pairwise([0, q[1]] if "llama3" in name else problem.pattern.boundaries):
        if (stop - start) % chunks:
            raise ValueError(
                f"{name} cannot cut {stop - start} tokens into {chunks} equal chunks; "
                f"use lengths that are multiples of {chunks}, {remedy}"
            )


def run(trial: Trial, device: torch.device, backend: str, strategy: str) -> Results:
    """Every rank runs forward and backward. The first gets all results, unsharded, on its CPU."""
    rank, (name, problem, layout, kv_layout) = dist.get_rank(), trial
    given = zip(problem._fields, problem[:4], strict=False)
    q, k, v, dout = (trial.layout_of(key).shard(x, rank, dim=1).to(device) for key, x in given)
    options: dict[str, Any] = {"scale": problem.scale, "backend": backend, "strategy": strategy}
    if name in FUNCTIONS:
        call = functools.partial(_drop_in, trial, rank)
    elif problem.moba:
        options |= {"chunk_size": problem.moba[0], "top_k": problem.moba[1], "return_chunks": True}
        call = functools.partial(ring_flash_attn.moba_attention, layout=layout, **options)
    else:
        seen = problem.pattern
        options |= {"mask": seen.mask, "causal": seen.causal, "window": seen.window}
        options |= {"kv_layout": kv_layout, "return_lse": True}
        call = functools.partial(ring_flash_attn.attention, layout=layout, **options)
    mine = {key: x.cpu() for key, x in _differentiate(call, q, k, v, dout).items()}

    parts: list[Any] = [None] * layout.world_size
    dist.gather_object(mine, None if rank else parts)
    return {
        key: trial.layout_of(key).unshard([part[key] for part in parts], TOKEN_DIMS[key])
        for key in mine
        if rank == 0
    }


def _differentiate(call: Callable[..., Any], *tensors: Tensor) -> Results:
    *inputs, dout = tensors
    leaves = [x.detach().requires_grad_() for x in inputs]
    out, second = call(*leaves)
    keys = "out", "lse" if second.is_floating_point() else "chunks", "dq", "dk", "dv"
    grads = torch.autograd.grad(out, leaves, dout)
    return dict(zip(keys, (out.detach(), second.detach(), *grads), strict=True))


def _drop_in(trial: Trial, rank: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    name, problem, layout, _ = trial
    tensors = [q, k, v]
    if "packed" in name:
        loose = 0 if "qkvpacked" in name else 1
        tensors[loose:] = [torch.stack(tensors[loose:], dim=2)]

    cu_seqlens = layout.cu_seqlens.to(q.device, torch.int32)
    extra: list[Any] = []
    if "llama3" in name:
        *extra, local_k_slice = ring_flash_attn.llama3_flash_attn_prepare_cu_seqlens(
            cu_seqlens, problem.pattern.causal, rank, layout.world_size
        )
        extra += [1, local_k_slice]  # The 1 is heads_k_stride.
    elif "varlen" in name:
        local = cu_seqlens // layout.world_size
        extra = [local, int(local.diff().max())]

    out, lse, _ = getattr(ring_flash_attn, name)(
        *(x[0] if extra else x for x in tensors),
        *extra,
        softmax_scale=problem.scale,
        causal=problem.pattern.causal,
        window_size=problem.pattern.window,
        return_attn_probs=True,
    )
    return (out[None], lse[None]) if extra else (out, lse)


def backend_name(asked: str, problem: Problem, device: torch.device) -> str:
    """The back end that "auto" stands for, by the rule that `attention` uses."""
    shape = shape_of(problem.q, problem.v)
    scoring = Scoring(shape.head_dim**-0.5 if problem.scale is None else problem.scale)
    return backends.candidates(asked, device, shape, scoring)[0]


def check_flash_attention(problem: Problem, device: torch.device) -> None:
    q, v = problem.q, problem.v
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        needs = "a GPU of compute capability 8.0 or later, and there is none"
    elif q.dtype.itemsize != 2:
        needs = f"bf16 or fp16, not {q.dtype}"
    elif q.shape[3] != v.shape[3] or q.shape[3] % 8:
        needs = f"one head size that is a multiple of 8, not {q.shape[3]} and {v.shape[3]}"
    else:
        return
    raise ValueError(f"--against flash-attn needs {needs}; leave it out to compare with fp64 alone")


def flash_attention(problem: Problem, device: torch.device) -> tuple[str, Results]:
    """Whose copy of FlashAttention-2 ran, and its results. A batch runs as one long pack."""
    (batch, tokens), seen = problem.q.shape[:2], problem.pattern
    starts = [row * tokens + start for row in range(batch) for start in seen.boundaries[:-1]]
    cu_seqlens = torch.tensor([*starts, batch * tokens], dtype=torch.int32, device=device)
    longest = max(stop - start for start, stop in pairwise(seen.boundaries))
    pack = cu_seqlens, cu_seqlens, longest, longest
    try:
        from flash_attn import __version__, flash_attn_varlen_func
    except ImportError:
        source = f"PyTorch {torch.__version__}'s copy of its kernels"
        left, right = (None if side < 0 else side for side in seen.window)
        options: dict[str, Any] = {"window_size_left": left, "window_size_right": right}
        options |= {"dropout_p": 0.0, "is_causal": seen.causal, "return_debug_mask": False}
        options |= {"scale": problem.scale}
        forward = torch.ops.aten._flash_attention_forward
    else:
        source, forward = f"the flash-attn package, {__version__}", flash_attn_varlen_func
        options = {"window_size": seen.window, "causal": seen.causal}
        options |= {"softmax_scale": problem.scale, "return_attn_probs": True}

    def call(*qkv: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = forward(*(x.flatten(0, 1) for x in qkv), *pack, **options)
        return out.unflatten(0, (batch, tokens)), lse.unflatten(1, (batch, tokens)).transpose(0, 1)

    return source, _differentiate(call, *(x.to(device) for x in problem[:4]))
