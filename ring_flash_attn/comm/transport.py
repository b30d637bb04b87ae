"""A process group, and every way in which the library moves tensors over it.

Wherever a function takes a `group`, a `Transport` may stand in for it. Tests and the benchmarks'
replay pass subclasses.
"""

import hashlib
import itertools
import socket
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from ..planning.schedule import MOST_FOR_ALL_TO_ALL

_HEAD_START_CYCLES = 20_000  # About 10 microseconds.
SILENCE = (
    "a rank of the group has died, or did not make this call within the group's timeout, or broke "
    "off an earlier one; every rank must make the same calls in the same order"
)
_DESTROYED = "the process group was destroyed; finish every call and its backward before that"

_numbers = itertools.count()
_by_name: "weakref.WeakValueDictionary[str, Transport]" = weakref.WeakValueDictionary()
_by_group: "weakref.WeakKeyDictionary[Any, Transport]" = weakref.WeakKeyDictionary()


class Transfer(NamedTuple):
    """`sent` and `received` give the elements for each peer, which lie in order of rank.

    Only the ranks that they name take part in a "send". All ranks call the others.
    """

    kind: Literal["send", "all_to_all", "all_gather", "reduce_scatter"]
    source: Tensor
    target: Tensor
    sent: Mapping[int, int] = {}
    received: Mapping[int, int] = {}


class Transport:
    """Peers are numbered inside the group, never globally. With no group, a rank is alone."""

    def __init__(self, group: Any = None) -> None:
        # Plans outlive their groups, and must not keep the groups' connections open.
        self._group = None if group is None else weakref.ref(group)
        self.members = [0] if group is None else dist.get_process_group_ranks(group)
        self.rank, self.size = 0 if group is None else dist.get_rank(group), len(self.members)
        self.peers = self.size > 1 and dist.get_backend(group) != "fake"  # Is anyone else there?
        self.hosts: tuple[int, ...] = ()  # Once connected: each rank's machine, numbered from 0.
        # What `connect` has done. A group may have a back end for each type of device.
        self.connected: set[tuple[str, bool]] = set()
        self.stranded = False  # Whether peers wait for a transfer that this rank will never start.
        self.name = f"<transport {next(_numbers)}>"
        _by_name[self.name] = self

    @property
    def group(self) -> Any:
        self.check_alive()
        return None if self._group is None else self._group()

    def check_alive(self) -> None:
        if self._group is not None and self._group() not in dist.distributed_c10d._world.pg_map:
            raise RuntimeError(_DESTROYED)

    @property
    def timeout(self) -> float:
        """The group's, in seconds. PyTorch keeps it only on the back ends."""
        try:
            found = self.group._get_backend(self.group._device_types[0]).options._timeout
        except AttributeError:
            found = dist.default_pg_timeout
        return found.total_seconds()

    def check_device(self, device: torch.device, name: str, point_to_point: bool) -> None:
        if not self.peers:
            return
        backends = dict(pair.split(":") for pair in dist.get_backend_config(self.group).split(","))
        backend = backends.get(device.type)
        if backend is None or (point_to_point and backend == "gloo" and device.type != "cpu"):
            raise ValueError(
                f"{name} is on {device}, which a {dist.get_backend(self.group)} group cannot send; "
                "use nccl for CUDA tensors and gloo for CPU tensors"
            )

    def connect(self, device: torch.device, widely: bool = False) -> None:
        """Collective the first time. NCCL's first call must include all ranks; a send may not.

        NCCL allocates a peer's buffers at their first transfer, by when activations may have filled
        the card. So `widely` sends a word to every rank now or, in a large group, to those of this
        machine. That is for strategies whose peers depend on the pack.
        """
        if (device.type, False) not in self.connected:
            names = [0] * self.size
            if self.peers:
                digest = hashlib.blake2b(socket.gethostname().encode(), digest_size=7).digest()
                mine = torch.tensor([int.from_bytes(digest, "little")], device=device)
                self.all_gather(everyones := mine.new_empty(self.size), mine)
                names = everyones.tolist()
            numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
            self.hosts = self.hosts or tuple(numbers[name] for name in names)
        if widely and self.peers and (device.type, True) not in self.connected:
            few, here = self.size <= MOST_FOR_ALL_TO_ALL, self.hosts[self.rank]
            near = [n for n, host in enumerate(self.hosts) if few or host == here]
            each = dict.fromkeys(near if len(near) <= MOST_FOR_ALL_TO_ALL else (), 1)
            source, target = torch.zeros(2, len(each), dtype=torch.int32, device=device)
            for work in self.start([Transfer("send", source, target, each, each)]):
                work.wait()
        self.connected |= {(device.type, False), (device.type, widely)}

    def exchange(self, transfers: Sequence[Transfer], before_kernel: bool = False) -> list[Any]:
        """Starts the transfers. The caller keeps their buffers until it has waited for the works.

        With NCCL, that wait only orders the streams.
        """
        try:
            works = self.start(transfers)
        except Exception:
            self.stranded = True  # Nobody can tell which of them have started.
            raise
        if before_kernel and transfers[0].source.is_cuda:
            # NCCL's kernel and ours become ready together. Ours would win, and with a whole
            # multiprocessor for each program fill the GPU until its last wave. With a head start
            # NCCL has its place, and our programs flow around it.
            torch.cuda._sleep(_HEAD_START_CYCLES)
        return works

    def start(self, transfers: Sequence[Transfer]) -> list[Any]:
        if self.size == 1:
            for x in transfers:
                x.target.copy_(x.source)
            return []
        group, device = self.group, transfers[0].source.device
        sends = [op for tag, x in enumerate(transfers) for op in self._sends(x, tag)]
        # A fake group makes what arrives from what is sent, and refuses to make it from nothing.
        collectives = [x for x in transfers if x.kind != "send" and (self.peers or len(x.source))]
        # As one kernel. NCCL would start a second only once ours had left it room.
        if joined := len(collectives) > 1 and _joins_collectives(group._get_backend(device)):
            group._start_coalescing(device)
        works = [self._start(x) for x in collectives]
        works = [group._end_coalescing(device)] if joined else works
        return works + dist.batch_isend_irecv(sends) if sends else works

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        """On the current stream, as are the next three."""
        if self.size == 1:
            whole.copy_(part)
        elif part.numel():
            _collective("all_gather")(whole, part, group=self.group)

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> None:
        if self.size == 1:
            part.copy_(whole)
        elif part.numel():
            _collective("reduce_scatter")(part, whole, group=self.group)

    def all_reduce(self, x: Tensor) -> None:
        if self.size > 1 and x.numel():
            dist.all_reduce(x, group=self.group)

    def broadcast(self, x: Tensor) -> None:
        """From the first rank."""
        if self.size > 1:
            dist.broadcast(x, group=self.group, group_src=0)

    def _start(self, transfer: Transfer) -> Any:
        kind, source, target, *counts = transfer
        options = {"group": self.group, "async_op": True}
        if kind != "all_to_all":
            return _collective(kind)(target, source, **options)
        sent, received = ([x.get(peer, 0) for peer in range(self.size)] for x in counts)
        return dist.all_to_all_single(target, source, received, sent, **options)

    def _sends(self, transfer: Transfer, tag: int) -> list[dist.P2POp]:
        """gloo matches by tag, and NCCL by order. Both are the same on the two sides."""
        kind, source, target, sent, received = transfer
        if kind != "send":
            return []
        outgoing, incoming = (
            dict(zip(counts, _untracked(x).split_with_sizes([*counts.values()]), strict=True))
            for x, counts in ((source, sent), (target, received))
        )
        if self.rank in outgoing:
            incoming.pop(self.rank).copy_(outgoing.pop(self.rank))
        return [
            dist.P2POp(op, part, group=self.group, tag=tag, group_peer=peer)
            for op, parts in ((dist.isend, outgoing), (dist.irecv, incoming))
            for peer, part in parts.items()
        ]


ALONE = Transport()  # This rank by itself, whatever groups exist.


def _joins_collectives(backend: Any) -> bool:
    """Not `supports_coalescing`. The "nccl2" back end claims that too, but by its sources joins
    only sends, and in torch 2.14 returns a work that may not wait for the collectives."""
    return type(backend).__name__ == "ProcessGroupNCCL"


def _untracked(x: Tensor) -> Tensor:
    """A send makes PyTorch's allocator hold its buffers back until the GPU has caught up, so a host
    that runs ahead would reserve them once for each call. It ignores DLPack's tensors."""
    return from_dlpack(to_dlpack(x)) if x.is_cuda and x.numel() else x


def _collective(kind: str) -> Any:
    """PyTorch 2.13 deprecates the old names."""
    old = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    return getattr(dist, f"{kind}_single", None) or getattr(dist, old[kind])


def group_name(group: Any) -> str:
    """The name by which a group enters the registered op; "" is for none at all."""
    if group is None:
        return dist.group.WORLD.group_name if dist.is_available() and dist.is_initialized() else ""  # type: ignore[union-attr]
    if isinstance(group, Transport):
        return group.name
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


def transport_named(name: str) -> Transport:
    if name.startswith("<"):
        return _by_name[name]
    if not name:
        return ALONE
    try:  # PyTorch's functional collectives resolve their groups the same way.
        group = dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    except RuntimeError as error:
        raise RuntimeError(_DESTROYED) from error
    if (found := _by_group.get(group)) is None:
        found = _by_group.setdefault(group, Transport(group))  # Another thread may be first.
    return found


def transport_of(group: Any) -> Transport:
    return transport_named(group_name(group))
