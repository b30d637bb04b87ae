"""Device copies of a plan's arrays, made once and without waiting for the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ..planning.boundaries import Array
from ..planning.spans import Spans, Tiling


class _Owner(Protocol):
    @property
    def derived(self) -> dict[object, Any]: ...


class _Copies(NamedTuple):
    tensors: tuple[torch.Tensor, ...]
    stream: int | None = None
    done: Any = None


# A CUDA graph reads its tables by address for as long as it lives, which a plan may not.
_captured: dict[int, _Copies] = {}


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def raw_stream(index: int) -> int:
    """The current stream's handle, as Triton reads it. A `Stream` takes microseconds to build."""
    return torch._C._cuda_getCurrentRawStream(index)


def upload(
    owner: _Owner, name: object, device: torch.device, make: Callable[[], Sequence[Array]]
) -> tuple[torch.Tensor, ...]:
    """The arrays of `make()` on the device, remembered under `name` as long as `owner` lives."""
    if (copies := owner.derived.get((name, device))) is None:
        copies = owner.derived[name, device] = _send(make(), device)
    if copies.stream is None:
        return copies.tensors
    if torch.cuda.is_current_stream_capturing():
        _captured[id(copies)] = copies
    elif raw_stream(device.index) != copies.stream:
        current = torch.cuda.current_stream(device)
        current.wait_event(copies.done)
        for tensor in copies.tensors:
            tensor.record_stream(current)
    return copies.tensors


def _send(arrays: Sequence[Array], device: torch.device) -> _Copies:
    hosts = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
    if device.type != "cuda":
        return _Copies(tuple(host.to(device) for host in hosts))
    if capturing(device):
        raise RuntimeError(
            "this call's plan is not on the GPU yet; run the same call once before capturing it"
        )
    # A copy from pageable memory would wait for the stream.
    tensors = tuple(host.pin_memory().to(device, non_blocking=True) for host in hosts)
    stream = torch.cuda.current_stream(device)
    return _Copies(tensors, stream.cuda_stream, stream.record_event())


def tiling(spans: Spans, size: int) -> Tiling:
    if ("tiling", size) not in spans.derived:
        spans.derived["tiling", size] = spans.tiled(size)
    return spans.derived["tiling", size]


def work_table(
    spans: Spans, size: int, device: torch.device, skip_idle: bool
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """`Tiling.table` and `Tiling.edges` on the device, and how many tiles to launch."""
    tiles = tiling(spans, size)
    table, edges = upload(spans, size, device, lambda: (tiles.table, tiles.edges))
    return table, edges, tiles.busy if skip_idle else len(tiles.table)
