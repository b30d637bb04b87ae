"""How tiles and heads are dealt to programs, and in which order those run.

Programs that run at once should read the same tokens: a trip to DRAM takes power, and so time.
But the longest should start first, or a launch ends with most multiprocessors idle.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...planning.spans import Spans
from ..launch import card
from ..tables import Tables

_START = 2.4  # A forward program's start and end take as long as this many steps.
# In steps. NCCL holds some multiprocessors for a while, and only short programs flow around it.
_LONGEST = 128


class Deal(NamedTuple):
    table: Tensor
    edges: Tensor
    tiles: int
    side_by_side: int  # The copies that go through the table together.


def deal(
    tables: Tables, spans: Spans, rows: int, skip_idle: bool, copies: int, sharing: int = 1
) -> Deal:
    """Each tile has `copies` programs, and runs of `sharing` of them read the same columns."""
    slots = card(tables.device).multiprocessors
    lengths = tables.tiling(spans, rows).lengths(skip_idle=True)
    # Few side by side share the most, until the tiles in flight outnumber those of one document.
    # And the last of them must be work enough to hide their longest.
    wanted = max(1, sharing, round(slots * max(rows / lengths[0], lengths[0] / lengths.sum())))
    side_by_side = -(-copies // max(copies // wanted, 1))
    return Deal(*tables.work(spans, rows, skip_idle, slots / side_by_side), side_by_side)


def choose_bundle(
    tables: Tables, spans: Spans, rows: int, skip_idle: bool, keys: int, turns: int
) -> int:
    """The turns of one forward program, whose steps are `keys` columns."""
    slots = card(tables.device).multiprocessors
    steps = np.maximum(-(-tables.tiling(spans, rows).lengths(skip_idle) // keys), 1)
    tiles, mean, spread = len(steps), float(steps.mean()), float(steps.std())
    most, least = int(steps[0]), int(steps[-1])

    def duration(bundle: int) -> float:
        """Even tiles run in whole waves. Uneven ones fill each other's gaps, but for the last."""
        waves = tiles * -(-turns // bundle) / slots
        uneven = waves * (bundle * mean + _START) + bundle * spread
        return max(uneven, math.ceil(waves) * (bundle * least + _START), bundle * most + _START)

    return min([1, *(n for n in (2, 4, 8, 16) if n * most <= _LONGEST)], key=duration)
