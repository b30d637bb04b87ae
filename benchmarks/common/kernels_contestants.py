"""The contestants of `kernels.py`: for a row, the step to time and the results to check."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ring_flash_attn import Layout, attention

from .kernels_tables import CUDNN, EFFICIENT, FLASH_2, FLASH_3, NAIVE, OURS, SDPA, Row
from .timing import Step

aten = torch.ops.aten
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SDPA_BACKENDS = {
    CUDNN: SDPBackend.CUDNN_ATTENTION,
    FLASH_2: SDPBackend.FLASH_ATTENTION,
    EFFICIENT: SDPBackend.EFFICIENT_ATTENTION,
}
_FLASH_3_MODULES = "flash_attn_interface", "fa3_fwd_interface"


class Entry(NamedTuple):
    """Call both inside `setting(name)`."""

    step: Step
    results: Callable[[], dict[str, Tensor]]  # Shaped like the inputs.


def inputs(row: Row) -> list[Tensor]:
    """q, k, v and dout, as [batch, tokens, heads, size]."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    draw = partial(torch.randn, generator=generator, device=DEVICE, dtype=row.dtype)
    counts = row.heads, row.kv_heads, row.kv_heads, row.heads
    sizes = (row.size,) * 2 + (row.v_size or row.size,) * 2
    return [draw(row.batch, row.tokens, *vector) for vector in zip(counts, sizes, strict=True)]


def own_backend(row: Row) -> str:
    """The fastest of our own kernels, which `vendor` is not."""
    if DEVICE == "cpu":
        return "torch"
    hopper = torch.cuda.get_device_capability() == (9, 0) and row.dtype.itemsize == 2
    return "hopper" if hopper else "triton"


def takes_part(name: str, row: Row) -> bool:
    if name == NAIVE:  # It holds up to four matrices of scores.
        scores = row.batch * row.heads * sum(n * n for n in row.lengths) * row.dtype.itemsize
        return DEVICE == "cpu" or 4 * scores < torch.cuda.get_device_properties().total_memory / 2
    if row.dtype.itemsize > 2:
        return name in (OURS, EFFICIENT, SDPA)
    if name == FLASH_3:
        found = _flash_3_module()
        if found == "fa3_fwd_interface":
            return row.dtype == torch.bfloat16 and not row.backward
        return found is not None
    if name == CUDNN:  # On packed documents, PyTorch takes a tenth of a second to call it.
        return len(row.lengths) == 1
    return name != own_backend(row)


def setting(name: str) -> contextlib.AbstractContextManager[Any]:
    """Entered outside the timed step, since it takes host time."""
    return sdpa_kernel(_SDPA_BACKENDS[name]) if name in _SDPA_BACKENDS else contextlib.nullcontext()


def enter(name: str, row: Row, tensors: list[Tensor], head_major: bool = False) -> Entry:
    """With `head_major`, a head's tokens lie side by side in memory. No copy is timed."""
    packed = len(row.lengths) > 1
    # These take no grouped heads, so they get K and V repeated.
    copies = row.heads // row.kv_heads if name in (NAIVE, EFFICIENT) else 1
    q, k, v, dout = tensors
    tensors = [q, *(x.repeat_interleave(copies, 2) for x in (k, v)), dout]
    if name == NAIVE or (head_major and not packed):
        tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]

    heads_first = name == NAIVE or (name in (*_SDPA_BACKENDS, SDPA) and not packed)
    if heads_first:
        tensors = [x.transpose(1, 2) for x in tensors]
    elif packed:
        tensors = [x[0] for x in tensors]
    *qkv, dout = (x.detach() for x in tensors)
    step = partial(_function(name, row), *(x.requires_grad_(row.backward) for x in qkv))
    if row.with_forward:
        step = partial(lambda forward: torch.autograd.grad(forward(), qkv, dout), step)
    elif row.backward:
        step = partial(torch.autograd.grad, step(), qkv, dout, retain_graph=True)

    def results() -> dict[str, Tensor]:
        found = step() if row.backward else [step()]
        found = [x.transpose(1, 2) if heads_first else x[None] if packed else x for x in found]
        if not row.backward:
            return {"out": found[0]}
        dk, dv = (x.unflatten(2, (-1, copies)).sum(3) for x in found[1:])
        return {"dq": found[0], "dk": dk, "dv": dv}

    return Entry(step, results)


def _function(name: str, row: Row) -> Callable[..., Tensor]:
    boundaries = [0, *accumulate(row.lengths)]
    if name == NAIVE:
        return partial(_naive, row)
    if name not in (*_SDPA_BACKENDS, SDPA, FLASH_3):
        backend = own_backend(row) if name == OURS else name
        layout = Layout.contiguous(boundaries, 1)
        return partial(attention, layout=layout, causal=row.causal, backend=backend)
    if len(row.lengths) > 1:
        return _packed(name, row, torch.tensor(boundaries, dtype=torch.int32, device=DEVICE))
    if name == FLASH_3:
        return partial(_flash_3().flash_attn_func, causal=row.causal)
    grouped = name != EFFICIENT and row.heads != row.kv_heads
    return partial(F.scaled_dot_product_attention, is_causal=row.causal, enable_gqa=grouped)


def _packed(name: str, row: Row, boundaries: Tensor) -> Callable[..., Tensor]:
    """Each library's own kernel for documents of several lengths."""
    lengths, causal = (boundaries, boundaries, max(row.lengths), max(row.lengths)), row.causal
    if name == FLASH_3:
        attend = _flash_3().flash_attn_varlen_func
        return lambda *qkv: attend(*qkv, *lengths, causal=causal)
    if name == FLASH_2:
        return lambda *qkv: aten._flash_attention_forward(*qkv, *lengths, 0.0, causal, False)[0]
    return lambda *qkv: aten._efficient_attention_forward(
        *(x[None] for x in qkv), None, *lengths, 0.0, int(causal)
    )[0][0]


def _naive(row: Row, *qkv: Tensor) -> Tensor:
    outs = []
    documents = zip(*(x.split(row.lengths, 2) for x in qkv), strict=True)
    for q, k, v in documents if len(row.lengths) > 1 else [qkv]:
        scores = q * row.size**-0.5 @ k.mT
        if row.causal:
            ahead = torch.ones(scores.shape[2:], dtype=torch.bool, device=DEVICE).triu_(1)
            scores.masked_fill_(ahead, -torch.inf)
        outs.append(scores.softmax(3) @ v)
    return torch.cat(outs, 2) if outs[1:] else outs[0]


def _flash_3_module() -> str | None:
    """All of FlashAttention-3, or else the `fa3-fwd` wheel, which has only its bf16 forward."""
    return next(filter(importlib.util.find_spec, _FLASH_3_MODULES), None)


def _flash_3() -> Any:
    return importlib.import_module(_flash_3_module())
