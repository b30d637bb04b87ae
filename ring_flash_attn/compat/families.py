"""The six families of functions, and how each one's arguments describe a rank's tokens.

`describe` runs where `torch.compile` traces, so it only complains. `read` runs inside the op.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..comm.agreement import Fields
from ..comm.transport import Ranks
from ..planning.boundaries import Array, read_boundaries
from ..planning.cache import Cache
from ..planning.layout import Layout
from ..planning.limits import MAX_TOKENS, is_integer
from ..runtime.call import Arguments, Call, Sharding
from ..runtime.examine import READERS, Shard, layout_shard
from ..runtime.registered import snapshot
from . import llama3

Given = dict[str, Any]  # A function's arguments, by name.

_ANY_SHARDS = "attention() with a Layout takes shards of any length"
_layouts: Cache[tuple[Layout, str]] = Cache()


class Family(NamedTuple):
    prefix: str  # Of its functions' names. Also its module's name, and its key in `READERS`.
    class_name: str
    holds: str  # What rank r of W holds, for docstrings.
    cut: Callable[[Array, int], Layout] | None
    extra: tuple[str, ...] = ()  # The arguments that follow the tensors.
    raw_extra: tuple[str, ...] = ()  # Those that `_forward` and `_backward` add.

    def dims(self) -> tuple[str, ...]:
        """What comes before the heads."""
        return ("tokens",) if self.extra else ("batch", "tokens")

    def describe(self, arguments: Arguments, given: Given) -> Sharding:
        if not self.extra:
            return Sharding(self.prefix)
        if "cu_seqlens" in given:
            return Sharding(self.prefix, _boundaries(arguments, given, "cu_seqlens"))
        heads = given["heads_k_stride"]
        if not (is_integer(heads) and 1 <= heads <= MAX_TOKENS):
            arguments.complain("heads_k_stride", heads, "pass a number of K/V heads, 1 or more")
            heads = 1
        return Sharding(
            self.prefix,
            _boundaries(arguments, given, "cu_seqlens_q"),
            _boundaries(arguments, given, "cu_seqlens_k"),
            [int(heads), *_ends(arguments, given["local_k_slice"])],
        )

    def read(self, call: Call, ranks: Ranks) -> Shard:
        if call.q.dim() != len(self.dims()) + 2:
            raise ValueError(
                f"q has shape {tuple(call.q.shape)}; "
                f"the {self.prefix} functions take [{', '.join(self.dims())}, heads, head_dim]"
            )
        tokens, name = call.q.shape[-3], "cu_seqlens" if self.cut else "cu_seqlens_q"
        local = read_boundaries(tokens if call.boundaries is None else call.boundaries, name)
        if local[-1] > tokens:
            raise ValueError(
                f"{name} ends at {local[-1]}, but q has {tokens} tokens; "
                "pass the boundaries of this rank's shard, not those of the whole pack"
            )
        if self.cut is None:
            shard = llama3.shard(local, call, ranks)
            lengths = {f"the token count ({_ANY_SHARDS})": tokens}
            return shard._replace(fields={"the function": self.prefix, **lengths, **shard.fields})

        layout, shown = _layouts.get(
            (self.prefix, ranks.size, local.tobytes()),
            lambda: self._layout(local, ranks.size),
            weight=ranks.size * tokens,
        )
        what = "cu_seqlens" if self.extra else "the token count"
        fields: Fields = {"the function": self.prefix, f"{what} ({_ANY_SHARDS})": shown}
        return layout_shard(layout, call, ranks)._replace(fields=fields)

    def _layout(self, local: Array, world_size: int) -> tuple[Layout, str]:
        """The layout that gives every rank these boundaries, and how they look in an error."""
        lengths = np.diff(local)
        # A lone rank holds the whole of each document, however it is halved.
        if self.cut == Layout.zigzag and world_size > 1 and (odd := lengths[lengths % 2 > 0]).size:
            raise ValueError(
                f"{'cu_seqlens gives a document' if self.extra else 'q has'} {odd[0]} tokens on "
                "this rank, but a zigzag shard is two equal chunks; pad to a multiple of "
                f"{2 * world_size} before sharding, or use attention() with Layout.zigzag"
            )
        layout = self.cut(local * world_size, world_size)  # type: ignore[misc]
        if not self.extra:
            return layout, str(local[-1])
        return layout, str(local.tolist()) if len(local) <= 8 else f"those of {layout}"


def _boundaries(arguments: Arguments, given: Given, name: str) -> Tensor:
    return snapshot(arguments.tensor(name, given[name]))


def _ends(arguments: Arguments, keys: Any) -> list[int]:
    if isinstance(keys, slice) and (keys.step is None or _index(keys.step, 1) == 1):
        start, stop = _index(keys.start, 0), _index(keys.stop, MAX_TOKENS)
        if start is not None and stop is not None:
            return [start, stop]
    arguments.complain(
        "local_k_slice", keys, "pass the slice from llama3_flash_attn_prepare_cu_seqlens"
    )
    return [0, 0]


def _index(value: Any, default: int) -> int | None:
    if value is None:
        return default
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    return int(value) if is_integer(value) and -MAX_TOKENS <= value <= MAX_TOKENS else None


_VARLEN = "cu_seqlens", "max_seqlen"

RING = Family("ring_flash_attn", "RingFlashAttnFunc", "chunk r of W", Layout.contiguous)
ZIGZAG = Family(
    "zigzag_ring_flash_attn", "ZigZagRingFlashAttnFunc", "chunks r and 2W-1-r of 2W", Layout.zigzag
)
STRIPE = Family("stripe_flash_attn", "StripeFlashAttnFunc", "tokens r, r+W, ...", Layout.striped)
RING_VARLEN = Family(
    "ring_flash_attn_varlen",
    "RingFlashAttnVarlenFunc",
    "chunk r of W of each document",
    partial(Layout.contiguous, per_document=True),
    _VARLEN,
)
ZIGZAG_VARLEN = Family(
    "zigzag_ring_flash_attn_varlen",
    "ZigZagRingFlashAttnVarlenFunc",
    "chunks r and 2W-1-r of 2W of each document",
    Layout.zigzag,
    _VARLEN,
    ("half_index0", "half_index1"),
)
LLAMA3 = Family(
    "llama3_flash_attn_varlen",
    "Llama3FlashAttnVarlenFunc",
    "chunk r of W of the whole pack",
    None,  # Its arguments differ by rank, and determine no layout.
    (
        "cu_seqlens_q",
        "cu_seqlens_k",
        "max_seqlen_q",
        "max_seqlen_k",
        "heads_k_stride",
        "local_k_slice",
    ),
)

FAMILIES = RING, ZIGZAG, STRIPE, RING_VARLEN, ZIGZAG_VARLEN, LLAMA3
READERS.update({family.prefix: family.read for family in FAMILIES})
