"""The replay's transport, which the public functions take in place of a group."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ring_flash_attn.comm.transport import Transfer, Transport

from .links import Links


class Replay(Transport):
    """One rank of `size`, with nobody else there. So it skips the agreement."""

    def __init__(self, rank: int, size: int, links: Links, hosts: Sequence[int] = ()) -> None:
        super().__init__()
        self.rank, self.size, self.members, self.links = rank, size, list(range(size)), links
        self.hosts = tuple(hosts) or (0,) * size

    def start(self, transfers: Sequence[Transfer]) -> list[Any]:
        """They take as long as the busier of the rank's two directions."""
        sent = received = 0
        for x in transfers:
            size = x.source.itemsize
            sent += (sum(x.sent.values()) - x.sent.get(self.rank, 0)) * size
            received += (sum(x.received.values()) - x.received.get(self.rank, 0)) * size
        return [self.links.receive([x.target for x in transfers], max(sent, received))]

    def all_reduce(self, x: Tensor) -> None:
        if x.dim():  # MoBA's sums of keys. A loss stays this rank's.
            x.normal_()

    def broadcast(self, x: Tensor) -> None:
        """This rank's value serves."""
