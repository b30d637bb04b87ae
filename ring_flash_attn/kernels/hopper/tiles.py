"""Register layouts, TMA descriptors, and small operations on accumulators."""

import math

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..device import INF
from ..launch import readable_with_strides

ROWS = gl.constexpr(64)  # The rows of one warpgroup's matrix product.
LOG2E = gl.constexpr(math.log2(math.e))

# Registers per thread: three warpgroups share 3 x 168, and the loader's gives most of its away.
LAUNCH_OPTIONS = {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": True}
COMPUTE_REGISTERS = gl.constexpr(240)
LOADER_REGISTERS = gl.constexpr(24)

SHARED_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_DESCRIBED = {size: gl.NVMMASharedLayout(128, 8 * size, rank=4) for size in (2, 4)}


def padded(size: int) -> int:
    """The width of the tiles for a head size. TMA fills the rest with zeros: there is no copy."""
    return max(64, 1 << (size - 1).bit_length())


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`describe` meets Triton's conditions already, and checking them is half of a launch."""


def describe(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """For tiles of one head, addressed as (batch row, head, token, column)."""
    x, (by_batch, by_token, by_head) = readable_with_strides(x)
    batch, tokens, heads, size = x.shape
    shape, strides = [batch, heads, tokens, size], [by_batch, by_head, by_token, 1]
    return _Descriptor(x, shape, strides, [1, 1, rows, columns], _DESCRIBED[x.element_size()])


@gluon.constexpr_function
def accumulator(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def left_operand(result_columns):
    return gl.DotOperandLayout(0, accumulator(result_columns), 2)


@gluon.constexpr_function
def swizzled(columns, bits):
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits)


@gluon.constexpr_function
def _eight_in_a_row(columns):
    """Each thread keeps its rows of an accumulator, but holds 8 neighbouring columns."""
    further = [[0, 32 << n] for n in range(columns.bit_length() - 6)]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [8, 0], *further],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[ROWS.value, columns],
    )


@gluon.jit
def zeros(HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    return gl.zeros([HEIGHT, WIDTH], gl.float32, accumulator(WIDTH))


@gluon.jit
def along_rows(vector, x):
    """A value per row, ready to broadcast against `x`. All layouts here place rows alike."""
    return gl.convert_layout(vector, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def as_operand(x, DTYPE: gl.constexpr, RESULT_COLUMNS: gl.constexpr):
    return gl.convert_layout(x.to(DTYPE), left_operand(RESULT_COLUMNS), assert_trivial=True)


@gluon.jit
def load_spans(edges, rows):
    at = edges + 2 * rows.to(gl.int64)
    return gl.load(at), gl.load(at + 1)


@gluon.jit
def masked(s, first, stop):
    """Minus infinity outside each row's columns [first, stop). `first` may be None."""
    # A column is a compile-time part plus a part per thread. Comparing against the former needs no
    # register for each column.
    columns = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    fixed, own = columns & ~6, columns & 6
    seen = fixed < stop[:, None] - own
    if first is not None:
        seen &= fixed >= first[:, None] - own
    return gl.where(seen, s, -INF)


@gluon.jit
def tanh(x):
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def row_addresses(x, starts, live, SIZE: gl.constexpr):
    """Addresses and mask for the first SIZE columns of `x`, given where each row starts."""
    columns = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    return along_rows(starts, x) + columns, along_rows(live, x) & (columns < SIZE)


@gluon.jit
def store_rows(x, starts, live, SIZE: gl.constexpr):
    DTYPE: gl.constexpr = starts.dtype.element_ty
    if DTYPE.primitive_bitwidth == 16:  # For 16-byte stores.
        x = gl.convert_layout(x.to(DTYPE), _eight_in_a_row(x.shape[1]))
    addresses, mask = row_addresses(x, starts, live, SIZE)
    gl.store(addresses, x, mask)
