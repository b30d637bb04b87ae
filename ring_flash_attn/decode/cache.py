"""`ShardedKVCache`: one layer's K and V, left where the ring's prefill put them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..comm.agreement import Fields, agreed
from ..comm.transport import transport_of
from ..kernels.decode import Share
from ..kernels.tables import capturing
from ..planning.boundaries import Array, Integers
from ..planning.eager import eager
from ..planning.layout import Layout
from ..planning.mask import Window
from ..runtime.call import Arguments, Sharding
from ..runtime.validate import validate
from . import checks
from .checks import autocast_to, read_inputs
from .rows import Rows, turn_lengths, upload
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
            (keys, values), fields = checks.read_prompt(k, v, layout, capacity, transport)
            self._fill(keys, values, layout, int(capacity))
            return keys.device, fields

        agreed(transport, True, prepare, transport.connect)

    def _fill(self, k: Tensor, v: Tensor, layout: Layout, capacity: int) -> None:
        count = len(k) * (len(layout._boundaries) - 1)
        empty, lengths = Rows.empty(k, v, count, capacity), turn_lengths(layout, count)
        self._rows = empty.with_turn(k, v, layout, self._transport.rank, 0 * lengths)
        with torch.inference_mode(False):  # Else only that mode could append.
            self._lengths = upload(lengths, k).clone()
        self._host_lengths: Array | None = lengths  # None once a graph can change them unseen.
        self._sequences = torch.arange(count, device=k.device)[:, None]
        self._captured = False
        self._offsets: dict[tuple[int, Window], Tensor] = {}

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
        rows = self._rows
        k, v = (autocast_to(rows.k.dtype, x) for x in read_inputs(Arguments(), k=k, v=v))
        leading = len(rows.k), k.shape[1] if k.dim() == 4 else "tokens"
        what = "the new tokens of every sequence, whole on every rank"
        checks.check_new_tokens(k, v, rows, leading, what)
        count, captured = k.shape[1], self._capturing()
        held = np.zeros(1, np.int64) if captured else self._read_lengths()
        checks.check_room(held, count, rows.capacity)

        position = self._lengths[:, None]
        if count != 1:
            position = position + torch.arange(count, device=k.device)
        position = position.clamp(max=rows.capacity)
        # For a token that another rank keeps, the search finds this rank's next row. To write
        # there is harmless, unless that row's own token comes in the same call. So where there
        # are several tokens, other ranks' go to the last row, which is spare.
        row = torch.searchsorted(rows.positions, position)
        if count != 1:
            row.masked_fill_(rows.positions.gather(1, row) != position, rows.k.shape[1] - 1)
        rows.k[self._sequences, row], rows.v[self._sequences, row] = k, v
        self._lengths += count
        self._host_lengths = None if captured or self._host_lengths is None else held + count

    @eager
    def truncate(self, lengths: Integers) -> None:
        """Keep only the first `lengths[i]` tokens of sequence i, as after a rejected draft.

        Raises:
            ValueError: If a sequence has fewer. The cache is then unchanged.
        """
        if self._capturing():
            (kept,) = read_inputs(Arguments(), lengths=lengths)
            checks.check_integers("lengths", kept, 1, self._lengths)
            self._host_lengths = None
        else:
            wanted = checks.read_kept(lengths, self._read_lengths())
            kept = upload(wanted, self._lengths)
            self._host_lengths = None if self._host_lengths is None else wanted
        # A replay cannot raise. So the sequence counts as overfilled, and its results are NaN.
        capacity = self._rows.capacity
        broken = (kept < 0) | (kept > self._lengths) | (self._lengths > capacity)
        self._lengths.copy_(kept.masked_fill(broken, capacity + 1))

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
        arguments, transport, rows = Arguments(), self._transport, self._rows
        check, return_lse = arguments.flag("check", check), arguments.flag("return_lse", return_lse)

        def prepare() -> tuple[Turn, Fields]:
            if capturing(rows.k.device):
                raise ValueError("a CUDA graph is being captured; call extend outside it")
            given = [autocast_to(rows.k.dtype, x) for x in read_inputs(arguments, q=q, k=k, v=v)]
            if sinks is not None:
                read_inputs(arguments, sinks=sinks)
            call = arguments.call(
                q, k, v, Sharding("layout", arguments.layout(layout)), group=transport,
                causal=causal, window=window, scale=scale, softcap=softcap, sinks=sinks,
                backend=backend, dropout_p=0.0, alibi_slopes=None, deterministic=False,
            )._replace(q=given[0], k=given[1], v=given[2])  # fmt: skip
            if call.error:
                raise ValueError(call.error)
            request, held = validate(call, transport), self._read_lengths()
            checks.check_new_tokens(call.k, call.v, rows, call.k.shape[:-2], "this rank's tokens")
            checks.check_documents(layout, request.spec.shape.batch, len(held))
            checks.check_room(held, new := turn_lengths(layout, len(held)), rows.capacity)
            extended = rows.with_turn(
                call.k, call.v, layout, transport.rank, held, may_grow=not self._captured
            )
            fields = {"the call": "extend", "the cache's lengths": held.tolist(), **request.fields}
            return Turn(call, request, extended, held + new, transport), fields

        def finish(turn: Turn) -> tuple[Turn, tuple[Tensor, Tensor]]:
            with torch.cuda.device_of(rows.k):  # Triton launches on the current device.
                return turn, turn.attend()

        turn, (out, lse) = agreed(transport, check, prepare, finish)
        self._keep(turn)
        return (out, lse) if return_lse else out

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
            rows = self._rows
            visible = Window.of(arguments.flag("causal", causal), arguments.window(window))
            if arguments.error:
                raise ValueError(arguments.error)
            if len(q) != len(rows.k):
                raise ValueError(
                    f"q has shape {tuple(q.shape)}, but the cache holds {len(rows.k)} sequences, "
                    "one for each document of each batch row; pass queries for all of them"
                )
            # A row's position is at most the capacity. So for a sequence that a graph has
            # overfilled, `stop` lies past the rows that the kernels get, and they return NaN.
            bounds = self._lengths[:, None] + self._window_offsets(q.shape[1], visible)
            first, stop = torch.searchsorted(rows.positions, bounds, out_int32=True).chunk(2, 1)
            fields: Fields = {"the call": "attend", "causal and window": tuple(visible)}
            known = self._host_lengths
            fields["the cache's lengths"] = None if known is None else known.tolist()
            return Share(rows.k[:, :-1], rows.v[:, :-1], stop, first), fields

        options = Options(scale, softcap, sinks, backend, check, return_lse)
        return step(q, read, ("the cached k", "the cached v"), options, self._transport)

    def _keep(self, turn: Turn) -> None:
        """Makes a turn that has succeeded part of the cache, in the tensors that graphs read."""
        rows, table = turn.rows, self._rows.positions
        if rows.positions.shape == table.shape:
            rows = rows._replace(positions=table.copy_(rows.positions))
        self._rows = rows
        self._lengths.copy_(upload(turn.lengths, self._lengths))
        self._host_lengths = None if self._host_lengths is None else turn.lengths

    def _capturing(self) -> bool:
        self._captured |= (found := capturing(self._lengths.device))
        return found

    def _read_lengths(self) -> Array:
        """Waits for the device if a graph may have changed them."""
        return self._lengths.cpu().numpy() if self._host_lengths is None else self._host_lengths

    def _window_offsets(self, queries: int, window: Window) -> Tensor:
        """Where each query's window starts, then where each stops, from the sequence's end."""
        captured = self._capturing()
        if (offsets := self._offsets.get((queries, window))) is None:
            place = torch.arange(-queries, 0, device=self._lengths.device)
            offsets = torch.cat([place - window.left, (place + 1 + window.right).clamp(max=0)])
            if not captured:  # Else it has no values until a replay.
                self._offsets[queries, window] = offsets
        return offsets
