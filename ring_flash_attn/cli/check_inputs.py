"""The unsharded inputs of `check`: drawn at random, or read from a user's file."""

import argparse
import math
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..planning.boundaries import read_boundaries
from ..planning.limits import MAX_TOKENS
from . import flags, launch
from .flags import Pattern
from .words import blaming, check_memory

HEADS = 5
# Multiples of 48, so that 1, 2, 3, 4, 6 and 8 ranks all get the same problem.
_LENGTHS = {"cuda": (144, 1104, 2784), "cpu": (48, 144, 288)}
_REQUIRED, _OPTIONAL = ("q", "k", "v"), ("dout", "cu_seqlens", "scale")
_SHAPES = "[tokens, heads, head_dim] or [batch, tokens, heads, head_dim]"


class Problem(NamedTuple):
    """The same on every rank. Tensors are `[batch, tokens, heads, head_dim]`, on the CPU."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    scale: float | None
    pattern: Pattern
    moba: list[int] | None  # The chunk size and top-k.


def problem(args: argparse.Namespace, device: torch.device, world_size: int) -> Problem:
    generator = torch.Generator().manual_seed(0)
    x, seen = _saved(args, device) if args.input else _random(args, device, world_size, generator)
    q, k, v = (x[name] for name in _REQUIRED)
    if "dout" not in x:
        x["dout"] = torch.randn(*q.shape[:3], v.shape[3], generator=generator).to(q.dtype)
    scale = x["scale"].item() if "scale" in x else None
    # Any larger size means the same, and would overflow in the reference.
    moba = args.moba and [min(size, MAX_TOKENS) for size in args.moba]
    return Problem(q, k, v, x["dout"], scale, seen, moba)


def _random(
    args: argparse.Namespace, device: torch.device, world_size: int, generator: torch.Generator
) -> tuple[dict[str, Tensor], Pattern]:
    # The zigzag drop-in functions cut each document into two equal chunks for each rank.
    lengths = args.documents or [n + -n % (2 * world_size) for n in _LENGTHS[device.type]]
    shape, seen = flags.shape(args, HEADS), flags.pattern(args, [0, *accumulate(lengths)])
    q = shape.batch, sum(lengths), shape.heads, shape.head_dim
    kv = shape.batch, (seen.key_boundaries or seen.boundaries)[-1], shape.kv_heads, shape.head_dim
    what = f"checking q of shape {q} with k and v of {kv}"
    remedy = "pass smaller --documents, --keys, --batch, --heads, --kv-heads or --head-size"
    _check_memory(math.prod(q) + math.prod(kv), shape.dtype, device, what, remedy)
    drawn = (torch.randn(size, generator=generator).to(shape.dtype) for size in (q, kv, kv))
    return dict(zip(_REQUIRED, drawn, strict=True)), seen


def _saved(args: argparse.Namespace, device: torch.device) -> tuple[dict[str, Tensor], Pattern]:
    try:
        x = _read(args.input, flags.DTYPES.get(args.dtype))
        boundaries = _boundaries(x.get("cu_seqlens"), args.documents, x["q"].shape[1])
        values = x["q"].numel() + x["v"].numel()
        _check_memory(values, x["q"].dtype, device, "checking it", "save fewer tokens or heads")
    except ValueError as error:
        raise ValueError(f"--input {args.input}: {error}") from None
    return x, flags.pattern(args, boundaries)


def _check_memory(
    values: int, dtype: torch.dtype, device: torch.device, what: str, remedy: str
) -> None:
    """`values` counts those of q and v. With k and dout there are twice as many."""
    inputs = 2 * values * dtype.itemsize  # The results take as much.
    reference = 2 * (2 * values * 8)  # The inputs and results again, in fp64.
    # Every rank of this machine holds all of the inputs, and the first also all of the results.
    held = inputs * (launch.local_ranks() + 1)
    check_memory(held + reference * (device.type == "cpu"), what, remedy)
    if device.type == "cuda":
        check_memory(2 * inputs + reference, what, remedy, device)


def _read(path: Path, dtype: torch.dtype | None) -> dict[str, Tensor]:
    x = _load(path)
    if not set(_REQUIRED) <= set(x) <= {*_REQUIRED, *_OPTIONAL}:
        names = ", ".join(sorted(x)[:8]) + ", ..." * (len(x) > 8)
        raise ValueError(
            f"it holds {names or 'nothing'}; save tensors named q, k and v, "
            "and besides them at most dout, cu_seqlens and scale"
        )
    if "scale" in x and (x["scale"].numel() != 1 or not x["scale"].double().isfinite()):
        raise ValueError(f"scale is {x['scale']}; save one finite number")
    _check_shapes(x)

    for name in (name for name in (*_REQUIRED, "dout") if name in x):
        saved = x[name].dtype
        if not saved.is_floating_point:
            raise ValueError(f"{name} is {saved}; save floating-point values")
        if dtype is None and saved not in flags.DTYPES.values():
            raise ValueError(f"{name} is {saved}, which attention does not take; pass --dtype")
        if dtype is None and saved != x["q"].dtype:
            raise ValueError(f"{name} is {saved}, but q is {x['q'].dtype}; pass --dtype")
        x[name] = (x[name] if x[name].dim() == 4 else x[name][None]).to(dtype or saved)
        if not x[name].isfinite().all():
            raise ValueError(
                f"{name} has NaN or infinite values in {x[name].dtype}, so there is no right "
                "result; save finite values, in a type that holds them"
            )
    return x


def _load(path: Path) -> dict[str, Tensor]:
    with blaming("reading it needs safetensors", "pip install safetensors", ImportError):
        from safetensors import SafetensorError, safe_open
    if not path.is_file():
        raise ValueError("there is no such file; name a safetensors file")
    remedy = "write it with safetensors.torch.save_file, and copy it whole, as binary"
    with blaming("it cannot be read as safetensors", remedy, SafetensorError, OSError):
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    if misplaced := set(metadata) & set(_OPTIONAL):
        raise ValueError(f"{min(misplaced)} is in the metadata; save it as a tensor")
    return tensors


def _check_shapes(x: dict[str, Tensor]) -> None:
    q, k, v = (x[name].shape for name in _REQUIRED)
    found = f"q, k and v have shapes {tuple(q)}, {tuple(k)} and {tuple(v)}"
    if len(q) not in (3, 4) or any(len(s) != len(q) or 0 in s for s in (q, k, v)):
        raise ValueError(f"{found}; save each as {_SHAPES}, and none empty")
    # Models hold heads before tokens. A file that does too seems to have very many heads.
    if k[:-2] != q[:-2] or v[:-1] != k[:-1] or q[-2] > max(q[-3], 128):
        raise ValueError(f"{found}; save the same tokens of each, before the heads: {_SHAPES}")
    if "dout" in x and x["dout"].shape != (out := (*q[:-1], v[-1])):
        raise ValueError(f"dout has shape {tuple(x['dout'].shape)}; save it as out's, {out}")


def _boundaries(saved: Tensor | None, lengths: list[int] | None, tokens: int) -> list[int]:
    if saved is None:
        source, boundaries = "--documents", [0, *accumulate(lengths or [tokens])]
    elif lengths:
        raise ValueError("it has cu_seqlens of its own; leave out --documents")
    else:
        source, boundaries = "cu_seqlens", read_boundaries(saved).tolist()
    if boundaries[-1] != tokens:
        raise ValueError(f"q has {tokens} tokens, but {source} covers {boundaries[-1]}; cover all")
    return boundaries
