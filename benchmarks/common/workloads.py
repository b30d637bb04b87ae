"""What the replays time: one rank's forward plus backward, through public functions.

The package is imported late, because the process that runs its namesake imports this file too.
"""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import llama, peers
from .links import Links
from .timing import Step

WORLD, TOKENS, HEADS, KV_HEADS, SIZE = 8, 8192, 32, 8, 128
ONE_DOCUMENT = (WORLD * TOKENS,)
PEER, CONTEXT_PARALLEL = "ring-flash-attn 0.1.8", "PyTorch context parallel, cuDNN"


class Place(NamedTuple):
    """Where a replayed step runs. With `peer`, the folder of ring-flash-attn, on that package."""

    rank: int
    world: int
    links: Links
    peer: Path | None = None

    def join(self) -> Any:
        """Returns the `group` for its calls."""
        if self.peer:
            return self.links.become(self.rank, self.world)
        from .transport import Replay

        return Replay(self.rank, self.world, self.links)


class Contestant(NamedTuple):
    """`build(place, lengths)` returns the step, which returns dq first."""

    build: Callable[[Place, tuple[int, ...]], Step]
    window: int = -1
    features: Mapping[str, Any] = {}  # As `reference.Options` names them.
    core: "Contestant | None" = None  # The attention inside a step that does more.


class Workload(NamedTuple):
    lengths: tuple[int, ...]
    contestants: dict[str, Contestant]  # The others are compared with the first.
    layers: int = 1
    weights: int = 0  # Of a layer's matrices.

    def flop(self, name: str) -> float:
        """Of the average rank, forward plus backward."""
        attention = 3.5 * forward_flop(self.lengths, HEADS, SIZE, self.contestants[name].window)
        return self.layers * (attention + 6 * self.weights * sum(self.lengths)) / WORLD


def forward_flop(lengths: Sequence[int], heads: int, size: int, window: int = -1) -> int:
    """Causal attention takes 4 per visible pair and head column. The backward is 2.5 times that."""
    reach = [n if window < 0 else min(n, window + 1) for n in lengths]
    pairs = sum(n * r - r * (r - 1) // 2 for n, r in zip(lengths, reach, strict=True))
    return 4 * size * heads * pairs


def lognormal_pack(tokens: int, seed: int = 0, multiple: int = 1) -> tuple[int, ...]:
    """Document lengths like those of real text, with a median of 1,800. The last is cut short."""
    rng, lengths = random.Random(seed), []
    while tokens:
        lengths.append(min(tokens, multiple * math.ceil(rng.lognormvariate(7.5, 1.3) / multiple)))
        tokens -= lengths[-1]
    return tuple(lengths)


def inputs(*lead: int, heads: int = HEADS, kv_heads: int = KV_HEADS) -> tuple[list[Tensor], Tensor]:
    """q, k and v, and the gradient of the result."""
    *qkv, dout = (
        torch.randn(*lead, count, SIZE, device="cuda", dtype=torch.bfloat16)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    return [x.requires_grad_() for x in qkv], dout


def zigzag(
    peer: Path | None, lengths: Sequence[int], world: int, **options: Any
) -> Callable[..., Tensor]:
    """The drop-in function for q, k and v of `[1, tokens, heads, size]`, from either package."""
    package = peers.load_ring_flash_attn(peer) if peer else import_module("ring_flash_attn")
    if len(lengths) == 1:
        return partial(package.zigzag_ring_flash_attn_func, causal=True, **options)
    local = [n // world for n in lengths]
    boundaries = torch.tensor([0, *accumulate(local)], dtype=torch.int32, device="cuda")
    attend = partial(package.zigzag_ring_flash_attn_varlen_func, causal=True, **options)
    return lambda *qkv: attend(*(x.squeeze(0) for x in qkv), boundaries, max(local))[None]


def _drop_in(place: Place, lengths: tuple[int, ...]) -> Step:
    attend = zigzag(place.peer, lengths, place.world, group=place.join())
    qkv, dout = inputs(1, sum(lengths) // place.world)
    return lambda: torch.autograd.grad(attend(*qkv), qkv, dout)


def _llama(place: Place, lengths: tuple[int, ...]) -> Step:
    chunks = torch.arange(sum(lengths), device="cuda").chunk(2 * WORLD)
    positions = torch.cat([chunks[place.rank], chunks[-1 - place.rank]])
    return llama.training_step(zigzag(place.peer, lengths, WORLD, group=place.join()), positions)


def _attention(kind: str = "zigzag", left: int = -1, **options: Any) -> Contestant:
    def build(place: Place, lengths: tuple[int, ...]) -> Step:
        from ring_flash_attn import Layout, attention

        layout = getattr(Layout, kind)([0, *accumulate(lengths)], place.world)
        qkv, dout = inputs(len(layout.indices(place.rank)))
        given = with_values(options, HEADS) | {"group": place.join()}
        leaves = [*qkv, given["sinks"].requires_grad_()] if "sinks" in options else qkv
        attend = partial(attention, layout=layout, causal=True, window=(left, -1), **given)
        return lambda: torch.autograd.grad(attend(*qkv), leaves, dout)

    how = "strategy", "backend", "deterministic"
    return Contestant(build, left, {name: x for name, x in options.items() if name not in how})


def with_values(options: Mapping[str, Any], heads: int) -> dict[str, Any]:
    """`Tensor` stands for a value for each of the first `heads`."""
    per_head = 2 ** -torch.linspace(0.25, 8, HEADS, device="cuda")[:heads]
    return {name: per_head if x is Tensor else x for name, x in options.items()}


def _without_cudnn(place: Place, lengths: tuple[int, ...]) -> Step:
    """What `vendor` runs on most cards."""
    step = _attention(backend="vendor", strategy="ring").build(place, lengths)
    return sdpa_kernel(SDPBackend.FLASH_ATTENTION)(step)


class Rotater:
    """PyTorch's ring moves its buffers through an object like this."""

    def __init__(self, links: Links) -> None:
        self._links = links

    def exchange_buffers(self, buffer: Tensor) -> None:
        self._received = torch.empty_like(buffer)
        self._work = self._links.receive([self._received], buffer.nbytes, buffer)

    def next_buffer(self) -> Tensor:
        self._work.wait()
        return self._received


def _context_parallel(place: Place, lengths: tuple[int, ...]) -> Step:
    place.links.become(place.rank, place.world)
    peers.pytorch_context_parallel()._create_rotater = lambda *_, **__: Rotater(place.links)
    (q, k, v), dout = inputs(1, sum(lengths) // place.world)
    return partial(peers.context_parallel_step, q, k, v, dout)


_BOTH = {PEER: Contestant(_drop_in), "ours, drop-in": Contestant(_drop_in)}
_LLAMA = Contestant(_llama, core=Contestant(_drop_in))
_BACKENDS = {
    PEER: Contestant(_drop_in),
    "vendor": _attention(backend="vendor", strategy="ring"),
    "vendor, without cuDNN": Contestant(_without_cudnn),
    "triton": _attention(backend="triton", strategy="ring"),
}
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
            "dropout": _attention(dropout_p=0.1, seed=0),
            "deterministic": _attention(deterministic=True),
        },
    ),
    "strategies": Workload(
        ONE_DOCUMENT,
        {name: _attention(strategy=name) for name in ("ring", "direct", "allgather", "ulysses")},
    ),
    "backends": Workload(ONE_DOCUMENT, _BACKENDS),
    "backends-3-documents": Workload((2048, 59136, 4352), _BACKENDS),
    "backends-64-documents": Workload((1024,) * 64, _BACKENDS),
    "llama": Workload((2**17,), dict.fromkeys(_BOTH, _LLAMA), llama.LAYERS, llama.LAYER_WEIGHTS),
}
