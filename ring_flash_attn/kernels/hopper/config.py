"""The tile sizes of all kernels. Registers and shared memory leave little choice."""

from dataclasses import dataclass
from typing import Any

from ..interface import Scoring
from .versions import registers_are_scarce

MOST_V = 256  # Of the columns of one launch of the forward.


@dataclass(frozen=True)
class Config:
    """A program owns `rows` queries or keys, and visits `columns` of the others in one step.

    Shared memory is the busiest unit, since a product of 64 columns reads as many bytes as it
    delivers. So the leading part of each vector that a program owns stays in what registers are
    left: `held` numbers of q or k, and `v_held` of v.
    """

    head_dim: int
    v_head_dim: int
    width: int  # Of the tiles of q and k. TMA fills them up with zeros: there is no copy.
    v_width: int
    rows: int
    columns: int
    held: int = 0
    v_held: int = 0
    substeps: int = 1  # The parts in which the backward finds a step's dP, to save registers.
    full: bool = False  # Whether the tiles leave no shared memory for rearranging results.
    takes_turns: bool = False  # Whether the warpgroups start their scores in turn.
    folds: bool = False  # Whether the backward's products subtract lse and delta.
    halves_last: bool = False  # Whether the forward's last step may take half of the columns.
    frozen_loop: bool = False  # Whether its frozen steps have a loop of their own: 2% faster.

    stages = 2  # The steps whose tiles lie in shared memory at once.

    @property
    def shares_keys(self) -> bool:
        """Whether dK and dV outgrow the registers of one warpgroup."""
        return self.rows == 64


def configure(kernel: str, head_dim: int, v_head_dim: int, scoring: Scoring) -> Config:
    """For "forward", "backward" or "dq"."""
    dims = head_dim, v_head_dim
    width, v_width = (max(32, 1 << (n - 1).bit_length()) for n in dims)
    if kernel == "backward":
        width = max(width, 64)  # The rows of a product, for dQ transposed.
    width = 192 if 128 < head_dim <= 192 else width
    widest = max(width, v_width)
    plain = not (scoring.softcap or scoring.slopes or scoring.dropout_p)  # These need registers.
    holds = plain and not registers_are_scarce()  # Or the backward's products run one by one.
    # Elsewhere turns gain nothing, or cost up to 5%.
    turns = {"forward": widest > 32, "backward": widest == 128 and not scoring.slopes, "dq": False}

    def config(rows: int, columns: int, **more: Any) -> Config:
        return Config(*dims, width, v_width, rows, columns, takes_turns=turns[kernel], **more)

    if kernel == "forward" and width > 256:
        return config(128, 32, held=192 * plain, full=True)
    if kernel == "forward":
        held = width if v_width <= 128 and not scoring.dropout_p else 0
        if v_width > 128 or width > 192:
            return config(128, 64, held=held)
        # Narrow heads are bound by their softmax, and lose more to the longer code than they gain.
        longer = plain and widest > 64
        return config(128, 128, held=min(held, 128), halves_last=longer, frozen_loop=longer)
    if kernel == "dq" and widest <= 128:  # With q held, ptxas 12.8 overwrites its registers.
        return config(128, 128 if plain else 64)
    if kernel == "dq":
        return config(128, 64, held=width if holds and widest == 192 else 0, full=widest == 256)
    if widest == 64 and plain:  # Longer steps gain more than folding, and leave no room for it.
        return config(128, 128)
    if widest <= 128:
        return config(128, 64, held=64 if holds and width == 128 else 0, folds=plain)
    if widest == 192 and holds and not scoring.deterministic:
        return config(128, 64, substeps=2, full=True)
    return config(64, 64, held=min(width, 128) * plain, v_held=min(v_width, 192) * plain)
