"""The two communication classes, for programs that write a ring of their own."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.transport import Transfer, transport_of


class RingComm:
    """Sends to the next rank and receives from the previous: `send_recv`, `commit`, then `wait`.

    `rank` counts inside the group; `send_rank` and `recv_rank` are global.
    """

    def __init__(self, process_group: Any) -> None:
        transport = transport_of(process_group)
        members = transport.members
        self.rank, self.world_size = transport.rank, transport.size
        self.send_rank = members[(transport.rank + 1) % transport.size]
        self.recv_rank = members[transport.rank - 1]
        self._process_group = transport.group
        self._ops: list[dist.P2POp] = []
        self._copies: list[tuple[Tensor, Tensor]] = []  # (target, source), made by `wait`.
        self._transfers: list[Any] | None = None

    def send_recv(self, to_send: Tensor, recv_tensor: Tensor | None = None) -> Tensor:
        """Queue an exchange. The result holds the previous rank's tensor once `wait` returns."""
        if self._transfers is not None:
            raise RuntimeError("send_recv follows commit; call wait first")
        result = to_send.new_empty(to_send.shape) if recv_tensor is None else recv_tensor
        if self.world_size == 1:  # gloo cannot send to itself.
            self._copies.append((result, to_send))
            return result
        landing = result if result.is_contiguous() else result.new_empty(result.shape)
        if landing is not result:
            self._copies.append((result, landing))
        self._ops += [
            dist.P2POp(dist.isend, to_send.contiguous(), self.send_rank, self._process_group),
            dist.P2POp(dist.irecv, landing, self.recv_rank, self._process_group),
        ]
        return result

    def commit(self) -> None:
        """Start the queued exchanges."""
        if self._transfers is not None:
            raise RuntimeError("commit was already called; call wait first")
        self._transfers = dist.batch_isend_irecv(self._ops) if self._ops else []

    def wait(self) -> None:
        if self._transfers is None:
            raise RuntimeError("there is nothing to wait for; call commit first")
        for work in self._transfers:
            work.wait()
        with torch.no_grad():
            for target, source in self._copies:
                target.copy_(source)
        self._ops, self._copies, self._transfers = [], [], None

    def send_recv_kv(
        self, k: Tensor, v: Tensor, k_buffer: Tensor | None = None, v_buffer: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`send_recv` for both tensors, and `commit`."""
        received = self.send_recv(k, k_buffer), self.send_recv(v, v_buffer)
        self.commit()
        return received


class AllGatherComm:
    """All-gathers that run in the background until `wait`."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.handles: list[Any] = []

    def all_gather(self, output_tensor: Tensor, input_tensor: Tensor) -> None:
        """Fill `output_tensor` with the ranks' inputs, joined or stacked along dimension 0."""
        transport = transport_of(self.group)
        if not output_tensor.is_contiguous() or (
            output_tensor.numel() != transport.size * input_tensor.numel()
        ):
            raise ValueError(
                f"output_tensor has shape {tuple(output_tensor.shape)} and strides "
                f"{output_tensor.stride()}; pass a contiguous tensor that holds "
                f"{transport.size} of shape {tuple(input_tensor.shape)}"
            )
        whole, part = output_tensor.detach().view(-1), input_tensor.detach().contiguous().view(-1)
        if part.numel():
            self.handles += transport.start([Transfer("all_gather", part, whole)])

    def wait(self) -> None:
        while self.handles:
            self.handles.pop(0).wait()
