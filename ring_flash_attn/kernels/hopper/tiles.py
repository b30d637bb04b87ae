"""Register layouts, and small operations on accumulators."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..device import INF

ROWS = gl.constexpr(64)  # The rows of one warpgroup's matrix product.
LOG2E = gl.constexpr(math.log2(math.e))

# Registers per thread: three warpgroups share 3 x 168, and the loader's gives most of its away.
LAUNCH_OPTIONS = {"num_warps": 4, "maxnreg": 168}
COMPUTE_REGISTERS = gl.constexpr(240)
LOADER_REGISTERS = gl.constexpr(24)

SHARED_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
LOADER_VECTOR = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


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
def _in_lines(columns):
    """For stores of whole cache lines, 16 bytes a thread. Each warp keeps its rows."""
    across = [[0, 1 << n] for n in range(columns.bit_length() - 1)]
    down = [[1 << n, 0] for n in range(6)]
    lanes = [*across[3:6], *down][:5]
    registers = [x for x in across + down[:4] if x not in lanes]
    return gl.DistributedLinearLayout(registers, lanes, down[4:], [], [ROWS.value, columns])


@gluon.jit
def zeros(HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    return gl.zeros([HEIGHT, WIDTH], gl.float32, accumulator(WIDTH))


@gluon.jit
def laid_out(x, like):
    return gl.convert_layout(x, like.type.layout, assert_trivial=True)


@gluon.jit
def along_rows(vector, x):
    """A value per row, ready to broadcast against `x`. All layouts here place rows alike."""
    return gl.convert_layout(vector, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def split(x, PARTS: gl.constexpr):
    """An accumulator's columns, in one or two parts. No register moves."""
    parts = (x,)
    if PARTS == 2:
        halves = x.reshape(ROWS, 2, x.shape[1] // 2).permute(0, 2, 1).split()
        parts = [gl.convert_layout(y, accumulator(y.shape[1]), assert_trivial=True) for y in halves]
    return parts


@gluon.jit
def as_operand(x, DTYPE: gl.constexpr, RESULT_COLUMNS: gl.constexpr):
    return gl.convert_layout(x.to(DTYPE), left_operand(RESULT_COLUMNS), assert_trivial=True)


@gluon.jit
def round_now(x, like):
    """`x.to(like.dtype)`, which the compiler may put off until it is short of registers."""
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32" if like.dtype == gl.bfloat16 else "cvt.rn.f16x2.f32"
    return gl.inline_asm_elementwise(CONVERT + " $0, $2, $1;", "=r,f,f", [x], like.dtype, False, 2)


@gluon.jit
def load_spans(edges, rows):
    at = edges + 2 * rows.to(gl.int64)
    return gl.load(at), gl.load(at + 1)


@gluon.jit
def masked(s, first, stop):
    """Minus infinity outside each row's columns [first, stop).

    A thread holds two of every eight columns of a row, at most 32. A word with a bit for each
    takes half the instructions that comparing the columns with both ends would.
    """
    columns = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    first, stop = [_held_below(along_rows(x, s), columns) for x in (first, stop)]
    seen = gl.inline_asm_elementwise(
        "bmsk.clamp.b32 $0, $1, $2;", "=r,r,r", [first, stop - first], gl.int32, True, 1
    )
    bit = 1 << ((columns >> 3 << 1) | (columns & 1))  # Known at compile time for each register.
    return gl.where((seen & bit) != 0, s, -INF)


@gluon.jit
def _held_below(limit, columns):
    """How many of this thread's columns lie below `limit`."""
    limit = gl.minimum(gl.maximum(limit - (columns & 6), 0), columns.shape[1])
    return (limit >> 3 << 1) + gl.minimum(limit & 7, 2)


@gluon.jit
def opaque_zero(count):
    """0 for a `count` from 0, which the compiler cannot know. What depends on it stays inside the
    loop over `count`, where lifting it out would take registers that there are not."""
    return count >> 30


@gluon.jit
def resident(slots, step, slot=0):
    """A tile that stays, with its wgmma descriptors made anew in each step."""
    return [x.index(slot + opaque_zero(step)) for x in slots]


@gluon.jit
def uniform(values):
    """A worker gets its arguments through shared memory. After a shuffle ptxas knows that all
    threads hold the same, and keeps them in uniform registers."""
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return [gl.inline_asm_elementwise(SHUFFLE, "=r,r", [x], gl.int32, False, 1) for x in values]


@gluon.jit
def tanh(x):
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def log2(x):
    return gl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def row_addresses(x, first, pitch, live, HEAD_DIM: gl.constexpr):
    """Addresses and mask for the first HEAD_DIM columns of `x`, whose rows lie `pitch` apart."""
    PER_ROW: gl.constexpr = gl.SliceLayout(1, x.type.layout)
    starts = first + gl.arange(0, ROWS, PER_ROW) * pitch
    columns = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    live = gl.convert_layout(live, PER_ROW)
    return starts[:, None] + columns, live[:, None] & (columns < HEAD_DIM)


@gluon.jit
def store_rows(x, first, pitch, live, HEAD_DIM: gl.constexpr, CONFIG: gl.constexpr):
    DTYPE: gl.constexpr = first.dtype.element_ty
    if DTYPE.primitive_bitwidth == 16 and not CONFIG.full:
        x = gl.convert_layout(x.to(DTYPE), _in_lines(x.shape[1]))
    addresses, mask = row_addresses(x, first, pitch, live, HEAD_DIM)
    gl.store(addresses, x, mask)
