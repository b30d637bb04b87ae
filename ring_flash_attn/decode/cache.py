"""`ShardedKVCache`: one layer's K and V, left where the ring's prefill put them.

Where each token will go is fixed when the cache is made. So its only state is one counter, which
lives on the device, and a CUDA graph can capture a whole step. A sequence's rows on a rank are

    | padding | its share of the prompt | every W-th new token | a spare row |

with the prompts padded in front, so that all sequences append at the same row. Tokens of other
ranks are written to the spare row, which nothing reads.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..comm.agreement import Fields, agreed
from ..comm.transport import Transport, transport_of
from ..kernels.decode import Share
from ..kernels.tables import capturing
from ..planning.eager import eager
from ..planning.fields import ALIGNMENT
from ..planning.layout import Layout, check_length
from ..planning.limits import MAX_CACHE_ROWS, is_integer
from ..planning.spans import Window
from ..runtime.call import Arguments, autocast
from ..runtime.shards import check_world
from ..runtime.validate import check_heads, check_types
from .checks import autocast_to, read_inputs
from .step import Options, step


class ShardedKVCache:
    """The keys and values of one layer, spread over the ranks of `group`. Inference only.

    Every rank makes it, and then calls its methods with the same arguments.

    Args:
        k: This rank's keys of the prompt, as `attention` took them. They are copied. Each document
            of each batch row becomes a sequence, and the sequences are the batch from here on.
        v: Like `k`, with a head size of its own.
        layout: Which tokens of the prompt each rank holds.
        capacity: The most tokens that a sequence may reach, its prompt included, over all ranks.
        group: A process group or 1-D `DeviceMesh`. By default all ranks, if there are any.

    Raises:
        ValueError: On every rank, if any rank's input is bad or the ranks disagree.
    """

    @eager
    def __init__(self, k: Tensor, v: Tensor, layout: Layout, *, capacity: int, group: Any = None):
        self._transport = transport = transport_of(group)

        def prepare() -> tuple[torch.device, Fields]:
            (keys, values), fields = _validate(k, v, layout, capacity, transport)
            self._fill(keys, values, layout, capacity)
            return keys.device, fields

        agreed(transport, True, prepare, transport.connect)

    def _fill(self, k: Tensor, v: Tensor, layout: Layout, capacity: int) -> None:
        transport, prompts = self._transport, np.diff(layout._boundaries)
        self._capacity, self._room = int(capacity), int(capacity - prompts.max(initial=0))
        index = layout._cut.indices(transport.rank)
        document = np.searchsorted(layout._boundaries, index, side="right") - 1
        ends = np.searchsorted(index, layout._boundaries)
        held = int(np.diff(ends).max(initial=0))
        row = np.arange(len(index)) - ends[document + 1] + held

        # New tokens go round the ranks, from where a layout leaves off dealing its leftovers.
        turn = (transport.rank - layout.num_tokens) % transport.size
        turns = -(-self._room // transport.size)
        new = np.minimum(turn + transport.size * np.arange(turns + 1), self._room)
        positions = np.hstack([np.full((len(prompts), held), -1), prompts[:, None] + new])
        positions[document, row] = index - layout._boundaries[document]
        slots = np.full(self._room + 1, held + turns)
        slots[new[new < self._room]] = held + np.flatnonzero(new < self._room)

        def upload(x: Any) -> Tensor:
            return torch.from_numpy(x).to(k.device)

        with torch.inference_mode(False):  # Else only that mode could append.
            self._k, self._v = (_allocate(x, len(prompts), held + turns + 1) for x in (k, v))
            self._count = torch.zeros((), dtype=torch.int64, device=k.device)  # Of new tokens.
        for rows, x in ((self._k, k), (self._v, v)):
            rows.unflatten(0, (len(x), len(prompts)))[:, upload(document), upload(row)] = x
        self._prompts, self._slots = upload(np.tile(prompts, len(k))), upload(slots)
        self._positions = upload(np.tile(positions, (len(k), 1)))
        self._steps = torch.arange(self._room, device=k.device)
        self._known_count: int | None = 0  # None once a graph can append behind the host's back.
        self._reaches: dict[tuple[int, Window], Tensor] = {}

    @property
    def lengths(self) -> Tensor:
        """`[batch]`, int64: each sequence's tokens over all ranks, and so the next position."""
        return self._prompts + self._count

    @eager
    def append(self, k: Tensor, v: Tensor) -> None:
        """Add `[batch, tokens, K/V heads, head_dim]`, the same on every rank. Each keeps its share.

        Raises:
            ValueError: If they do not fit, in shape or in number. The cache is then unchanged.
        """
        k, v = (autocast_to(self._k.dtype, x) for x in read_inputs(Arguments(), k=k, v=v))
        check_types(**{"the cache": self._k, "k": k, "v": v})
        tokens = k.shape[1] if k.dim() == 4 else "tokens"
        for name, x, rows in (("k", k, self._k), ("v", v, self._v)):
            if x.shape != (shape := (len(rows), tokens, *rows.shape[2:])):
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}; pass [{', '.join(map(str, shape))}]: "
                    "the new tokens of every sequence, whole on every rank"
                )
        self._reserve(k.shape[1])
        slots = self._slots[(self._steps[: k.shape[1]] + self._count).clamp_(max=self._room)]
        self._k.index_copy_(1, slots, k)
        self._v.index_copy_(1, slots, v)
        self._count += k.shape[1]

    @eager
    def attend(
        self,
        q: Tensor,
        *,
        causal: bool = True,
        window: tuple[int, int] = (-1, -1),
        scale: float | None = None,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        backend: str = "auto",
        check: bool = True,
        return_lse: bool = False,
    ) -> Any:
        """Attention of each sequence's last 1 to 16 tokens: append their K and V first.

        `causal` and `window` are those of `attention`, and the rest those of `decode_attention`.
        """

        def read(q: Tensor, arguments: Arguments) -> tuple[Share, Fields]:
            reach = Window.of(arguments.flag("causal", causal), arguments.window(window))
            if arguments.error:
                raise ValueError(arguments.error)
            if len(q) != len(self._k):
                raise ValueError(
                    f"q has shape {tuple(q.shape)}, but the cache holds {len(self._k)} sequences, "
                    "one for each document of each batch row; pass queries for all of them"
                )
            # After a graph has overfilled the cache, a span takes in the spare row: out of range.
            bounds = (self._reach(q.shape[1], reach) + self._count).clamp_(min=0)
            first, stop = torch.searchsorted(self._positions, bounds, out_int32=True).chunk(2, 1)
            fields: Fields = {"the call": "attend", "causal and window": tuple(reach)}
            fields["the tokens appended"] = self._known_count
            return Share(self._k[:, :-1], self._v[:, :-1], stop, first), fields

        options = Options(scale, softcap, sinks, backend, check, return_lse)
        return step(q, read, ("the cached k", "the cached v"), options, self._transport)

    def _reserve(self, tokens: int) -> None:
        count, captured = self._known_count, capturing(self._k.device)
        if count is None:
            count = 0 if captured else int(self._count)
        if count + tokens > self._room:
            raise ValueError(
                f"the cache is full: its longest sequence has {self._capacity - self._room + count}"
                f" tokens, and {tokens} more would pass its capacity of {self._capacity}; "
                "make it with a larger capacity"
            )
        self._known_count = None if captured or self._known_count is None else count + tokens

    def _reach(self, queries: int, window: Window) -> Tensor:
        """Before any append, the first position that each query sees; then, one past its last."""
        if (reach := self._reaches.get((queries, window))) is None:
            place = torch.arange(-queries, 0, device=self._k.device)
            first, stop = place - window.left, (place + 1 + window.right).clamp(max=0)
            reach = self._prompts[:, None] + torch.cat([first, stop])
            if not capturing(reach.device):  # Else it has no values until a replay.
                self._reaches[queries, window] = reach
        return reach


def _allocate(x: Tensor, documents: int, rows: int) -> Tensor:
    """Each head's vector is aligned, or the kernels would copy the cache for every token."""
    batch, _, heads, size = x.shape
    width = size + -size % (ALIGNMENT // x.element_size())
    return x.new_empty((batch * documents, rows, heads, width))[..., :size]


def _validate(
    k: Any, v: Any, layout: Any, capacity: Any, transport: Transport
) -> tuple[list[Tensor], Fields]:
    k, v = autocast(*read_inputs(Arguments(), k=k, v=v))
    if not isinstance(layout, Layout):
        raise ValueError(f"layout is a {type(layout).__name__}; pass the Layout of the prompt")
    check_world(layout, transport)
    if k.dim() not in (3, 4) or v.dim() != k.dim() or v.shape[:-2] != k.shape[:-2]:
        raise ValueError(
            f"k has shape {tuple(k.shape)} and v {tuple(v.shape)}; "
            "pass both as [tokens, heads, head_dim] or as [batch, tokens, heads, head_dim]"
        )
    check_types(k=k, v=v)
    check_heads(k, k, v, "kkv")
    check_length(k, "k", -3, layout._cut.counts[transport.rank], f"rank {transport.rank}")
    transport.check_device(k.device, "k", point_to_point=False)
    if capturing(k.device):
        raise ValueError("a CUDA graph is being captured; make the cache before that")
    longest = int(np.diff(layout._boundaries).max(initial=0))
    if not is_integer(capacity) or not longest <= capacity <= MAX_CACHE_ROWS:
        raise ValueError(
            f"capacity is {capacity!r}; pass the most tokens that a sequence may reach over all "
            f"ranks, from the {longest} of the longest prompt to the limit of {MAX_CACHE_ROWS}"
        )
    k, v = (x if x.dim() == 4 else x[None] for x in (k, v))
    return [k, v], {
        "the call": "ShardedKVCache",
        "layout": layout,
        "capacity": capacity,
        "batch size": len(k),
        "K/V heads": k.shape[2],
        "head size": k.shape[3],
        "head size of v": v.shape[3],
        "dtype": k.dtype,
        "device": k.device.type,
    }
