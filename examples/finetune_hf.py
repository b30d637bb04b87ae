"""Fine-tunes a Hugging Face model on a folder of text, with each pack split across the ranks.

    torchrun --nproc-per-node 8 examples/finetune_hf.py --text FOLDER --split 4

Each file is a document. The ranks form a data x context mesh, and FSDP2 shards the weights over
all of them.
"""

import argparse
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_layers import GradientCheckpointingLayer

from ring_flash_attn.adapters.hf import parallelize
from ring_flash_attn.cli.launch import process_group
from ring_flash_attn.training import keep_attention, shard_batch


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--text", type=Path, required=True, help="a folder of .txt and .md files")
    add("--tokens", type=positive, default=8192, help="the length of a pack")
    add("--split", type=positive, help="the ranks that share one pack (default: all)")
    add("--steps", type=positive, default=100)
    add("--lr", type=float, default=2e-5)
    add("--compile", action="store_true", help="compile each layer")
    add("--output", type=Path, help="a folder for the trained model")
    args = parser.parse_args()
    args.files = sorted(p for p in args.text.rglob("*") if p.suffix in (".txt", ".md"))
    if not args.files:
        parser.error(f"--text is {args.text}, which holds no .txt or .md file")
    return args


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def packs(documents: list[list[int]], tokens: int, longest: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless `[1, tokens]` ids and positions, in the same order on every rank."""
    order = random.Random(0)
    epochs = (order.sample(documents, len(documents)) for _ in itertools.count())
    stream = (pair for epoch in epochs for document in epoch for pair in enumerate(document))
    while True:
        places, ids = torch.tensor(list(itertools.islice(stream, tokens))).T
        # A document that runs on from the last pack starts afresh, as does one that is too long.
        yield ids[None], places.minimum(torch.arange(tokens))[None] % longest


def prepare(model: Any, mesh: DeviceMesh, compiled: bool) -> None:
    parallelize(model, mesh["context"])
    # Recent transformers has renamed it.
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)(
        {"use_reentrant": False, "context_fn": keep_attention}
    )
    everyone = init_device_mesh(mesh.device_type, (mesh.size(),))
    dtype = torch.bfloat16 if mesh.device_type == "cuda" else torch.float32
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    # transformers sets a context variable in each layer, which would end compilation there.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for layer in [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]:
        if compiled:
            layer.compile()
        fully_shard(layer, mesh=everyone, mp_policy=precision)
    fully_shard(model, mesh=everyone, mp_policy=precision)


def train(args: argparse.Namespace, device: torch.device) -> None:
    world, first = dist.get_world_size(), dist.get_rank() == 0
    replicas, leftover = divmod(world, args.split or world)
    if leftover:
        raise SystemExit(f"--split is {args.split}; pass a divisor of the {world} ranks")
    shape = replicas, world // replicas
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "context"))

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = [file.read_text("utf-8", errors="replace") for file in args.files]
    documents = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts).input_ids]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    stream = packs(documents, args.tokens, model.config.get_text_config().max_position_embeddings)
    mine = itertools.islice(stream, mesh["data"].get_local_rank(), None, replicas)

    prepare(model, mesh, args.compile)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    torch.manual_seed(dist.get_rank())  # Or dropout would repeat itself on every shard.
    for step, (ids, positions) in enumerate(itertools.islice(mine, args.steps), 1):
        batch = shard_batch(ids, position_ids=positions, group=mesh["context"], device=device)
        targets = torch.tensor(batch.num_targets / replicas, device=device)
        dist.all_reduce(targets, group=mesh["data"].get_group())

        loss = batch.loss(model(**batch.inputs).logits, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        mean = loss.detach() / replicas
        dist.all_reduce(mean, group=mesh["data"].get_group())
        if first:
            print(f"step {step}: loss {mean.item():.4f}", flush=True)

    if args.output:
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(model, options=options)
        if first:
            # FSDP has renamed the class, so a plain model does the saving.
            plain = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
            plain.load_state_dict(weights)
            plain.save_pretrained(args.output)
            tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    arguments = parse()
    with process_group() as claimed:
        train(arguments, claimed)
