"""Drop-in functions for ranks that each hold every W-th token."""

from .compat.families import STRIPE
from .compat.functions import autograd_class, functions, raw_pair
from .utils import RingComm, get_default_args, update_out_and_lse  # noqa: F401

(
    stripe_flash_attn_func,
    stripe_flash_attn_kvpacked_func,
    stripe_flash_attn_qkvpacked_func,
) = functions(STRIPE)
stripe_flash_attn_forward, stripe_flash_attn_backward = raw_pair(STRIPE)
StripeFlashAttnFunc = autograd_class(STRIPE)
