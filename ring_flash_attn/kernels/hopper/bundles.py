"""How the forward deals the heads of all batch rows to programs."""

import numpy as np
import torch

from ...planning.spans import Spans
from ..launch import card
from ..upload import tiling

_START = 2.4  # A program's start and end take as long as this many steps.
# In steps. NCCL holds some multiprocessors for a while, and only short programs flow around it.
_LONGEST = 128


def bundles(
    spans: Spans,
    shape: tuple[int, int],
    tiles: int,
    batch_heads: int,
    group: int,
    device: torch.device,
) -> tuple[int, int]:
    """The heads of one program, and how many such bundles go through the table side by side."""
    slots = card(device).multiprocessors
    key = "bundles", shape, tiles, batch_heads, group, slots
    if (found := spans.derived.get(key)) is None:
        table = tiling(spans, shape[0]).table[:tiles]
        steps = np.maximum(-((table[:, 1] - table[:, 2]) // shape[1]), 1)
        mean, most = float(steps.mean()), int(steps[0])

        def duration(bundle: int) -> float:
            waves = -(-tiles * -(-batch_heads // bundle) // slots)
            return waves * (bundle * mean + _START) + bundle * (most - mean) / 2

        bundle = min([1, *(n for n in (2, 4, 8, 16) if n * most <= _LONGEST)], key=duration)
        # Few share the L2 best, but the last of them must be work enough to hide their longest.
        side_by_side = max(1, group // bundle, round(slots * most / (tiles * mean)))
        found = spans.derived[key] = bundle, side_by_side
    return found
