"""Pipes: shared-memory slots that pass between writers and the compute warpgroups.

A tile is a tuple of pieces, side by side. It has several if it is 192 or 512 wide.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .tiles import swizzled
from .versions import tma_load


class Pipe(NamedTuple):
    """The steps use the slots in turn."""

    slots: Any  # An array for each piece.
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def retire_barriers(barriers):
    """Needed before the barriers' memory is put to another use."""
    COUNT: gl.constexpr = barriers.shape[0]
    for i in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(i))


@gluon.jit
def make_slots(desc, WIDTH: gl.constexpr, COUNT: gl.constexpr):
    """Room for COUNT tiles, whose pieces are the blocks of `desc`."""
    SHAPE: gl.constexpr = [COUNT, desc.block_shape[2], desc.block_shape[3]]
    LAYOUT: gl.constexpr = swizzled(desc.block_shape[3], desc.dtype.primitive_bitwidth)
    slots = ()
    for _ in gl.static_range(WIDTH // desc.block_shape[3]):
        slots += (gl.allocate_shared_memory(desc.dtype, SHAPE, LAYOUT),)
    return slots


@gluon.jit
def make_pipe(desc, WIDTH: gl.constexpr, READERS: gl.constexpr, COUNT: gl.constexpr = 2):
    """A pipe for the loader to fill. READERS warpgroups read each tile."""
    slots = make_slots(desc, WIDTH, COUNT)
    return Pipe(slots, make_barriers(COUNT, 1), make_barriers(COUNT, READERS))


@gluon.jit
def retire_pipe(pipe):
    retire_barriers(pipe.full)
    retire_barriers(pipe.free)


@gluon.jit
def load(desc, batch, head, token, full, tile):
    for n in gl.static_range(len(tile)):
        tma_load(desc, [batch, head, token, n * desc.block_shape[3]], full, tile[n])


@gluon.jit
def slot_of(slots, step):
    return slots.index((gl.to_tensor(step).to(gl.uint32) % slots.shape[0]).to(gl.int32))


@gluon.jit
def tile_of(slots, step):
    return [slot_of(x, step) for x in slots]


@gluon.jit
def _parity(pipe, step):
    return (gl.to_tensor(step).to(gl.uint32) // pipe.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def claim(pipe, step):
    """Wait until the step's slot may be written. A new barrier lets a wait for parity 1 pass."""
    mbarrier.wait(slot_of(pipe.free, step), _parity(pipe, step) ^ 1)
    return tile_of(pipe.slots, step)


@gluon.jit
def fill(pipe, step, desc, batch, head, token):
    """Start loading a tile into the step's slot, once that is free."""
    tile, full = claim(pipe, step), slot_of(pipe.full, step)
    mbarrier.expect(full, len(tile) * desc.block_type.nbytes)
    load(desc, batch, head, token, full, tile)


@gluon.jit
def take(pipe, step):
    """Wait until the step's slot may be read."""
    mbarrier.wait(slot_of(pipe.full, step), _parity(pipe, step))
    return tile_of(pipe.slots, step)


@gluon.jit
def release(pipe, step):
    mbarrier.arrive(slot_of(pipe.free, step))


@gluon.jit
def take_turn(baton, turn, HALF: gl.constexpr):
    """The warpgroups take turns to issue, so that one's arithmetic meets the other's products."""
    mbarrier.wait(baton.index(HALF), (turn & 1) ^ HALF ^ 1)


@gluon.jit
def end_turn(baton, HALF: gl.constexpr):
    mbarrier.arrive(baton.index(1 - HALF))
