"""CPU stand-ins for the two Gluon kernels, which have no interpreter.

They test what the host gives those kernels, and say nothing of the kernels' own code. So they take
the same arguments and trust them as far: bare pointers are contiguous, tiles are read whole, and
only the steps that the table marks are masked.
"""

import contextlib
import importlib
import math
from unittest import mock

import torch
import torch.nn.functional as F

from ring_flash_attn.kernels import backends
from ring_flash_attn.kernels.launch import Card, Ref, contiguous_strides


class Described:
    """What TMA makes of a descriptor: zeros outside its shape."""

    def __init__(self, descriptor, memory):
        placed, base = descriptor.address(memory), descriptor.base.tensor(memory)
        *outer, inner = (n * base.itemsize for n in placed.strides)
        assert placed.base.data_ptr() == base.data_ptr() and min(placed.shape) > 0
        assert inner == base.itemsize and math.gcd(base.data_ptr(), *outer) % 16 == 0
        self.all, self.rows = base.as_strided(placed.shape, placed.strides), placed.block_shape[2]

    def load(self, batch, head, row, rows):
        x = self.all[batch, head, row : row + rows].double()
        return F.pad(x, (0, 0, 0, rows - len(x)))


def _at(pointer, *shape):
    assert pointer.data_ptr() % 16 == 0
    return pointer.as_strided(shape, contiguous_strides(shape))


def _work(programs, table, tiles, side_by_side):
    """Each program's line of the table, and its number among those of that line."""
    for program in range(programs):
        first = program // (side_by_side * tiles) * side_by_side
        line, at = divmod(program - first * tiles, min(side_by_side, programs // tiles - first))
        yield table[line].tolist(), first + at


def _scores(products, tile, edges, step, scale_log2, inner):
    """The scores of a tile's rows against whole steps of columns, and the cap's derivative."""
    row, start, _, clear_start, clear_stop = tile
    x = products if inner is None else (products * inner).tanh()
    column = torch.arange(x.shape[1])
    begin, (first, stop) = start + column // step * step, edges[row : row + len(x)].T[..., None]
    masked = (begin < clear_start) | (begin > clear_stop - step)
    hidden = masked & ((start + column < first) | (start + column >= stop))
    scores = (x * scale_log2 * math.log(2)).masked_fill(hidden, -torch.inf)
    return scores, 1 if inner is None else 1 - x * x


def _forward(
    programs, q, k, v, old, out, lse, sinks, scale_log2, inner, table, edges, tiles, queries, heads,
    group, batch_heads, bundle, side_by_side, *, V_HEAD_DIM, CARRY, **_,
):  # fmt: skip
    out = _at(out, batch_heads // heads, queries, heads, V_HEAD_DIM)
    lse = _at(lse, batch_heads, queries)
    for tile, number in _work(programs, table, tiles, side_by_side):
        row, start, stop, *_ = tile
        keys = max(-((start - stop) // k.rows), 1) * k.rows
        rows = slice(row, min(row + 2 * q.rows, queries))
        for at in range(number * bundle, min((number + 1) * bundle, batch_heads)):
            (batch, head), count = divmod(at, heads), rows.stop - row
            k_tile, v_tile = (x.load(batch, head // group, start, keys) for x in (k, v))
            products = q.load(batch, head, row, count) @ k_tile.T
            scores, _ = _scores(products, tile, edges, k.rows, scale_log2, inner)
            before = torch.full((count,), -math.inf if sinks is None else sinks[head].item())
            before = lse[at, rows].double() if CARRY else before.double()
            total = torch.logaddexp(scores.logsumexp(1), before)
            shift = total.masked_fill(total.isneginf(), 0)
            result = (scores - shift[:, None]).exp() @ v_tile
            if CARRY:
                carried = old.load(batch, head, row, count) if old else out[batch, rows, head]
                result += carried * (before - shift).exp()[:, None]
            out[batch, rows, head], lse[at, rows] = result, total


def _backward(
    programs, q, dout, k, v, dq, dk, dv, lse, delta, scale, scale_log2, inner, table, edges, tiles,
    queries, keys, heads, group, owners, side_by_side, wave, *, HEAD_DIM, V_HEAD_DIM, **_,
):  # fmt: skip
    batches, share = programs // tiles // owners, heads // owners
    dk, dv = _at(dk, batches, keys, owners, HEAD_DIM), _at(dv, batches, keys, owners, V_HEAD_DIM)
    lse, delta = (_at(x, batches, heads, queries) for x in (lse, delta))
    for tile, number in _work(programs, table, tiles, side_by_side):
        (row, start, stop, *_), (batch, owner) = tile, divmod(number, owners)
        count = min(-((start - stop) // q.rows) * q.rows, queries - start)
        rows, columns = slice(row, min(row + k.rows, keys)), slice(start, start + count)
        k_tile, v_tile = (
            x.load(batch, owner * share // group, row, rows.stop - row) for x in (k, v)
        )
        dk_tile, dv_tile = torch.zeros_like(k_tile), torch.zeros_like(v_tile)
        for head in range(owner * share, (owner + 1) * share):
            q_tile, dout_tile = (x.load(batch, head, start, count) for x in (q, dout))
            scores, slope = _scores(k_tile @ q_tile.T, tile, edges, q.rows, scale_log2, inner)
            shift = lse[batch, head, columns]
            p = (scores - shift.masked_fill(shift.isneginf(), torch.inf)).exp()
            ds = p * slope * (v_tile @ dout_tile.T - delta[batch, head, columns])
            dq.all[batch, head, columns] += ds.T @ k_tile
            dk_tile += ds @ q_tile
            dv_tile += p @ dout_tile
        dk[batch, rows, owner], dv[batch, rows, owner] = dk_tile * scale, dv_tile


def _binding(stand_in):
    def argument(x, memory):
        if hasattr(x, "block_shape"):
            return Described(x, memory)
        return x.tensor(memory) if isinstance(x, Ref) else x

    def bind(kernel, programs, *args, **options):
        assert programs > 0
        return lambda memory: stand_in(programs, *(argument(x, memory) for x in args), **options)

    return bind


def run_as_on_hopper(group, function, *args):
    """`function`, where "hopper" runs on a CPU. Its small kernels are those of "torch"."""
    card, plain = {"card": lambda _: Card((9, 0), 132, 227 * 1024)}, backends.load("torch")
    changes = {
        "hopper": card | {"move": plain.move, "delta": plain.delta},
        "hopper.forward": card | {"bind": _binding(_forward)},
        "hopper.backward": card | {"bind": _binding(_backward)},
        "triton.owners": card,
    }
    with contextlib.ExitStack() as stack:
        for name, values in changes.items():
            module = importlib.import_module(f"ring_flash_attn.kernels.{name}")
            stack.enter_context(mock.patch.multiple(module, **values))
        return function(group, *args)
