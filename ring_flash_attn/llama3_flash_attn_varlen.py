"""Drop-in functions for ranks that each hold one chunk of a pack of documents."""

from .compat.families import LLAMA3
from .compat.functions import autograd_class, functions, raw_pair
from .compat.llama3 import llama3_flash_attn_prepare_cu_seqlens  # noqa: F401
from .utils import AllGatherComm as Comm  # noqa: F401
from .utils import get_default_args  # noqa: F401

(
    llama3_flash_attn_varlen_func,
    llama3_flash_attn_varlen_kvpacked_func,
    llama3_flash_attn_varlen_qkvpacked_func,
) = functions(LLAMA3)
llama3_flash_attn_varlen_forward, llama3_flash_attn_varlen_backward = raw_pair(LLAMA3)
Llama3FlashAttnVarlenFunc = autograd_class(LLAMA3)
