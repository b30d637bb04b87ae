"""Asynchronous products, in parts of columns: where a tile has pieces, or some is in registers.

Each part is a group of its own, as `warpgroup_mma_wait` counts them.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .tiles import ROWS, as_operand, left_operand, zeros


@gluon.constexpr_function
def _part_width(width, held):
    return math.gcd(width & -width, held)


@gluon.jit
def part(tile, N: gl.constexpr, WIDTH: gl.constexpr):
    EACH: gl.constexpr = tile[0].shape[1] // WIDTH
    return tile[N // EACH].slice(N % EACH * WIDTH, WIDTH, 1)


@gluon.jit
def rows_of(tile, N: gl.constexpr, HEIGHT: gl.constexpr):
    return [x.slice(N * HEIGHT, HEIGHT) for x in tile]


@gluon.jit
def hold(tile, HELD: gl.constexpr, OTHERS: gl.constexpr):
    """A tile's first HELD columns, in registers, for products with OTHERS rows."""
    WIDTH: gl.constexpr = _part_width(tile[0].shape[1], HELD)
    held = ()
    for n in gl.static_range(HELD // WIDTH):
        held += (part(tile, n, WIDTH).load(left_operand(OTHERS)),)
    return held


@gluon.jit
def start_scores(held, tile, others):
    """`tile` times `others` transposed."""
    WIDTH: gl.constexpr = held[0].shape[1] if len(held) else tile[0].shape[1]
    OTHERS: gl.constexpr = others[0].shape[0]
    s = zeros(ROWS, OTHERS)
    for n in gl.static_range(len(tile) * tile[0].shape[1] // WIDTH):
        left = as_operand(held[n], tile[0].dtype, OTHERS) if n < len(held) else part(tile, n, WIDTH)
        right = part(others, n, WIDTH).permute((1, 0))
        s = warpgroup_mma(left, right, s, use_acc=n > 0, is_async=True)
    return s


@gluon.jit
def empty_sums(WIDTH: gl.constexpr):
    return (zeros(ROWS, _part_width(WIDTH, 0)),) * (WIDTH // _part_width(WIDTH, 0))


@gluon.jit
def start_sums(sums, x, tile):
    """`sums` plus `x` times `tile`, and then that operand, which must live until the wait."""
    x, started = as_operand(x, tile[0].dtype, tile[0].shape[1]), ()
    for n in gl.static_range(len(tile)):
        started += (warpgroup_mma(x, tile[n], sums[n], is_async=True),)
    return started + (x,)  # noqa: RUF005


@gluon.jit
def add_product(sums, x, tile):
    return warpgroup_mma_wait(0, deps=start_sums(sums, x, tile))[:-1]
