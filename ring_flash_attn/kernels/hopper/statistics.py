"""The backward takes each query's lse from its scores, and its delta from dP.

Queries are columns there, so every thread needs many of them, and loading those waits behind the
products' own reads of shared memory. With `Config.folds` the tensor cores subtract instead: the
loader writes minus each number as three bf16 terms, which is exact, and one more slice of the
product adds them up, with ones as its left operand.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from .pipes import slot_of
from .products import hold
from .scores import per_column, shift_of
from .tiles import ROWS, SHARED_VECTOR, as_operand, swizzled

_DEPTH = gl.constexpr(16)  # The least that a product can have.
_HUGE = gl.constexpr(1e38)  # For the infinity of `shift_of`, which would leave a remainder of NaN.
_FILLING = gl.constexpr(gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0]))
_TERMS = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [1, 1], [1, 0]))
LOADED = gl.constexpr(gl.SliceLayout(0, _TERMS.value))  # The layout that `store_statistics` takes.


class Statistics(NamedTuple):
    """Slots that go by the barriers of q, and a tile of ones if the tensor cores subtract."""

    shift: Any
    delta: Any
    ones: Any


@gluon.jit
def make_statistics(CONFIG: gl.constexpr):
    ones = (_filled(1, ROWS, _DEPTH, 1.0).index(0),) if CONFIG.folds else ()
    return Statistics(_make_slots(CONFIG), _make_slots(CONFIG), ones)


@gluon.jit
def _make_slots(CONFIG: gl.constexpr):
    if CONFIG.folds:
        slots = _filled(CONFIG.stages, _DEPTH, CONFIG.columns, 0.0)
    else:
        slots = gl.allocate_shared_memory(
            gl.float32, [CONFIG.stages, CONFIG.columns], SHARED_VECTOR
        )
    return slots


@gluon.jit
def _filled(COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, VALUE: gl.constexpr):
    slots = gl.allocate_shared_memory(gl.bfloat16, [COUNT, HEIGHT, WIDTH], swizzled(WIDTH, 16))
    for n in gl.static_range(COUNT):
        slots.index(n).store(gl.full([HEIGHT, WIDTH], VALUE, gl.bfloat16, _FILLING))
    return slots


@gluon.jit
def store_statistics(statistics, step, lse, delta, formula):
    shift_slot, delta_slot = slot_of(statistics.shift, step), slot_of(statistics.delta, step)
    if len(statistics.ones):
        shift = lse * (-1 / formula.f.scale)
        _store_terms(shift_slot, gl.where(gl.abs(shift) > _HUGE, -_HUGE, shift))
        _store_terms(delta_slot, -delta)
        fence_async_shared()
    else:
        shift_slot.store(shift_of(lse))
        delta_slot.store(delta)


@gluon.jit
def _store_terms(slot, x):
    """A swizzle spans eight rows, so no fewer can be written."""
    rows, x = gl.arange(0, 8, gl.SliceLayout(1, _TERMS))[:, None], x[None, :]
    terms = gl.zeros([8, x.shape[1]], gl.bfloat16, _TERMS)
    for n in gl.static_range(3):
        term = x.to(gl.bfloat16)
        terms, x = gl.where(rows == n, term, terms), x - term
    slot.slice(0, 8).store(terms)


@gluon.jit
def hold_ones(statistics, CONFIG: gl.constexpr):
    """From memory, since ptxas would give each use of a constant its own registers."""
    return hold(statistics.ones, _DEPTH, CONFIG.columns) if CONFIG.folds else ()


@gluon.jit
def start_subtracting(s, ones, slots, step):
    """A further part of the product `s`, if the tensor cores subtract."""
    if len(ones):
        left = as_operand(ones[0], gl.bfloat16, slots.shape[2])
        s = warpgroup_mma(left, slot_of(slots, step), s, is_async=True)
    return s


@gluon.jit
def still_to_subtract(slots, step, s, N: gl.constexpr = 0):
    return per_column(slots, step, s, N) if slots.dtype == gl.float32 else 0.0
