"""Device copies of a plan's arrays, made once and without waiting for the device."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..planning.boundaries import Array
from ..planning.spans import Block, Spans, Tiling

T = TypeVar("T")

# A CUDA graph reads its tables by address for as long as it lives, which a plan may not.
_captured: set["Tables"] = set()


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def raw_stream(index: int) -> int:
    """The current stream's handle, as Triton reads it. A `Stream` takes microseconds to build."""
    return torch._C._cuda_getCurrentRawStream(index)


class Tables:
    """What kernels derive from a plan, for as long as it lives. Call `use` before each pass."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._index, self._on_gpu = device, device.index, device.type == "cuda"
        self._made: dict[Hashable, Any] = {}
        self._copies: list[Tensor] = []
        self._stream: int | None = None  # The last that used them.
        self._copied: Any = torch.cuda.Event() if self._on_gpu else None

    def use(self) -> None:
        """Makes the tables safe to read on the current stream."""
        if not self._on_gpu:
            return
        if torch._C._cuda_isCurrentStreamCapturing():
            _captured.add(self)
        elif (handle := raw_stream(self._index)) != self._stream:
            self._stream = handle
            if self._copies:
                stream = torch.cuda.current_stream(self.device)
                stream.wait_event(self._copied)
                for copy in self._copies:
                    copy.record_stream(stream)

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def upload(self, key: Hashable, make: Callable[[], Array]) -> Tensor:
        return self.derive(key, lambda: self._send(make()))

    def tiling(self, spans: Spans, size: int) -> Tiling:
        return self.derive((spans, size), lambda: spans.tiled(size))

    def work(self, spans: Spans, size: int, skip_idle: bool) -> tuple[Tensor, Tensor, int]:
        """`Tiling.table` and `Tiling.edges` on the device, and how many tiles to launch."""
        table, busy, edges = self.tiling(spans, size)

        def send() -> tuple[Tensor, Tensor]:  # A copy costs the host as much as three launches.
            both = self._send(np.concatenate([edges, table], axis=None, dtype=np.int32))
            return both[edges.size :].view(table.shape), both[: edges.size].view(edges.shape)

        return *self.derive((spans, size, "work"), send), busy if skip_idle else len(table)

    def global_indices(self, block: Block) -> tuple[Tensor, Tensor]:
        """Where the block's queries and keys lie in the pack, as int32."""
        queries = self.upload("queries", lambda: block.queries.token.astype(np.int32))
        return queries, self.upload(block, lambda: block.keys)

    def _send(self, array: Array) -> Tensor:
        host = torch.from_numpy(np.ascontiguousarray(array))
        if self._copied is None:
            return host.to(self.device)
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "this call's plan is not on the GPU yet; run the same call once before capturing it"
            )
        # A copy from pageable memory would wait for the stream.
        self._copies.append(host.pin_memory().to(self.device, non_blocking=True))
        self._copied.record(torch.cuda.current_stream(self.device))
        return self._copies[-1]
