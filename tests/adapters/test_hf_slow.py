"""Slow checks of `parallelize`, which `make models` runs.

The pretrained model comes from the hub, or from the folder or name in RING_FLASH_ATTN_MODEL.
"""

import contextlib
import copy
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ring_flash_attn.adapters import hf, hf_limits
from ring_flash_attn.cli import check_model
from ring_flash_attn.cli.shrink import shrunken
from ring_flash_attn.training import shard_batch
from tests.support.hf_models import eager_loss, largest_error, transformers
from tests.support.pool import Pool, RankFailure
from tests.training.test_batch import collate, gradients

pytestmark = pytest.mark.slow
PRETRAINED = os.environ.get("RING_FLASH_ATTN_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


def _finetune(group, steps, saved):
    """Each step's loss. One process saves its first gradients, and several compare theirs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        PRETRAINED, dtype=torch.float32, attn_implementation="eager"
    )
    world, error = group.size(), None
    if world > 1:
        hf.parallelize(model, group)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for documents in steps:
        if world > 1:
            batch = shard_batch(**collate(documents, "position_ids"), group=group)
            loss = batch.loss(model(**batch.inputs).logits)
        else:
            loss = eager_loss(model, documents)
        loss.backward()
        for grad in gradients(model).values():
            dist.all_reduce(grad.div_(world), group=group)
        if not losses and world == 1:
            torch.save(gradients(model), saved)
        elif not losses:
            error = largest_error(gradients(model), torch.load(saved, mmap=True))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses), error


@pytest.mark.timeout(3600)
def test_a_pretrained_model_trains_as_in_one_process(tmp_path):
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(PRETRAINED)(text).input_ids)
    steps = [[part.clone() for part in pack.split([90, 37])] for pack in ids[:1270].split(127)]
    with contextlib.closing(Pool(4, timeout=600)) as pool:
        ((expected, _),) = pool.run(1, _finetune, steps, tmp_path / "gradients")
        for world in (2, 4):
            losses, error = pool.run(world, _finetune, steps, tmp_path / "gradients")[0]
            drift = (losses / expected - 1).abs()
            print(f"\n{world} ranks: loss {drift[0]:.1e}, gradients {error:.1e}, ", end="")
            print(f"loss over {len(losses)} steps {drift.max():.1e}")
            assert drift[0] < 1e-4 and error < 1e-4 and drift.max() < 1e-3


def _encoded(group):
    name = "google-bert/bert-base-uncased"
    words = (Path(__file__).parents[2] / "LICENSE").read_text().split()
    texts = [" ".join(words[start:stop]) for start, stop in ((0, 150), (150, 190))]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    model = transformers.AutoModelForMaskedLM.from_pretrained(name, attn_implementation="eager")
    labels = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    return check_model.compare(model, {**batch, "labels": labels}, group)


@pytest.mark.timeout(3600)
def test_a_pretrained_encoder_matches_one_process_on_padded_text():
    with contextlib.closing(Pool(3, timeout=600)) as pool:
        print(errors := pool.run(3, _encoded))
    assert all(error < 1e-4 for found in errors for error in found.values())


HEADS = {
    "CAUSAL_LM": "CausalLM",
    "SEQUENCE_CLASSIFICATION": "SequenceClassification",
    "TOKEN_CLASSIFICATION": "TokenClassification",
    "QUESTION_ANSWERING": "QuestionAnswering",
    "MASKED_LM": "MaskedLM",
    "IMAGE_TEXT_TO_TEXT": "ImageTextToText",  # On text alone.
}


# Where a family's defaults make no model, or none that has every kind of its layers.
TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DEFAULTS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [3, 3, 2],
            }
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "d_model": 32},
    "dory": {"num_hidden_layers": 2, "n_input_layers": 1, "n_output_layers": 0},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16},
    "granitemoehybrid": TWO_KINDS,
    "jamba": {"attn_layer_offset": 1},
    "lfm2": TWO_KINDS | {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": TWO_KINDS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"hidden_size": 32, "num_heads": 4, "head_dim": 16},
    "zamba2": {"hidden_size": 32, "n_mamba_heads": 4, "num_attention_heads": 2},
    "xmod": {"default_language": "en_XX"},
}
SMALL = {"mimo_v2_flash": {"num_attention_heads": 4}}


def small_model(family, head):
    default = transformers.CONFIG_MAPPING[family](**copy.deepcopy(DEFAULTS.get(family, {})))
    if head == "CAUSAL_LM" and hasattr(default, "is_decoder"):
        default.is_decoder = True
    if head == "CAUSAL_LM" and hasattr(default, "output_router_logits"):
        default.output_router_logits, default.router_aux_loss_coef = True, 0.5
    (config := shrunken(default)).update(SMALL.get(family, {}))
    make = getattr(transformers, f"AutoModelFor{HEADS[head]}").from_config
    with torch.device("meta"):
        if make(config).num_parameters() > 6e7:
            raise MemoryError
    torch.manual_seed(0)
    # These pool from padding that sees nothing, which eager attention lets see everything.
    plain = "sdpa" if family in ("ultrabert", "ultravbert") else "eager"
    return make(config, attn_implementation=plain).float().eval()


@torch.no_grad()
def _errors_on_a_shard(model, batch, group):
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    logits = model(**inputs, use_cache=False).logits[:, :-1].mT
    exact = -F.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
    shard, decoder = shard_batch(**batch, group=group), hf_limits.levels(model)[-1]
    try:
        found = {"logits": shard.log_probs(hf.parallelize(model, group)(**shard.inputs).logits)}
    except ValueError:  # It needs the whole batch.
        return {}
    heads = (x.get_output_embeddings() for x in hf_limits.levels(model))
    head = getattr(model, "cls", None) or next(filter(None, heads))  # BERT's has two layers.
    found["head"] = shard.log_probs(decoder(**shard.inputs)[0], head=head)
    return {name: float((x[:, 1:] - exact).abs().max() / -exact.min()) for name, x in found.items()}


def _verdict(group, family, head):
    transformers.logging.set_verbosity_error()
    try:
        model = small_model(family, head)
        try:
            hf_limits.check_model(model)  # First, as some such models take all memory to run.
        except ValueError as error:
            return "refused", str(error)
        batches = [check_model.random_batch(model, [19, 12], side) for side in ("right", "left")]
        output = model(**batches[0], use_cache=False)
        output.loss.backward()
        assert all(x.isfinite().all() for x in (output.loss, *gradients(model).values()))
    except Exception as error:  # These settings make no small model that runs.
        return "not built", repr(error)[:100]
    try:
        errors = [check_model.compare(model, batch, group) for batch in batches]
    except ValueError as error:
        return "refused", str(error)
    if model.can_generate():
        errors.append(_errors_on_a_shard(model, batches[0], group))
    right = all(x < check_model.TOLERANCE for found in errors for x in found.values())
    return "right" if right else "wrong", errors


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("head", HEADS)
def test_every_family_is_right_or_refused(head):
    """Logits, loss and gradients on two ranks."""
    names = transformers.models.auto.modeling_auto
    families = getattr(names, f"MODEL_FOR_{head}_MAPPING_NAMES")
    causal = names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    verdicts = {"right": {}, "wrong": {}, "refused": {}, "not built": {}}
    with contextlib.closing(Pool(2, env={"HF_HUB_OFFLINE": "1"})) as pool:
        for family in families:
            if head == "CAUSAL_LM" or families[family] != causal.get(family):
                try:
                    (verdict, why), other = pool.run(2, _verdict, family, head)
                    verdict = verdict if verdict == other[0] else "wrong"
                except RankFailure as failure:
                    verdict, why = "wrong", str(failure)[-700:]
                verdicts[verdict][family] = why
    for verdict, found in verdicts.items():
        print(f"\n{head} {verdict} ({len(found)}): {' '.join(found)}")
    assert verdicts["wrong"] == {} and verdicts["right"]
