"""The interface of ring-flash-attn 0.1.8, as translation onto the registered op.

`families` says how each group of functions describes its shards, `functions` makes the callables
from that, and the package's top-level modules give them their import paths. `moba` has the
published interface of Mixture of Block Attention.
"""

from .moba import moba_attn_varlen

__all__ = ["moba_attn_varlen"]
