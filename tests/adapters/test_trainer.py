"""`context_parallel` on N ranks, against the plain class on N / size."""

from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ring_flash_attn.adapters import hf_attention
from tests.adapters.test_hf_slow import PRETRAINED
from tests.support import trainers
from tests.support.hf_models import WIDE, build
from tests.support.trainers import FSDP, need, on_ranks, transformers

KINDS = ["Trainer", "SFTTrainer", "DPOTrainer", "RewardTrainer"]
PACKED = {"packing": True, "max_length": 40}
_ROUTED = {"family": "qwen3_moe", "output_router_logits": True}
MOE = {"model": _ROUTED | {"keys_to_ignore_at_inference": ["aux_loss", "router_logits"]}}


def assert_like_the_plain_class(kind, world, tolerance=1e-5, **settings):
    if kind != "Trainer":
        need("trl")
    ours, sharded = on_ranks(world, trainers.run, kind, 2, **settings), "fsdp" in settings
    if world == 2:  # One process has no use for it.
        settings = {name: x for name, x in settings.items() if name not in FSDP}
    if settings.get("stream"):
        settings["accelerator_config"] = {"dispatch_batches": False}
    plain = on_ranks(world // 2, trainers.run, kind, 0, **settings)[0]
    assert plain["moved"] > 100 * tolerance and len(plain["logs"]) == 7
    for found in ours:
        assert found["sharded"] == sharded
        torch.testing.assert_close(found["weights"], plain["weights"], rtol=0, atol=tolerance)
        for log, expected in zip(found["logs"], plain["logs"], strict=True):
            assert log == pytest.approx(expected, rel=tolerance, abs=tolerance)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Trainer", {"resume": True}),
        ("SFTTrainer", PACKED | FSDP),
        ("DPOTrainer", {"precompute_ref_log_probs": True}),
        ("RewardTrainer", {"lora": True}),
    ],
    ids=KINDS,
)
def test_two_groups_of_two_ranks_equal_two_processes(kind, settings):
    assert_like_the_plain_class(kind, 4, **settings)


_VARIANTS = {
    "ddp": {},
    "fsdp": FSDP,
    "lora": {"lora": True},
    "lora-fsdp": {"lora": True} | FSDP,
    "resume": {"resume": True},
    "resume-fsdp": {"resume": True} | FSDP,
}
_SPECIAL = {
    "Trainer-moe": MOE,
    "Trainer-classifier": {"model": {"head": "SequenceClassification"}},
    "Trainer-tied-fsdp": {"model": {"tie_word_embeddings": True}} | FSDP,
    "Trainer-stream": {"stream": True},
    "Trainer-smoothing": {"label_smoothing_factor": 0.1},
    "Trainer-tokens-by-device": {"average_tokens_across_devices": False},
    "Trainer-split-batches": {"accelerator_config": {"split_batches": True}},
    "Trainer-checkpointing": {"gradient_checkpointing": True, "options": {"layout": "balanced"}},
    "Trainer-compile": {"torch_compile_backend": "aot_eager"},
    "Trainer-objects": {"eval_use_gather_object": True, "prediction_loss_only": True},
    "SFTTrainer-packing": PACKED,
    "SFTTrainer-padding-free": {"padding_free": True, "max_length": None},
    "SFTTrainer-moe": MOE,
    "DPOTrainer-precompute": {"precompute_ref_log_probs": True},
    "DPOTrainer-weighted": {"use_weighting": True, "loss_type": ["sigmoid", "sft"]},
}
MATRIX = {f"{kind}-{name}": x for kind in KINDS for name, x in _VARIANTS.items()} | _SPECIAL


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("case", MATRIX)
def test_every_trainer_and_setting_equals_the_plain_class(case, world):
    assert_like_the_plain_class(case.split("-")[0], world, **MATRIX[case])


def _losses(folder, size, **settings):
    trainer = trainers.make(folder, "Trainer", size, **settings)
    trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


@pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)],
)
def test_fsdp_with_bf16_and_checkpointing_follows_one_process(device):
    settings = {"model": WIDE, "max_steps": 12, "learning_rate": 0.02, "use_cpu": device == "cpu"}
    expected = on_ranks(1, _losses, 0, device=device, **settings)[0]
    assert expected[-1] < 0.95 * expected[0]
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        settings["options"] = {"backend": "hopper"}
    settings |= FSDP | {"bf16": True, "gradient_checkpointing": True}
    for losses in on_ranks(2, _losses, None, device=device, **settings):
        assert losses == pytest.approx(expected, rel=0.01)


def _draw_after_training(folder):
    model = {"family": "bert", "head": "SequenceClassification"}
    _losses(folder, 2, model=model, per_device_train_batch_size=1)  # Some rows split unevenly.
    return torch.rand(4).tolist()


@pytest.mark.sweep
def test_the_ranks_of_a_group_keep_one_generator_with_dropout():
    first, second = on_ranks(2, _draw_after_training)
    assert first == second


def _fine_tune(folder, split):
    import datasets
    import trl

    from ring_flash_attn.adapters.trainer import context_parallel

    paragraphs = (Path(__file__).parents[2] / "LICENSE").read_text().split("\n\n")
    data = datasets.Dataset.from_dict({"text": [" ".join(x.split()) for x in paragraphs]})
    arguments = trainers.ARGUMENTS | {"output_dir": str(folder), "learning_rate": 1e-3}
    arguments |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    arguments |= {"adam_epsilon": 1e-3, "model_init_kwargs": {"dtype": torch.float32}}
    trainer = (context_parallel(trl.SFTTrainer, 2) if split else trl.SFTTrainer)(
        PRETRAINED,
        trl.SFTConfig(**arguments, packing=True, max_length=128, gradient_checkpointing=False),
        train_dataset=data,
        eval_dataset=data.select(range(8)),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.evaluate()
    if trainer.is_world_process_zero():
        return trainer.model.state_dict(), trainers.without_timings(trainer.state.log_history)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("world", [2, 4])
def test_a_pretrained_model_on_packed_text_equals_the_plain_class(world):
    need("trl")
    weights, logs = on_ranks(world, _fine_tune, True)[0]
    exact, expected = on_ranks(world // 2, _fine_tune, False)[0]
    pairs = list(zip(logs, expected, strict=True))
    drift = max(abs(a[name] / x - 1) for a, b in pairs for name, x in b.items())
    error = max((weights[name] - x).abs().max() for name, x in exact.items())
    print(f"\n{world} ranks: weights within {error:.1e}, logs within {drift:.1e}")
    assert error < 1e-5 and drift < 1e-3


def _noisy(rows):
    batch = trainers.padded(rows)
    return batch | {"input_ids": torch.randint_like(batch["input_ids"], 32)}


def _longest_shards(folder):
    """Equal results would not show that the work is split at all."""
    from ring_flash_attn.adapters.trainer import context_parallel

    def tokens(work):
        with mock.patch.object(hf_attention, "attention", wraps=hf_attention.attention) as spy:
            work()
        assert spy.called
        return {x.args[0].shape[1] / x.kwargs["layout"].num_tokens for x in spy.call_args_list}

    shares = tokens(lambda: trainers.make(folder, "DPOTrainer", 2, precompute_ref_log_probs=True))
    dpo = trainers.make(folder, "DPOTrainer", 2, max_steps=1)
    assert dpo.ref_model.config._attn_implementation == hf_attention.NAME
    with mock.patch("trl.trainer.utils._ChunkedLogProbFunction", wraps=_trl_head()) as head:
        tokens(dpo.train)
    whole = next(iter(dpo.get_train_dataloader()))["attention_mask"].sum()
    assert len(head.apply.call_args_list[0].args[0]) <= whole // 2 + 1

    arguments = trainers.ARGUMENTS | {"max_steps": 1, "dataloader_num_workers": 1}
    trainer = context_parallel(transformers.Trainer)(
        model_init=lambda: build("mistral"),
        args=transformers.TrainingArguments(str(folder), **arguments),
        train_dataset=trainers.rows("Trainer", 8, 0),
        data_collator=_noisy,
    )
    return shares | tokens(trainer.train)


def _trl_head():
    from trl.trainer.utils import _ChunkedLogProbFunction

    return _ChunkedLogProbFunction


@pytest.mark.sweep
def test_reference_models_heads_and_models_made_later_are_split_too():
    need("trl")
    for shares in on_ranks(2, _longest_shards):
        assert max(shares) < 0.6


def _refusals(folder):
    import accelerate
    import trl

    from ring_flash_attn.adapters.trainer import context_parallel

    plain = transformers.Trainer
    for arguments, options, message in [
        ((trl.GRPOTrainer,), {}, "GRPOTrainer, which is not supported"),
        ((type("Mine", (transformers.Seq2SeqTrainer,), {}),), {}, "Seq2SeqTrainer"),
        ((context_parallel(plain),), {}, "split already"),
        ((dict,), {}, "trainer is <class 'dict'>"),
        ((plain, 0), {}, "size is 0"),
        ((plain,), {"group": None}, "group is not an option"),
        ((plain,), {"strategy": "spiral"}, "strategy is 'spiral'"),
    ]:
        with pytest.raises(ValueError, match=message):
            context_parallel(*arguments, **options)
    for size, settings, message in [
        (3, {}, "size is 3, but the run has 2 ranks"),
        (1 + dist.get_rank(), {}, "disagree on size"),
        (2, {"neftune_noise_alpha": 5.0}, "neftune_noise_alpha"),
        (2, {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
        (2, {"train_sampling_strategy": "batch_rebalance"}, "batch_rebalance"),
        (2, {"dataloader_in_order": False}, "dataloader_in_order"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainers.make(folder, "Trainer", size, **settings)
    with mock.patch.object(
        accelerate.Accelerator, "distributed_type", accelerate.DistributedType.DEEPSPEED
    ):
        with pytest.raises(ValueError, match="DEEPSPEED is in use"):
            trainers.make(folder, "Trainer", 2)
    first = {"version": 1, "sync_module_states": False, "cpu_ram_efficient_loading": False}
    with pytest.raises(ValueError, match="fsdp_version is 1"):
        trainers.make(folder, "Trainer", 2, fsdp=True, fsdp_config=first)


@pytest.mark.sweep
def test_what_cannot_work_is_refused_by_name_on_every_rank():
    need("trl")
    on_ranks(2, _refusals)
