"""Tile sizes, and the work tables, which the device builds so that the host never waits for it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...device import INF
from ...launch import card
from ...triton import tiles
from ...triton.binding import FUSED
from ...triton.tiles import Config
from ..interface import Task

# Run-time values of the kernels that work through stretches.
COUNTS = ["table", "capacity", "entries", "batches", "tokens", "heads", "key_tiles", "key_count"]
_LISTS_AT_ONCE = 128
_WAVES = 64
# In 16 bits on sm_90, by kernel and padded head size: the fastest that were tried on an H200.
_SM_90 = {
    ("select", 128): Config(64, 32, 4, 2),
    ("dq", 64): Config(64, 64, 4, 3),
    ("dq", 128): Config(128, 64, 8, 3),
}


def configure(kernel: str, q: Tensor, v: Tensor) -> tuple[Config, dict[str, Any]]:
    """As for the dense kernels, whose sizes serve where no others were measured."""
    config, options = tiles.configure("dq" if kernel == "select" else kernel, q, v, q.device)
    if kernel == "dkdv":  # Its loop loads addresses and then queries, and both take stages.
        config = config._replace(stages=2 * config.stages - 1)
    if q.element_size() == 2 and card(q.device).capability == (9, 0):
        config = _SM_90.get((kernel, tiles.padded(max(q.shape[3], v.shape[3]))), config)
    names = "ROWS", "COLUMNS", "num_warps", "num_stages"
    return config, options | dict(zip(names, config, strict=True))


class Work(NamedTuple):
    """Tables of stretches, as a kernel argument."""

    lines: Any  # [tables, capacity, 5]: a `batch_head`, and the end of a `Stretch`.
    counts: Any  # [tables]: the lines in use.
    queries: Any  # `Readers.queries`.


def cut(task: Task, length: int, by_slot: bool) -> Work:
    """Cut the pieces' lists into stretches of at most `length` queries, in a table or one a slot.

    So a chunk that every query chose takes as many programs as any other work of that size.
    """
    pieces, readers = task[:2]
    kv_heads, batch, entries = readers.queries.shape
    batch_heads, tables = kv_heads * batch, readers.slots if by_slot else 1
    capacity = batch_heads * (entries // tables // length + len(pieces))
    lines, counts = readers.starts.new_empty(tables, capacity, 5), readers.starts.new_zeros(tables)
    _cut_kernel[(tables * triton.cdiv(batch_heads * len(pieces), _LISTS_AT_ONCE),)](
        readers.starts, task.tables.upload(pieces, lambda: pieces.table), lines, counts,
        batch_heads, len(pieces), readers.starts.shape[2], readers.slots, tables, capacity, length,
        _LISTS_AT_ONCE, **FUSED,
    )  # fmt: skip
    return Work(lines, counts, readers.queries)


def grid(work: Work, programs_per_stretch: int = 1) -> tuple[int]:
    """Only the device knows how many stretches there are, so each program takes every n-th."""
    most = _WAVES * card(work.lines.device).multiprocessors
    return (min(work.lines.shape[1] * programs_per_stretch, most),)


@triton.jit(
    do_not_specialize=["batch_heads", "pieces", "width", "slots", "tables", "capacity", "length"],
    do_not_specialize_on_alignment=["starts"],
)
def _cut_kernel(
    starts, piece_table, lines, counts, batch_heads, pieces, width, slots, tables, capacity, length,
    LISTS: tl.constexpr,
):  # fmt: skip
    table = tl.program_id(0) % tables
    lists = tl.program_id(0) // tables * LISTS + tl.arange(0, LISTS)
    batch_head, piece = lists // pieces, piece_table + lists % pieces * 3
    key_start, key_stop = tl.load(piece + 1), tl.load(piece + 2)
    starts += batch_head.to(tl.int64) * width + tl.load(piece) * slots + table
    start = tl.load(starts, batch_head < batch_heads, 0)
    stop = tl.load(starts + slots // tables, batch_head < batch_heads, 0)

    # The order of the lines varies from run to run, and no result depends on it.
    stretches = tl.cdiv(stop - start, length)
    first = (
        tl.atomic_add(counts + table, tl.sum(stretches, 0)) + tl.cumsum(stretches, 0) - stretches
    )
    lines += (table.to(tl.int64) * capacity + first) * 5
    for stretch in range(tl.max(stretches, 0)):
        tl.store(lines, batch_head, stretch < stretches)
        tl.store(lines + 1, start, stretch < stretches)
        tl.store(lines + 2, tl.minimum(start + length, stop), stretch < stretches)
        tl.store(lines + 3, key_start, stretch < stretches)
        tl.store(lines + 4, key_stop, stretch < stretches)
        lines, start = lines + 5, start + length


class Stretch(NamedTuple):
    """The entries [start, stop) of a head's lists all chose the keys [key_start, key_stop)."""

    batch: Any
    kv_head: Any
    base: Any  # Where the head's entries begin among all heads'.
    start: Any
    stop: Any
    key_start: Any
    key_stop: Any


@triton.jit
def load_stretch(lines, number, entries, batches):
    line = lines + tl.cast(number, tl.int64) * 5
    batch_head = tl.load(line)
    return Stretch(
        batch_head % batches,
        batch_head // batches,
        batch_head.to(tl.int64) * entries,
        tl.load(line + 1),
        tl.load(line + 2),
        tl.load(line + 3),
        tl.load(line + 4),
    )


@triton.jit
def load_queries(queries, stretch, start, tokens, COUNT: tl.constexpr, GROUP: tl.constexpr):
    """The token and the head of COUNT entries. Past the stretch's end, the token is `tokens`."""
    entry = start + tl.arange(0, COUNT)
    query = tl.load(queries + stretch.base + entry, entry < stretch.stop, 0).to(tl.uint32)
    token = tl.where(entry < stretch.stop, (query // GROUP).to(tl.int32), tokens)
    return token, stretch.kv_head * GROUP + (query % GROUP).to(tl.int32)


@triton.jit
def inside_piece(scores, stretch, start, WIDTH: tl.constexpr):
    """Minus infinity for the keys past the piece's end, among the WIDTH from `start`."""
    if start > stretch.key_stop - WIDTH:
        scores = tl.where(start + tl.arange(0, WIDTH)[None, :] < stretch.key_stop, scores, -INF)
    return scores
