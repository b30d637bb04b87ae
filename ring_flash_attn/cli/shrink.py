"""A transformers config of the same make, small enough for a test on any machine."""

from typing import Any

# Windows and trained lengths shrink too, so that a short row goes past them.
_SMALL = {
    64: "vocab_size vocab_size_per_layer_input decoder_vocab_size mamba_d_ssm",
    32: "hidden_size intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim word_embed_proj_dim "
    "n_embd n_inner d_model embedding_size dense_intermediate_size intermediate_size_mlp "
    "dim hidden_dim",
    16: "head_dim qk_rope_head_dim global_head_dim swa_head_dim qk_nope_head_dim v_head_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size linear_head_dim linear_key_head_dim linear_value_head_dim "
    "mamba_d_head mamba_head_dim mamba_headdim mamba_d_state ssm_state_size mamba_chunk_size",
    8: "rotary_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input "
    "original_max_position_embeddings",
    5: "sliding_window",
    4: "n_routed_experts num_experts num_local_experts moe_num_experts zero_expert_num "
    "mamba_n_heads n_mamba_heads mamba_num_heads linear_num_heads linear_num_value_heads",
    2: "num_attention_heads num_key_value_heads num_global_key_value_heads n_head n_heads "
    "decoder_attention_heads num_experts_per_tok moe_topk moe_k top_k_experts eos_token_id "
    "num_experts_per_token linear_num_key_heads n_groups",
    1: "n_group num_expert_group topk_group n_shared_experts bos_token_id",
    0: "pad_token_id",
    0.2: "initializer_range",  # Large, so that attention is far from uniform.
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}
_OPTIONAL = ("sliding_window", "q_lora_rank", "num_experts", "num_local_experts")  # None is "off".
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers")


def shrunken(config: Any) -> Any:
    """It keeps a layer of each kind, and every setting that is not a size."""
    return type(config).from_dict(_shrunken(config.to_dict()))


def _shrunken(settings: dict[str, Any]) -> dict[str, Any]:
    depth = next((settings[name] for name in _DEPTHS if isinstance(settings.get(name), int)), 0)
    kinds = settings.get("layer_types") or settings.get("layers_block_type") or []
    layers = max([4, *(kinds.index(kind) + 1 for kind in kinds)])
    shared = layers if settings.get("num_kv_shared_layers") else 0
    layers = min(depth, layers + shared)

    def small(name: str, value: Any) -> Any:
        if name == "per_layer_config" and value:
            return {at: _shrunken(x) for at, x in value.items() if int(at) < layers}
        if isinstance(value, dict):
            return _shrunken(value)
        if isinstance(value, list) and name in ("short_factor", "long_factor"):
            return value[: int(8 * settings.get("partial_rotary_factor", 1))]
        if isinstance(value, list) and len(value) == depth:
            return [small(name, x) for x in value[:layers]]
        if name in _DEPTHS and value == depth:
            return layers
        if name == "num_kv_shared_layers":
            return min(shared, layers // 2)
        if name not in _SIZES or (value is None and name in _OPTIONAL):
            return value
        return min(value, _SIZES[name]) if type(value) is int else _SIZES[name]

    # qk_head_dim is a sum of two others, which the config works out again.
    return {name: small(name, value) for name, value in settings.items() if name != "qk_head_dim"}
