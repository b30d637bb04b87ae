"""Drop-in functions for ranks that each hold one chunk of each document."""

from .compat.families import RING_VARLEN
from .compat.functions import autograd_class, functions, raw_pair
from .triton_utils import flatten_varlen_lse, unflatten_varlen_lse  # noqa: F401
from .utils import RingComm, get_default_args, update_out_and_lse  # noqa: F401

(
    ring_flash_attn_varlen_func,
    ring_flash_attn_varlen_kvpacked_func,
    ring_flash_attn_varlen_qkvpacked_func,
) = functions(RING_VARLEN)
ring_flash_attn_varlen_forward, ring_flash_attn_varlen_backward = raw_pair(RING_VARLEN)
RingFlashAttnVarlenFunc = autograd_class(RING_VARLEN)
