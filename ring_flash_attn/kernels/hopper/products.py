"""Asynchronous products, in pieces of columns: where a head is 192 wide, or part is in registers.

Each piece is a group of its own, as `warpgroup_mma_wait` counts them.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .tiles import ROWS, as_operand, left_operand, zeros


@gluon.constexpr_function
def _piece(columns, held):
    return math.gcd(256, columns, held)


@gluon.constexpr_function
def pieces(columns, held):
    return columns // math.gcd(256, columns, held)


@gluon.jit
def part(tile, N: gl.constexpr, WIDTH: gl.constexpr):
    return tile.slice(N * WIDTH, WIDTH, 1)


@gluon.jit
def hold(tile, COLUMNS: gl.constexpr, HELD: gl.constexpr, OTHERS: gl.constexpr):
    """The first HELD of a tile's COLUMNS, in registers, for products with OTHERS rows."""
    WIDTH: gl.constexpr = _piece(COLUMNS, HELD)
    held = ()
    for n in gl.static_range(HELD // WIDTH):
        held += (part(tile, n, WIDTH).load(left_operand(OTHERS)),)
    return held


@gluon.jit
def start_scores(held, tile, others, COLUMNS: gl.constexpr, HELD: gl.constexpr):
    """`tile` times `others` transposed, over their first COLUMNS."""
    WIDTH: gl.constexpr = _piece(COLUMNS, HELD)
    s = zeros(ROWS, others.shape[0])
    for n in gl.static_range(COLUMNS // WIDTH):
        left = held[n] if n < len(held) else part(tile, n, WIDTH)
        right = part(others, n, WIDTH).permute((1, 0))
        s = warpgroup_mma(left, right, s, use_acc=n > 0, is_async=True)
    return s


@gluon.jit
def empty_sums(COLUMNS: gl.constexpr):
    return (zeros(ROWS, _piece(COLUMNS, 0)),) * pieces(COLUMNS, 0)


@gluon.jit
def start_sums(sums, x, tile):
    """`sums` plus `x` times `tile`, and then that operand, which must live until the wait."""
    WIDTH: gl.constexpr = sums[0].shape[1]
    x, started = as_operand(x, tile.dtype, WIDTH), ()
    for n in gl.static_range(len(sums)):
        started += (warpgroup_mma(x, part(tile, n, WIDTH), sums[n], is_async=True),)
    return started + (x,)  # noqa: RUF005


@gluon.jit
def add_product(sums, x, tile):
    return wait_for(start_sums(sums, x, tile), 0)[:-1]


@gluon.jit
def wait_for(started, LATER: gl.constexpr):
    """From a tuple to a tuple. The LATER groups may go on."""
    found = warpgroup_mma_wait(LATER, deps=started)
    return (found,) if len(started) == 1 else found
