"""Calls of every function, with faults thrown in. Each ends in its right result, or an error."""

import collections
import contextlib
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist

import ring_flash_attn as rfa
from ring_flash_attn.comm.transport import ALONE
from ring_flash_attn.training import shard_batch
from tests.support.cases import STRATEGIES
from tests.support.faults import Layer, failing

WORLD = 4
FAULTS = "none", "none", "none", "bad input", "another call", "allocation", "launch", "backward"


def trained(layer, attend, q, wrong_backward):
    """`wrong_backward` is None, or whether this rank takes that of another forward."""
    outs = [attend(q, *layer.qkv[1:]) for _ in range(1 if wrong_backward is None else 2)]
    return layer.backward(outs[bool(wrong_backward)])


def functions(layer):
    """By name: a function of q and `wrong_backward`, and its right results."""
    group, layout, due = layer.group, layer.layout, layer.expected()
    q, k, v = (x.detach() for x in layer.qkv)
    common = {"causal": True, "group": group}
    boundaries = torch.tensor([0, 8], dtype=torch.int32)
    attending = {
        **{x: partial(rfa.attention, layout=layout, strategy=x, **common) for x in STRATEGIES},
        "zigzag": lambda *x: rfa.zigzag_ring_flash_attn_func(*(y[None] for y in x), **common)[0],
        "varlen": lambda *x: rfa.zigzag_ring_flash_attn_varlen_func(*x, boundaries, 8, **common),
    }
    found = {name: (partial(trained, layer, f), due) for name, f in attending.items()}

    moba = partial(rfa.moba_attention, chunk_size=4, top_k=3)
    alone = Layer(group)
    alone.qkv, alone.dout = [x.clone().requires_grad_() for x in layer.whole[:3]], layer.whole[3]
    whole = moba(*alone.qkv, rfa.Layout.contiguous(32, 1), group=ALONE)
    due = [layer.mine(x) for x in alone.backward(whole)]
    found["moba"] = partial(trained, layer, partial(moba, layout=layout, group=group)), due

    def gathered(x, _):
        whole = rfa.gather(x, layout, group)
        return [whole.detach(), *torch.autograd.grad(whole, x, layer.whole[3])]

    def last_token(x):
        return layer.whole[0, None, -1:].to(x.dtype)

    def decoded(x, _):
        lengths = torch.tensor([8])
        return [rfa.decode_attention(last_token(x), k[None], v[None], lengths, group=group)[0, 0]]

    def cached(x, _):
        return [
            rfa.ShardedKVCache(k, v, layout, capacity=40, group=group).attend(last_token(x))[0, 0]
        ]

    def loss(x, _):
        ids = (
            torch.arange(32, dtype=torch.int64 if x.dtype == q.dtype else torch.float32)[None] % 16
        )
        return [shard_batch(ids, group=group).loss(q[:, 0])]

    everyones_q, everyones_k, everyones_v, dout = layer.whole.double()
    weights = (torch.einsum("hd,thd->ht", everyones_q[-1], everyones_k) / 4).softmax(1)
    last = torch.einsum("ht,thd->hd", weights, everyones_v)
    entropy = torch.nn.functional.cross_entropy(everyones_q[:-1, 0], torch.arange(1, 32) % 16)
    found |= {"gather": (gathered, [everyones_q, WORLD * layer.mine(dout)])}
    return found | {
        "decode": (decoded, [last]),
        "cache": (cached, [last]),
        "loss": (loss, [entropy]),
    }


def soak(group, calls):
    rng, rank, outcomes = random.Random(0), group.rank(), collections.Counter()
    layers = [Layer(group, seed) for seed in range(3)]
    tables = [functions(layer) for layer in layers]
    for number in range(calls):
        layer, table = layers[number % 3], tables[number % 3]
        (name, other), fault = rng.sample(list(table), 2), rng.choice(FAULTS)
        guilty, nth = (
            rank in rng.sample(range(WORLD), rng.choice([1, 1, 2, WORLD])),
            rng.randrange(9),
        )
        if fault == "another call":  # The first calls of two functions are never alike.
            other = "gather" if name != "gather" else other
        function, due = table[other if guilty and fault == "another call" else name]
        q = layer.qkv[0].detach().int() if guilty and fault == "bad input" else layer.qkv[0]
        injected = failing(fault, nth + rank % 2, guilty) if fault in FAULTS[5:7] else None
        try:
            with injected or contextlib.nullcontext():
                found = function(q, guilty if fault == "backward" else None)
        except (ValueError, RuntimeError):
            found = None
        for x, y in zip(found or (), due, strict=False):
            torch.testing.assert_close(x.double(), y.double(), atol=1e-4, rtol=1e-4)
        dist.all_reduce(raised := torch.tensor(int(found is None)), group=group)
        assert raised in (0, WORLD * (fault != "none")), (number, name, fault)
        outcomes[fault, bool(raised)] += 1
    return outcomes


@pytest.mark.parametrize("calls", [120, pytest.param(2000, marks=pytest.mark.sweep)])
def test_no_fault_gives_a_wrong_number_or_a_hang(gloo, calls):
    outcomes = gloo.run(WORLD, soak, calls)[0]
    assert all(outcomes[fault, fault != "none"] for fault in FAULTS), outcomes
