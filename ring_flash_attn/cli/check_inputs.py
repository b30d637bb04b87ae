"""The unsharded inputs of `check`: drawn at random, or read from a user's file."""

import argparse
import os
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..planning.boundaries import read_boundaries
from ..planning.limits import MAX_TOKENS
from . import masks
from .words import DTYPES, check_memory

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
    boundaries: list[int]
    scale: float | None
    causal: bool
    window: tuple[int, int]
    moba: tuple[int, int] | None  # The chunk size and top-k.
    mask: masks.Named | None
    key_boundaries: list[int] | None


def problem(args: argparse.Namespace, device: torch.device, world_size: int) -> Problem:
    generator = torch.Generator().manual_seed(0)
    lengths, named, keys = args.documents, masks.named(args), None
    if args.input:
        for name in ("batch", "heads", "kv_heads", "head_size", "keys"):
            if getattr(args, name):
                flag = name.replace("_", "-")
                raise ValueError(f"--input sets the shape; leave out --{flag}")
        try:
            x = _read(args.input, DTYPES.get(args.dtype))
            boundaries = _boundaries(x.get("cu_seqlens"), lengths, x["q"].shape[1])
            values = 2 * sum(x[name].numel() for name in ("q", "v"))
            _check_size(values, x["q"].dtype, device, "checking it", "save fewer tokens or heads")
        except ValueError as error:
            raise ValueError(f"--input {args.input}: {error}") from None
    else:
        lengths = lengths or [n + -n % (2 * world_size) for n in _LENGTHS[device.type]]
        batch, heads, size = args.batch or 1, args.heads or 5, args.head_size or 128
        dtype, tokens = DTYPES[args.dtype or "bf16"], sum(lengths)
        keys = masks.key_boundaries(args, len(lengths))
        rows, kv_heads = keys[-1] if keys else tokens, args.kv_heads or heads
        _check_size(
            2 * batch * (tokens * heads + rows * kv_heads) * size,
            dtype,
            device,
            f"checking {batch} x {max(tokens, rows):,} tokens "
            f"with {heads}/{kv_heads} heads of {size}",
            "pass smaller --documents, --batch, --heads, --kv-heads or --head-size",
        )
        boundaries = read_boundaries([0, *accumulate(lengths)], "--documents").tolist()
        x = {
            name: torch.randn(batch, *shape, size, generator=generator).to(dtype)
            for name, shape in {
                "q": (tokens, heads),
                **dict.fromkeys("kv", (rows, kv_heads)),
            }.items()
        }

    q, k, v = (x[name] for name in _REQUIRED)
    if "dout" not in x:
        x["dout"] = torch.randn(*q.shape[:3], v.shape[3], generator=generator).to(q.dtype)
    scale = x["scale"].item() if "scale" in x else None
    # Any larger size means the same, and would overflow in the reference.
    window, moba = (tuple(min(n, MAX_TOKENS) for n in x) for x in (args.window, args.moba or ()))
    mask: Any = args.causal, window, moba or None, named, keys
    return Problem(q, k, v, x["dout"], boundaries, scale, *mask)


def _check_size(
    values: int, dtype: torch.dtype, device: torch.device, what: str, remedy: str
) -> None:
    """`values` counts q, k, v and dout. The results have as many."""
    # Every rank draws the whole problem. The first also holds all results, and compares in fp64.
    held = values * dtype.itemsize * (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) + 1)
    check_memory(held + 16 * values * (device.type == "cpu"), what, remedy)
    if device.type == "cuda":
        check_memory((16 + 2 * dtype.itemsize) * values, what, remedy, device)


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
        if dtype is None and saved not in DTYPES.values():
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
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise ValueError("reading it needs safetensors; pip install safetensors") from None
    if not path.is_file():
        raise ValueError("there is no such file")
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, OSError) as error:
        raise ValueError(
            f"it cannot be read as safetensors ({error}); "
            "write it with safetensors.torch.save_file, and copy it whole, as binary"
        ) from None
    if misplaced := set(metadata) & set(_OPTIONAL):
        raise ValueError(f"{min(misplaced)} is in the metadata; save it as a tensor")
    return tensors


def _check_shapes(x: dict[str, Tensor]) -> None:
    q, k, v = (x[name].shape for name in _REQUIRED)
    found = f"q, k and v have shapes {tuple(q)}, {tuple(k)} and {tuple(v)}"
    if len(q) not in (3, 4) or any(len(s) != len(q) or 0 in s for s in (q, k, v)):
        raise ValueError(f"{found}; save each as {_SHAPES}, and none empty")
    # Models hold heads before tokens. With equal head counts only the sizes give that away.
    if k[:-2] != q[:-2] or v[:-1] != k[:-1] or q[-2] > max(q[-3], 128):
        raise ValueError(f"{found}; save the same tokens of each, before the heads: {_SHAPES}")
    if "dout" in x and x["dout"].shape != (out := (*q[:-1], v[-1])):
        raise ValueError(f"dout has shape {tuple(x['dout'].shape)}; save it as out's, {out}")


def _boundaries(saved: Tensor | None, lengths: list[int] | None, tokens: int) -> list[int]:
    if saved is not None and lengths:
        raise ValueError("it has cu_seqlens of its own; leave out --documents")
    given = [0, *accumulate(lengths or [tokens])] if saved is None else saved
    if lengths and sum(lengths) != tokens:
        raise ValueError(f"q has {tokens} tokens, but --documents covers {sum(lengths)}; cover all")
    boundaries = read_boundaries(given).tolist()
    if boundaries[-1] != tokens:
        raise ValueError(
            f"q has {tokens} tokens, but cu_seqlens covers {boundaries[-1]}; cover all"
        )
    return boundaries
