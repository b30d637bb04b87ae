"""The interface of ring-flash-attn 0.1.8, as translation onto the registered op.

The package's top-level modules have its functions, and `functions` is what they share. `moba` has
the published interface of Mixture of Block Attention.
"""

from .moba import moba_attn_varlen

__all__ = ["moba_attn_varlen"]
