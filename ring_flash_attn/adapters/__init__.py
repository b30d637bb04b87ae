"""For transformers: `hf` in new programs, `hf_adapter` in those written for ring-flash-attn 0.1."""

from .hf_adapter import substitute_hf_flash_attn, update_ring_flash_attn_params

__all__ = ["substitute_hf_flash_attn", "update_ring_flash_attn_params"]
