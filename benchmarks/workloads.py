"""What `replay.py` times: one rank's forward plus backward, through public functions.

The package is imported late, because the process that runs its namesake imports this file too.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import peers
from fake_ring import Receive
from timing import Step

WORLD, TOKENS, HEADS, KV_HEADS, SIZE = 8, 8192, 32, 8, 128
ONE_DOCUMENT = (WORLD * TOKENS,)
PEER, CONTEXT_PARALLEL = "ring-flash-attn 0.1.8", "PyTorch context parallel, cuDNN"


class Contestant(NamedTuple):
    """`build(rank, lengths, folder of the peer)` returns the step."""

    build: Callable[[int, tuple[int, ...], Path | None], Step]
    window: int = -1


class Workload(NamedTuple):
    lengths: tuple[int, ...]
    contestants: dict[str, Contestant]  # The others are compared with the first.


def flop(lengths: tuple[int, ...], window: int) -> float:
    """Of the average rank: 4 per visible pair and head column forward, 2.5 times that backward."""
    reach = [n if window < 0 else min(n, window + 1) for n in lengths]
    pairs = sum(n * r - r * (r - 1) // 2 for n, r in zip(lengths, reach, strict=True))
    return 3.5 * 4 * SIZE * HEADS * pairs / WORLD


def _inputs(*lead: int) -> tuple[list[Tensor], Tensor]:
    *qkv, dout = (
        torch.randn(*lead, heads, SIZE, device="cuda", dtype=torch.bfloat16)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    return [x.requires_grad_() for x in qkv], dout


def _drop_in(rank: int, lengths: tuple[int, ...], peer: Path | None) -> Step:
    """The same lines run on either package."""
    if peer:
        package = peers.load_ring_flash_attn(peer)
    else:
        import ring_flash_attn as package  # type: ignore[no-redef]

    if len(lengths) == 1:
        qkv, dout = _inputs(1, TOKENS)
        attend = partial(package.zigzag_ring_flash_attn_func, *qkv, causal=True)
    else:
        qkv, dout = _inputs(TOKENS)
        local = [n // WORLD for n in lengths]
        boundaries = torch.tensor([0, *accumulate(local)], dtype=torch.int32, device="cuda")
        function = package.zigzag_ring_flash_attn_varlen_func
        attend = partial(function, *qkv, boundaries, max(local), causal=True)
    return lambda: torch.autograd.grad(attend(), qkv, dout)


def _attention(kind: str = "zigzag", left: int = -1, **options: Any) -> Contestant:
    """An option given as `Tensor` stands for a value per head."""

    def build(rank: int, lengths: tuple[int, ...], peer: Path | None) -> Step:
        from ring_flash_attn import Layout, attention

        layout = getattr(Layout, kind)([0, *accumulate(lengths)], WORLD)
        qkv, dout = _inputs(len(layout.indices(rank)))
        per_head = 2 ** -torch.linspace(0.25, 8, HEADS, device="cuda")
        given = {name: per_head if x is Tensor else x for name, x in options.items()}
        leaves = [*qkv, per_head.requires_grad_()] if "sinks" in options else qkv
        attend = partial(attention, *qkv, layout, causal=True, window=(left, -1), **given)
        return lambda: torch.autograd.grad(attend(), leaves, dout)

    return Contestant(build, left)


class _Rotater:
    """PyTorch's ring moves its buffers through an object like this."""

    def exchange_buffers(self, buffer: Tensor) -> None:
        self._received = torch.empty_like(buffer)
        self._work = Receive([self._received], buffer)

    def next_buffer(self) -> Tensor:
        self._work.wait()
        return self._received


def _context_parallel(rank: int, lengths: tuple[int, ...], peer: Path | None) -> Step:
    peers.pytorch_context_parallel()._create_rotater = lambda *_, **__: _Rotater()
    qkv, dout = _inputs(1, TOKENS)
    return partial(peers.context_parallel_step, *qkv, dout)


_BOTH = {PEER: Contestant(_drop_in), "ours, drop-in": Contestant(_drop_in)}
WORKLOADS = {
    "headline": Workload(ONE_DOCUMENT, {**_BOTH, CONTEXT_PARALLEL: Contestant(_context_parallel)}),
    "3-documents": Workload((2048, 59136, 4352), _BOTH),
    "64-documents": Workload((1024,) * 64, {**_BOTH, "ours, balanced": _attention("balanced")}),
    "features": Workload(
        ONE_DOCUMENT,
        {
            "plain": _attention(),
            "window 4096, contiguous": _attention("contiguous", left=4095),
            "sinks": _attention(sinks=Tensor),
            "softcap": _attention(softcap=50.0),
            "ALiBi": _attention(alibi_slopes=Tensor),
            "dropout": _attention(dropout_p=0.1),
            "deterministic": _attention(deterministic=True),
        },
    ),
    "strategies": Workload(
        ONE_DOCUMENT,
        {name: _attention(strategy=name) for name in ("ring", "direct", "allgather", "ulysses")},
    ),
}
