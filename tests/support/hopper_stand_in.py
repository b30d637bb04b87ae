"""CPU stand-ins for the Gluon kernels, which have no interpreter.

They test what the host gives those kernels, and say nothing of the kernels' own code. So they take
the same arguments and trust them as far: bare pointers are contiguous, tiles are read whole, and
only the steps that the table marks are masked.
"""

import contextlib
import importlib
import math
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from ring_flash_attn.kernels import backends, dropout
from ring_flash_attn.kernels.launch import Card, Ref, contiguous_strides


class Described:
    """What TMA makes of a descriptor: zeros outside its shape."""

    def __init__(self, descriptor, memory):
        base, shape, strides = descriptor.base.tensor(memory), descriptor.shape, descriptor.strides
        *outer, inner = (n * base.itemsize for n in strides)
        assert descriptor.base.address(memory) == base.data_ptr() and min(shape) > 0
        assert inner == base.itemsize and math.gcd(base.data_ptr(), *outer) % 16 == 0
        self.all, self.rows = base.as_strided(shape, strides), descriptor.block_shape[2]

    def load(self, batch, head, rows):
        x = self.all[batch, head, rows].double()
        return F.pad(x, (0, 0, 0, rows.stop - rows.start - len(x)))


def _at(pointer, *shape):
    assert pointer.data_ptr() % 16 == 0
    return pointer.as_strided(shape, contiguous_strides(shape))


def _work(programs, table, tiles, side_by_side):
    """Each program's line of the table, and its number among those of that line."""
    for program in range(programs):
        first = program // (side_by_side * tiles) * side_by_side
        line, at = divmod(program - first * tiles, min(side_by_side, programs // tiles - first))
        yield table[line].tolist(), first + at


class Formula(NamedTuple):
    f: object
    scale_log2: float
    inner: float | None
    query_count: int

    def scores(self, products, hidden, batch, head, queries, keys):
        """[queries, keys]: the scores, the cap's derivative, and dropout's factor."""
        f, x = self.f, products if self.inner is None else (products * self.inner).tanh()
        scores, factor = x * self.scale_log2 * math.log(2), 1
        if f.key_index is not None:
            head, keys = f.first_head + head, F.pad(f.key_index, (0, 128))[keys].long()
        if f.slopes is not None:
            slopes = _at(f.slopes, batch + 1, f.all_heads, self.query_count)[batch, head, queries]
            scores = scores - slopes[:, None] * (f.query_place[queries, None] - keys).abs()
        if f.seed is not None:
            p, tokens = f.threshold / 2**dropout.RESOLUTION, f.query_index[queries].long()
            kept = dropout.kept(f.seed, p, batch + 1, range(head, head + 1), tokens, keys)
            factor = kept[batch, 0] * f.boost
        return (
            scores.masked_fill(hidden, -torch.inf),
            1 if self.inner is None else 1 - x * x,
            factor,
        )


def _hidden(tile, edges, rows, columns, step):
    """Only in the steps that the table marks. `rows` and `columns` are slices."""
    _, start, _, clear_start, clear_stop = tile
    column, (first, stop) = torch.arange(columns.start, columns.stop), edges[rows].T[..., None]
    begin = column - (column - start) % step
    masked = (begin < clear_start) | (begin > clear_stop - step)
    return masked & ((column < first) | (column >= stop))


def _whole_steps(tile, step, least=0):
    return slice(tile[1], tile[1] + max(-((tile[1] - tile[2]) // step), least) * step)


def _forward(
    programs, q, k, v, old, out, old_lse, lse, sinks, f, scale_log2, inner, table, edges, tiles,
    queries, _, heads, group, together, turns, bundle, side_by_side, *, PITCH, CARRY, CONFIG, **kw,
):  # fmt: skip
    formula, batch_heads = Formula(f, scale_log2, inner, queries), turns * together
    shape = batch_heads // heads, queries, heads
    out = out.as_strided((*shape, CONFIG.v_head_dim), contiguous_strides((*shape, PITCH)))
    old_lse, lse = (x if x is None else _at(x, batch_heads, queries) for x in (old_lse, lse))
    for tile, number in _work(programs, table, tiles, side_by_side):
        rows = slice(tile[0], min(tile[0] + 2 * q.rows // together, queries))
        keys, first = _whole_steps(tile, k.rows, least=1), number * bundle * together
        hidden = _hidden(tile, edges, rows, keys, k.rows)
        for at in range(first, min(first + bundle * together, batch_heads)):
            batch, head = divmod(at, heads)
            k_tile, v_tile = (x.load(batch, (head - at % together) // group, keys) for x in (k, v))
            products = q.load(batch, head, rows) @ k_tile.T
            scores, _, factor = formula.scores(products, hidden, batch, head, rows, keys)
            before = torch.full((len(scores),), -math.inf if sinks is None else sinks[head].item())
            before = old_lse[at, rows].double() if CARRY else before.double()
            total = torch.logaddexp(scores.logsumexp(1), before)
            shift = total.masked_fill(total.isneginf(), 0)
            result = ((scores - shift[:, None]).exp() * factor) @ v_tile
            if CARRY:
                carried = old.load(batch, head, rows) if old else out[batch, rows, head]
                result += carried * (before - shift).exp()[:, None]
            out[batch, rows, head] = result
            if lse is not None:
                lse[at, rows] = total


def _gradients(descs, lse, delta, formula, hidden, batch, head, kv_head, queries, keys):
    """dq, dk and dv of these queries and keys. The first two lack the scale."""
    q, dout = (x.load(batch, head, queries) for x in descs[:2])
    k, v = (x.load(batch, kv_head, keys) for x in descs[2:])
    scores, slope, factor = formula.scores(q @ k.T, hidden, batch, head, queries, keys)
    shift = lse[batch, head, queries, None]
    p = (scores - shift.masked_fill(shift.isneginf(), torch.inf)).exp()
    ds = p * slope * (dout @ v.T * factor - delta[batch, head, queries, None])
    return ds @ k, ds.T @ q, (p * factor).T @ dout


def _backward(
    programs, q, dout, k, v, dq, dk, dv, lse, delta, f, scale_log2, inner, table, edges, tiles,
    query_count, key_count, heads, group, owners, side_by_side, wave, *, CONFIG,
):  # fmt: skip
    batches, share = programs // tiles // owners, heads // owners
    dk = _at(dk, batches, key_count, owners, CONFIG.head_dim)
    dv = _at(dv, batches, key_count, owners, CONFIG.v_head_dim)
    statistics = [_at(x, batches, heads, query_count) for x in (lse, delta)]
    given = (q, dout, k, v), *statistics, Formula(f, scale_log2, inner, query_count)
    for tile, number in _work(programs, table, tiles, side_by_side):
        (batch, owner), queries = divmod(number, owners), _whole_steps(tile, q.rows)
        queries = slice(queries.start, min(queries.stop, query_count))
        keys = slice(tile[0], min(tile[0] + k.rows, key_count))
        hidden, sums = _hidden(tile, edges, keys, queries, q.rows).T, [0, 0]
        for head in range(owner * share, (owner + 1) * share):
            place = batch, head, owner * share // group, queries, keys
            dq_tile, *parts = _gradients(*given, hidden, *place)
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
            if dq:
                dq.all[batch, head, queries] += dq_tile
        dk[batch, keys, owner], dv[batch, keys, owner] = sums[0] * f.scale, sums[1]


def _dq(
    programs, q, dout, k, v, dq, lse, delta, f, scale_log2, inner, table, edges, tiles, query_count,
    _, heads, group, side_by_side, *, CONFIG,
):  # fmt: skip
    batches = programs // tiles // heads
    dq = _at(dq, batches, query_count, heads, CONFIG.head_dim)
    statistics = [_at(x, batches, heads, query_count) for x in (lse, delta)]
    given = (q, dout, k, v), *statistics, Formula(f, scale_log2, inner, query_count)
    for tile, number in _work(programs, table, tiles, side_by_side):
        (batch, head), keys = divmod(number, heads), _whole_steps(tile, k.rows)
        queries = slice(tile[0], min(tile[0] + 2 * q.rows, query_count))
        place = batch, head, head // group, queries, keys
        hidden = _hidden(tile, edges, queries, keys, k.rows)
        found, at = _gradients(*given, hidden, *place)[0], (batch, queries, head)
        dq[at] = dq[at] + found if dq.dtype == torch.float32 else found * f.scale


def _binding(stand_in):
    def argument(x, memory):
        if hasattr(x, "block_shape"):
            return Described(x, memory)
        if isinstance(x, tuple):
            return x._make(argument(y, memory) for y in x)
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
        "hopper.dealing": card,
        "hopper.forward": {"bind": _binding(_forward)},
        "hopper.backward": card | {"bind": _binding(_backward)},
        "hopper.dq": {"bind": _binding(_dq)},
        "triton.owners": card,
    }
    with contextlib.ExitStack() as stack:
        for name, values in changes.items():
            module = importlib.import_module(f"ring_flash_attn.kernels.{name}")
            stack.enter_context(mock.patch.multiple(module, **values))
        return function(group, *args)
