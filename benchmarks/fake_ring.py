"""One rank of many, alone on its GPU.

The process group is fake. Every byte that the rank would receive is copied, beside the compute
stream, from a pool of normal values: zeros would run faster, and free transfers would flatter.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

_PIECE = 2**26
_nccl: Any = None


class Receive:
    """Fills `targets` in the background. Like NCCL's work, `wait` does not block the host."""

    def __init__(self, targets: Sequence[Tensor], keep_alive: object = None) -> None:
        self._alive = targets, keep_alive
        # Not `with torch.cuda.stream`, which takes more host time than all of a real post.
        compute = torch.accelerator.current_stream()
        _stream().wait_stream(compute)
        torch.accelerator.set_stream(_stream())
        for number, target in enumerate(targets):
            flat = target.view(-1)
            for piece in flat.split(_PIECE) if len(flat) > _PIECE else [flat]:
                _copy(piece, _pool(flat.dtype).narrow(0, number * 4096, len(piece)))
        self._done = _stream().record_event()
        torch.accelerator.set_stream(compute)

    def wait(self) -> None:
        torch.accelerator.current_stream().wait_event(self._done)


def become(rank: int, world_size: int, through_nccl: bool = False) -> None:
    """With `through_nccl`, NCCL's own kernel makes the copies, and competes for the GPU."""
    global _nccl
    if through_nccl and _nccl is None:
        _nccl = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    vars(dist).update(stand_ins(Receive))


def stand_ins(receive: Callable[[Sequence[Tensor], object], Any]) -> dict[str, Any]:
    """Replacements, by name, for the functions of `torch.distributed` that move a ring's data."""

    def point_to_point(ops: list[dist.P2POp]) -> list[Any]:
        return [receive([op.tensor for op in ops if op.op is dist.irecv], ops)]

    def collective(target: Tensor, source: Tensor, **_: object) -> Any:
        return receive([target], source)

    def all_to_all(target: Tensor, source: Tensor, *_: object, **__: object) -> None:
        receive([target], source).wait()

    return {
        "batch_isend_irecv": point_to_point,
        "all_gather_single": collective,
        "all_gather_into_tensor": collective,
        "reduce_scatter_single": collective,
        "reduce_scatter_tensor": collective,
        "all_to_all_single": all_to_all,
    }


def _copy(target: Tensor, source: Tensor) -> None:
    if _nccl is None:
        target.copy_(source)
    else:  # An all-to-all of one rank is a send to itself.
        _nccl.alltoall_base(target, source, [len(target)], [len(target)]).wait()


@functools.cache
def _stream() -> torch.Stream:
    return torch.Stream(torch.device("cuda", torch.cuda.current_device()))


@functools.cache
def _pool(dtype: torch.dtype) -> Tensor:
    return torch.randn(2 * _PIECE, dtype=dtype, device="cuda")
