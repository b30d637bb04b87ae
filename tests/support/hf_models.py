"""Tiny random transformers models, and what one process with eager attention makes of them."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F

transformers = pytest.importorskip("transformers")

_COMMON = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,  # Large, so that a dropped option shows.
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {},
    "qwen2": _WINDOW | {"use_sliding_window": True},
    "qwen3": _WINDOW | {"use_sliding_window": True},
    "qwen2_moe": _WINDOW
    | _EXPERTS
    | {"use_sliding_window": True, "num_experts": 2, "shared_expert_intermediate_size": 16},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "router_aux_loss_coef": 0.5},
    "mistral": {"sliding_window": 5},
    "gemma2": _WINDOW | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 3},
    "gemma3_text": _WINDOW | {"query_pre_attn_scalar": 3},
    "gpt_oss": _WINDOW | _EXPERTS | {"num_local_experts": 2},
    "deepseek_v3": _EXPERTS
    | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 12}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "first_k_dense_replace": 1}
    | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "attn_pdrop": 0.0}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0},
}
# At this size of the weights, bf16 stays well within 1%, and a wrong attention does not.
WIDE = {"hidden_size": 256, "head_dim": 128, "initializer_range": 0.05}


def needs_transformers(*release):
    found = tuple(map(int, transformers.__version__.split(".")[:2]))
    return pytest.mark.skipif(found < release, reason=f"needs transformers {release}")


def config_of(family, **changes):
    settings = copy.deepcopy(_COMMON | FAMILIES.get(family, {}) | changes)
    return transformers.AutoConfig.for_model(family, **settings)


def build(family="llama", head="CausalLM", **changes):
    """The same model in every process, in training mode."""
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    return auto.from_config(config_of(family, **changes), attn_implementation="eager")


def eager_loss(model, documents):
    """The mean over all targets, with each document run on its own."""
    logits = [model(document[None], use_cache=False).logits[0, :-1] for document in documents]
    targets = [document[1:] for document in documents]
    return F.cross_entropy(torch.cat(logits).float(), torch.cat(targets))


def largest_error(ours, exact):
    """Over all gradients, as a share of the largest."""
    assert ours.keys() == exact.keys()
    error = functools.reduce(torch.maximum, ((ours[n] - exact[n]).abs().max() for n in exact))
    return float(error / max(grad.abs().max() for grad in exact.values()))
