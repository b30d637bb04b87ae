"""Everything round the attention kernels that only moves rows, as one kernel.

A vector is one head of one token. A program takes the same few vectors of each of the sums. Triton
loses the types in nested tuples, so the arguments are flat ones.
"""

import math
from typing import Any

import triton
import triton.language as tl

from ..interface import Sum, Term
from ..launch import Launch, Ref
from .binding import bind

_VECTORS = tl.constexpr(32)
_RUN = 8  # Elements that are loaded together, where all addresses allow it.


def move(sums: tuple[Sum, ...]) -> Launch:
    tensors: list[Any] = []
    totals: list[Any] = []
    for target, terms, scale in sums:
        members, _, _, heads, dim = target.shape
        given = Term(target), *terms
        steps = (n for x, _ in given for n, m in zip(x.strides, x.shape[:4], strict=False) if m > 1)
        run = _RUN if math.gcd(dim, *steps, *(x.offset for x, _ in given)) % _RUN == 0 else 1
        width = 1 if dim == 1 else 128 if dim > 64 and run > 1 else 64
        counts = math.prod(target.shape[:4]), members, heads, dim // run
        totals.append((scale, counts, (len(tensors), len(terms), run, width)))
        for x, index in given:
            start = Ref(x.buffer, x.dtype, (min(x.shape[2], 1),), (1,))
            depth = x.shape[0] // members if index is None else index.shape[0]
            strides = (n // run for n in (x.offset, *x.strides[:4]))
            tensors.append((start, index, (*strides, x.shape[2], depth)))
    starts, indices, places = zip(*tensors, strict=True)
    scales, sizes, constants = zip(*totals, strict=True)
    programs = triton.cdiv(max(x[0] for x in sizes), _VECTORS.value)
    arguments = starts, indices, sum(places, ()), scales, sum(sizes, ())
    return bind(_move_kernel, programs, *arguments, tuple(map(tl.constexpr, sum(constants, ()))))


@triton.jit
def _move_kernel(starts, indices, places, scales, counts, constants):
    for n in tl.static_range(len(scales)):
        first = tl.program_id(0).to(counts[4 * n].dtype) * _VECTORS
        if first < counts[4 * n]:
            sizes = counts[4 * n : 4 * n + 4]
            _add_up(starts, indices, places, scales[n], sizes, first, constants[4 * n : 4 * n + 4])


@triton.jit
def _add_up(starts, indices, places, scale, sizes, first, kind):
    """Tensor n has `places[7 * n:]`: an offset and four strides in runs, its rows and its depth."""
    TARGET: tl.constexpr = kind[0]  # The terms follow it.
    RUN: tl.constexpr = kind[2]
    WIDTH: tl.constexpr = kind[3]
    vectors, members, heads, runs = sizes
    vector, rows = first + tl.arange(0, _VECTORS), places[7 * TARGET + 5]
    live, head, token = vector < vectors, vector % heads, vector // heads // members
    member, batch, row = vector // heads % members, token // rows, token % rows
    for start in range(0, runs * RUN, WIDTH):
        columns = start + tl.arange(0, WIDTH)[None, :]
        inside, total = columns < runs * RUN, tl.zeros([_VECTORS, WIDTH], tl.float32)
        for n in tl.static_range(TARGET + 1, TARGET + 1 + kind[1]):
            for level in range(places[7 * n + 6]):
                part, source = member + level, row
                if indices[n] is not None:
                    line = indices[n] + tl.cast(level, tl.int64) * rows
                    part, source = member, tl.load(line + row, live, -1)
                at = starts[n] + _offsets(places, n, part, batch, source, head) * RUN
                exists = live & (source >= 0) & (source < places[7 * n + 5])
                total += tl.load(at + columns, exists[:, None] & inside, 0.0).to(tl.float32)
        target = starts[TARGET] + _offsets(places, TARGET, member, batch, row, head) * RUN
        tl.store(target + columns, total * scale, live[:, None] & inside)


@triton.jit
def _offsets(places, N: tl.constexpr, member, batch, row, head):
    offset, by_member, by_batch, by_row, by_head = places[7 * N : 7 * N + 5]
    at = offset + member.to(tl.int64) * by_member + batch.to(tl.int64) * by_batch
    return (at + row.to(tl.int64) * by_row + head.to(tl.int64) * by_head)[:, None]
