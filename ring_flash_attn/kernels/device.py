"""Device functions that the Triton and Gluon kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import dropout

INF = tl.constexpr(float("inf"))
# The maximum of a row that has seen no key: finite, so that -inf minus it is not NaN.
NO_MAX = tl.constexpr(-1e38)
QUERY_SALT, KEY_SALT = tl.constexpr(dropout.QUERY_SALT), tl.constexpr(dropout.KEY_SALT)
_SPARE_BITS, _ALL = tl.constexpr(32 - dropout.RESOLUTION), tl.constexpr(dropout.threshold(1))


class Tile(NamedTuple):
    """A line of `Tiling.table`."""

    row: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    clear_start: tl.tensor
    clear_stop: tl.tensor


@triton.jit
def find_work(table, tiles, batch_heads, width):
    """This program's tile, and its head counted through all batch rows.

    `width` heads run side by side through the whole table, so that the programs in flight find
    each other's data in L2. The grid has one dimension, as the others end at 65,535.
    """
    first = tl.program_id(0) // (width * tiles) * width
    at, here = tl.program_id(0) - first * tiles, tl.minimum(width, batch_heads - first)
    line = table + at // here * 5
    tile = Tile(
        tl.load(line), tl.load(line + 1), tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)
    )
    return tile, first + at % here


@triton.jit
def softmax_step(scores, row_max):
    """The online softmax: the new maximum, the factor of the sums so far, and the weights."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    return new_max, tl.exp(row_max - new_max), tl.exp(scores - new_max[:, None])


@triton.jit
def merge(row_max, row_sum, old_lse):
    """Merge `row_sum` = sum(exp(score - row_max)) with an earlier result.

    Returns the factors of the new, unnormalised output and of the old output, and the lse.
    An fp64 `old_lse` keeps its precision, at the cost of two additions.
    """
    both = tl.maximum(row_max, old_lse.to(tl.float32))
    new, old = tl.exp(row_max - both), tl.exp((old_lse - both).to(tl.float32))
    row_sum = row_sum * new + old
    norm = 1.0 / tl.where(row_sum == 0.0, 1.0, row_sum)
    return new * norm, old * norm, both.to(old_lse.dtype) + tl.log(row_sum)


@triton.jit
def hashed(seed, SALT: tl.constexpr, batch, head, token):
    """A query's or a key's word for `kept`, which has had the first shift of their joint hash."""
    state = _mix(seed.to(tl.uint32) + SALT)
    state = _mix(state + (seed >> 32).to(tl.uint32))
    state = _mix(state + batch.to(tl.uint32))
    state = _mix(state + tl.cast(head, tl.uint32))
    state = _mix(state + token.to(tl.uint32))
    return state ^ state >> 16


@triton.jit
def kept(query_word, key_word, threshold):
    """The mask of `dropout.kept`, in the fewest operations for each pair.

    The hash's last shift changes its low half, which counts only where the high half equals the
    limit's. So the limit is shifted in its place.
    """
    limit = tl.cast(threshold, tl.uint32) << _SPARE_BITS
    bits = _multiply(query_word ^ key_word) ^ limit >> 16
    return (bits >= limit) & (threshold < _ALL)


@triton.jit
def _mix(x):
    x = _multiply(x ^ x >> 16)
    return x ^ x >> 16


@triton.jit
def _multiply(x):
    x *= 0x85EBCA6B
    return (x ^ x >> 13) * 0xC2B2AE35
