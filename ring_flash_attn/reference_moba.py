"""The definition of MoBA, in plain PyTorch on one device, and the rule for matching it.

Like `reference`, this shares no code with what it judges. Tensors are whole, and are
`[batch, tokens, heads, head_dim]`. A choice is laid out as `return_chunks` gives it.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .reference import SCORES_AT_ONCE, Verdict

# Two fp32 scores may be taken for a tie if they differ by this share of their terms' sizes.
TIE = 1e-5


class Options(NamedTuple):
    cu_seqlens: Sequence[int]
    chunk_size: int
    top_k: int
    scale: float | None = None
    since: int = 0  # Leaves out the queries before this token, to judge a long sequence's end.


def choose(q: Tensor, k: Tensor, options: Options) -> Tensor:
    """The exact choice, from fp64 scores."""
    lengths = [stop - start for start, stop in pairwise(options.cu_seqlens)]
    width = max(0, max(lengths) - 1) // options.chunk_size
    width = min(width, options.top_k - 1) if options.top_k else width
    chosen = q.new_full((*q.shape[:3], width), -1, dtype=torch.int32)
    for rows, keys in _parts(q, options):
        scores, _ = _chunk_scores(q, k, rows, keys, options)
        best, order = (x[..., :width] for x in scores.sort(descending=True, stable=True))
        none = scores.shape[3]
        order = order.masked_fill(best == -torch.inf, none).sort().values
        chosen[:, rows, :, : order.shape[3]] = order.masked_fill(order == none, -1)
    return chosen


def judge_choice(q: Tensor, k: Tensor, options: Options, chosen: Tensor) -> Verdict:
    """By how much a chunk that was passed over outscores a chosen one, at worst.

    It is infinite if a query has the wrong number of chunks, or one that it may not have.
    """
    exact = choose(q, k, options)
    if not torch.equal(*(x[:, options.since :].clamp(max=0) for x in (chosen, exact))):
        return Verdict(torch.inf, TIE)
    worst = 0.0
    for rows, keys in _parts(q, options):
        scores, size = _chunk_scores(q, k, rows, keys, options)
        taken = _taken(chosen[:, rows], scores.shape[3])
        if not torch.equal((taken & (scores > -torch.inf)).sum(3), (exact[:, rows] >= 0).sum(3)):
            return Verdict(torch.inf, TIE)
        best_left = scores.masked_fill(taken, -torch.inf).amax(3)
        gap = best_left - scores.masked_fill(~taken, torch.inf).amin(3)
        worst = max([worst, *(gap / size)[gap > 0].tolist()])
    return Verdict(worst, TIE)


def evaluate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    chosen: Tensor,
    dout: Tensor,
    dtype: torch.dtype = torch.float64,
) -> dict[str, Tensor]:
    """out, dq, dk and dv under a choice, with every operation in `dtype`."""
    shapes = {"out": dout.shape, "dq": q.shape, "dk": k.shape, "dv": v.shape}
    results = {name: q.new_zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    scale = q.shape[3] ** -0.5 if options.scale is None else options.scale
    for rows, keys in _parts(q, options):
        i, j = (torch.arange(x.start, x.stop, device=q.device) - keys.start for x in (rows, keys))
        i, chunk = i[:, None, None], j // options.chunk_size
        own = (j <= i) & (chunk == i // options.chunk_size)
        seen = own | _taken(chosen[:, rows], int(chunk[-1]) + 1)[..., chunk]

        places = {"dq": rows, "dk": keys, "dv": keys}
        inputs = q[:, rows], k[:, keys], v[:, keys]
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        with torch.enable_grad():
            queries, key, value = (_for_each_head(x, q) for x in leaves)
            scores = torch.einsum("bihd,bjhd->bihj", queries * scale, key)
            weights = scores.masked_fill(~seen, -torch.inf).softmax(3)
            out = torch.einsum("bihj,bjhd->bihd", weights, value)
        results["out"][:, rows] = out.detach()
        grads = torch.autograd.grad(out, leaves, dout[:, rows].to(dtype))
        for (name, place), grad in zip(places.items(), grads, strict=True):
            results[name][:, place] += grad
    return {name: x.to(dtype) for name, x in results.items()}


def judge(
    ours: dict[str, Tensor], q: Tensor, k: Tensor, v: Tensor, options: Options, dout: Tensor
) -> tuple[dict[str, Verdict], dict[str, Tensor]]:
    """Verdicts on `ours["chunks"]` and, given that choice, on the rest; and the exact results."""
    ours = dict(ours)
    chosen = ours.pop("chunks")
    exact = evaluate(q, k, v, options, chosen, dout)
    plain = evaluate(q, k, v, options, chosen, dout, q.dtype) if q.itemsize == 2 else None
    verdicts = reference.judge(ours, exact, plain)
    return verdicts | {"chunks": judge_choice(q, k, options, chosen)}, exact


def _parts(q: Tensor, options: Options) -> Iterator[tuple[slice, slice]]:
    """A few queries at a time, with their document's keys up to the last of them."""
    for start, stop in pairwise(options.cu_seqlens):
        step = max(1, SCORES_AT_ONCE // max(1, q.shape[0] * q.shape[2] * (stop - start)))
        for first in range(max(start, options.since), stop, step):
            last = min(first + step, stop)
            yield slice(first, last), slice(start, last)


def _chunk_scores(
    q: Tensor, k: Tensor, rows: slice, keys: slice, options: Options
) -> tuple[Tensor, Tensor]:
    """[batch, rows, heads, chunks], -inf unless past; and each row's largest sum of |terms|."""
    parts = k[:, keys].double().split(options.chunk_size, 1)
    means = _for_each_head(torch.stack([part.mean(1) for part in parts], 1), q)
    queries = q[:, rows].double()
    # Not a matrix product, which may round equal columns differently.
    scores = torch.stack([(queries * mean[:, None]).sum(3) for mean in means.unbind(1)], 3)
    size = torch.einsum("bihd,bchd->bihc", queries.abs(), means.abs())
    own = (torch.arange(rows.start, rows.stop, device=q.device) - keys.start) // options.chunk_size
    barred = torch.arange(len(parts), device=q.device) >= own[:, None, None]
    return scores.masked_fill(barred, -torch.inf), size.masked_fill(barred, 0.0).amax(3)


def _taken(chosen: Tensor, chunks: int) -> Tensor:
    """A flag for each of the first `chunks`."""
    flags = chosen.new_zeros((*chosen.shape[:3], chunks + 2), dtype=torch.bool)
    return flags.scatter_(3, chosen.long().clamp(-1, chunks) + 1, True)[..., 1:-1]


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[2] // x.shape[2], 2)
