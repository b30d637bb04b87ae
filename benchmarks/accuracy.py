"""The error against fp64 by length and number of ranks, and what summing in fp32 buys.

    torchrun --nproc-per-node 8 benchmarks/accuracy.py

The second figure of each cell comes from the same kernels, with the partial gradients rounded to
bf16 and summed in bf16 from step to step.
"""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from common import plots, timing
from ring_flash_attn import Layout, attention, gather, reference
from ring_flash_attn.cli.launch import process_group
from ring_flash_attn.comm.transport import Message, Ranks
from ring_flash_attn.kernels.interface import Kernels

NAMES = "out", "dq", "dk", "dv"


@contextlib.contextmanager
def summing_in_bf16() -> Iterator[None]:
    backward, post = Kernels.backward, Ranks.post

    def rounded_backward(self: Kernels, *args: Any) -> None:
        *inputs, dq, dk, dv = args
        part = torch.zeros_like(dq)
        backward(self, *inputs, part, dk, dv)
        dq.add_(part.bfloat16())
        for total in (dq, dk, dv):
            total.copy_(total.bfloat16())

    def rounded_post(self: Ranks, sends: Sequence[Message], receives: Sequence[Message]) -> Any:
        for message in sends:
            message.tensor.copy_(message.tensor.bfloat16())
        return post(self, sends, receives)

    with (
        mock.patch.object(Kernels, "backward", rounded_backward),
        mock.patch.object(Ranks, "post", rounded_post),
    ):
        yield


def errors(group: Any, tokens: int, size: int, device: torch.device) -> list[dict[str, float]]:
    """On the first rank, mean |error| over mean |value|: ours, and with sums in bf16."""
    generator, rank = torch.Generator().manual_seed(0), group.rank()
    inputs = torch.randn(4, tokens, 1, size, generator=generator).to(device, torch.bfloat16)
    layout = Layout.zigzag(tokens, group.size())
    *qkv, dout = (layout.shard(x, rank).requires_grad_() for x in inputs)

    def run() -> dict[str, Tensor]:
        out = attention(*qkv, layout, group=group, causal=True, strategy="ring")
        local = out.detach(), *torch.autograd.grad(out, qkv, dout)
        return {name: gather(x, layout, group) for name, x in zip(NAMES, local, strict=True)}

    results = [run()]
    with summing_in_bf16():
        results.append(run())
    if rank:
        return []
    exact = reference.evaluate(*inputs[:3], reference.Options(causal=True), inputs[3])
    return [
        {n: float(reference.difference(x[n], exact[n]).mean() / exact[n].abs().mean()) for n in x}
        for x in results
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 8192, 65536])
    timing.add_outputs(parser)
    args = parser.parse_args()
    results: dict[int, dict[str, dict[int, float]]] = {}
    with process_group() as device:
        worlds = [2**n for n in range(dist.get_world_size().bit_length())]
        groups = [dist.new_group(list(range(world))) for world in worlds]
        if dist.get_rank() == 0:
            print("bf16, causal, zigzag, head size 128. Mean error over mean value, times 1,000.")
            print("| tokens | ranks | out | dq | dk | dv |\n|--:|--:|--:|--:|--:|--:|")
        for tokens in args.tokens:
            for world, group in zip(worlds, groups, strict=True):
                if dist.get_rank() < world and (found := errors(group, tokens, 128, device)):
                    ours, rounded = ({n: f"{1e3 * x:.2f}" for n, x in e.items()} for e in found)
                    cells = [ours["out"], *(f"{ours[n]} ({rounded[n]})" for n in NAMES[1:])]
                    print(f"| {tokens:,} | {world} | {' | '.join(cells)} |", flush=True)
                    for kind, e in zip(("", ", summed in bf16"), found, strict=True):
                        for name in NAMES[bool(kind) :]:
                            table = results.setdefault(tokens, {})
                            table.setdefault(name + kind, {})[world] = e[name]
    if results:  # On the first rank.
        timing.save(args.json, results)
        panels = [
            plots.Panel(f"{n:,} tokens", "mean error", x, "ranks") for n, x in results.items()
        ]
        plots.draw(args.plot, panels)


if __name__ == "__main__":
    main()
