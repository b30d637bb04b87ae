"""Tiny models of the families that need more than causal attention, and two documents for each."""

import copy

import torch
from torch.nn.utils.rnn import pad_sequence

from ring_flash_attn.cli.shrink import shrunken
from tests.support.hf_models import transformers

IMAGE, VIDEO, START = 60, 61, 62
_MIXED = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_WINDOWED = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_ENCODER = {"num_hidden_layers": 2, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_QWEN = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
_PATCHES = {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}


def _rope(kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **more}}


def _qwen_vision(ids):
    """An image of 4 tokens, and a video of 2 frames of 2."""
    ids[0, 3:8], ids[0, 9:15] = (
        torch.tensor([START, *[IMAGE] * 4]),
        torch.tensor([START, VIDEO, VIDEO] * 2),
    )
    found = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    found |= {
        "pixel_values_videos": torch.randn(16, 24),
        "video_grid_thw": torch.tensor([[1, 2, 4]] * 2),
    }
    return found | {"mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO)}


def _gemma_3_vision(ids):
    """An image of 9 tokens, which is wider than the window."""
    ids[0, 4:13] = IMAGE
    return {"pixel_values": torch.randn(1, 3, 12, 12), "token_type_ids": (ids == IMAGE).long()}


def _gemma_4_vision(ids):
    ids[0, 4:13] = IMAGE
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    found = {"pixel_values": torch.rand(1, 36, 12), "image_position_ids": places}
    return found | {"mm_token_type_ids": (ids == IMAGE).long()}


# By name: the model type, the head, its settings, and what puts images in a document.
FAMILIES = {
    "Qwen3.5": ("qwen3_5_text", "CausalLM", _MIXED),
    "Qwen3.5-MoE": ("qwen3_5_moe_text", "CausalLM", _MIXED),
    "Qwen3-Next": ("qwen3_next", "CausalLM", _MIXED),
    "Kimi Linear": ("kimi_linear", "CausalLM", {}),
    "Nemotron-H": ("nemotron_h", "CausalLM", {}),
    "Jamba": ("jamba", "CausalLM", {"attn_layer_offset": 1}),
    "LFM2": ("lfm2", "CausalLM", _MIXED | {"layer_types": ["conv", "full_attention"]}),
    "Qwen2.5-VL": (
        "qwen2_5_vl",
        "ImageTextToText",
        _QWEN
        | {"text_config": _rope(mrope_section=[3, 3, 2])}
        | {"vision_config": _PATCHES | {"fullatt_block_indexes": [1], "window_size": 4}},
        _qwen_vision,
    ),
    "Qwen3-VL": (
        "qwen3_vl",
        "ImageTextToText",
        _QWEN
        | {"text_config": _rope(mrope_section=[3, 3, 2])}
        | {"vision_config": _PATCHES | {"deepstack_visual_indexes": [0]}},
        _qwen_vision,
    ),
    "Gemma 3": (
        "gemma3",
        "ImageTextToText",
        {"image_token_index": IMAGE, "mm_tokens_per_image": 9, "text_config": _WINDOWED}
        | {"vision_config": {"image_size": 12, "patch_size": 4, "num_hidden_layers": 1}},
        _gemma_3_vision,
    ),
    "Gemma 4": (
        "gemma4",
        "ImageTextToText",
        {
            "image_token_id": IMAGE,
            "text_config": _WINDOWED | {"use_bidirectional_attention": "vision"},
        }
        | {
            "vision_config": {
                "patch_size": 2,
                "pooling_kernel_size": 2,
                "position_embedding_size": 6,
            }
        },
        _gemma_4_vision,
    ),
    "BERT": ("bert", "MaskedLM", _ENCODER),
    "RoBERTa": ("roberta", "MaskedLM", _ENCODER),
    "ModernBERT": ("modernbert", "MaskedLM", {"local_attention": 6}),
    "Llama 4": (
        "llama4_text",
        "CausalLM",
        {"attention_chunk_size": 6, "floor_scale": 3, "attn_scale": 1.0},
    ),
    "dynamic RoPE": (
        "llama",
        "CausalLM",
        _rope("dynamic", factor=4.0) | {"max_position_embeddings": 8},
    ),
    "longrope": (
        "phi3",
        "CausalLM",
        _rope("longrope", short_factor=[1.0] * 48, long_factor=[3.0] * 48, factor=2.0),
    ),
}


def build(name):
    """The model in training mode, and its documents, the same in every process."""
    kind, head, settings, *images = FAMILIES[name]
    config = shrunken(transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings)))
    if name == "Gemma 4":
        wide = config.to_dict()
        wide["text_config"]["per_layer_config"] = {"1": {"head_dim": 512}}
        config = type(config).from_dict(wide)
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{head}")
    model = auto.from_config(config, attn_implementation="eager").float()
    for weight in (x for x in model.parameters() if not x.any()):  # Zeros would hide a fault.
        torch.nn.init.normal_(weight, std=0.1)
    # Frequencies that follow the length follow that of the whole batch.
    lengths = (19, 19) if "rope" in name.lower() else (23, 17)
    documents = [{"input_ids": torch.randint(3, IMAGE, (1, n))} for n in lengths]
    return model, [x | images[0](x["input_ids"]) if images else x for x in documents]


def collate(model, documents, how):
    """A batch that is "padded", padded on the "left" or "packed", and where its tokens lie."""
    batch, padding = {}, getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    documents = [x | {"attention_mask": torch.ones_like(x["input_ids"])} for x in documents]
    for name in documents[0]:
        rows = [x[name] for x in documents]
        if name not in ("input_ids", "attention_mask") and "token_type" not in name:
            batch[name] = torch.cat(rows)
        elif how == "packed":
            batch[name] = torch.cat(rows, 1)
        else:
            side, value = "left" if how == "left" else "right", padding * (name == "input_ids")
            batch[name] = pad_sequence([x[0] for x in rows], True, value, side)
    real = batch["attention_mask"].bool()
    if how == "packed":
        batch["position_ids"] = torch.cat([_positions(model, x) for x in documents], -1)
        del batch["attention_mask"]
    return batch, real


def _positions(model, document):
    first = model.config.pad_token_id + 1 if model.config.model_type == "roberta" else 0
    plain = first + torch.arange(document["input_ids"].numel())[None]
    if "image_grid_thw" not in document:
        return plain
    given = {name: x for name, x in document.items() if "pixel" not in name}
    return torch.cat([plain[None], model.model.get_rope_index(**given)[0]])
