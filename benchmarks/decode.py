"""Time one decode step on one GPU, beside cuDNN, FlashAttention-2 and FlashAttention-3.

    pip install fa3-fwd==0.0.3    # Optional: FlashAttention-3's forward.
    python benchmarks/decode.py --json decode.json --plot decode.png

Every contestant runs as a CUDA graph of calls, one after the other, which go round enough caches
that none is found in L2. A rate counts the bytes of K and V. A peer is tried in several forms and
races in its fastest; it may take the whole cache as valid, while ours reads the lengths. The
last columns are variants of ours.
"""

import argparse
import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from common import checks, plots, timing
from ring_flash_attn import decode_attention
from ring_flash_attn.kernels.decode import Result, Share
from ring_flash_attn.kernels.decode import triton as portable
from ring_flash_attn.kernels.interface import Scoring

OURS = "ours"
VARIANTS = LARGE_TILE, PAGED, LATE = "128-row tile", "pages of 16", "launched late"
PEERS = CUDNN, FLASH_2, FLASH_3 = "cuDNN", "FlashAttention-2", "FlashAttention-3"
FLASH_3_MODULES = "flash_attn_interface", "fa3_fwd_interface"
SIZE, DTYPE, PAGE_SIZE = 128, torch.bfloat16, 16
ROTATION = 2**28  # Bytes that a graph reads before it returns to a cache: five times an H100's L2.
MEAN_TARGET, CELL_TARGET, COPY_TARGET = 1.1, 0.95, 0.9

Figures = dict[str, dict[str, Any]]  # Of a cell, by contestant.


class Cell(NamedTuple):
    batch: int
    keys: int
    heads: int = 8
    kv_heads: int = 1

    @property
    def bytes(self) -> int:
        return 2 * self.batch * self.keys * self.kv_heads * SIZE * DTYPE.itemsize

    @property
    def name(self) -> str:
        return f"{self.batch} x {self.keys}"


GRID = [Cell(batch, 256 << n) for batch in (16, 32, 64, 128) for n in range(6)]
LONG = [Cell(1, 2**17, 32, 8), Cell(1, 2**20, 32, 8)]


class Form(NamedTuple):
    """One way to call a contestant. Tensors are [batch, tokens, heads, size]."""

    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    head_major: bool = False  # A head's tokens lie side by side in memory.


def forms(cell: Cell, quick: bool) -> dict[str, dict[str, Form]]:
    lengths = torch.full((cell.batch,), cell.keys, dtype=torch.int32, device="cuda")
    found = peers_forms(cell, lengths, quick)
    found[OURS] = {"": Form(partial(decode_attention, cache_seqlens=lengths))}
    splits = {max(1, programs // (cell.batch * cell.kv_heads)) for programs in (1, 64, 128)}
    found[LARGE_TILE] = {
        f"{keys} keys, {count} splits": Form(partial(large_tile, lengths, keys, count))
        for keys in ((128,) if quick else (64, 128))
        for count in splits
        if keys * count <= cell.keys and count * cell.batch > 1
    }
    if not quick:
        pages = cell.keys // PAGE_SIZE
        starts = torch.arange(cell.batch, device="cuda")[:, None] * pages
        table = (starts + torch.randperm(pages, device="cuda")).int()
        found[PAGED] = {"": Form(partial(paged, lengths, table))}
        found[LATE] = {"": Form(partial(launched_late, lengths))}
    return found


def peers_forms(cell: Cell, lengths: Tensor, quick: bool) -> dict[str, dict[str, Form]]:
    found = {}
    for name, backend in (CUDNN, SDPBackend.CUDNN_ATTENTION), (FLASH_2, SDPBackend.FLASH_ATTENTION):
        found[name] = {"enable_gqa": Form(partial(sdpa, backend, False))}
        if name == FLASH_2 or not quick:
            found[name]["group as queries"] = Form(partial(sdpa, backend, True))
    if module := next(filter(importlib.util.find_spec, FLASH_3_MODULES), None):
        attend = partial(importlib.import_module(module).flash_attn_with_kvcache, pack_gqa=True)
        found[FLASH_3] = {"own splits": Form(attend)}
        if cell.batch > 1:
            found[FLASH_3]["no splits"] = Form(partial(attend, num_splits=1))
        if not quick:
            found[FLASH_3]["own splits, lengths"] = Form(partial(attend, cache_seqlens=lengths))
    if cell.kv_heads > 1:
        for each in found.values():
            each |= {f"{name}, head-major": Form(x.attend, True) for name, x in each.items()}
    return found


def sdpa(backend: SDPBackend, fold: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """With `fold`, the query heads of a group are passed as the queries of one head."""
    rows = q.view(len(q), k.shape[2], -1, SIZE) if fold else q.transpose(1, 2)
    with sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(
            rows, k.transpose(1, 2), v.transpose(1, 2), enable_gqa=not fold
        )
    return out  # Its heads are in order either way, and no copy should be timed.


def large_tile(lengths: Tensor, keys: int, splits: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Our kernel with the query tile, and the warps, that suit training."""
    out, config = torch.empty_like(q), portable.Config(128, keys, 8, 3, splits)
    portable.attend(q, Share(k, v, lengths), Scoring(SIZE**-0.5), Result(out), config)
    return out


def paged(lengths: Tensor, table: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The table shuffles each sequence's pages, which leaves the result as it is."""
    k, v = (x.view(-1, PAGE_SIZE, *x.shape[2:]) for x in (k, v))
    return decode_attention(q, k, v, lengths, block_table=table)


def launched_late(lengths: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each kernel is launched only once the one before it has ended, as on cards before sm_90."""
    with mock.patch.object(portable, "launches_early", lambda _: False):
        return decode_attention(q, k, v, lengths)


class Timer(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: int
    form: Form  # Owns the lengths, which the graph reads by address.

    def __call__(self, seconds: float) -> float:
        """The milliseconds of one call."""
        return timing.milliseconds(self.graph.replay, seconds, seconds) / self.calls


class Bench:
    """Random memory, from which all caches are cut, and graphs that read them."""

    def __init__(self, cells: list[Cell]) -> None:
        count = max(2 * ROTATION, *(cell.bytes for cell in cells)) // DTYPE.itemsize
        self.memory = torch.randn(count, dtype=DTYPE, device="cuda")
        self.stream = torch.cuda.Stream()

    def inputs(self, cell: Cell, head_major: bool = False) -> list[tuple[Tensor, Tensor, Tensor]]:
        copies = -(-ROTATION // cell.bytes)
        q = self.memory[-cell.batch * cell.heads * SIZE :].view(cell.batch, 1, cell.heads, SIZE)
        middle = (cell.kv_heads, cell.keys) if head_major else (cell.keys, cell.kv_heads)
        caches = self.memory[: copies * cell.bytes // DTYPE.itemsize]
        caches = caches.view(copies, 2, cell.batch, *middle, SIZE)
        return [(q, k, v) for k, v in (caches.transpose(3, 4) if head_major else caches)]

    def check(self, name: str, cell: Cell, form: Form) -> None:
        """The accuracy rule, on the last K/V head of the last sequence."""
        q, k, v = self.inputs(cell, form.head_major)[0]
        group = cell.heads // cell.kv_heads
        found = form.attend(q, k, v).reshape(q.shape)[-1, 0, -group:]

        def expected(dtype: torch.dtype) -> dict[str, Tensor]:
            scores = q[-1, 0, -group:].to(dtype) * SIZE**-0.5 @ k[-1, :, -1].to(dtype).T
            return {"out": scores.softmax(1) @ v[-1, :, -1].to(dtype)}

        exact, plain = expected(torch.float64), expected(DTYPE)
        checks.require(f"{name} on {cell.name}", {"out": found}, exact, plain)

    def timer(self, cell: Cell, form: Form) -> Timer:
        inputs, graph = self.inputs(cell, form.head_major), torch.cuda.CUDAGraph()
        if cell.bytes < 2**31:  # Enough work that the gap between replays does not count.
            inputs *= -(-8 // len(inputs))
        # `torch.cuda.graph` would empty the allocator's cache, which takes longer than the timing.
        with torch.cuda.stream(self.stream):
            graph.capture_begin()
            try:
                for tensors in inputs:
                    form.attend(*tensors)
            finally:
                graph.capture_end()
        graph.replay()
        return Timer(graph, len(inputs), form)

    def copy_rate(self) -> float:
        """GB/s, of the bytes read and the bytes written."""
        source = self.memory[: 2**29]
        target = torch.empty_like(source)
        return (
            2 * source.nbytes / timing.milliseconds(lambda: target.copy_(source), 0.05, 0.1) / 1e6
        )


def measure(bench: Bench, cell: Cell, rounds: int, seconds: float, quick: bool) -> Figures:
    timers, chosen = {}, {}
    torch.cuda.empty_cache()  # Of the last cell's graphs.
    for name, candidates in forms(cell, quick).items():
        timing.progress(f"{cell.name}: {name}")
        ready = {}
        for label, form in candidates.items():
            try:
                bench.check(name, cell, form)
                ready[label] = bench.timer(cell, form)
            except (RuntimeError, ArithmeticError) as error:
                if name not in PEERS:
                    raise
                print(f"{name} ({label}) is left out of {cell.name}: {str(error).splitlines()[0]}")
        if ready:
            chosen[name] = min(ready, key=lambda label: ready[label](seconds / 4))
            timers[name] = partial(ready[chosen[name]], seconds)
    return {
        name: {"us": 1e3 * ms, "gbs": cell.bytes / ms / 1e6, "spread": spread, "form": chosen[name]}
        for name, (ms, spread) in timing.race(timers, rounds).items()
    }


def lead(figures: Figures, rivals: tuple[str, ...] = PEERS) -> float:
    """Our speed over that of the fastest rival."""
    return min(figures[name]["us"] for name in rivals if name in figures) / figures[OURS]["us"]


def report(results: dict[Cell, Figures], copy_rate: float) -> str:
    """A Markdown table in GB/s, and how it compares with the targets."""
    names = [n for n in (OURS, *PEERS, *VARIANTS) if any(n in x for x in results.values())]
    lines = [["batch x keys", "our µs", *names, "ours / best peer"], ["--:"] * (len(names) + 3)]
    for cell, x in results.items():
        rates = [f"{x[name]['gbs']:,.0f}" if name in x else "" for name in names]
        lines.append([cell.name, f"{x[OURS]['us']:.1f}", *rates, f"{lead(x):.2f}"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["| " + " | ".join(map(str.rjust, line, widths)) + " |" for line in lines]

    def judge(what: str, value: float, target: float) -> None:
        text.append(
            f"{what}: {value:.3f}, target {target}: {'met' if value >= target else 'missed'}"
        )

    text.append(f"\nA copy runs at {copy_rate:,.0f} GB/s")
    grid = {cell: x for cell, x in results.items() if cell in GRID}
    leads = {cell.name: lead(x) for cell, x in results.items()}
    judge("Geometric mean over the grid", geometric_mean(map(lead, grid.values())), MEAN_TARGET)
    judge(f"Worst cell ({min(leads, key=leads.get)})", min(leads.values()), CELL_TARGET)
    for cell in dict.fromkeys(max(cells, key=lambda x: x.bytes) for cells in (grid, results)):
        judge(f"{cell.name} over the copy", results[cell][OURS]["gbs"] / copy_rate, COPY_TARGET)
    for name in (name for name in VARIANTS if name in names):
        gain = geometric_mean(lead(x, (name,)) for x in grid.values())
        text.append(f"Ours over its variant '{name}', on the grid: {gain:.3f}")
    return "\n".join(text)


def panels(results: dict[Cell, Figures]) -> list[plots.Panel]:
    rates: dict[str, dict[str, dict[int, float]]] = {}
    for cell, figures in results.items():
        title = f"batch {cell.batch}, {cell.heads}/{cell.kv_heads} heads of {SIZE}"
        for name, x in figures.items():
            rates.setdefault(title, {}).setdefault(name, {})[cell.keys] = x["gbs"]
    return [plots.Panel(title, "GB/s", values, "keys") for title, values in rates.items()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--quick", action="store_true", help="leave out forms that never won, and two variants"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.005, help="to settle, and again to time")
    args = timing.parse_for_gpu(parser)
    print(timing.describe_machine())

    bench = Bench(GRID + LONG)
    copy_rate = bench.copy_rate()
    results = {
        cell: measure(bench, cell, args.rounds, args.seconds, args.quick) for cell in GRID + LONG
    }
    print(report(results, copy_rate), flush=True)
    timing.save(args.json, {cell.name: x for cell, x in results.items()}, copy_gbs=copy_rate)
    plots.draw(args.plot, panels(results), "bf16, one query, under CUDA graphs.")


if __name__ == "__main__":
    main()
