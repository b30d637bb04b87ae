"""Tile sizes, and the work tables, which the device builds so that the host never waits for it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....planning.chunks import Pieces
from ...device import INF
from ...launch import card
from ...triton import tiles
from ...triton.tiles import Config
from ...upload import upload
from ..interface import Task

# Run-time values of the kernels that work through jobs.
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
    config, options = tiles.configure("dq" if kernel == "select" else kernel, q, v)
    if kernel == "dkdv":  # Its loop loads addresses and then queries, and both take stages.
        config = config._replace(stages=2 * config.stages - 1)
    if q.element_size() == 2 and card(q.device).capability == (9, 0):
        config = _SM_90.get((kernel, tiles.padded(max(q.shape[3], v.shape[3]))), config)
    names = "ROWS", "COLUMNS", "num_warps", "num_stages"
    return config, options | dict(zip(names, config, strict=True))


def piece_table(pieces: Pieces, device: torch.device) -> Tensor:
    return upload(pieces, "table", device, lambda: [pieces.table])[0]


class Work(NamedTuple):
    """Tables of jobs, as a kernel argument."""

    lines: Any  # [tables, capacity, 5]: a `batch_head`, and the last four fields of `Job`.
    counts: Any  # [tables]: the lines in use.
    queries: Any  # `Readers.queries`.


def cut(task: Task, length: int, by_slot: bool) -> Work:
    """Cut the pieces' lists into jobs of at most `length` queries: one table, or one for each slot.

    So a chunk that every query chose takes as many programs as any other work of that size.
    """
    pieces, readers = task[:2]
    kv_heads, batch, entries = readers.queries.shape
    batch_heads, tables = kv_heads * batch, readers.slots if by_slot else 1
    capacity = batch_heads * (entries // tables // length + len(pieces))
    lines, counts = readers.starts.new_empty(tables, capacity, 5), readers.starts.new_zeros(tables)
    _cut_kernel[(tables * triton.cdiv(batch_heads * len(pieces), _LISTS_AT_ONCE),)](
        readers.starts,
        piece_table(pieces, lines.device),
        lines,
        counts,
        batch_heads,
        len(pieces),
        readers.starts.shape[2],
        readers.slots,
        tables,
        capacity,
        length,
        _LISTS_AT_ONCE,
    )
    return Work(lines, counts, readers.queries)


def grid(work: Work, programs_per_job: int = 1) -> tuple[int]:
    """Only the device knows how many jobs there are, so each program takes every n-th."""
    most = _WAVES * card(work.lines.device).multiprocessors
    return (min(work.lines.shape[1] * programs_per_job, most),)


@triton.jit(
    do_not_specialize=["batch_heads", "pieces", "width", "slots", "tables", "capacity", "length"],
    do_not_specialize_on_alignment=["starts"],
)
def _cut_kernel(
    starts,
    piece_table,
    lines,
    counts,
    batch_heads,
    pieces,
    width,
    slots,
    tables,
    capacity,
    length,
    LISTS: tl.constexpr,
):
    table = tl.program_id(0) % tables
    lists = tl.program_id(0) // tables * LISTS + tl.arange(0, LISTS)
    batch_head, piece = lists // pieces, piece_table + lists % pieces * 3
    key_start, key_stop = tl.load(piece + 1), tl.load(piece + 2)
    starts += batch_head.to(tl.int64) * width + tl.load(piece) * slots + table
    start = tl.load(starts, batch_head < batch_heads, 0)
    stop = tl.load(starts + slots // tables, batch_head < batch_heads, 0)

    # The order of the lines varies from run to run, and no result depends on it.
    jobs = tl.cdiv(stop - start, length)
    first = tl.atomic_add(counts + table, tl.sum(jobs, 0)) + tl.cumsum(jobs, 0) - jobs
    lines += (table.to(tl.int64) * capacity + first) * 5
    for job in range(tl.max(jobs, 0)):
        tl.store(lines, batch_head, job < jobs)
        tl.store(lines + 1, start, job < jobs)
        tl.store(lines + 2, tl.minimum(start + length, stop), job < jobs)
        tl.store(lines + 3, key_start, job < jobs)
        tl.store(lines + 4, key_stop, job < jobs)
        lines, start = lines + 5, start + length


class Job(NamedTuple):
    """The entries [start, stop) of a head's lists all chose the keys [key_start, key_stop)."""

    batch: Any
    kv_head: Any
    base: Any  # Where the head's entries begin among all heads'.
    start: Any
    stop: Any
    key_start: Any
    key_stop: Any


@triton.jit
def load_job(lines, number, entries, batches):
    line = lines + tl.cast(number, tl.int64) * 5
    batch_head = tl.load(line)
    return Job(
        batch_head % batches,
        batch_head // batches,
        batch_head.to(tl.int64) * entries,
        tl.load(line + 1),
        tl.load(line + 2),
        tl.load(line + 3),
        tl.load(line + 4),
    )


@triton.jit
def load_queries(queries, job, start, tokens, COUNT: tl.constexpr, GROUP: tl.constexpr):
    """The token and the head of COUNT entries. Past the job's end, the token is `tokens`."""
    entry = start + tl.arange(0, COUNT)
    query = tl.load(queries + job.base + entry, entry < job.stop, 0).to(tl.uint32)
    token = tl.where(entry < job.stop, (query // GROUP).to(tl.int32), tokens)
    return token, job.kv_head * GROUP + (query % GROUP).to(tl.int32)


@triton.jit
def inside_piece(scores, job, start, WIDTH: tl.constexpr):
    """Minus infinity for the keys past the piece's end, among the WIDTH from `start`."""
    if start > job.key_stop - WIDTH:
        scores = tl.where(start + tl.arange(0, WIDTH)[None, :] < job.key_stop, scores, -INF)
    return scores
