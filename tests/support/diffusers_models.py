"""Tiny random diffusers transformers, and inputs whose lengths divide by nothing."""

import pytest
import torch

diffusers = pytest.importorskip("diffusers")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 2}
VIDEO = {**HEADS, "in_channels": 4, "out_channels": 4}
WAN = {**VIDEO, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
JOINT = {**VIDEO, "joint_attention_dim": 8, "axes_dims_rope": (4, 4, 4)}
H3 = {**HEADS, "hidden_size": 16, "num_refiner_layers": 1, "ffn_dim": 16, "in_channels": 1}
H3 |= {"text_dim": 8, "freq_dim": 8, "time_embed_hidden_dim": 8, "time_embed_dim": 8}
H3 |= {"rope_freq_dim": 2}
TOKENS, TEXT = 35, 7  # One frame of 5 x 7 patches.


def _video(**more):
    text = {"encoder_hidden_states": torch.randn(2, TEXT, 8), "timestep": torch.tensor([3.0, 700])}
    return {"hidden_states": torch.randn(2, 4, 1, 10, 14), **text, **more}


def _flat(**more):
    return _video() | {"hidden_states": torch.randn(2, TOKENS, 4), **more}


def _padding():
    return torch.arange(TEXT) < torch.tensor([[2], [6]])


def _ids(*lead, axes=3):
    ids = {"img_ids": TOKENS, "txt_ids": TEXT}
    return {name: torch.randint(9, (n, axes)).expand(*lead, n, axes) for name, n in ids.items()}


def _packed(**rows):
    order = torch.randperm(total := sum(rows.values())).split(list(rows.values()))
    by_row = {
        "timestep_indices": torch.randint(2, (total,)),
        "token_tags": torch.randint(2, (total,)),
    }
    by_row["position_ids"] = torch.rand(total, 3)
    return _flat(**by_row, **dict(zip(rows, order, strict=True)))


def _ltx(**more):
    shape = {"num_frames": 1, "height": 5, "width": 7}
    return _flat(**shape, encoder_attention_mask=_padding(), **more)


# By name: the class, its settings, and what makes its inputs.
MODELS = {
    "Wan": ("WanTransformer3DModel", WAN, _video),
    "Wan, from an image": (
        "WanTransformer3DModel",
        WAN | {"image_dim": 8, "added_kv_proj_dim": 24},
        lambda: _video(
            encoder_hidden_states=torch.randn(2, 512, 8),
            encoder_hidden_states_image=torch.randn(2, 5, 8),
            timestep=torch.rand(2, TOKENS) * 999,
        ),
    ),
    "Flux": (
        "FluxTransformer2DModel",
        JOINT | {"num_single_layers": 1, "pooled_projection_dim": 8},
        lambda: _flat(
            **_ids(),
            pooled_projections=torch.randn(2, 8),
            controlnet_block_samples=[torch.randn(2, TOKENS, 24)],
            controlnet_single_block_samples=[torch.randn(2, TOKENS, 24)],
        ),
    ),
    "Qwen-Image": (
        "QwenImageTransformer2DModel",
        JOINT | {"zero_cond_t": True},
        lambda: _flat(
            img_shapes=[[(1, 5, 5), (1, 5, 2)]] * 2, encoder_hidden_states_mask=_padding()
        ),
    ),
    "Qwen-Image, one word": (
        "QwenImageTransformer2DModel",
        JOINT,
        lambda: _flat(img_shapes=[[(1, 5, 7)]] * 2, encoder_hidden_states=torch.randn(2, 1, 8)),
    ),
    "LTX": (
        "LTXVideoTransformer3DModel",
        VIDEO | {"cross_attention_dim": 24, "caption_channels": 8},
        lambda: _ltx(timestep=torch.rand(2, TOKENS) * 999),
    ),
    "LTX-2": (
        "LTX2VideoTransformer3DModel",
        VIDEO
        | {"cross_attention_dim": 24, "caption_channels": 8, "audio_cross_attention_dim": 24}
        | {"rope_type": "split"}
        | {f"audio_{name}": x for name, x in VIDEO.items() if name != "num_layers"},
        lambda: _ltx(
            audio_hidden_states=torch.randn(2, 5, 4),
            audio_encoder_hidden_states=torch.randn(2, TEXT, 8),
            audio_encoder_attention_mask=_padding(),
            audio_num_frames=5,
        ),
    ),
    "Flux 2": (
        "Flux2Transformer2DModel",
        JOINT | {"num_single_layers": 1, "timestep_guidance_channels": 8},
        lambda: _flat(**_ids(2), guidance=torch.ones(2)),
    ),
    "ChronoEdit": ("ChronoEditTransformer3DModel", WAN, _video),
    "Helios": (
        "HeliosTransformer3DModel",
        WAN | {"rope_dim": (4, 4, 4)},
        lambda: _video(indices_hidden_states=torch.zeros(2, 1)),
    ),
    "PAN2": (
        "PAN2Transformer3DModel",
        VIDEO | {"num_refiner_layers": 1, "text_embed_dim": 8, "rope_axes_dim": (4, 4, 4)},
        _video,
    ),
    "MiniMax H3": (
        "MiniMaxH3Transformer3DModel",
        H3 | {"audio_in_channels": 3},
        lambda: (
            _packed(video_indices=TOKENS, audio_indices=5, text_indices=TEXT)
            | {"audio_hidden_states": torch.randn(2, 5, 3)}
        ),
    ),
    "MiniMax H3 Image": (
        "MiniMaxH3ImageTransformer2DModel",
        H3,
        lambda: _packed(image_indices=TOKENS, text_indices=TEXT) | {"pdd_step_index": 1},
    ),
}


def build(name, **changes):
    """The model and its inputs, the same in every process."""
    kind, settings, inputs = MODELS[name]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = getattr(diffusers, kind)(**settings | changes)
        for weight in model.parameters():  # Some start as zeros, which would hide a wrong layer.
            torch.nn.init.normal_(weight, std=0.3)
        return model, inputs()
