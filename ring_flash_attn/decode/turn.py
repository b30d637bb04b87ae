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
from ..planning.runs import Ranges, ranges
from ..planning.spec import Shape, accum_dtype
from ..runtime import run
from ..runtime.call import Call
from ..runtime.validate import Request
from .rows import Deal

_PART_ELEMENTS = 2**26  # Of one slice's results and of its keys, unless a single head has more.


class Turn:
    """Making one sends nothing. `k` and `v` are the rows of the `deal`."""

    def __init__(
        self, call: Call, request: Request, k: Tensor, v: Tensor, deal: Deal, transport: Transport
    ) -> None:
        (layout, window, shape, *_), q, world = request.spec, call.q, transport.size
        self._call, self._shape, self._transport, self._cached = call, shape, transport, (k, v)
        seen, mask = _visible(deal, layout, window)  # type: ignore[arg-type]
        queries, keys = (Layout.contiguous(tokens, 1) for tokens in mask.shape)
        self._local = call._replace(
            sinks=None, boundaries=queries, key_boundaries=keys, mask=mask, causal=False,
            window=[-1, -1], group=ALONE.name,
        )  # fmt: skip

        # Shards travel padded to the longest, as [ranks, batch, longest].
        longest = int(layout._cut.counts.max())
        owner, row = np.divmod(layout._cut.gathered_rows(), max(longest, 1))
        wire = (owner * shape.batch + np.arange(shape.batch)[:, None]) * longest + row
        self._seen, self._wire = (torch.from_numpy(x).to(q.device) for x in (seen, wire.ravel()))
        heads = _slice_size(shape, world * shape.batch * longest, int(deal.lengths.sum()) // world)
        self._mine = q.new_zeros((shape.batch, longest, heads, shape.head_dim))
        self._everyones = q.new_empty((world, *self._mine.shape))
        each = self._mine.flatten(0, 1)[:, None]  # As sequences of one query: a grid's widest axis.
        self._leaving, self._arrived = (kernels.new_parts(world, each, v.shape[3]) for _ in "ab")
        self._out = q.new_empty((shape.heads // heads, *each.shape[:3], shape.v_head_dim))
        self._lse = q.new_empty((*self._out.shape[:2], heads, 1), dtype=accum_dtype(q.dtype))
        name = "torch" if call.backend == "torch" else "auto"
        self._backend = kernels.choose(name, q, shape, request.scoring)

    def attend(self) -> tuple[Tensor, Tensor]:
        """This rank's `out` and `lse`."""
        (q, _, _, sinks, *_), shape, failure = self._call, self._shape, None
        batch, longest, size, _ = self._mine.shape
        each = dict.fromkeys(range(self._transport.size), self._leaving[0].numel())
        back = Transfer("all_to_all", self._leaving.view(-1), self._arrived.view(-1), each, each)
        for first, out, lse in zip(range(0, shape.heads, size), self._out, self._lse, strict=True):
            heads = slice(first, first + size)
            self._mine[:, : q.shape[-3]] = q[..., heads, :]
            self._transport.all_gather(self._everyones.view(-1), self._mine.view(-1))
            try:
                self._compute(heads)
            except Exception as error:  # The other ranks count on the transfers.
                failure = error
                self._leaving.fill_(torch.nan)
            for work in self._transport.start([back]):
                work.wait()
            if out.numel():
                given = None if sinks is None else sinks[heads].contiguous()
                result = kernels.Result(out, lse)
                self._backend.combine(self._arrived, shape.v_head_dim, given, result)
        if failure:
            raise failure
        out = self._out.movedim(0, 2).reshape(batch, longest, shape.heads, shape.v_head_dim)
        lse = self._lse.movedim(0, 1).reshape(batch, longest, shape.heads)
        out, lse = out[:, : q.shape[-3]].contiguous(), lse[:, : q.shape[-3]].mT.contiguous()
        return (out, lse) if q.dim() == 4 else (out[0], lse[0])

    def _compute(self, heads: slice) -> None:
        group, size = self._shape.heads // self._shape.kv_heads, self._shape.v_head_dim
        kv_heads = slice(heads.start // group, -(-heads.stop // group))
        k, v = (x.flatten(0, 1)[self._seen, kv_heads] for x in self._cached)
        q = self._everyones.flatten(0, 2)[self._wire]
        out, lse, _, _ = run.forward(self._local._replace(q=q, k=k, v=v))
        parts = self._leaving.flatten(0, 2)
        parts[self._wire, :, :size], parts[self._wire, :, size] = out.to(lse.dtype), lse.T


def _visible(deal: Deal, layout: Layout, window: Window) -> tuple[Array, Mask]:
    """The rank's rows that any of the turn's queries sees, and the mask over just those."""
    sequences, documents = len(deal.lengths), np.diff(layout._boundaries)
    new = np.resize(documents, sequences)
    position = ranges(deal.lengths - new, new)
    # With the sequences set far apart, one search serves them all.
    apart = np.arange(sequences) << 31
    rows, offset = (deal.positions + apart[:, None]).ravel(), apart.repeat(new)
    first = rows.searchsorted(np.maximum(position - window.left, 0) + offset)
    stop = np.minimum(position + window.right + 1, deal.lengths.repeat(new))
    spans = Ranges(first, rows.searchsorted(stop + offset), np.arange(len(first))).filled()
    seen = spans._replace(tag=0 * spans.tag).merged().tokens()
    shapes = trapezoids.of_spans(spans.tag, *seen.searchsorted(spans[:2]))
    return seen, Mask((len(first), len(seen)), shapes)


def _slice_size(shape: Shape, queries: int, keys: int) -> int:
    """Equal slices, each of whole groups of query heads or inside one."""
    group = shape.heads // shape.kv_heads
    most = min(shape.heads, max(1, _PART_ELEMENTS // max(1, queries * shape.v_head_dim)))
    most = min(most, group * max(1, _PART_ELEMENTS // max(1, keys * shape.head_dim)))
    sizes = (n for n in range(most, 0, -1) if shape.heads % n == 0)
    return next(n for n in sizes if n % group == 0 or group % n == 0)
