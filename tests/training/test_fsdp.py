"""Whole training loops on a data x context mesh, against one process."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from ring_flash_attn.adapters.hf import parallelize
from ring_flash_attn.runtime import run
from ring_flash_attn.training import keep_attention, shard_batch
from tests.runtime.test_compile import compiled
from tests.support.hf_models import WIDE, build, eager_loss, largest_error, transformers
from tests.training.test_batch import averaged, collate, documents_of, gradients

ROOT = Path(__file__).parents[2]
# For each step, each of two replicas' documents. The packs are equally long, for one compile.
STEPS = [
    [documents_of(*lengths, seed=seed) for seed, lengths in enumerate(step)]
    for step in [[(40, 8), (3, 44, 1)], [(47, 1), (16, 16, 16)], [(40, 8), (3, 44, 1)]]
]


def allow_side_effects():
    """Recent transformers sets a context variable inside the checkpointed region."""
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def _train(_, wrapper, device, compiler=None, backend="auto", **changes):
    """Runs on the whole pool, as making a mesh needs. Every four ranks do the same."""
    shape, names = (dist.get_world_size() // 4, 2, 2), ("copy", "data", "context")
    mesh = init_device_mesh(device, shape, mesh_dim_names=names)
    weights = init_device_mesh(device, (shape[0], 4), mesh_dim_names=("copy", "all"))["all"]
    if mesh["copy"].get_local_rank():
        return None

    model = parallelize(build(**changes).to(device), mesh["context"], backend=backend)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": keep_attention})
    torch.compiler.reset()
    if compiler:
        for layer in model.model.layers:
            layer.compile(backend=compiler, fullgraph=True)
    if wrapper == "ddp":
        model = DistributedDataParallel(model, process_group=weights.get_group())
    else:
        dtype = torch.bfloat16 if changes else torch.float32
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        for part in [*model.model.layers, model]:
            fully_shard(part, mesh=weights, mp_policy=precision)

    def loss_of(step):
        documents = step[mesh["data"].get_local_rank()]
        batch = shard_batch(**collate(documents, "left"), group=mesh["context"], device=device)
        targets = torch.tensor(batch.num_targets / 2, device=device)
        dist.all_reduce(targets, group=mesh["data"].get_group())
        return batch.loss(model(**batch.inputs).logits, targets)

    counters = torch._dynamo.utils.counters
    counters.clear()
    with (
        allow_side_effects(),
        torch._inductor.config.patch(compile_threads=1),
        mock.patch.object(run, "forward", wraps=run.forward) as forward,
    ):
        losses = descend(model, loss_of)
    assert forward.call_count == 2 * len(STEPS)  # Once for each layer.
    assert bool(counters["stats"]["unique_graphs"]) == bool(compiler)
    return losses


def descend(model, loss_of):
    """Plain SGD, since Adam would hide a gradient of the wrong scale."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in STEPS:
        losses.append(loss_of(step))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def assert_follows_one_process(by_rank, tolerance, **changes):
    model = build(**changes)
    expected = descend(model, lambda step: eager_loss(model, step[0] + step[1]))
    assert expected[-1] < 0.95 * expected[0]
    assert torch.tensor(by_rank[:4]).mean(0).tolist() == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_training_on_a_mesh_follows_one_process(gloo, wrapper):
    assert_follows_one_process(gloo.run(8, _train, wrapper, "cpu"), 1e-5)


@pytest.mark.sweep
def test_fsdp_with_bf16_checkpointing_and_compile_follows_one_process(gloo):
    by_rank = gloo.run(8, _train, "fsdp", "cpu", "aot_eager", **WIDE)
    assert_follows_one_process(by_rank, 0.01, **WIDE)


@pytest.mark.gpu
def test_fsdp_with_bf16_checkpointing_and_compile_follows_one_process_on_the_gpu(nccl):
    backend = "hopper" if torch.cuda.get_device_capability() == (9, 0) else "auto"
    by_rank = nccl.run(4, _train, "fsdp", "cuda", "inductor", backend, **WIDE)
    assert_follows_one_process(by_rank, 0.01, **WIDE)


def _whole_model(group, packs):
    model, results = parallelize(build("gemma2"), group), []
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": keep_attention})
    if not transformers.__version__.startswith("4."):  # From 5 on, checkpointing adds a hook.
        model.disable_input_require_grads()  # It cannot be traced.
    step, counter = compiled(lambda batch: batch.loss(model(**batch.inputs).logits), "eager")
    for documents in packs:
        with allow_side_effects():
            loss = step(shard_batch(**collate(documents, "position_ids"), group=group))
        loss.backward()
        results.append(loss.item())
    return counter.frame_count, results, gradients(model)


@pytest.mark.sweep
def test_a_model_and_its_loss_compile_as_one_graph(gloo):
    packs = [documents_of(*range(9, 10 + n % 4), 5 + n, seed=n) for n in range(20)]
    compiles, losses, grads = zip(*gloo.run(2, _whole_model, packs), strict=True)
    model = build("gemma2")
    expected = torch.stack([eager_loss(model, documents) for documents in packs])
    expected.sum().backward()
    assert max(compiles) <= 3
    assert losses[0] == pytest.approx(expected.tolist(), rel=1e-5)
    assert largest_error(averaged(grads), gradients(model)) < 1e-4


@pytest.mark.sweep
def test_the_example_trains_and_saves_a_model(tmp_path):
    import tokenizers

    words = {word: number for number, word in enumerate(["end", "one", "two", "three"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "end"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end")
    for part in (wrapped, build(tie_word_embeddings=True)):
        part.save_pretrained(tmp_path / "before")
    for count in (4, 9):
        (tmp_path / f"{count}.txt").write_text("one two three " * count)

    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [ROOT / "examples/finetune_hf.py", "--model", tmp_path / "before"]
    command += ["--text", tmp_path, "--output", tmp_path / "after"]
    command += ["--tokens=33", "--steps=8", "--lr=0.02"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 8 and losses[-1] < losses[0] / 2
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "after")
    assert eager_loss(trained, [torch.tensor([1, 2, 3] * 3)]) < losses[0] / 2
