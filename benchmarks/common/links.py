"""Imitated links, for one rank of many that is alone on its GPU.

Beside the compute stream, a transfer waits out its bytes at the links' rate. Then every byte that
the rank would receive is copied from a pool of normal values, since zeros would run faster.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

_PIECE = 2**27  # Bytes.
_CLOCK = 1.6e9  # Cycles a second, as a card at its power limit counts them.


class Arrival(NamedTuple):
    """Like NCCL's work, `wait` does not block the host."""

    done: Any = None
    keep_alive: object = None

    def wait(self) -> None:
        if self.done is not None:
            torch.accelerator.current_stream().wait_event(self.done)


class Links(NamedTuple):
    rate: float = 300.0  # GB/s each way. 0 leaves only the copies.
    through_nccl: bool = False  # NCCL's own kernel makes the copies, and competes for the GPU.

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--link", type=float, default=Links().rate, help="GB/s; 0 for no pacing; default: 300")
        add("--through-nccl", action="store_true", help="NCCL's kernel does the copies")

    def receive(self, targets: Sequence[Tensor], size: int, keep_alive: object = None) -> Arrival:
        """Fills `targets` in the background, once `size` bytes have had time to cross."""
        if not any(target.is_cuda for target in targets):
            for target in targets:
                target.zero_()  # Stale bytes may be denormal numbers, which are slow.
            return Arrival()
        # Not `with torch.cuda.stream`, which takes more host time than all of a real transfer.
        compute, side = torch.accelerator.current_stream(), _stream()
        side.wait_stream(compute)
        torch.accelerator.set_stream(side)
        if self.rate:
            torch.cuda._sleep(int(size / self.rate / 1e9 * _CLOCK))
        for target in targets:
            flat = target if target.dtype == torch.uint8 else target.view(-1).view(torch.uint8)
            for piece in flat.split(_PIECE) if len(flat) > _PIECE else [flat]:
                if self.through_nccl:  # An all-to-all of one rank is a send to itself.
                    _nccl().alltoall_base(piece, _pool()[: len(piece)], [], []).wait()
                else:
                    piece.copy_(_pool()[: len(piece)])
        arrival = Arrival(side.record_event(), (targets, keep_alive))
        torch.accelerator.set_stream(compute)
        return arrival

    def stand_in(self) -> Callable[[list[dist.P2POp]], list[Arrival]]:
        """For `batch_isend_irecv`, which is how the other libraries move a ring's data."""

        def batch_isend_irecv(ops: list[dist.P2POp]) -> list[Arrival]:
            targets = [op.tensor for op in ops if op.op is dist.irecv]
            return [self.receive(targets, sum(x.nbytes for x in targets), ops)]

        return batch_isend_irecv

    def become(self, rank: int, world_size: int) -> None:
        """Makes this process that rank for the other libraries, which take no transport."""
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
        vars(dist)["batch_isend_irecv"] = self.stand_in()


@functools.cache
def _nccl() -> Any:
    return dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)


@functools.cache
def _stream() -> torch.Stream:
    return torch.Stream(torch.device("cuda", torch.cuda.current_device()))


@functools.cache
def _pool() -> Tensor:
    """Read as fp32 these are normal values too."""
    return torch.randn(_PIECE // 2, dtype=torch.bfloat16, device="cuda").view(torch.uint8)
