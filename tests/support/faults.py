"""Faults to inject on a rank, and small calls whose right results are known."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

from ring_flash_attn import Layout, attention
from ring_flash_attn.comm import agreement
from ring_flash_attn.runtime import program

GPU = pytest.mark.gpu
# The ranks, and whether a CPU call is to end as one on a GPU does, with no last comparison.
EVERYWHERE = [("gloo", False), ("gloo", True), pytest.param("nccl", True, marks=GPU)]


def device_of(group):
    return "cuda" if torch.distributed.get_backend(group) == "nccl" else "cpu"


def as_on_a_gpu(wanted=True):
    return mock.patch.object(agreement, "_SYNCHRONOUS", () if wanted else ("cpu",))


@contextlib.contextmanager
def failing(stage, nth=0, when=True):
    """Out of memory in the `nth` "allocation", or in the `nth` "launch" of a pass that has begun.

    Yields a list that is filled if that came about.
    """
    count, happened = itertools.count(), []

    def fail():
        if when and next(count) == nth:
            happened.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory. (injected)")

    def allocate(*args, original=torch.Tensor.new_empty, **kwargs):
        fail()
        return original(*args, **kwargs)

    def spoiled(x):
        computes = x.launch and not x.transfers and not x.label.endswith(("wait", "choose"))
        return x._replace(launch=lambda memory: (fail(), x.launch(memory))) if computes else x

    def execute(instructions, *rest, original=program.execute):
        original([spoiled(x) for x in instructions], *rest)

    with contextlib.ExitStack() as stack:
        if stage == "allocation":
            stack.enter_context(mock.patch.object(torch.Tensor, "new_empty", allocate))
        for module in ("runtime.run", "moba.run") if stage == "launch" else ():
            stack.enter_context(mock.patch(f"ring_flash_attn.{module}.execute", execute))
        yield happened


class Layer:
    """One causal call on 8 tokens a rank, with values of its own."""

    def __init__(self, group, seed=0, **options):
        self.group, self.options, tokens = group, options, 8 * group.size()
        self.layout, generator = Layout.zigzag(tokens, group.size()), torch.Generator()
        self.whole = torch.randn(4, tokens, 4, 16, generator=generator.manual_seed(seed))
        *self.qkv, self.dout = self.mine(self.whole, 1).to(device_of(group)).unbind()
        self.qkv = [x.clone().requires_grad_() for x in self.qkv]

    def mine(self, x, dim=0):
        return self.layout.shard(x, self.group.rank(), dim)

    def attend(self, *qkv):
        qkv = qkv or self.qkv
        return attention(*qkv, self.layout, group=self.group, causal=True, **self.options)

    def backward(self, out):
        for x in self.qkv:
            x.grad = None
        out.backward(self.dout)
        return [out.detach(), *(x.grad for x in self.qkv)]

    def expected(self):
        *qkv, dout = (x.double().transpose(0, 1) for x in self.whole)
        qkv = [x.requires_grad_() for x in qkv]
        scores = qkv[0] @ qkv[1].mT / 4
        out = (
            scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf).softmax(2) @ qkv[2]
        )
        return [self.mine(x.transpose(0, 1)) for x in (out, *torch.autograd.grad(out, qkv, dout))]

    def assert_right(self, found=None, or_nan=False):
        for x, due in zip(found or self.backward(self.attend()), self.expected(), strict=False):
            x = x.detach().cpu().double()
            torch.testing.assert_close(x.where(~x.isnan(), due) if or_nan else x, due, **CLOSE)


CLOSE = {"atol": 1e-4, "rtol": 1e-4}
