"""A Wan-shaped stack, forward plus backward, beside diffusers' own context parallelism.

One rank of eight is replayed on one GPU, with paced links. It says nothing about a real network.
"""

import argparse
import sys
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed._functional_collectives as funcol
from torch import Tensor

from common import plots, timing
from common.links import Links
from common.transport import Replay
from common.workloads import WORLD

# This folder goes last, or its kernels.py would hide the package that diffusers imports.
sys.path.sort(key=lambda folder: folder.endswith("benchmarks"))

LATENTS = 1, 16, 21, 90, 160  # 81 frames of 720 x 1,280: 75,600 tokens.
MODEL = {"num_attention_heads": 40, "attention_head_dim": 128, "num_layers": 2}
KERNELS = "_native_cudnn", "_native_flash", "native"
ULYSSES_DEGREES = 8, 4, 1


class AllAlike(Replay):
    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        """The other ranks have as many tokens as this one, and the same inputs."""
        whole.view(self.size, -1)[:] = part.view(-1)


def stepping(device: str, split: Any) -> timing.Step:
    from diffusers import WanTransformer3DModel

    with torch.device(device):
        model = WanTransformer3DModel(**MODEL).bfloat16()
        latents, text = (torch.randn(x).bfloat16() for x in (LATENTS, (1, 512, 4096)))
        timestep = torch.tensor([500.0])
    split(model)
    weights = list(model.parameters())
    forward = partial(model, latents, timestep, text, return_dict=False)
    return lambda: torch.autograd.grad(forward()[0].sum(), weights)


def theirs(kernel: str, ulysses: int, model: Any) -> None:
    from diffusers import ContextParallelConfig

    model.set_attention_backend(kernel)
    config = ContextParallelConfig(ring_degree=WORLD // ulysses, ulysses_degree=ulysses)
    model.enable_parallelism(config=config)


def paced(links: Links) -> Any:
    """For the two collectives that diffusers uses. It waits for each at once."""

    def arriving(result: Tensor, share: float) -> Tensor:
        links.receive([result], int(share * result.nbytes)).wait()
        return result

    def all_to_all(x: Tensor, received: Any, sent: Any, group: Any, tag: str = "") -> Tensor:
        """With sizes, it is a ring's step."""
        return arriving(x.new_empty(x.shape), 1 if sent else 1 - 1 / group.size())

    def all_gather(x: Tensor, gather_dim: int, group: Any) -> Tensor:
        shape = [n * group.size() if at == gather_dim else n for at, n in enumerate(x.shape)]
        return arriving(x.new_empty(shape), 1 - 1 / group.size())

    return mock.patch.multiple(funcol, all_to_all_single=all_to_all, all_gather_tensor=all_gather)


def measure(device: str, links: Links, rounds: int) -> dict[str, timing.Timing]:
    from ring_flash_attn.adapters.diffusers import parallelize

    links.become(0, WORLD)
    ours = partial(parallelize, group=AllAlike(0, WORLD, links))
    steps = {"ours": stepping(device, ours)}
    steps["ours"]()
    with paced(links):
        for kernel, ulysses in ((x, n) for x in KERNELS for n in ULYSSES_DEGREES):
            name = f"diffusers, {kernel}, Ulysses {ulysses} x ring {WORLD // ulysses}"
            try:
                (step := stepping(device, partial(theirs, kernel, ulysses)))()
                steps[name] = step
            except (RuntimeError, ValueError) as error:
                print(f"{name} does not run here: {str(error).splitlines()[0]}")
        return timing.race({n: partial(timing.milliseconds, x) for n, x in steps.items()}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    Links.add_arguments(parser)
    args = timing.parse_for_gpu(parser)

    found = measure("cuda", Links(args.link, args.through_nccl), args.rounds)
    print(note := f"One rank of {WORLD}, replayed, with links of {args.link:g} GB/s.")
    print(f"{timing.describe_machine()}\n\n| | ms | our speed over it |\n|---|--:|--:|")
    for name, x in found.items():
        print(f"| {name} | {x.ms:.1f} | {x.ms / found['ours'].ms:.2f}x |")
    results = {name: x.ms for name, x in found.items()}
    timing.save(args.json, results, note=note)
    plots.draw(args.plot, [plots.Panel("A step", "ms", {"": results})], note)


if __name__ == "__main__":
    main()
