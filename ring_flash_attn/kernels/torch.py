"""The `torch` back end: tiled PyTorch, with every feature, on any device, in linear memory."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..planning.spans import Block
from ..planning.spec import Shape, accum_dtype
from . import dropout
from .interface import Operands, Scoring, Sum, Term, never
from .launch import on_tensors
from .merge import merge_rows
from .tables import Tables

QUERIES, KEYS = 128, 512
_ELEMENTS = 2**24  # Of a temporary, which bounds the memory.
finishes_dq = never


def refusal(device: torch.device, shape: Shape, scoring: Scoring) -> str | None:
    return None


@on_tensors
def forward(x: Operands, block: Block, scoring: Scoring, tables: Tables, carry: bool) -> None:
    (q, k, v, out, lse), tiles = x[:5], _Tiles(x.q, block, scoring, tables)
    for rows, columns in tiles:
        if carry:
            state = out[:, rows].transpose(1, 2), lse[:, :, rows, None]
        else:
            start = torch.full_like(lse[:, :, rows, None], -torch.inf)
            if scoring.sinks is not None:
                start[:] = scoring.sinks[:, None, None]
            state = torch.zeros_like(out[:, rows].transpose(1, 2), dtype=tiles.dtype), start

        queries = tiles.load(q, rows)
        for keys in columns:
            scores, _ = tiles.scores(queries, tiles.load(k, keys), rows, keys)
            weights, row_sum, part_lse = exponentiate(scores)
            part = product(tiles.drop(weights, rows, keys), tiles.load(v, keys))
            state = merge_rows(*state, part / row_sum, part_lse)
        out[:, rows], lse[:, :, rows, None] = state[0].transpose(1, 2), state[1]


@on_tensors
def delta(x: Operands) -> None:
    step = max(1, _ELEMENTS // x.out[:, 0].numel())
    for out, dout, delta in zip(
        x.out.split(step, 1), x.dout.split(step, 1), x.delta.split(step, 2), strict=True
    ):
        # Adding to a wide zero keeps the products wide, without a wide copy of either factor.
        delta.copy_(torch.addcmul(delta.new_zeros(1), out, dout).sum(3).mT)
    if x.dlse is not None:
        x.delta.sub_(x.dlse)
    if x.dq is not None:
        x.dq.zero_()


@on_tensors
def move(sums: tuple[Sum, ...]) -> None:
    for target, terms, scale in sums:
        parts = (part for term in terms for part in _parts(term, target.shape[2]))
        if (total := next(parts, None)) is None:
            target.zero_()
            continue
        for part in parts:
            total = total + part
        target.copy_(total if scale == 1 else total * scale)


def _parts(term: Term, rows: int) -> Iterator[Tensor]:
    """One at a time, since a term may have a part for each rank."""
    source, index = term
    if not (held := source.shape[2]):
        return
    if index is None:
        yield source if held == rows else F.pad(source, (0, 0, 0, 0, 0, rows - held))
    for line in () if index is None else index:
        absent = ((line < 0) | (line >= held))[:, None, None]
        yield source.index_select(2, line.clamp(0, held - 1)).masked_fill_(absent, 0)


@on_tensors
def backward(x: Operands, block: Block, scoring: Scoring, tables: Tables) -> None:
    q, k, v, _, lse, dout, _, delta, dq, dk, dv = x
    tiles = _Tiles(q, block, scoring, tables)
    dk_sum, dv_sum = (torch.zeros_like(d, dtype=lse.dtype).transpose(1, 2) for d in (dk, dv))
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)  # Gives empty rows weights of 0, not NaN.
    for rows, columns in tiles:
        queries, douts = tiles.load(q, rows), tiles.load(dout, rows)
        for keys in columns:
            key_tile = tiles.load(k, keys)
            scores, capped = tiles.scores(queries, key_tile, rows, keys)
            weights = scores.sub_(lse[:, :, rows, None]).exp_()
            dweights = tiles.drop(product(douts, tiles.load(v, keys).mT), rows, keys)
            dscores = dweights.sub_(delta[:, :, rows, None]).mul_(weights)
            if capped is not None:
                dscores *= 1 - capped * capped

            dq[:, rows] += product(dscores, key_tile).transpose(1, 2)
            dk_sum[:, :, keys] += _over_queries(dscores, queries, k.shape[2])
            dv_sum[:, :, keys] += _over_queries(tiles.drop(weights, rows, keys), douts, k.shape[2])
    dk.copy_(dk_sum.mul_(scoring.scale).transpose(1, 2))
    dv.copy_(dv_sum.transpose(1, 2))


class _Tiles:
    """Cuts a block into tiles and scores them. Tiles are [batch, heads, rows, columns]."""

    def __init__(self, q: Tensor, block: Block, scoring: Scoring, tables: Tables) -> None:
        self.scoring, self.dtype, self.tokens = scoring, accum_dtype(q.dtype), q.shape[1]
        self.table = tables.tiling(block.spans, QUERIES).table
        _, self.edges, _ = tables.work(block.spans, QUERIES, skip_idle=False)
        self.heads = range(scoring.first_head, scoring.first_head + q.shape[2])
        self.query_index, self.query_place, self.key_index = tables.global_indices(block)
        self.clear = range(0)

    def __iter__(self) -> Iterator[tuple[slice, list[slice]]]:
        """Each tile of queries, with the tiles of keys that it sees."""
        for row, start, stop, clear_start, clear_stop in self.table.tolist():
            self.clear = range(clear_start, clear_stop)
            columns = [slice(at, min(at + KEYS, stop)) for at in range(start, stop, KEYS)]
            yield slice(row, min(row + QUERIES, self.tokens)), columns

    def load(self, x: Tensor, rows: slice) -> Tensor:
        return x[:, rows].transpose(1, 2).to(self.dtype, memory_format=torch.contiguous_format)

    def scores(
        self, q: Tensor, k: Tensor, rows: slice, keys: slice
    ) -> tuple[Tensor, Tensor | None]:
        """The masked scores and, with a soft cap, the tanh inside them."""
        scores, capped = product(q, k.mT).mul_(self.scoring.scale), None
        if self.scoring.softcap:
            capped = scores.div_(self.scoring.softcap).tanh_()
            scores = capped * self.scoring.softcap
        if (slopes := self.scoring.slopes) is not None:
            distance = (self.query_place[rows, None] - self.key_index[keys]).abs()
            scores -= slopes[:, self.heads.start : self.heads.stop, rows, None] * distance
        if keys.start not in self.clear or keys.stop - 1 not in self.clear:
            first, stop = self.edges[rows, :, None].unbind(1)
            column = torch.arange(keys.start, keys.stop, device=q.device)
            scores.masked_fill_((column < first) | (column >= stop), -torch.inf)
        return scores, capped

    def drop(self, x: Tensor, rows: slice, keys: slice) -> Tensor:
        seed, p, heads = self.scoring.seed, self.scoring.dropout_p, self.heads
        if seed is None:
            return x
        kept = dropout.kept(seed, p, len(x), heads, self.query_index[rows], self.key_index[keys])
        return x * kept / (1 - p)


def exponentiate(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, which overwrite the scores; what each row is to be divided by; and its lse."""
    row_max = scores.amax(-1, keepdim=True).nan_to_num(torch.nan, torch.inf, neginf=0.0)
    weights = scores.sub_(row_max).exp_()
    row_sum = weights.sum(-1, keepdim=True)
    # A row that sees anything has a sum of 1 or more.
    return weights, row_sum.clamp(min=1.0), row_max + row_sum.log()


def product(per_query: Tensor, per_key: Tensor) -> Tensor:
    """A group's query heads are stacked as more rows, so K and V are never repeated."""
    stacked = _stack(per_query, per_key.shape[1])
    return matmul(stacked, per_key).reshape(*per_query.shape[:3], per_key.shape[3])


def _over_queries(a: Tensor, b: Tensor, kv_heads: int) -> Tensor:
    """`a.mT @ b`, summed over each group's query heads."""
    return matmul(_stack(a, kv_heads).mT, _stack(b, kv_heads))


def _stack(x: Tensor, kv_heads: int) -> Tensor:
    return x.reshape(len(x), kv_heads, -1, x.shape[3])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    # A program may have allowed TF32 or bf16 for its own fp32 products. That setting is global,
    # so it is stepped around and not changed.
    settings = torch.backends.cuda.matmul if a.is_cuda else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if settings.fp32_precision in ("tf32", "bf16") and a.device.type in ("cpu", "cuda"):
        return (a.double() @ b.double()).to(a.dtype)
    return a @ b
