"""Masks that models use, forward plus backward, in TFLOP/s of visible pairs.

First on one GPU beside compiled FlexAttention. Then at twice the size on eight balanced ranks, of
which the slowest is replayed with paced links. That says nothing about a real network.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from common import checks, plots, timing
from common.links import Links
from common.workloads import HEADS, KV_HEADS, SIZE, WORLD, Place, inputs
from ring_flash_attn import Layout, Mask, attention, reference_masks
from ring_flash_attn.cli.masks import Named

TOKENS = 2**15
# For one GPU, and for eight.
ROWS = [
    (Named("answers", (8192, 3072)), Named("answers", (16384, 6144))),
    (Named("frames", (1560,)),) * 2,
    (Named("images", (1024, 4096)),) * 2,
    (Named("streaming", (4095, 64)),) * 2,
    (Named("global", (2048, 64)),) * 2,
]


def pairs(mask: Mask) -> np.ndarray:
    """Of each query."""
    spans = (layer.spans(np.arange(mask.shape[0], dtype=np.int32)) for layer in mask._layers)
    return np.sum([stop - first for first, stop in spans], 0, np.int64)


def tflops(count: float, ms: float) -> float:
    return 14 * HEADS * SIZE * count / ms / 1e9


def stepping(attend: Callable[..., Any], qkv: list[Tensor], dout: Tensor) -> timing.Step:
    return lambda: torch.autograd.grad(attend(*qkv), qkv, dout)


def flex(named: Named, autotune: bool) -> Callable[..., Any]:
    """It takes heads before tokens."""
    sees = reference_masks.within_one(*named)
    torch.compiler.reset()
    blocks = torch.compile(create_block_mask)(
        lambda batch, head, i, j: sees(i, j), None, None, TOKENS, TOKENS, "cuda"
    )
    mode = "max-autotune-no-cudagraphs" if autotune else None
    compiled = torch.compile(flex_attention, dynamic=False, mode=mode)
    return partial(compiled, block_mask=blocks, enable_gqa=True)


def on_one(named: Named, args: argparse.Namespace) -> dict[str, float]:
    mask, (qkv, dout) = named.over([0, TOKENS]), inputs(1, TOKENS)
    *swapped, their_dout = (x.detach().transpose(1, 2).contiguous() for x in (*qkv, dout))
    ours = partial(attention, layout=Layout.contiguous(TOKENS, 1), mask=mask)
    theirs = flex(named, args.autotune), [x.requires_grad_() for x in swapped], their_dout
    steps: dict[str, Any] = {"ours": stepping(ours, qkv, dout), "flex": stepping(*theirs)}

    def first_group(x: Tensor) -> Tensor:
        return x.detach()[:, :, : x.shape[2] // KV_HEADS]

    given = [first_group(x) for x in (*qkv, dout)]
    references = checks.references(given, mask=reference_masks.within_one(*named))
    for name, step in steps.items():
        grads = (first_group(x if name == "ours" else x.transpose(1, 2)) for x in step())
        checks.require(name, dict(zip(checks.GRADIENTS, grads, strict=True)), *references)
    timers = {name: partial(timing.milliseconds, step) for name, step in steps.items()}
    count = pairs(mask).sum()
    return {name: tflops(count, x.ms) for name, x in timing.race(timers, args.rounds).items()}


def on_eight(named: Named, args: argparse.Namespace) -> dict[str, float]:
    mask = named.over([0, 2 * TOKENS])
    layout = Layout.balanced(2 * TOKENS, WORLD, mask=mask)
    links, seen = Links(args.link, args.through_nccl), pairs(mask)
    work = np.array([seen[layout.indices(rank).numpy()].sum() for rank in range(WORLD)])

    def step_of(rank: int) -> timing.Step:
        attend = partial(
            attention, layout=layout, mask=mask, group=Place(rank, WORLD, links).join()
        )
        (step := stepping(attend, *inputs(len(layout.indices(rank)))))()  # Compiles and plans.
        return step

    slowest = max(map(step_of, range(WORLD)), key=lambda x: timing.milliseconds(x, 0.05, 0.1))
    ms = timing.race({"": partial(timing.milliseconds, slowest)}, args.rounds)[""].ms
    return {"replayed": tflops(work.mean(), ms), "work": work.max() / work.mean()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--autotune", action="store_true", help="tune FlexAttention: minutes more")
    parser.add_argument("--rounds", type=int, default=3)
    Links.add_arguments(parser)
    args = timing.parse_for_gpu(parser)

    print(note := f"{TOKENS:,} tokens; {WORLD} ranks are replayed, at {args.link:g} GB/s.")
    print(timing.describe_machine(), end="\n\n")
    print(
        "| mask | ours | FlexAttention | ratio | slowest of 8 | of one GPU's | most work / mean |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    results = {}
    for small, large in ROWS:
        x = results[str(small)] = on_one(small, args) | on_eight(large, args)
        cells = f"{x['ours']:.0f}", f"{x['flex']:.0f}", f"{x['ours'] / x['flex']:.2f}x"
        cells += f"{x['replayed']:.0f}", f"{x['replayed'] / x['ours']:.1%}", f"{x['work']:.3f}"
        print(f"| {small} | {' | '.join(cells)} |", flush=True)
    timing.save(args.json, results, note=note)
    values = {who: {name: x[who] for name, x in results.items()} for who in ("ours", "flex")}
    plots.draw(args.plot, [plots.Panel("One GPU, forward plus backward", "TFLOP/s", values)], note)


if __name__ == "__main__":
    main()
