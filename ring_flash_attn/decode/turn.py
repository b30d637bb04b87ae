"""Attention of a new turn, which is sharded, over a cache that holds its keys already.

A turn is short beside its cache, so the queries travel and the keys stay. Every rank attends all
queries to its own rows, and returns each part to its query's owner, who merges them. They go a
slice of the heads at a time, which bounds the memory and leaves every slice as even as the whole.
"""

import numpy as np
import torch
from torch import Tensor

from ..comm.transport import ALONE, Transfer, Transport
from ..kernels import decode as kernels
from ..planning import trapezoids
from ..planning.boundaries import Array
from ..planning.layout import Layout
from ..planning.mask import Mask, Window
from ..planning.runs import Ranges, ranges, starts
from ..planning.spec import Shape, accum_dtype
from ..runtime import run
from ..runtime.call import Call
from ..runtime.validate import Request
from .rows import Rows, turn_lengths, upload

_PART_ELEMENTS = 2**26  # Of one slice's results and of its keys, unless a single head has more.


class Turn:
    """One call of `extend`, which `attend` then runs.

    Making it sets aside its buffers and sends nothing, so that all ranks can hear of a failure.
    `rows` hold the turn's keys already, and `lengths` count its tokens.
    """

    def __init__(
        self, call: Call, request: Request, rows: Rows, lengths: Array, transport: Transport
    ) -> None:
        (layout, window, shape, *_), q, world = request.spec, call.q, transport.size
        self.rows, self.lengths = rows, lengths
        self._call, self._shape, self._transport = call, shape, transport
        seen, mask = _visible(rows, lengths, layout, window)  # type: ignore[arg-type]
        self._seen_rows = _indices(seen, q)
        queries, keys = (Layout.contiguous(tokens, 1) for tokens in mask.shape)
        self._local_call = call._replace(
            sinks=None, boundaries=queries, key_boundaries=keys, mask=mask, causal=False,
            window=[-1, -1], group=ALONE.name,
        )  # fmt: skip

        # Shards travel padded to the longest, as [ranks, batch, longest]. Each query has a slot.
        longest = int(layout._cut.counts.max())
        owner, row = np.divmod(layout._cut.gathered_rows(), max(longest, 1))
        slots = (owner * shape.batch + np.arange(shape.batch)[:, None]) * longest + row
        self._slots = upload(slots.ravel(), q)
        heads = _slice_size(shape, world * shape.batch * longest, int(lengths.sum()) // world)
        self._local_q = q.new_zeros((shape.batch, longest, heads, shape.head_dim))
        self._gathered_q = q.new_empty((world, *self._local_q.shape))
        # Each query is merged as a sequence of its own, since a CUDA grid allows the most blocks
        # along the axis that counts sequences.
        each = self._local_q.flatten(0, 1)[:, None]
        self._send_parts = kernels.new_parts(world, each, shape.v_head_dim)
        self._recv_parts = torch.empty_like(self._send_parts)
        self._out = q.new_empty((shape.heads // heads, *each.shape[:3], shape.v_head_dim))
        self._lse = q.new_empty((*self._out.shape[:2], heads, 1), dtype=accum_dtype(q.dtype))
        name = "torch" if call.backend == "torch" else "auto"
        self._backend = kernels.choose(name, q, shape, request.scoring)

    def attend(self) -> tuple[Tensor, Tensor]:
        """This rank's `out` and `lse`."""
        (q, _, _, sinks, *_), shape, failure = self._call, self._shape, None
        batch, longest, size, _ = self._local_q.shape
        send, recv = self._send_parts, self._recv_parts
        each = dict.fromkeys(range(self._transport.size), send[0].numel())
        back = Transfer("all_to_all", send.view(-1), recv.view(-1), each, each)
        for first, out, lse in zip(range(0, shape.heads, size), self._out, self._lse, strict=True):
            heads = slice(first, first + size)
            self._local_q[:, : q.shape[-3]] = q[..., heads, :]
            self._transport.all_gather(self._gathered_q.view(-1), self._local_q.view(-1))
            try:
                self._compute(heads)
            except Exception as error:  # The other ranks count on the transfers.
                failure = error
                send.fill_(torch.nan)
            for work in self._transport.exchange([back]):
                work.wait()
            if out.numel():
                given = None if sinks is None else sinks[heads].contiguous()
                self._backend.combine(recv, shape.v_head_dim, given, kernels.Result(out, lse))
        if failure:
            raise failure
        out = self._out.movedim(0, 2).reshape(batch, longest, shape.heads, shape.v_head_dim)
        lse = self._lse.movedim(0, 1).reshape(batch, longest, shape.heads)
        out, lse = out[:, : q.shape[-3]].contiguous(), lse[:, : q.shape[-3]].mT.contiguous()
        return (out, lse) if q.dim() == 4 else (out[0], lse[0])

    def _compute(self, heads: slice) -> None:
        """Fills the parts to send: all ranks' queries of these heads, over this rank's keys."""
        group, v_head_dim = self._shape.heads // self._shape.kv_heads, self._shape.v_head_dim
        kv_heads = slice(heads.start // group, -(-heads.stop // group))
        k, v = (x.flatten(0, 1)[self._seen_rows, kv_heads] for x in (self.rows.k, self.rows.v))
        q = self._gathered_q.flatten(0, 2)[self._slots]
        out, lse, _, _ = run.forward(self._local_call._replace(q=q, k=k, v=v))
        parts = self._send_parts.flatten(0, 2)
        parts[self._slots, :, :v_head_dim] = out.to(lse.dtype)
        parts[self._slots, :, v_head_dim] = lse.T


def _visible(rows: Rows, lengths: Array, layout: Layout, window: Window) -> tuple[Ranges, Mask]:
    """The rows that any query sees, counted through all sequences, and the mask over just those."""
    new = turn_lengths(layout, len(lengths))
    sequence, position = np.arange(len(new)).repeat(new), ranges(lengths - new, new)
    earliest = np.maximum(position - window.left, 0)
    end = np.minimum(position + window.right + 1, lengths[sequence])
    origin = sequence * rows.positions.shape[1]
    first, stop = (origin + rows.runs.rows_before(sequence, x) for x in (earliest, end))
    spans = Ranges(first, stop, tag=np.arange(len(position))).filled()
    seen = spans._replace(tag=0 * spans.tag).merged()
    skipped = _skipped(seen)[seen.first.searchsorted(spans.first, "right") - 1]
    shapes = trapezoids.of_spans(spans.tag, spans.first - skipped, spans.stop - skipped)
    return seen, Mask((len(position), int(seen.length.sum())), shapes)


def _skipped(seen: Ranges) -> Array:
    """Before each range, how many rows lie in none."""
    return seen.first - starts(seen.length)


def _indices(seen: Ranges, like: Tensor) -> Tensor:
    """`seen.tokens()`, but made on the device: they may be as many as the cache has rows."""
    skipped, length = upload(np.stack([_skipped(seen), seen.length]), like)
    total = int(seen.length.sum())  # Without it, `repeat_interleave` would wait for the device.
    indices = skipped.repeat_interleave(length, output_size=total)
    return indices.add_(torch.arange(total, device=like.device))


def _slice_size(shape: Shape, queries: int, keys: int) -> int:
    """Equal slices, each of whole groups of query heads or inside one."""
    group = shape.heads // shape.kv_heads
    most = min(shape.heads, max(1, _PART_ELEMENTS // max(1, queries * shape.v_head_dim)))
    most = min(most, group * max(1, _PART_ELEMENTS // max(1, keys * shape.head_dim)))
    sizes = (n for n in range(most, 0, -1) if shape.heads % n == 0)
    return next(n for n in sizes if n % group == 0 or group % n == 0)
