"""Drop-in functions for ranks that each hold an early and a late chunk of each document."""

from .compat.families import ZIGZAG_VARLEN
from .compat.functions import autograd_class, functions, raw_pair
from .compat.helpers import get_half_index, get_half_lse  # noqa: F401
from .triton_utils import flatten_varlen_lse, unflatten_varlen_lse  # noqa: F401
from .utils import RingComm, get_default_args, update_out_and_lse  # noqa: F401

(
    zigzag_ring_flash_attn_varlen_func,
    zigzag_ring_flash_attn_varlen_kvpacked_func,
    zigzag_ring_flash_attn_varlen_qkvpacked_func,
) = functions(ZIGZAG_VARLEN)
zigzag_ring_flash_attn_varlen_forward, zigzag_ring_flash_attn_varlen_backward = raw_pair(
    ZIGZAG_VARLEN
)
ZigZagRingFlashAttnVarlenFunc = autograd_class(ZIGZAG_VARLEN)
