"""Pipes: shared-memory slots that pass between writers and the compute warpgroups."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .tiles import swizzled
from .versions import tma_load


class Pipe(NamedTuple):
    """The steps use the slots in turn."""

    slots: gl.shared_memory_descriptor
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
def make_slots(desc, COUNT: gl.constexpr):
    """Room for COUNT tiles of `desc`."""
    SHAPE: gl.constexpr = [COUNT, desc.block_shape[2], desc.block_shape[3]]
    LAYOUT: gl.constexpr = swizzled(desc.block_shape[3], desc.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(desc.dtype, SHAPE, LAYOUT)


@gluon.jit
def make_pipe(desc, READERS: gl.constexpr, COUNT: gl.constexpr = 2):
    """A pipe of the tiles of `desc`, for the loader to fill. READERS warpgroups read each tile."""
    return Pipe(make_slots(desc, COUNT), make_barriers(COUNT, 1), make_barriers(COUNT, READERS))


@gluon.jit
def retire_pipe(pipe):
    retire_barriers(pipe.full)
    retire_barriers(pipe.free)


@gluon.jit
def load(desc, batch, head, token, full, slot):
    tma_load(desc, [batch, head, token, 0], full, slot)


@gluon.jit
def slot_of(slots, step):
    return slots.index((gl.to_tensor(step).to(gl.uint32) % slots.shape[0]).to(gl.int32))


@gluon.jit
def _parity(pipe, step):
    return (gl.to_tensor(step).to(gl.uint32) // pipe.slots.shape[0] & 1).to(gl.int32)


@gluon.jit
def claim(pipe, step):
    """Wait until the step's slot may be written. A new barrier lets a wait for parity 1 pass."""
    mbarrier.wait(slot_of(pipe.free, step), _parity(pipe, step) ^ 1)
    return slot_of(pipe.slots, step)


@gluon.jit
def fill(pipe, step, desc, batch, head, token):
    """Start loading a tile into the step's slot, once that is free."""
    slot, full = claim(pipe, step), slot_of(pipe.full, step)
    mbarrier.expect(full, desc.block_type.nbytes)
    load(desc, batch, head, token, full, slot)


@gluon.jit
def take(pipe, step):
    """Wait until the step's slot may be read."""
    mbarrier.wait(slot_of(pipe.full, step), _parity(pipe, step))
    return slot_of(pipe.slots, step)


@gluon.jit
def release(pipe, step):
    mbarrier.arrive(slot_of(pipe.free, step))
