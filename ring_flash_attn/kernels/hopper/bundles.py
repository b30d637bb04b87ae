"""How the forward deals the heads of all batch rows to programs."""

import math

import numpy as np

from ...planning.boundaries import Array

_START = 2.4  # A program's start and end take as long as this many steps.
# In steps. NCCL holds some multiprocessors for a while, and only short programs flow around it.
_LONGEST = 128


def bundles(table: Array, keys: int, batch_heads: int, group: int, slots: int) -> tuple[int, int]:
    """The heads of one program, and how many such bundles go through the table side by side.

    A step is `keys` columns, and `slots` programs run at once.
    """
    steps = np.maximum(-((table[:, 1] - table[:, 2]) // keys), 1)
    tiles, mean, spread = len(table), float(steps.mean()), float(steps.std())
    most, least = int(steps[0]), int(steps[-1])

    def duration(bundle: int) -> float:
        """Even tiles run in whole waves. Uneven ones fill each other's gaps, but for the last."""
        waves = tiles * -(-batch_heads // bundle) / slots
        uneven = waves * (bundle * mean + _START) + bundle * spread
        return max(uneven, math.ceil(waves) * (bundle * least + _START), bundle * most + _START)

    bundle = min([1, *(n for n in (2, 4, 8, 16) if n * most <= _LONGEST)], key=duration)
    # Few share the L2 best, but the last of them must be work enough to hide their longest.
    return bundle, max(1, group // bundle, round(slots * most / (tiles * mean)))
