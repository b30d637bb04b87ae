"""Time MoBA, forward plus backward with the choice included, beside our dense causal attention.

    python benchmarks/moba.py --json moba.json --plot moba.png

Memory is the peak that a step allocates, its results included. A million tokens need an 80 GB
card. The replayed rank has its transfers imitated, and says nothing about a network.
"""

import argparse
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common import plots, timing
from common.links import Links
from common.transport import Replay
from ring_flash_attn import Layout, attention, moba_attention, reference_moba
from ring_flash_attn.moba.api import STRATEGIES

WORLD = 8
TARGET_TOKENS, TARGET_SPEED = 2**17, 4.0
CHECKED = 32  # The last queries, which are compared with the definition.
Record = dict[str, Any]


class Shape(NamedTuple):
    tokens: int
    batch: int = 1
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    chunk_size: int = 512
    top_k: int = 8
    crowded: bool = False  # Every query chooses the same chunks.

    @property
    def flop(self) -> int:
        """Of the visible pairs alone, forward and backward."""
        chunk, place = np.divmod(np.arange(self.tokens), self.chunk_size)
        pairs = int((chunk.clip(max=self.top_k - 1) * self.chunk_size + place + 1).sum())
        return 14 * self.size * self.heads * self.batch * pairs

    def draw(self, tokens: int, device: str) -> list[Tensor]:
        """q, k and v."""
        q, k, v = (
            torch.randn(self.batch, tokens, heads, self.size, dtype=torch.bfloat16, device=device)
            for heads in (self.heads, self.kv_heads, self.kv_heads)
        )
        if self.crowded:
            q[..., 0], k[:, : (self.top_k - 1) * self.chunk_size, :, 0] = 4.0, 4.0
        return [x.requires_grad_() for x in (q, k, v)]

    def bind(self, layout: Layout, **options: Any) -> Any:
        sparsity = {"chunk_size": self.chunk_size, "top_k": self.top_k}
        return partial(moba_attention, layout=layout, **sparsity, **options)


SHORT = Shape(512, batch=8, heads=12, kv_heads=12, size=64, chunk_size=64, top_k=4)


def check(shape: Shape, qkv: list[Tensor]) -> None:
    """Applies the accuracy rule to the last queries of the last head, which alone get a dout."""
    out, chunks = shape.bind(Layout.contiguous(shape.tokens, 1))(*qkv, return_chunks=True)
    dout = torch.zeros_like(out)
    dout[-1, -CHECKED:, -1].normal_()
    found = out, chunks, *torch.autograd.grad(out, qkv, dout)
    *inputs, dout = (x.detach()[-1:, :, -1:].clone() for x in (*qkv, dout))
    names = "out", "chunks", "dq", "dk", "dv"
    ours = {name: x.detach()[-1:, :, -1:].clone() for name, x in zip(names, found, strict=True)}
    del out, found

    since = shape.tokens - CHECKED
    ours["out"][:, :since] = 0
    options = reference_moba.Options([0, shape.tokens], shape.chunk_size, shape.top_k, since=since)
    verdicts, _ = reference_moba.judge(ours, *inputs, options, dout)
    if wrong := {name: verdict for name, verdict in verdicts.items() if not verdict.passed}:
        raise ArithmeticError(f"MoBA breaks the accuracy rule on {shape}: {wrong}")


def steps(qkv: list[Tensor], *functions: Any) -> list[timing.Step]:
    dout = torch.randn_like(qkv[0])
    return [lambda f=f: torch.autograd.grad(f(*qkv), qkv, dout) for f in functions]


def on_one_gpu(shape: Shape, with_dense: bool, rounds: int) -> Record:
    qkv, layout = shape.draw(shape.tokens, "cuda"), Layout.contiguous(shape.tokens, 1)
    check(shape, qkv)
    torch.cuda.empty_cache()  # A million tokens leave no room for fragments.
    sparse, dense = steps(qkv, shape.bind(layout), partial(attention, layout=layout, causal=True))
    contestants = {"moba": sparse} | ({"dense": dense} if with_dense else {})
    memory = {name: timing.extra_mebibytes(step) for name, step in contestants.items()}
    timers = {name: partial(timing.milliseconds, x, 0.1, 0.15) for name, x in contestants.items()}
    times = timing.race(timers, rounds)
    record = {**times["moba"]._asdict(), "mib": memory["moba"]}
    record["tflops"] = shape.flop / record["ms"] / 1e9
    if with_dense:
        record |= {"dense_ms": times["dense"].ms, "dense_mib": memory["dense"]}
        record["speed"] = record["dense_ms"] / record["ms"]
    return record | {"tokens_per_second": shape.batch * shape.tokens / record["ms"] * 1e3}


def replayed(shape: Shape, strategy: str, ranks: list[int]) -> Record:
    """The slowest of `ranks`, in a zigzag layout."""
    layout, tokens, records = Layout.zigzag(shape.tokens, WORLD), shape.tokens // WORLD, []
    qkv = shape.draw(tokens, "cuda")
    for rank in ranks:
        timing.progress(f"replaying rank {rank}")
        (step,) = steps(
            qkv, shape.bind(layout, strategy=strategy, group=Replay(rank, WORLD, Links()))
        )
        mib, ms = timing.extra_mebibytes(step), timing.milliseconds(step, 0.1, 0.15)
        records.append({"rank": rank, "ms": ms, "mib": mib, "tokens_per_second": tokens / ms * 1e3})
    return max(records, key=lambda record: record["ms"])


_COLUMNS = {
    "ms": ("ms", ",.2f"),
    "tokens_per_second": ("tokens/s", ",.0f"),
    "tflops": ("TFLOP/s", ".0f"),
    "mib": ("MiB", ",.0f"),
    "dense_ms": ("dense ms", ",.2f"),
    "dense_mib": ("dense MiB", ",.0f"),
    "speed": ("x dense", ".2f"),
}


def line(name: str, cells: list[str]) -> str:
    return f"| {name:44} | " + " | ".join(f"{cell:>9}" for cell in cells) + " |"


def row(name: str, record: Record) -> str:
    shown = {key: format(record[key], how) for key, (_, how) in _COLUMNS.items() if key in record}
    return line(name, [shown.get(key, "") for key in _COLUMNS])


def panels(by_length: dict[int, Record]) -> list[plots.Panel]:
    def values(key: str) -> dict[int, float]:
        return {tokens: record[key] for tokens, record in by_length.items() if key in record}

    return [
        plots.Panel(title, unit, {"MoBA": values(key), "dense": values(f"dense_{key}")}, "tokens")
        for title, unit, key in (("Forward plus backward", "ms", "ms"), ("Memory", "MiB", "mib"))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    lengths = [2**power for power in range(3, 11)]
    add("--lengths", nargs="+", type=int, default=lengths, metavar="K", help="in 1,024 tokens")
    add("--dense-up-to", type=int, default=128, metavar="K", help="its time is quadratic")
    add("--chunk-size", type=int, default=512)
    add("--top-k", type=int, default=8)
    add(
        "--ranks", nargs="*", type=int, default=range(WORLD), choices=range(WORLD), help="to replay"
    )
    add("--strategy", nargs="+", choices=STRATEGIES, default=["auto"], help="of the replay")
    add("--rounds", type=int, default=3, help="at 128K tokens; the other rows have one")
    timing.add_outputs(parser)
    args = parser.parse_args()
    if min(args.chunk_size, args.top_k, args.rounds, *args.lengths) < 1:
        parser.error("--lengths, --chunk-size, --top-k and --rounds take numbers above 0")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")

    base, results = Shape(TARGET_TOKENS, chunk_size=args.chunk_size, top_k=args.top_k), {}
    print(timing.describe_machine())
    print(f"bf16, 32/8 heads of 128, chunks of {base.chunk_size}, top_k {base.top_k}\n")
    print(line("tokens", [title for title, _ in _COLUMNS.values()]))
    print(line("---", ["--:"] * len(_COLUMNS)))

    def report(name: str, record: Record) -> Record:
        print(row(name, record), flush=True)
        results[name] = record
        timing.save(args.json, results, chunk_size=base.chunk_size, top_k=base.top_k)
        return record

    by_length = {}
    for length in args.lengths:
        shape = base._replace(tokens=1024 * length)
        rounds = args.rounds if shape == base else 1
        record = on_one_gpu(shape, length <= args.dense_up_to, rounds)
        by_length[shape.tokens] = report(f"{length:,}K", record)
    crowded = base._replace(crowded=True)
    report("128K, all choosing the same chunks", on_one_gpu(crowded, False, 1))
    report("8 x 512, 12 heads of 64, chunk 64, top_k 4", on_one_gpu(SHORT, True, 1))
    for strategy in args.strategy if args.ranks else ():
        record = replayed(base._replace(tokens=2**20), strategy, args.ranks)
        report(f"1,024K, rank {record['rank']} of {WORLD} replayed, {strategy}", record)

    if base == Shape(TARGET_TOKENS) and (speed := by_length.get(base.tokens, {}).get("speed")):
        verdict = "met" if speed >= TARGET_SPEED else "missed"
        print(f"\nAt 128K {speed:.2f}x dense, target {TARGET_SPEED:.0f}x: {verdict}")
    plots.draw(args.plot, panels(by_length))


if __name__ == "__main__":
    main()
