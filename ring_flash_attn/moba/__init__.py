"""Mixture of Block Attention across ranks. docs/moba.md is its manual.

`api` gathers the arguments, `run` agrees, plans and differentiates, `choice` finds each query's
chunks, and `kernels` is what the strategies then call for each block of keys.
"""

from .api import moba_attention

__all__ = ["moba_attention"]
