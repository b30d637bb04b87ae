"""The adapter of ring-flash-attn 0.1, which reroutes transformers' `flash_attention_2`.

Its state is global, and training frameworks replace this module's names. So every one of them is
looked up when it is used. transformers is imported only then, too.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..comm.transport import transport_of
from ..compat.functions import Family
from ..compat.llama3 import llama3_flash_attn_prepare_cu_seqlens
from ..planning.eager import eager
from ..runtime.call import Arguments
from ..runtime.op import attend

DATA_PARAMS: dict[str, Any] = {}
RING_ATTN_SWITCH = True

_PREPARED = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "local_k_slice"
# What some models hand to attention, and would train wrongly without.
_REFUSED = "position_bias", "head_mask", "indices", "block_indices", "sinks", "block_table"
_originals: dict[str, Any] = {}


def substitute_hf_flash_attn(process_group: Any, heads_k_stride: int) -> None:
    """From now on, `flash_attention_2` attends over `process_group` in every model."""
    from transformers import modeling_flash_attention_utils as utils
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as registry

    _originals.setdefault("layer", registry["flash_attention_2"])
    original = _originals.setdefault("kernel", utils._flash_attention_forward)
    choices = create_ring_flash_attention_forward(process_group, heads_k_stride)
    ring = next((choice for choice in choices if check_params(original, choice)), choices[-1])

    @functools.wraps(original)
    def switched(*args: Any, **kwargs: Any) -> Tensor:
        return (ring if RING_ATTN_SWITCH else original)(*args, **kwargs)

    utils._flash_attention_forward = switched
    registry["flash_attention_2"] = flash_attention_forward


@eager
def update_ring_flash_attn_params(cu_seqlens: Tensor, process_group: Any) -> None:
    """Takes the next pack's global boundaries. Rank r of W holds chunk r of it, once padded."""
    transport = transport_of(process_group)
    prepared = llama3_flash_attn_prepare_cu_seqlens(
        cu_seqlens, True, transport.rank, transport.size
    )
    DATA_PARAMS.update(zip(_PREPARED, prepared, strict=True))


def use_ring_attn(flag: bool) -> None:
    """Switches between this adapter and transformers' own `flash_attention_2`."""
    global RING_ATTN_SWITCH
    RING_ATTN_SWITCH = flag


def check_params(f1: Callable[..., Any], f2: Callable[..., Any]) -> bool:
    """Whether two functions have equally many parameters."""
    first, second = (len(inspect.signature(f).parameters) for f in (f1, f2))
    return first == second


def create_ring_flash_attention_forward(
    process_group: Any, heads_k_stride: int
) -> list[Callable[..., Tensor]]:
    """Stand-ins for `_flash_attention_forward`: one, with the installed version's signature."""
    from transformers import modeling_flash_attention_utils as utils

    def forward(
        query_states: Tensor,
        key_states: Tensor,
        value_states: Tensor,
        attention_mask: Tensor | None,
        query_length: int,
        is_causal: bool,
        dropout: float = 0.0,
        position_ids: Tensor | None = None,
        softmax_scale: float | None = None,
        sliding_window: int | tuple[int, int] | None = None,
        use_top_left_mask: bool = False,
        softcap: float | None = None,
        deterministic: bool | None = None,
        *unused: Any,
        **kwargs: Any,
    ) -> Tensor:
        arguments = Arguments()
        if not DATA_PARAMS:
            arguments.complain("DATA_PARAMS", (), "call update_ring_flash_attn_params first")
        if not is_causal:
            arguments.complain("is_causal", is_causal, "this adapter takes causal models only")
        if len(query_states) != 1:
            arguments.complain("query_states", query_states, "pack the batch into one row")
        if attention_mask is not None and attention_mask.dim() != 2:
            arguments.complain("attention_mask", attention_mask, "only cu_seqlens can mask")
        for name in _REFUSED:
            if kwargs.get(name) is not None:
                arguments.complain(name, kwargs[name], "it cannot be sharded, so leave it out")
        if isinstance(sliding_window, int):  # It counts the token itself.
            sliding_window = sliding_window - 1, -1
        if deterministic is None:
            deterministic = os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"

        # PEFT keeps norms in fp32, which widens q and k.
        dtype = kwargs.get("target_dtype") or value_states.dtype
        q, k, v = (x[0].to(dtype) for x in (query_states, key_states, value_states))
        queries, keys, *_, key_slice = map(DATA_PARAMS.get, _PREPARED)
        call = Family("llama3_flash_attn_varlen").call(
            arguments,
            (q, k, v),
            (queries, keys, heads_k_stride, key_slice),
            (dropout, softmax_scale, True, sliding_window, None, deterministic),
            process_group,
            softcap=softcap or 0.0,
            sinks=kwargs.get("s_aux"),
        )
        return attend(call)[0][None]

    forward.__signature__ = inspect.signature(utils._flash_attention_forward)  # type: ignore[attr-defined]
    return [forward]


def flash_attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The entry for transformers' attention registry. Tensors are `[1, heads, tokens, size]`."""
    from transformers import modeling_flash_attention_utils as utils

    kwargs |= {"dropout": dropout, "sliding_window": sliding_window, "softcap": softcap}
    if not RING_ATTN_SWITCH:
        own = _originals["layer"]
        return own(module, query, key, value, attention_mask, scaling=scaling, **kwargs)

    if kwargs.get("is_causal") is None:
        kwargs["is_causal"] = module.is_causal
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out = utils._flash_attention_forward(
        q, k, v, attention_mask, q.shape[1], softmax_scale=scaling, **kwargs
    )
    return out, None
