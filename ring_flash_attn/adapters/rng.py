"""Random numbers for the part of a model in which each rank has its own tokens.

The ranks are seeded alike, so that what they all compute is the same. On that generator, even
shards would all get the same dropout mask, and uneven shards would leave it out of step.
"""

import hashlib

import torch
from torch import Tensor

from ..planning.eager import eager


class RankRNG:
    """Between `fork` and `rejoin`, the device's default generator is this rank's own.

    Checkpointing saves and restores that generator, so a layer draws the same numbers again.
    """

    def __init__(self) -> None:
        self._saved: tuple[torch.Generator, Tensor, Tensor] | None = None

    @eager
    def fork(self, device: torch.device, rank: int) -> None:
        self.rejoin()
        on_gpu = device.type == "cuda"
        generator = (
            torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        )
        shared = generator.get_state()
        # A hash, since reading a number drawn on the GPU would wait for it.
        seed = int.from_bytes(hashlib.blake2b(shared.numpy().data, digest_size=7).digest(), "big")
        generator.manual_seed(seed + rank)
        self._saved = generator, shared, generator.get_state()

    @eager
    def rejoin(self) -> None:
        if self._saved is None:
            return
        (generator, shared, forked), self._saved = self._saved, None
        used = not torch.equal(generator.get_state(), forked)
        generator.set_state(shared)
        if used:  # One draw on every rank, so that the next fork gets another seed.
            torch.rand(1, generator=generator, device=generator.device)
