"""The three ways in which a call says which tokens each rank holds."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..comm.agreement import Fields
from ..comm.transport import Transport
from ..planning.boundaries import Array, read_boundaries
from ..planning.layout import Layout, decode
from ..planning.limits import MAX_TOKENS
from ..planning.mask import Window
from ..planning.seams import NO_SEAMS, Seams
from ..planning.spans import Queries
from .call import Call

_ANY_SHARDS = "attention() with a Layout takes shards of any length"
_KEY_COUNT = f"the token count of k ({_ANY_SHARDS})"
_PREPARE = "pass what llama3_flash_attn_prepare_cu_seqlens returns for this rank"
# By the prefix of the drop-in functions whose ranks all have the same boundaries.
_CUTS: dict[str, Callable[[Array, int], Layout]] = {
    "ring_flash_attn": Layout.contiguous,
    "zigzag_ring_flash_attn": Layout.zigzag,
    "stripe_flash_attn": Layout.striped,
    "ring_flash_attn_varlen": partial(Layout.contiguous, per_document=True),
    "zigzag_ring_flash_attn_varlen": Layout.zigzag,
}


class Shard(NamedTuple):
    layout: Layout
    rows: int  # Leading rows that hold tokens. Any others are padding.
    documents: int
    fields: Fields
    kv_layout: Layout | None = None  # If the keys are not the queries' tokens.
    queries: Queries | None = None  # If the rank states its own, it gathers all keys,
    gathered_heads: int = 0  # so many heads at a time,
    seams: Seams = NO_SEAMS  # and this is what its neighbours must confirm.


def read(call: Call, transport: Transport) -> Shard:
    if call.sharding == "layout":
        return _from_layout(call, transport)
    prefix, packed = call.sharding, call.boundaries is not None
    if call.q.dim() != 4 - packed:
        raise ValueError(
            f"q has shape {tuple(call.q.shape)}; "
            f"the {prefix} functions take [{'batch, ' * (not packed)}tokens, heads, head_dim]"
        )
    tokens, name = call.q.shape[-3], "cu_seqlens" if prefix in _CUTS else "cu_seqlens_q"
    local = read_boundaries(call.boundaries if packed else tokens, name)  # type: ignore[arg-type]
    if local[-1] > tokens:
        raise ValueError(
            f"{name} ends at {local[-1]}, but q has {tokens} tokens; "
            "pass the boundaries of this rank's shard, not those of the whole pack"
        )
    shard = (_from_equal_shards if prefix in _CUTS else _from_ranges)(local, call, transport)
    return shard._replace(fields={"the function": prefix, **shard.fields})


def check_world(layout: Layout, transport: Transport, name: str = "layout") -> None:
    if layout.world_size == transport.size:
        return
    if transport.size == 1 and transport.group is None:
        raise ValueError(
            f"{name} is for {layout.world_size} ranks, but there is no process group; "
            "call torch.distributed.init_process_group first"
        )
    raise ValueError(
        f"{name} has world_size {layout.world_size}, but the group has {transport.size} ranks; "
        "make the layout for this group, or pass the group that it was made for"
    )


def _from_layout(call: Call, transport: Transport) -> Shard:
    given: Any = call.boundaries, call.key_boundaries
    layout, keys = (decode(x) if isinstance(x, Tensor) else x for x in given)
    rows = check_share(call.q, "q", layout, transport)
    if keys is None:
        check_share(
            call.k, "k", layout, transport, more=", or pass kv_layout if keys are other tokens"
        )
    else:
        check_share(call.k, "k", keys, transport, "kv_layout")
        if len(keys._boundaries) != len(layout._boundaries):
            raise ValueError(
                f"kv_layout has {len(keys._boundaries) - 1} documents, but layout "
                f"{len(layout._boundaries) - 1}; pass a layout of the same documents' keys"
            )
    keys = None if keys == layout else keys
    return Shard(
        layout, rows, len(layout._boundaries) - 1, {"layout": layout, "kv_layout": keys}, keys
    )


def check_share(
    x: Tensor,
    name: str,
    layout: Layout,
    transport: Transport,
    given: str = "layout",
    more: str = "",
) -> int:
    """The tokens of `x`, which are those that the layout gives this rank."""
    check_world(layout, transport, given)
    if x.shape[-3] != (rows := int(layout._cut.counts[transport.rank])):
        raise ValueError(
            f"{name} has {x.shape[-3]} tokens (shape {tuple(x.shape)}), but the {given} gives "
            f"rank {transport.rank} {rows}; pass [tokens, heads, head_dim] or "
            f"[batch, tokens, heads, head_dim], cut with {given}.shard{more}"
        )
    return rows


def _from_equal_shards(local: Array, call: Call, transport: Transport) -> Shard:
    """The layout that gives every rank these boundaries."""
    packed, tokens, keys = call.boundaries is not None, call.q.shape[-3], call.k.shape[-3]
    if packed and keys != tokens:
        raise ValueError(
            f"k has {keys} tokens, but q {tokens}, and one cu_seqlens describes both; pass equally "
            "many, or use attention() with kv_layout"
        )
    cut = partial(_spread, _CUTS[call.sharding], transport.size)
    layout, rows = cut(local, "cu_seqlens gives a document" if packed else "q has"), int(local[-1])
    shown = rows if not packed else local.tolist() if len(local) <= 8 else f"those of {layout}"
    fields: Fields = {f"{'cu_seqlens' if packed else 'the token count'} ({_ANY_SHARDS})": shown}
    fields |= {} if packed else {_KEY_COUNT: keys}
    kv_layout = None if keys == tokens else cut(np.array([0, keys]), "k has")
    return Shard(layout, rows, len(local) - 1, fields, kv_layout)


def _spread(cut: Callable[[Array, int], Layout], world: int, local: Array, whose: str) -> Layout:
    lengths = np.diff(local)
    # A lone rank holds the whole of each document, however it is halved.
    if cut == Layout.zigzag and world > 1 and (odd := lengths[lengths % 2 > 0]).size:
        raise ValueError(
            f"{whose} {odd[0]} tokens on this rank, but a zigzag shard is two equal chunks; pad to "
            f"a multiple of {2 * world} before sharding, or use attention() with Layout.zigzag"
        )
    return cut(local * world, world)


def _from_ranges(queries: Array, call: Call, transport: Transport) -> Shard:
    """The llama3 functions: each rank states its documents' queries, and their keys."""
    (heads, *ends), tokens, rows = call.numbers, len(call.q), int(queries[-1])
    for name, x in (("q", call.q), ("k", call.k)):
        if transport.size * len(x) > MAX_TOKENS:
            raise ValueError(
                f"{name} has {len(x)} tokens on each of {transport.size} ranks, past the limit of "
                f"{MAX_TOKENS} (2^31 - 1) in a pack; split the pack"
            )
    total, cross = transport.size * len(call.k), len(call.k) != tokens
    keys = read_boundaries(call.key_boundaries, "cu_seqlens_k")  # type: ignore[arg-type]
    if len(keys) != len(queries):
        raise ValueError(
            f"cu_seqlens_k has {len(keys) - 1} documents, but cu_seqlens_q {len(queries) - 1}; "
            f"{_PREPARE}"
        )
    offered = range(total)[slice(*ends)]
    if keys[-1] > len(offered):
        raise ValueError(
            f"cu_seqlens_k ends at {keys[-1]}, but local_k_slice takes {len(offered)} of the "
            f"{total} gathered keys; {_PREPARE}"
        )
    keys += offered.start
    start = transport.rank * tokens
    # Arguments that were prepared for a shorter pack would point at other tokens' keys.
    if 0 < rows < tokens and not cross and keys[-1] != start + rows:
        raise ValueError(
            f"cu_seqlens_q ends at {rows}, but q has {tokens} tokens, and the keys do not end "
            f"there too; pass padded_length={total} to llama3_flash_attn_prepare_cu_seqlens"
        )

    window = Window.of(call.causal, call.window)
    document = np.repeat(np.arange(len(queries) - 1), np.diff(queries))
    # As in FlashAttention, a document's last query lines up with its last key. Only a query whose
    # own key is there too knows better.
    token = place = np.arange(rows) + start
    if call.causal or cross:
        place = np.arange(rows) + (keys - queries)[document + 1]
    first, stop = (
        edge.clip(keys[document], keys[document + 1])
        for edge in (place - window.left, place + window.right + 1)
    )
    fields: Fields = {f"the token count ({_ANY_SHARDS})": tokens, _KEY_COUNT: len(call.k)}
    fields["heads_k_stride"] = heads
    layout, kv_layout = (
        Layout.contiguous(transport.size * len(x), transport.size) for x in (call.q, call.k)
    )
    stated = Queries(token if cross else place, document, place, first, stop)
    shard = Shard(layout, rows, len(queries) - 1, fields, None, stated, heads)
    if cross:  # No rule says which keys belong to which queries.
        return shard._replace(kv_layout=kv_layout)
    return shard._replace(seams=Seams.of(queries, keys, start, start + tokens, call.causal))
