"""MoBA's steps in tiled PyTorch, on any device, in linear memory."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...planning.chunks import Pieces
from ...planning.spans import Spans
from ..interface import Operands
from ..merge import merge_rows
from ..tables import Tables
from ..torch import KEYS, QUERIES, matmul
from .interface import Task

_GATHERED = 1024  # Queries in a tile.


def add_up(k: Tensor, pieces: Pieces, sums: Tensor, tables: Tables) -> None:
    for chunk, first, stop in pieces.table.tolist():
        sums[:, chunk] = k[:, first:stop].sum(1, dtype=sums.dtype)


def select(q: Tensor, means: Tensor, candidates: Spans, slots: int, tables: Tables) -> Tensor:
    count, kv_heads = means.shape[1:3]
    q, means = q.unflatten(2, (kv_heads, -1)).movedim(2, 0), means.permute(2, 0, 3, 1)
    chosen = q.new_full((*q.shape[:4], slots), count, dtype=torch.int32)
    _, edges, _ = tables.work(candidates, QUERIES, skip_idle=False)

    for row, start, stop, _, _ in tables.tiling(candidates, QUERIES).table.tolist():
        rows = slice(row, min(row + QUERIES, q.shape[2]))
        queries, (first, last) = q[:, :, rows].to(means.dtype), edges[rows, None].split(1, 2)
        best = means.new_full(chosen[:, :, rows].shape, -torch.inf)
        for at in range(start, stop, KEYS):
            chunk = torch.arange(at, min(at + KEYS, stop), dtype=torch.int32, device=q.device)
            scores = matmul(queries.flatten(2, 3), means[..., at : at + len(chunk)])
            scores = scores.unflatten(2, queries.shape[2:4])
            scores.masked_fill_((chunk < first) | (chunk >= last), -torch.inf)
            # The sort is stable, so a tie goes to the earlier chunk, or to an empty slot.
            best, order = torch.cat([best, scores], 4).sort(descending=True, stable=True)
            names = torch.cat([chosen[:, :, rows], chunk.expand(scores.shape)], 4)
            best, chosen[:, :, rows] = best[..., :slots], names.gather(4, order[..., :slots])
    return chosen


def forward(x: Operands, task: Task) -> None:
    q, k, v, out, lse = x[:5]
    lse = lse.mT[..., None]
    for rows, keys in _tiles(task, q.shape[2]):
        scores = matmul(q[rows].to(out.dtype), k[keys].to(out.dtype).T).mul_(task.scale)
        part = matmul(scores.softmax(1), v[keys].to(out.dtype))
        out[rows], lse[rows] = merge_rows(out[rows], lse[rows], part, scores.logsumexp(1, True))


def backward(saved: Operands, task: Task) -> None:
    k, v, dq, dk, dv = saved.k, saved.v, saved.dq, saved.dk, saved.dv
    lse, delta = saved.lse.mT[..., None], saved.delta.mT[..., None]
    for rows, keys in _tiles(task, dq.shape[2]):
        tiles = saved.q[rows], saved.dout[rows], k[keys], v[keys]
        queries, douts, key_tile, values = (x.to(dq.dtype) for x in tiles)
        weights = matmul(queries, key_tile.T).mul_(task.scale).sub_(lse[rows]).exp_()
        dscores = matmul(douts, values.T).sub_(delta[rows]).mul_(weights)
        dq[rows] += matmul(dscores, key_tile)
        dk[keys] += matmul(dscores.T, queries).mul_(task.scale)
        dv[keys] += matmul(weights.T, douts)


def _tiles(task: Task, heads: int) -> Iterator[tuple[Any, Any]]:
    """Indices of some queries, and of keys that they all chose, into [batch, tokens, heads]."""
    pieces, readers = task[:2]
    kv_heads, batch, _ = readers.starts.shape
    starts, group = readers.starts[:, :, :: readers.slots].tolist(), heads // kv_heads
    lines = pieces.table.tolist()
    for kv_head, row, (chunk, first, stop) in product(range(kv_heads), range(batch), lines):
        begin, end = starts[kv_head][row][chunk : chunk + 2]
        for at, key in product(range(begin, end, _GATHERED), range(first, stop, KEYS)):
            queries = readers.queries[kv_head, row, at : min(at + _GATHERED, end)]
            rows = row, queries // group, kv_head * group + queries % group
            yield rows, (row, slice(key, min(key + KEYS, stop)), kv_head)
