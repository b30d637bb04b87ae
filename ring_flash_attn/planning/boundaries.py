"""Reading and checking document boundaries."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.weak import WeakIdKeyDictionary

from .limits import MAX_DOCUMENTS, MAX_TOKENS, is_integer

Array: TypeAlias = npt.NDArray[Any]
Integers: TypeAlias = Sequence[int] | Array | torch.Tensor

# Keyed by the tensor object: an address comes back with other contents once it is freed.
_host_copies = WeakIdKeyDictionary()
_STALE = (
    "ring_flash_attn: cu_seqlens was refilled by a collective or a kernel, which PyTorch does not "
    "track; pass a new tensor for each batch, such as cu_seqlens.clone()"
)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU copy. A device tensor is read, which waits for the device, only when it has changed."""
    if tensor.device.type == "cpu" or tensor.is_inference():  # The latter counts no versions.
        return tensor.detach().to("cpu", copy=True)
    version, copy, witness = _host_copies.get(tensor, (None, None, None))
    if version == tensor._version:
        # Collectives and raw kernels write without counting a version. Only the device can tell.
        torch._assert_async((tensor == witness).all(), _STALE)
    else:
        copy = tensor.detach().cpu()
        _host_copies[tensor] = tensor._version, copy, tensor.detach().clone()
    return copy.clone()


def integer_array(values: Integers, name: str, columns: str = "") -> Array:
    """`values` as a new int64 array: a vector, or a table with the named `columns`."""
    remedy, row = "pass a one-dimensional list, array or tensor of integers", []
    if columns:
        remedy, row = f"pass rows of integers: ({columns})", [columns.count(",") + 1]
    try:
        array = np.asarray(to_host(values) if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(f"{name} cannot be read ({error}); {remedy}") from None
    if array.shape != (0,) and (not array.ndim or list(array.shape[1:]) != row):
        found = f"has shape {array.shape}" if array.ndim else f"is {values!r}"
        raise ValueError(f"{name} {found}; {remedy}")
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} holds {array.dtype} values; {remedy}")
    return array.astype(np.int64).reshape(len(array), *row)


def read_boundaries(cu_seqlens: int | Integers, name: str = "cu_seqlens") -> Array:
    """Checked boundaries. An integer is the length of a single sequence."""
    given: Any = [0, cu_seqlens] if is_integer(cu_seqlens) else cu_seqlens
    boundaries = integer_array(given, name)
    remedy = "pass running totals of the document lengths, such as [0, 3, 8] for 3 and 5 tokens"
    if len(boundaries) < 2:
        raise ValueError(f"{name} is {boundaries.tolist()}, which has no document; {remedy}")
    if boundaries[0] != 0:
        raise ValueError(f"{name} starts at {boundaries[0]}, not at 0; {remedy}")
    if (falls := np.flatnonzero(boundaries[1:] < boundaries[:-1])).size:
        at = falls[0] + 1
        raise ValueError(
            f"{name} falls from {boundaries[at - 1]} to {boundaries[at]} at index {at}; {remedy}"
        )
    if boundaries[-1] > MAX_TOKENS:
        raise ValueError(
            f"{name} makes a pack of {boundaries[-1]} tokens, past the limit of {MAX_TOKENS} "
            "(2^31 - 1); split the pack"
        )
    if len(boundaries) - 1 > MAX_DOCUMENTS:
        raise ValueError(
            f"{name} has {len(boundaries) - 1} documents, past the limit of {MAX_DOCUMENTS} "
            "(2^20); split the pack"
        )
    return boundaries
