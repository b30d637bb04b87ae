"""A process group, and every way in which the library moves tensors over it."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

ALONE = "<alone>"  # In place of a group's name: this rank by itself, whatever groups exist.

_connected: weakref.WeakSet[Any] = weakref.WeakSet()
_HEAD_START_CYCLES = 20_000  # About 10 microseconds.


class Message(NamedTuple):
    tensor: Tensor
    peer: int
    tag: int = 0  # gloo matches by tag; NCCL matches by order, so both sides keep one order.


class Transfers(NamedTuple):
    """Work under way. With NCCL, `wait` orders the streams and does not block the host."""

    works: Sequence[Any] = ()
    keep_alive: object = None

    def wait(self) -> None:
        for work in self.works:
            work.wait()


def unusable(x: object) -> str | None:
    """What keeps `x` from being read and sent, and the remedy."""
    if not isinstance(x, Tensor):
        found = "None" if x is None else f"a {type(x).__name__}"
        return f"is {found}; pass a dense tensor"
    if x.is_nested or x.layout != torch.strided:
        return "is nested or sparse; pass a dense tensor"
    if hasattr(x, "device_mesh"):
        return "is a DTensor; pass its to_local()"
    if x.is_meta:  # An op would be skipped, and return uninitialised memory.
        return "is on the meta device; pass a tensor that has values"
    if not torch.compiler.is_compiling() and unpack_dual(x).tangent is not None:
        return "has a forward-mode tangent, which is not supported; use reverse mode"
    return None


def group_name(group: Any) -> str:
    """The name by which a group enters the registered op; "" is the default group."""
    if group is None:
        return ""
    if isinstance(group, dist.device_mesh.DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a DeviceMesh of {group.ndim} dimensions; pass one of them, as mesh['cp']"
            )
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"group is {group!r}; pass a process group of which this rank is a member, "
            "a 1-D DeviceMesh, or None"
        )
    return group.group_name


@dataclass(frozen=True)
class Ranks:
    """Peers are numbered inside the group, never globally."""

    group: Any  # None where there is no process group at all.
    rank: int
    size: int
    stride: int = 1

    @classmethod
    def named(cls, name: str) -> "Ranks":
        if name == ALONE or not (dist.is_available() and dist.is_initialized()):
            return cls(None, 0, 1)
        # PyTorch's functional collectives resolve their groups the same way.
        group = dist.distributed_c10d._resolve_process_group(name) if name else dist.group.WORLD  # type: ignore[arg-type]
        return cls(group, dist.get_rank(group), dist.get_world_size(group))

    @property
    def fake(self) -> bool:
        return self.group is not None and dist.get_backend(self.group) == "fake"

    @property
    def members(self) -> list[int]:
        """The global rank of each."""
        return [0] if self.group is None else dist.get_process_group_ranks(self.group)

    def every(self, stride: int) -> "Ranks":
        """For `post`: peer p now means this rank's counterpart in the p-th run of `stride`."""
        return replace(self, stride=stride)

    def check_device(self, device: torch.device, name: str, point_to_point: bool) -> None:
        if self.size == 1 or self.fake:
            return
        backends = dict(pair.split(":") for pair in dist.get_backend_config(self.group).split(","))
        backend = backends.get(device.type)
        if backend is None or (point_to_point and backend == "gloo" and device.type != "cpu"):
            raise ValueError(
                f"{name} is on {device}, which a {dist.get_backend(self.group)} group cannot send; "
                "use nccl for CUDA tensors and gloo for CPU tensors"
            )

    def connect(self, device: torch.device) -> None:
        """NCCL's first call on a group must include every rank, and a ring step may not."""
        if self.size > 1 and device.type != "cpu" and self.group not in _connected:
            dist.all_reduce(torch.zeros(1, device=device), group=self.group)
            _connected.add(self.group)

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfers:
        offset = self.rank % self.stride
        ops = [
            dist.P2POp(op, x, group=self.group, tag=tag, group_peer=peer * self.stride + offset)
            for op, messages in ((dist.isend, sends), (dist.irecv, receives))
            for x, peer, tag in messages
            if x.numel()
        ]
        if not ops:
            return Transfers()
        return _started(dist.batch_isend_irecv(ops), ops, ops[0].tensor.device)

    def all_gather(self, whole: Tensor, part: Tensor) -> Transfers:
        return self._collective(whole, part, "all_gather_single", "all_gather_into_tensor")

    def all_gather_now(self, whole: Tensor, part: Tensor) -> None:
        """For a small message that the next kernel needs: no second stream, and no head start."""
        collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        collective(whole, part, group=self.group)

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> Transfers:
        return self._collective(part, whole, "reduce_scatter_single", "reduce_scatter_tensor")

    def _collective(self, target: Tensor, source: Tensor, name: str, old_name: str) -> Transfers:
        if self.size == 1:
            target.copy_(source)
        if self.size == 1 or not source.numel():
            return Transfers()
        # PyTorch 2.13 deprecates the old names.
        collective = getattr(dist, name if hasattr(dist, name) else old_name)
        work = collective(target, source, group=self.group, async_op=True)
        return _started([work], source, source.device)

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int], first: int) -> Tensor:
        """Rank `first + n` gets the next `sent[n]` rows of `x`, and returns `received[n]` rows."""
        result = x.new_empty((sum(received), *x.shape[1:]))
        if len(sent) < self.size:
            # Not the collective, for which NCCL talks to every rank, even about no rows.
            sends, receives = (
                [Message(part, first + n) for n, part in enumerate(whole.split(counts))]
                for whole, counts in ((x, sent), (result, received))
            )
            receives.pop(self.rank - first).tensor.copy_(sends.pop(self.rank - first).tensor)
            self.post(sends, receives).wait()
        elif all(x.shape[1:]):
            dist.all_to_all_single(result, x, received, sent, group=self.group)
        return result

    def add_up(self, x: Tensor) -> None:
        """Replace `x` by the sum of all ranks' `x`."""
        if self.size > 1 and x.numel():
            dist.all_reduce(x, group=self.group)

    def first_ranks(self, x: Tensor) -> Tensor:
        """The first rank's `x`, as a new tensor."""
        x = x.clone()
        if self.size > 1:
            dist.broadcast(x, group=self.group, group_src=0)
        return x


def _started(works: Sequence[Any], keep_alive: object, device: torch.device) -> Transfers:
    """Give NCCL a head start on the compute stream.

    Its kernel and our next one become ready together, and ours, which needs no event, would win.
    It would then fill every multiprocessor until its last wave, and the transfer would run after
    it, not beside it. Once NCCL has its multiprocessors, our programs flow around them.
    """
    if device.type == "cuda":
        torch.cuda._sleep(_HEAD_START_CYCLES)
    return Transfers(works, keep_alive)
