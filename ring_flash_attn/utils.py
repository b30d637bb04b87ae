"""Drop-in tools for programs that write a ring of their own."""

from .compat.comm import AllGatherComm, RingComm
from .compat.helpers import (
    flatten_varlen_lse,
    get_default_args,
    unflatten_varlen_lse,
    update_out_and_lse,
)

__all__ = [
    "AllGatherComm",
    "RingComm",
    "flatten_varlen_lse",
    "get_default_args",
    "unflatten_varlen_lse",
    "update_out_and_lse",
]
