"""Mixture of Block Attention across ranks. docs/moba.md is its manual.

`api` gathers the arguments, `run` agrees and differentiates, and `plan` is MoBA's own Plan.
"""

from .api import moba_attention

__all__ = ["moba_attention"]
