"""Drop-in functions for ranks that each hold one chunk of the sequence."""

from .compat.families import RING
from .compat.functions import autograd_class, functions, raw_pair
from .utils import RingComm, get_default_args, update_out_and_lse  # noqa: F401

(
    ring_flash_attn_func,
    ring_flash_attn_kvpacked_func,
    ring_flash_attn_qkvpacked_func,
) = functions(RING)
ring_flash_attn_forward, ring_flash_attn_backward = raw_pair(RING)
RingFlashAttnFunc = autograd_class(RING)
