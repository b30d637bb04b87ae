"""The sizes past which a call is refused."""

import numbers
from collections.abc import Sequence

import numpy as np

MAX_HEAD_DIM = 512
MAX_NARROW_HEAD_DIM = 256  # Most kernels stop here.
MAX_TOKENS = 2**31 - 1
MAX_DOCUMENTS = 2**20
MAX_RANKS = 4096
MAX_MASK_LAYERS = 256  # Each is a launch.
MAX_MASK_PIECES = 2**22
MAX_DECODE_QUERIES = 16
MAX_CACHE_ROWS = 2**30  # Leaves the decode kernel's 32-bit row numbers room to overshoot.

WINDOW_REMEDY = "pass (left, right): token counts, or -1 for no bound"


def is_integer(value: object) -> bool:
    """True for Python and NumPy integers. A bool is nearly always a misplaced argument."""
    return type(value) is int or (isinstance(value, numbers.Integral) and type(value) is not bool)


def is_window(value: object) -> bool:
    if not (isinstance(value, (tuple, list)) and len(value) == 2):
        return False
    left, right = value
    whole = type(left) is type(right) is int or (is_integer(left) and is_integer(right))
    return whole and left >= -1 and right >= -1


def check_world_size(world_size: int) -> int:
    if not is_integer(world_size) or world_size < 1:
        raise ValueError(f"world_size is {world_size!r}; pass the number of ranks, 1 or more")
    if world_size > MAX_RANKS:
        raise ValueError(
            f"world_size is {world_size}, past the limit of {MAX_RANKS} ranks; use a smaller group"
        )
    return int(world_size)


def check_rank(rank: int, world_size: int) -> int:
    if not is_integer(rank) or not 0 <= rank < world_size:
        raise ValueError(
            f"rank is {rank!r}; pass the rank inside the group, from 0 to {world_size - 1}"
        )
    return int(rank)


def check_mask(causal: bool, window: Sequence[int]) -> None:
    if not isinstance(causal, int | np.bool_):
        raise ValueError(f"causal is {causal!r}; pass True or False")
    if not is_window(window):
        raise ValueError(f"window is {window!r}; {WINDOW_REMEDY}")
