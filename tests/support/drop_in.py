"""Runs the drop-in functions on real ranks. Shards are cut by hand here, never through `Layout`."""

import importlib
from itertools import pairwise

import torch
import torch.distributed as dist

import ring_flash_attn as package
from ring_flash_attn import llama3_flash_attn_prepare_cu_seqlens as prepare
from tests.support.cases import Case, assert_accurate

CLASSES = {
    "ring_flash_attn": "RingFlashAttnFunc",
    "zigzag_ring_flash_attn": "ZigZagRingFlashAttnFunc",
    "stripe_flash_attn": "StripeFlashAttnFunc",
    "ring_flash_attn_varlen": "RingFlashAttnVarlenFunc",
    "zigzag_ring_flash_attn_varlen": "ZigZagRingFlashAttnVarlenFunc",
    "llama3_flash_attn_varlen": "Llama3FlashAttnVarlenFunc",
}
RING, ZIGZAG, STRIPE, RING_VARLEN, ZIGZAG_VARLEN, LLAMA3 = FAMILIES = tuple(CLASSES)
VARLEN = FAMILIES[3:]
# What the first rank draws for dropout after torch.manual_seed(0).
SEED = int(torch.randint(2**62, (1,), generator=torch.Generator().manual_seed(0)))
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16, "size": 128}


def find(family, name):
    return getattr(importlib.import_module(f"ring_flash_attn.{family}"), name)


def make_case(family, world, unit=1, **changes):
    lengths = [2 * world * n * unit for n in (1, 0, 4, 2)]
    if family == LLAMA3:  # Only the whole pack has to divide.
        lengths = [3, 0, 1, sum(lengths) - 9, 5]
    shape = {"lengths": tuple(lengths)} if family in VARLEN else {"lengths": (sum(lengths),)}
    return Case(world=world, batch=None if family in VARLEN else 2, seed=SEED, **shape).but(
        **changes
    )


def held(family, case, rank):
    """The global indices of a rank's tokens."""
    world, everything = case.world, torch.arange(case.boundaries[-1])
    if family == STRIPE:
        return everything[rank::world]
    if family == LLAMA3:
        return everything.view(world, -1)[rank]
    chunks = [rank, 2 * world - 1 - rank] if "zigzag" in family else [rank]
    documents = (everything[a:b] for a, b in pairwise(case.boundaries) if b > a)
    return torch.cat([x.view(len(chunks) * world, -1)[chunks].flatten() for x in documents])


def side(case, name):
    """The case whose tokens are this tensor's."""
    return case.but(lengths=case.kv_lengths) if case.kv_lengths and name[-1] in "kv" else case


def extra_arguments(family, case, rank, heads_k_stride=1):
    boundaries = torch.tensor(case.boundaries, dtype=torch.int32, device=case.device)
    if family == LLAMA3 and case.kv_lengths:  # A document on each rank, whose keys lie anywhere.
        keys = side(case, "k").boundaries[rank : rank + 2]
        edges = case.lengths[rank], case.kv_lengths[rank]
        return [*(torch.tensor([0, n]) for n in edges), *edges, heads_k_stride, slice(*keys)]
    if family == LLAMA3:
        *prepared, keys = prepare(boundaries, case.causal, rank, case.world)
        return [*prepared, heads_k_stride, keys]
    return [boundaries // case.world, max(case.lengths) // case.world] if family in VARLEN else []


def inputs(group, family, case):
    """q, k, v, dout, the family's own arguments, and the options in their order."""
    rank, x = dist.get_rank(group), case.tensors()
    rows = {name: held(family, side(case, name), rank) for name in ("q", "k", "v", "dout")}
    q, k, v, dout = (x[name].index_select(-3, at.to(case.device)) for name, at in rows.items())
    options = [case.dropout_p, case.scale, case.causal, case.window, x["alibi_slopes"], False]
    torch.manual_seed(rank)
    return q, k, v, dout, extra_arguments(family, case, rank), options


def results(out, lse, grads):
    named = zip(("out", "lse", "dq", "dk", "dv"), (out, lse, *grads), strict=True)
    return {name: x.detach().cpu() for name, x in named}


def through(group, family, case, way="func"):
    q, k, v, dout, extra, options = inputs(group, family, case)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    if way == "kvpacked_func":
        tensors = q, torch.stack([k, v], -3)
    else:
        tensors = [torch.stack(leaves, -3)] if way == "qkvpacked_func" else leaves

    if way == "subclass":
        base, calls = find(family, CLASSES[family]), []

        class Wrapper(base):
            @staticmethod
            def forward(ctx, *args):
                calls.append("forward")
                return base.forward(ctx, *args)

            @staticmethod
            def backward(ctx, *grads):
                calls.append("backward")
                return base.backward(ctx, *grads)

        function = Wrapper.apply
    elif way == "class":
        function = find(family, CLASSES[family]).apply
    else:
        function = getattr(package, f"{family}_{way}")

    out, lse, nothing = function(*tensors, *extra, *options, True, group)
    grads = torch.autograd.grad(out, leaves, dout)
    assert nothing is None and lse.dtype == torch.float32
    assert {x.dtype for x in (out, *grads)} == {case.dtype}
    assert way != "subclass" or calls == ["forward", "backward"]
    return results(out, lse, grads)


def verify(family, case, parts):
    def joined(name, dim):
        rows = torch.cat([held(family, side(case, name), rank) for rank in range(case.world)])
        return torch.cat([part[name] for part in parts], dim).index_select(dim, rows.argsort())

    assert_accurate(case, {name: joined(name, -1 if name == "lse" else -3) for name in parts[0]})


def check(pool, function, family, case, *args):
    verify(family, case, pool.run(case.world, function, family, case, *args))
