"""Attention of a few new tokens over a K/V cache that is sharded across the ranks."""

from .attention import decode_attention
from .cache import ShardedKVCache

__all__ = ["ShardedKVCache", "decode_attention"]
