"""Device copies of a plan's arrays, made once and without waiting for the device."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..planning.boundaries import Array
from ..planning.fields import ALIGNMENT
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
        return self.derive(key, lambda: self._send(make())[0])

    def upload_each(self, keys: Sequence[T], make: Callable[[T], Array]) -> list[Tensor]:
        if new := [key for key in keys if key not in self._made]:
            self._made.update(zip(new, self._send(*map(make, new)), strict=True))
        return [self._made[key] for key in keys]

    def tiling(self, spans: Spans, size: int) -> Tiling:
        return self.derive((spans, size), lambda: spans.tiled(size))

    def work(
        self, spans: Spans, size: int, skip_idle: bool, at_once: float | None = None
    ) -> tuple[Tensor, Tensor, int]:
        """`Tiling.table` and `Tiling.edges` on the device, and how many tiles to launch.

        With `at_once`, the table is `Tiling.in_bands`.
        """
        tiling = self.tiling(spans, size)
        table, edges = self.derive(
            (spans, size, at_once),
            lambda: self._send(tiling.in_bands(at_once) if at_once else tiling.table, tiling.edges),
        )
        return table, edges, tiling.busy if skip_idle else len(tiling.table)

    def global_indices(self, block: Block) -> list[Tensor]:
        """The `token` and `place` of the block's queries, and its keys, as int32."""
        arrays = {"tokens": block.queries.token, "places": block.queries.place, block: block.keys}
        return self.upload_each(list(arrays), lambda key: arrays[key].astype(np.int32))

    def _send(self, *arrays: Array) -> list[Tensor]:
        """In one copy, since each costs the host as much as several launches."""
        if capturing(self.device):
            raise RuntimeError(
                "this call's plan is not on the GPU yet; run the same call once before capturing it"
            )
        *starts, size = accumulate((x.nbytes + -x.nbytes % ALIGNMENT for x in arrays), initial=0)
        # A copy from pageable memory would wait for the stream.
        host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._on_gpu)
        buffer, staged = host.numpy(), []
        for x, start in zip(arrays, starts, strict=True):
            np.copyto(place := np.ndarray(x.shape, x.dtype, buffer, start), x)
            staged.append(torch.from_numpy(place))
        self._copies.append(copy := host.to(self.device, non_blocking=self._on_gpu))
        if self._on_gpu:
            self._copied.record(torch.cuda.current_stream(self.device))
        return [
            copy.view(x.dtype).as_strided(x.shape, x.stride(), start // x.itemsize)
            for x, start in zip(staged, starts, strict=True)
        ]
