"""`ShardedKVCache`: one layer's K and V, left where the ring's prefill put them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..comm.agreement import Fields, agreed
from ..comm.transport import Transport, transport_of
from ..kernels.decode import Share
from ..kernels.tables import capturing
from ..planning.boundaries import Array, Integers, integer_array
from ..planning.eager import eager
from ..planning.layout import Layout, check_length
from ..planning.limits import MAX_CACHE_ROWS, is_integer
from ..planning.mask import Window
from ..runtime.call import Arguments, Sharding, autocast
from ..runtime.shards import check_world
from ..runtime.validate import check_heads, check_types, validate
from .checks import autocast_to, check_integers, read_inputs
from .rows import Deal, allocate, written
from .step import Options, step
from .turn import Turn


class ShardedKVCache:
    """The keys and values of one layer, spread over the ranks of `group`. Inference only.

    Every rank makes it, and then calls its methods alike.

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
        count, self._capacity = len(k) * (len(layout._boundaries) - 1), int(capacity)
        nothing = np.zeros((count, 0), np.int64), np.zeros(count, np.int64)
        deal = Deal.of(*nothing, layout, self._transport.rank, self._capacity)
        self._k, self._v = (written(allocate(x, count, 0), deal, x) for x in (k, v))
        with torch.inference_mode(False):  # Else only that mode could append.
            self._positions = torch.tensor(deal.positions, device=k.device)
            self._lengths = torch.tensor(deal.lengths, device=k.device)
        self._sequences = torch.arange(count, device=k.device)[:, None]
        self._known: Array | None = deal.lengths  # None once a graph can change them unseen.
        self._captured = False
        self._reaches: dict[tuple[int, Window], Tensor] = {}

    @property
    def lengths(self) -> Tensor:
        """`[batch]`, int64: each sequence's tokens over all ranks, and so the next position."""
        return self._lengths.clone()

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
        count, captured = k.shape[1], self._capturing()
        self._check_room(np.zeros(1, np.int64) if captured else self._read(), count)
        position = self._lengths[:, None]
        if count != 1:
            position = position + torch.arange(count, device=k.device)
        position = position.clamp(max=self._capacity)
        # Another rank's token lands on the row of a later one, so it must not race with that.
        row = torch.searchsorted(self._positions, position)
        if count != 1:
            row.masked_fill_(self._positions.gather(1, row) != position, self._k.shape[1] - 1)
        self._k[self._sequences, row], self._v[self._sequences, row] = k, v
        self._lengths += count
        self._known = None if captured or self._known is None else self._known + count

    @eager
    def truncate(self, lengths: Integers) -> None:
        """Keep only the first `lengths[i]` tokens of sequence i, as after a rejected draft.

        Raises:
            ValueError: If a sequence has fewer. The cache is then unchanged.
        """
        if self._capturing():
            (kept,) = read_inputs(Arguments(), lengths=lengths)
            check_integers("lengths", kept, 1, self._k)
            self._known = None
        else:
            if isinstance(lengths, Tensor) and lengths.is_cuda:  # Afresh: a graph may refill it.
                lengths = lengths.cpu()
            wanted, held = integer_array(lengths, "lengths"), self._read()
            if len(wanted) != len(held):
                raise ValueError(
                    f"lengths has {len(wanted)} entries, but the cache holds {len(held)} "
                    "sequences; pass the tokens to keep of each"
                )
            if (bad := np.flatnonzero((wanted < 0) | (wanted > held))).size:
                raise ValueError(
                    f"lengths[{bad[0]}] is {wanted[bad[0]]}; pass the tokens to keep, from 0 to "
                    f"the {held[bad[0]]} that the sequence has"
                )
            kept = torch.from_numpy(wanted).to(self._k.device)
            self._known = None if self._known is None else wanted
        # A replay cannot raise. So the sequence counts as overfilled, and its results are NaN.
        broken = (kept < 0) | (kept > self._lengths) | (self._lengths > self._capacity)
        self._lengths.copy_(kept.masked_fill(broken, self._capacity + 1))

    @eager
    def extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Layout,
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
        """Add a turn of any length, which is sharded, and return this rank's attention for it.

        The turn has one document for each sequence, which may be empty. Its queries see their
        sequence so far. Arguments and results are those of `attention`.

        Raises:
            ValueError: On every rank, if any rank's input is bad or does not fit, or the ranks
                disagree. The cache is then unchanged.
        """
        arguments, transport = Arguments(), self._transport
        check, return_lse = arguments.flag("check", check), arguments.flag("return_lse", return_lse)

        def prepare() -> tuple[Any, Fields]:
            if capturing(self._k.device):
                raise ValueError("a CUDA graph is being captured; call extend outside it")
            given = [autocast_to(self._k.dtype, x) for x in read_inputs(arguments, q=q, k=k, v=v)]
            if sinks is not None:
                read_inputs(arguments, sinks=sinks)
            call = arguments.call(
                q, k, v, Sharding("layout", arguments.layout(layout)), group=transport,
                causal=causal, window=window, scale=scale, softcap=softcap, sinks=sinks,
                backend=backend, dropout_p=0.0, alibi_slopes=None, deterministic=False,
            )._replace(q=given[0], k=given[1], v=given[2])  # fmt: skip
            if call.error:
                raise ValueError(call.error)
            request, held = validate(call, transport), self._read()
            deal = self._deal(call.k, call.v, layout, held)
            rows = written(self._k, deal, call.k), written(self._v, deal, call.v)
            with torch.inference_mode(False):
                positions = torch.tensor(deal.positions, device=q.device)
            fields = {"the call": "extend", "the cache's lengths": held.tolist(), **request.fields}
            return (Turn(call, request, *rows, deal, transport), rows, positions, deal), fields

        def finish(prepared: Any) -> Any:
            with torch.cuda.device_of(self._k):  # Triton launches on the current device.
                return prepared[0].attend(), *prepared[1:]

        result, (self._k, self._v), positions, deal = agreed(transport, check, prepare, finish)
        fits = positions.shape == self._positions.shape  # In place, where graphs look for them.
        self._positions = self._positions.copy_(positions) if fits else positions
        self._lengths.copy_(torch.from_numpy(deal.lengths))
        self._known = None if self._known is None else deal.lengths
        return result if return_lse else result[0]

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
            # After a graph has overfilled a sequence, its span takes in the last row: out of range.
            bounds = self._lengths[:, None] + self._reach(q.shape[1], reach)
            first, stop = torch.searchsorted(self._positions, bounds, out_int32=True).chunk(2, 1)
            fields: Fields = {"the call": "attend", "causal and window": tuple(reach)}
            fields["the cache's lengths"] = None if self._known is None else self._known.tolist()
            return Share(self._k[:, :-1], self._v[:, :-1], stop, first), fields

        options = Options(scale, softcap, sinks, backend, check, return_lse)
        return step(q, read, ("the cached k", "the cached v"), options, self._transport)

    def _capturing(self) -> bool:
        self._captured |= (found := capturing(self._k.device))
        return found

    def _read(self) -> Array:
        """The lengths. Waits for the device if a graph may have changed them."""
        return self._lengths.cpu().numpy() if self._known is None else self._known

    def _check_room(self, lengths: Array, new: Array | int) -> None:
        if (total := lengths + new).max(initial=0) > self._capacity:
            at = total.argmax()
            raise ValueError(
                f"the cache is full: sequence {at} has {lengths[at]} tokens, and "
                f"{total[at] - lengths[at]} more would pass its capacity of {self._capacity}; "
                "make it with a larger capacity"
            )

    def _deal(self, k: Tensor, v: Tensor, layout: Layout, lengths: Array) -> Deal:
        """Where a turn goes, if it fits."""
        check_types(**{"the cache": self._k, "k": k})
        for name, x, rows in (("k", k, self._k), ("v", v, self._v)):
            if x.shape[-2:] != rows.shape[2:]:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}; pass the cache's {rows.shape[2]} heads "
                    f"of size {rows.shape[3]}"
                )
        batch, documents = len(k) if k.dim() == 4 else 1, np.diff(layout._boundaries)
        if batch * len(documents) != len(lengths):
            raise ValueError(
                f"layout has {len(documents)} documents in {batch} batch rows, but the cache holds "
                f"{len(lengths)} sequences; pass one document for each, which may be empty"
            )
        self._check_room(lengths, np.tile(documents, batch))
        positions, rank = self._positions.cpu().numpy(), self._transport.rank
        deal = Deal.of(positions, lengths, layout, rank, self._capacity)
        if self._captured and deal.positions.shape != positions.shape:
            raise ValueError(
                f"layout gives rank {rank} more tokens than it has rows for, and a CUDA graph has "
                "captured the cache, which therefore cannot grow; make a new cache and graph"
            )
        return deal

    def _reach(self, queries: int, window: Window) -> Tensor:
        """From a sequence's end, the first position that each query sees; then each one's stop."""
        captured = self._capturing()
        if (reach := self._reaches.get((queries, window))) is None:
            place = torch.arange(-queries, 0, device=self._k.device)
            reach = torch.cat([place - window.left, (place + 1 + window.right).clamp(max=0)])
            if not captured:  # Else it has no values until a replay.
                self._reaches[queries, window] = reach
        return reach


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
