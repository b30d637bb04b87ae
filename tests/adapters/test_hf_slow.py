"""Slow checks of `parallelize`, which run with RING_FLASH_ATTN_SLOW=1. Add -s for the figures.

The pretrained model comes from the hub, or from the folder or name in RING_FLASH_ATTN_MODEL.
"""

import contextlib
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ring_flash_attn import attention
from ring_flash_attn.adapters import hf
from ring_flash_attn.training import shard_batch
from tests.support.hf_models import eager_loss, largest_error, transformers
from tests.support.pool import Pool
from tests.training.test_batch import collate, documents_of, gradients

pytestmark = pytest.mark.skipif(
    not os.environ.get("RING_FLASH_ATTN_SLOW"), reason="slow; set RING_FLASH_ATTN_SLOW=1"
)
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


_SMALL = {
    64: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim word_embed_proj_dim",
    16: "head_dim global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim "
    "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size",
    8: "kv_lora_rank q_lora_rank hidden_size_per_layer_input",
    5: "sliding_window",
    4: "num_hidden_layers n_routed_experts num_experts num_local_experts moe_num_experts",
    2: "num_attention_heads num_key_value_heads num_experts_per_tok num_layers moe_topk moe_k "
    "decoder_layers decoder_attention_heads eos_token_id",
    1: "n_group topk_group bos_token_id",
    0: "num_kv_shared_layers pad_token_id",
    0.2: "initializer_range",
}


def small_config(kind):
    default = kind()
    settings = {"is_decoder": True} if hasattr(default, "is_decoder") else {}
    for value, names in _SMALL.items():
        for name in names.split():
            if hasattr(default, name) and not isinstance(getattr(kind, name, None), property):
                settings[name] = value
    for name in kind.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            settings[name] = small_config(type(part))
    return kind(**settings)


def every_family():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def small_model(family):
    def make():
        config = small_config(transformers.CONFIG_MAPPING[family])
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    with torch.device("meta"):
        if sum(p.numel() for p in make().parameters()) > 6e7:
            raise MemoryError
    return make().float().eval()


@pytest.mark.timeout(3600)
@torch.no_grad()
def test_every_causal_family_is_right_or_refused(monkeypatch):
    """The model gets its tokens shuffled, and only attention sees them in order."""
    torch.manual_seed(0)
    documents, order = documents_of(12, 7), torch.randperm(19)
    back = order.argsort()
    inputs = shard_batch(**collate(documents, "cu_seqlens")).inputs
    inputs |= {name: inputs[name][:, order] for name in ("input_ids", "position_ids")}

    def unshuffled(*qkv, **options):
        return attention(*(x[:, back] for x in qkv), **options)[:, order]

    monkeypatch.setattr(hf, "attention", unshuffled)
    verdicts = {"right": [], "wrong": [], "refused": [], "not built": []}
    for family in every_family():
        try:
            model = small_model(family)
            exact = torch.cat([model(x[None], use_cache=False).logits[0] for x in documents])
        except Exception:  # These settings make no small model of this family.
            verdicts["not built"].append(family)
            continue
        try:
            error = (hf.parallelize(model)(**inputs).logits[0, back] - exact).abs().max()
            verdicts["right" if error < 1e-4 * exact.abs().max() else "wrong"].append(family)
        except ValueError:
            verdicts["refused"].append(family)
    for verdict, families in verdicts.items():
        print(f"\n{verdict} ({len(families)}): {' '.join(families)}")
    assert verdicts["wrong"] == [] and "llama" in verdicts["right"]
