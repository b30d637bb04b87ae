"""Train a small Llama-shaped model on packed text, with each step's tokens split over the ranks.

    torchrun --nproc-per-node 4 examples/train.py --losses ring.json
    python examples/train.py --baseline --losses baseline.json

Both runs see the same bytes and start from the same weights, so their losses agree.
"""

import argparse
import json
import math
import os
import random
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from ring_flash_attn import Layout, attention
from ring_flash_attn.cli.launch import process_group

VOCABULARY, WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_SIZE = 256, 256, 2, 4, 2, 64
LEARNING_RATE = 1e-3
IGNORED = -100

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # On [tokens, heads, size].


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE, bias=False)
        self.out = nn.Linear(HEADS * HEAD_SIZE, WIDTH, bias=False)
        self.gate_and_up = nn.Linear(WIDTH, 6 * WIDTH, bias=False)
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, angles: Tensor, attend: Attend) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (-1, HEAD_SIZE))
        q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        x = x + self.out(attend(rotate(q, angles), rotate(k, angles), v).flatten(1))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=1)
        return x + self.down(F.silu(gate) * up)


class Model(nn.Module):
    """Knows nothing of ranks: only `attend` looks at more than one token."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        frequencies = 10_000 ** -(torch.arange(0, HEAD_SIZE, 2, device=ids.device) / HEAD_SIZE)
        angles = positions[:, None, None] * frequencies
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, angles, attend)
        return self.head(self.norm(x))


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE."""
    (a, b), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).to(x.dtype)


def text_files(folder: Path, suffix: str) -> list[Path]:
    """In one order on every rank. Leaves out hidden, empty and binary files."""
    paths = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name != "site-packages"]
        paths += [Path(parent, name) for name in names if name[0] != "." and name.endswith(suffix)]
    heads = {path: read(path, 0, 1024) for path in sorted(paths) if path.is_file()}
    return [path for path, head in heads.items() if head and b"\0" not in head]


def read(path: Path, start: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length)


def packs(files: list[Path], tokens: int) -> Iterator[tuple[Tensor, Tensor, list[int]]]:
    """Without end: the ids, labels and document lengths of one whole step."""
    longest = max(2, tokens // 2)  # Longer files are cut up, so that a step mixes several.
    pieces = [(path, at) for path in files for at in range(0, path.stat().st_size, longest)]
    shuffler, text, lengths = random.Random(0), bytearray(), []
    while True:
        shuffler.shuffle(pieces)
        for path, at in pieces:
            # The document that fills the step is cut short.
            document = read(path, at, min(longest, tokens - len(text)))
            text += document
            lengths.append(len(document))
            if len(text) == tokens:
                ids = torch.frombuffer(text, dtype=torch.uint8).long()
                # Shift before sharding: a token's successor may end up on another rank.
                labels = ids.roll(-1)
                labels[torch.tensor(lengths).cumsum(0) - 1] = IGNORED
                yield ids, labels, lengths
                text, lengths = bytearray(), []


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor, lengths: list[int]) -> Tensor:
    """The baseline: one document at a time, in one process."""
    documents = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)), strict=True)
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    # Not cuDNN, which builds a kernel for every new length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return torch.cat([attend(*document) for document in documents], 2)[0].transpose(0, 1)


def train(args: argparse.Namespace, files: list[Path], device: torch.device) -> list[float]:
    rank, world_size, on_gpu = dist.get_rank(), dist.get_world_size(), device.type == "cuda"
    tokens = args.tokens or (16_384 if on_gpu else 1024)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, math.cos(step / args.steps * math.pi / 2))
    )

    losses = []
    steps = islice(packs(files, tokens), args.steps)
    progress = tqdm(steps, f"{len(files):,} files", args.steps, unit="step", disable=rank != 0)
    for ids, labels, lengths in progress:
        targets = max(1, int((labels != IGNORED).sum()))  # Of all ranks together.
        if args.baseline:
            positions = torch.cat([torch.arange(length) for length in lengths])
            attend = partial(pytorch_attention, lengths=lengths)
        else:
            layout = Layout.zigzag([0, *accumulate(lengths)], world_size)
            ids, labels = layout.shard(ids, rank), layout.shard(labels, rank)
            positions = layout.positions(rank)
            attend = partial(attention, layout=layout, causal=True, backend=args.backend)

        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            logits = model(ids.to(device), positions.to(device), attend)
        # This rank's share of the mean. DDP averages gradients, where shares must be summed.
        share = F.cross_entropy(logits.float(), labels.to(device), reduction="sum") / targets
        (share * world_size).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

        loss = share.detach()
        dist.all_reduce(loss)
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, help="a folder of UTF-8 files; default: Python's standard library")
    add("--tokens", type=int, help="in a step, over all ranks; default: 16,384 (1,024 on CPU)")
    add("--steps", type=int, default=50)
    add("--losses", type=Path, metavar="FILE", help="save every step's loss as JSON")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--backend", default="auto", choices=["auto", "hopper", "vendor", "triton", "torch"])
    add("--baseline", action="store_true", help="use PyTorch's attention, in one process")
    args = parser.parse_args(argv)

    if args.steps < 1 or (args.tokens is not None and args.tokens < 2):
        parser.error("pass at least 1 for --steps and 2 for --tokens")
    if args.losses and (args.losses.is_dir() or not args.losses.parent.is_dir()):
        parser.error(f"--losses is {args.losses}; name a file in a folder that exists")
    folder = args.data or Path(sysconfig.get_path("stdlib"))
    if not (files := text_files(folder, "" if args.data else ".py")):
        parser.error(f"{folder} is not a folder with UTF-8 text files in it; pass one as --data")

    with process_group() as device:
        if args.baseline and dist.get_world_size() > 1:
            parser.error("--baseline runs in one process; start it with python, not torchrun")
        losses = train(args, files, device)
        if dist.get_rank() == 0:
            print(f"loss {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
            if args.losses:
                args.losses.write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    main()
