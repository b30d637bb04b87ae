"""What the simulator knows of a cluster, and how users state it."""

import math
import os
from typing import NamedTuple

RATES_VARIABLE = "RING_FLASH_ATTN_RATES"
_CHANNEL = 25.0  # GB/s that one of NCCL's channels is assumed to carry.


class Rates(NamedTuple):
    """What one GPU sustains. The defaults are round figures for H100s on NVLink and 400 Gb/s."""

    tflops: float = 620.0
    link: float = 300.0  # GB/s each way, inside a machine.
    network: float = 50.0  # GB/s each way, between machines.
    peer: float = 0.0  # GB/s to any one peer, once a group spans machines. 0 is NCCL's default.

    @classmethod
    def stated(cls) -> "Rates":
        """From the environment, as in `link=200,network=25`."""
        text = os.environ.get(RATES_VARIABLE, "")
        try:
            items = (item.split("=") for item in text.replace(",", " ").split())
            given = {name: float(value) for name, value in items}
            if all(0 < value < math.inf for value in given.values()):
                return cls(**given)
        except (TypeError, ValueError):
            pass
        raise ValueError(
            f"{RATES_VARIABLE} is {text!r}; set some of {', '.join(cls._fields)} to positive "
            "numbers without units, as in link=200,network=25"
        )

    def to_one_peer(self, world_size: int) -> float:
        """Sends get few channels once a group spans machines, even to a peer on NVLink.

        NCCL 2.28 gives each peer two up to 32 ranks, and then one.
        """
        return self.peer or _CHANNEL * (2 if world_size <= 32 else 1)


class Cluster(NamedTuple):
    hosts: tuple[int, ...]  # For each rank, the number of its machine.
    rates: Rates = Rates()

    def team(self, kv_heads: int) -> int:
        """The most consecutive ranks that can share out the K/V heads without leaving a machine."""
        hosts = self.hosts
        machine_starts = [rank for rank in range(1, len(hosts)) if hosts[rank] != hosts[rank - 1]]
        return math.gcd(kv_heads, len(hosts), *machine_starts)
