"""What the simulator knows of a cluster, and how users state it."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RATES_VARIABLE = "RING_FLASH_ATTN_RATES"
_CHANNEL = 25.0  # GB/s that one of NCCL's channels is assumed to carry.


class Rates(NamedTuple):
    """What one GPU sustains. The defaults are round figures for H100s on NVLink and 400 Gb/s."""

    tflops: float = 650.0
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


class Cluster:
    """`hosts` has the number of each rank's machine."""

    def __init__(self, hosts: Sequence[int], rates: Rates | None = None) -> None:
        self.hosts, self.rates = np.array(hosts), rates or Rates()

    def team(self, kv_heads: int) -> int:
        """The most consecutive ranks that can share out the K/V heads without leaving a machine."""
        machine_starts = np.flatnonzero(self.hosts[1:] != self.hosts[:-1]) + 1
        return math.gcd(kv_heads, len(self.hosts), *machine_starts.tolist())
