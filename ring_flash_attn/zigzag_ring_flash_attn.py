"""Drop-in functions for ranks that each hold an early and a late chunk of the sequence."""

from .compat.families import ZIGZAG
from .compat.functions import autograd_class, functions, raw_pair
from .utils import RingComm, get_default_args, update_out_and_lse  # noqa: F401

(
    zigzag_ring_flash_attn_func,
    zigzag_ring_flash_attn_kvpacked_func,
    zigzag_ring_flash_attn_qkvpacked_func,
) = functions(ZIGZAG)
zigzag_ring_flash_attn_forward, zigzag_ring_flash_attn_backward = raw_pair(ZIGZAG)
ZigZagRingFlashAttnFunc = autograd_class(ZIGZAG)
