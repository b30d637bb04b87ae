"""Runs a diffusers pipeline, from the hub or a folder, with its tokens split across the ranks.

    torchrun --nproc-per-node 4 examples/diffusion.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers "A fox"

The first rank saves the image, or a video's frames as an animation.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import DiffusionPipeline

from ring_flash_attn.adapters.diffusers import parallelize
from ring_flash_attn.cli.launch import process_group


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("pipeline", help="a hub name or a folder")
    add("prompt")
    add("--options", type=json.loads, default={}, help="for the pipeline: '{\"height\": 480}'")
    add("--seed", type=int, default=0)
    add("--output", type=Path, default=Path("result.webp"))
    args = parser.parse_args(argv)

    with process_group() as device:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        pipeline = DiffusionPipeline.from_pretrained(args.pipeline, dtype=dtype).to(device)
        pipeline.set_progress_bar_config(disable=dist.get_rank() > 0)
        for name, component in pipeline.components.items():
            if name.startswith("transformer") and component is not None:  # Wan 2.2 has two.
                parallelize(component)

        generator = torch.Generator().manual_seed(args.seed)  # The same noise on every rank.
        options = {"generator": generator, "output_type": "pil", "return_dict": False}
        result = pipeline(prompt=args.prompt, **options, **args.options)[0][0]
        if dist.get_rank() == 0:
            first, *rest = result if isinstance(result, list) else [result]
            first.save(args.output, append_images=rest, duration=1000 // 16, loop=0)
            print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
