"""A second import path for two of `utils`. They do not need Triton."""

from .compat.helpers import flatten_varlen_lse, unflatten_varlen_lse

__all__ = ["flatten_varlen_lse", "unflatten_varlen_lse"]
