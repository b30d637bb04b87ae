"""Device copies of a plan's arrays, made once and without waiting for the device."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ..planning.boundaries import Array
from ..planning.spans import Spans, Tiling


class _Owner(Protocol):
    @property
    def derived(self) -> dict[object, Any]: ...


class _Copy(NamedTuple):
    tensor: torch.Tensor
    stream: torch.cuda.Stream
    done: torch.cuda.Event


# A CUDA graph reads its tables by address for as long as it lives, which a plan may not.
_captured: dict[int, torch.Tensor] = {}


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(
    owner: _Owner, name: object, device: torch.device, make: Callable[[], Array]
) -> torch.Tensor:
    """`make()` on the device, remembered under `name` for as long as `owner` lives."""
    key = name, device
    if key not in owner.derived:
        owner.derived[key] = _send(make(), device)
    if device.type != "cuda":
        return owner.derived[key]

    tensor, stream, done = owner.derived[key]
    if capturing(device):
        _captured[id(tensor)] = tensor
    elif (current := torch.cuda.current_stream(device)) != stream:
        current.wait_event(done)
        tensor.record_stream(current)
    return tensor


def _send(array: Array, device: torch.device) -> torch.Tensor | _Copy:
    host = torch.from_numpy(np.ascontiguousarray(array))
    if device.type != "cuda":
        return host.to(device)
    if capturing(device):
        raise RuntimeError(
            "this call's plan is not on the GPU yet; run the same call once before capturing it"
        )
    stream = torch.cuda.current_stream(device)
    # A copy from pageable memory would wait for the stream.
    return _Copy(host.pin_memory().to(device, non_blocking=True), stream, stream.record_event())


def tiling(spans: Spans, size: int) -> Tiling:
    if ("tiling", size) not in spans.derived:
        spans.derived["tiling", size] = spans.tiled(size)
    return spans.derived["tiling", size]


def work_table(
    spans: Spans, size: int, device: torch.device, skip_idle: bool
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """`Tiling.table` and `Tiling.edges` on the device, and how many tiles to launch."""
    tiles = tiling(spans, size)
    table = upload(spans, ("table", size), device, lambda: tiles.table)
    edges = upload(spans, ("edges", size), device, lambda: tiles.edges)
    return table, edges, tiles.busy if skip_idle else len(tiles.table)
