"""Sharding a batch of text, and its loss. docs/training.md shows them in a loop."""

from .batch import ShardedBatch, keep_attention, shard_batch

__all__ = ["ShardedBatch", "keep_attention", "shard_batch"]
