"""The error against fp64 by length and number of ranks, and what summing in fp32 buys.

    torchrun --nproc-per-node 8 benchmarks/accuracy.py

The second figure of each cell comes from the same kernels, with the partial gradients rounded to
bf16 and summed in bf16 from step to step.
"""

import argparse
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from common import plots, timing
from ring_flash_attn import Layout, attention, gather, reference
from ring_flash_attn.cli.launch import process_group
from ring_flash_attn.comm.transport import Transfer, Transport
from ring_flash_attn.kernels.interface import Kernels, Operands
from ring_flash_attn.kernels.launch import Launch, Memory

NAMES = "out", "dq", "dk", "dv"


class Rounding(Transport):
    """Rounds the sums of dK and dV that it sends on. `sums` is their size in bytes."""

    def __init__(self, group: Any, sums: int) -> None:
        super().__init__(group)
        self.sums = sums

    def start(self, transfers: Sequence[Transfer]) -> list[Any]:
        for total in (
            x.source.view(torch.float32) for x in transfers if len(x.source) == self.sums
        ):
            total.copy_(total.bfloat16())
        return super().start(transfers)


def rounding_backward(
    self: Kernels, x: Operands, *rest: Any, bind: Any = Kernels.backward
) -> Launch:
    """Rounds each kernel's gradients, and the sum of dq."""
    launch = bind(self, x, *rest)

    def rounded(memory: Memory) -> None:
        dq, dk, dv = (ref.tensor(memory) for ref in (x.dq, x.dk, x.dv))
        so_far = dq.clone()
        dq.zero_()
        launch(memory)
        dq.copy_(so_far + dq.bfloat16())
        for total in (dq, dk, dv):
            total.copy_(total.bfloat16())

    return rounded


def errors(group: Any, tokens: int, size: int, device: torch.device) -> list[dict[str, float]]:
    """On the first rank, mean |error| over mean |value|: ours, and with sums in bf16."""
    generator, rank = torch.Generator().manual_seed(0), group.rank()
    inputs = torch.randn(4, tokens, 1, size, generator=generator).to(device, torch.bfloat16)
    layout = Layout.zigzag(tokens, group.size())
    *qkv, dout = (layout.shard(x, rank).requires_grad_() for x in inputs)

    def run(where: Any) -> dict[str, Tensor]:
        out = attention(*qkv, layout, group=where, causal=True, strategy="ring", check=False)
        local = out.detach(), *torch.autograd.grad(out, qkv, dout)
        return {name: gather(x, layout, group) for name, x in zip(NAMES, local, strict=True)}

    results = [run(group)]
    with mock.patch.object(Kernels, "backward", rounding_backward):
        results.append(run(Rounding(group, 2 * dout.numel() * 4)))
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
