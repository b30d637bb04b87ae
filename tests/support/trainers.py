"""Runs transformers' and TRL's trainers on fresh ranks, as torchrun would start them.

The trainers take the whole world and keep global state, so they cannot use the shared pool.
"""

import datetime
import importlib.util
import multiprocessing
import os
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ring_flash_attn.cli import launch
from tests.support.hf_models import build, transformers
from tests.training.test_batch import collate, documents_of

# Imported once for all ranks, and not at all where these tests are only collected.
_SLOW_IMPORTS = [__name__, "ring_flash_attn.adapters.trainer"]
_SLOW_IMPORTS += ["transformers.models.mistral.modeling_mistral"]
_SLOW_IMPORTS += [f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "reward")]
ARGUMENTS = {
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.02,
    "adam_epsilon": 0.1,  # Large, or Adam would hide a gradient of the wrong scale.
    "max_grad_norm": 2.0,
    "logging_steps": 1,
    "include_num_input_tokens_seen": True,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}
FSDP = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
_TIMINGS = ("runtime", "per_second", "preparation_time")


def need(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")


def on_ranks(world, function, *args, device="cpu", **kwargs):
    """`function(folder, *args, **kwargs)` on each rank. Results by rank."""
    need("accelerate")
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    with tempfile.TemporaryDirectory() as folder:
        call = world, Path(folder), device, function, args, kwargs
        method = "forkserver" if device == "cpu" else "spawn"
        torch.multiprocessing.start_processes(_rank, call, world, start_method=method)
        return [torch.load(f"{folder}/{rank}.pt", weights_only=False) for rank in range(world)]


def _rank(rank, world, folder, device, function, args, kwargs):
    os.environ["CI"] = "1"  # Or TRL would report the run to its makers.
    torch.set_num_threads(1)
    if world == 1 and device == "cuda":  # Or the Trainer would use all cards.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[
            0
        ]
    if world > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
        os.environ.update(WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        if device == "cuda":
            launch._claim_device()
        backend, timeout = "gloo" if device == "cpu" else "nccl", datetime.timedelta(seconds=300)
        dist.init_process_group(backend, f"file://{folder}/store", timeout, world, rank)
    torch.save(function(folder, *args, **kwargs), folder / f"{rank}.pt")
    if world > 1:
        dist.barrier()
        dist.destroy_process_group()


def _allow_fsdp_on_the_cpu():
    """accelerate turns it on only for accelerators, though it works anywhere."""
    import accelerate

    state, start = accelerate.state.AcceleratorState, accelerate.state.AcceleratorState.__init__

    def started(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState._shared_state["distributed_type"] = self.distributed_type

    state.__init__ = started


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(32)}, "w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "eos_token": "w1"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def rows(kind, count, seed):
    lengths = torch.randint(2, 14, (count, 3), generator=torch.Generator().manual_seed(seed))
    found = [documents_of(*x, seed=seed + n) for n, x in enumerate(lengths.tolist())]
    if kind == "Trainer":
        return [{"input_ids": torch.cat(row)} for row in found]
    import datasets

    names = ("prompt", "completion") if kind == "SFTTrainer" else ("prompt", "chosen", "rejected")
    texts = [["".join(f"w{max(n, 2)} " for n in x.tolist()) for x in row] for row in found]
    return datasets.Dataset.from_list([dict(zip(names, row, strict=False)) for row in texts])


def padded(rows):
    batch = collate([row["input_ids"] for row in rows], "right")
    return batch | {"labels": batch["input_ids"].where(batch["attention_mask"] == 1, -100)}


def _scored(rows):
    batch = padded(rows)
    return batch | {"labels": batch["input_ids"][:, 0] % 2}


def _metrics(found):
    """They change if a row is missing, repeated or out of place."""
    logits = found.predictions[0] if isinstance(found.predictions, tuple) else found.predictions
    logits, labels = torch.as_tensor(logits), torch.as_tensor(found.label_ids)
    if logits.dim() == 3:
        logits = logits.where(labels[..., None] > 0, 0)
    by_row = logits.flatten(1).square().mean(1)
    return {"rows": len(logits), "weighted": float(by_row.cumsum(0).mean())}


def _model(kind, changes):
    settings = {"family": "mistral", "pad_token_id": 0, "initializer_range": 0.1} | (changes or {})
    if kind == "RewardTrainer":
        settings |= {"head": "SequenceClassification", "num_labels": 1}
    return build(**settings)


def make(folder, kind, size, model=None, lora=False, options=None, stream=False, **arguments):
    """A trainer of the class named `kind`: the plain one if `size` is 0."""
    from ring_flash_attn.adapters.trainer import context_parallel

    arguments = ARGUMENTS | {"output_dir": str(folder / "run")} | arguments
    if arguments.get("fsdp") and arguments["use_cpu"]:
        _allow_fsdp_on_the_cpu()
    parts = {"model": _model(kind, model), "eval_dataset": rows(kind, 7, 100)}
    parts["train_dataset"] = _Stream(rows(kind, 40, 0)) if stream else rows(kind, 22, 0)
    if kind == "DPOTrainer" and not lora:
        parts["ref_model"] = _model(kind, (model or {}) | {"initializer_range": 0.12})
    if lora:
        import peft

        task = "CAUSAL_LM" if parts["model"].can_generate() else "SEQ_CLS"
        config = peft.LoraConfig(task_type=task, r=2, target_modules=["k_proj", "v_proj"])
        parts["model"] = peft.get_peft_model(parts["model"], config)
    if kind == "Trainer":
        cls, parts["args"] = transformers.Trainer, transformers.TrainingArguments(**arguments)
        parts["data_collator"] = padded if parts["model"].can_generate() else _scored
    else:
        import trl

        cls, config = getattr(trl, kind), getattr(trl, kind.replace("Trainer", "Config"))
        parts |= {"args": config(**arguments), "processing_class": tokenizer()}
    if arguments.get("precompute_ref_log_probs"):  # TRL shares them through the data's folder.
        for name in ("train_dataset", "eval_dataset"):
            if parts["args"].process_index == 0:
                parts[name].save_to_disk(folder / name)
            parts["args"].distributed_state.wait_for_everyone()
            parts[name] = parts[name].load_from_disk(folder / name)
    if kind != "RewardTrainer":  # It has no labels to hand over.
        parts["compute_metrics"] = _metrics
    trainer = (context_parallel(cls, size, **options or {}) if size != 0 else cls)(**parts)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def run(folder, kind, size, resume=False, **settings):
    """Trains, evaluates and saves. With `resume`, a new trainer takes over after two steps."""
    if resume:
        settings |= {"save_strategy": "steps", "save_steps": 2}
        make(folder, kind, size, **settings).train()
    trainer = make(folder, kind, size, **settings)
    before = {name: x.detach().clone() for name, x in trainer.model.named_parameters()}
    trainer.train(str(folder / "run/checkpoint-2") if resume else None)
    trainer.evaluate()
    predicted = trainer.predict(trainer.eval_dataset).metrics
    trainer.save_model(str(folder / "saved"))
    trainer.accelerator.wait_for_everyone()

    weights = {name: _whole(x) for name, x in trainer.model.named_parameters() if x.requires_grad}
    logs = without_timings([*trainer.state.log_history, predicted])
    moved = max((x - before[name].cpu()).abs().max() for name, x in weights.items())
    if trainer.is_world_process_zero():
        start = _model(kind, settings.get("model"))
        if settings.get("lora"):
            saved = importlib.import_module("peft").PeftModel.from_pretrained(
                start, folder / "saved"
            )
        else:
            saved = type(start).from_pretrained(folder / "saved")
        assert saved.config._attn_implementation in ("eager", "sdpa")
        found = {name: x for name, x in saved.named_parameters() if name in weights}
        torch.testing.assert_close(found, weights, rtol=0, atol=0)
    sharded = hasattr(next(trainer.model.parameters()), "full_tensor")
    return {"weights": weights, "logs": logs, "moved": float(moved), "sharded": sharded}


def without_timings(logs):
    return [{name: x for name, x in log.items() if not name.endswith(_TIMINGS)} for log in logs]


def _whole(x):
    return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().cpu()
