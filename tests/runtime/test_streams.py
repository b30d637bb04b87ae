"""Buffers on real NCCL: with streams that lag, with many calls in flight, and in CUDA graphs."""

import pytest
import torch

from ring_flash_attn import attention
from tests.support.cases import Case, assert_accurate, join, steering
from tests.support.transports import Wrapper

pytestmark = pytest.mark.gpu
BASE = Case((900, 3, 1145), 4, device="cuda", dtype=torch.bfloat16, heads=8, kv_heads=4, size=128)
ROUTES = {
    "ring": BASE.but(strategy="ring"),
    "direct": BASE.but(strategy="direct", stages=2),
    "allgather": BASE.but(strategy="allgather"),
    "ulysses": BASE.but(strategy="ulysses", slices=2),
    "ulysses and a ring": BASE.but(strategy="ulysses", slices=2, per_host=2),
}
NAMES = "out", "dq", "dk", "dv"
LAG = 200_000_000  # Cycles: about 0.1 s, in which the host posts whole calls.


def shards(case, rank):
    layout, x = case.make_layout(), case.tensors()
    *qkv, dout = (layout.shard(x[name], rank) for name in ("q", "k", "v", "dout"))
    return [leaf.requires_grad_() for leaf in qkv], dout


def call(case, qkv, where):
    return attention(*qkv, case.make_layout(), causal=True, strategy=case.strategy, **where)


def on_the_cpu(tensors):
    return {name: x.detach().cpu() for name, x in zip(NAMES, tensors, strict=True)}


class NeverWaits(Wrapper):
    def start(self, transfers):
        self.kept = [*getattr(self, "kept", []), transfers, super().start(transfers)]
        return []


def micro_batches(group, cases, wrapper):
    """All forwards and then all backwards, on two streams, of which one lags on one rank."""
    rank, streams = group.rank(), [torch.cuda.Stream() for _ in range(2)]
    inputs = [shards(case, rank) for case in cases]
    with steering(group, cases[0], wrapper) as where:
        torch.autograd.grad(call(cases[0], inputs[0][0], where), *inputs[0])  # Compiles.
        torch.cuda.synchronize()

        def in_turn(work):
            results = []
            for number in range(len(cases)):
                with torch.cuda.stream(streams[number % 2]):
                    torch.cuda._sleep(LAG * (rank == 1 and number == 0))
                    results.append(work(number))
                    # Whatever was freed too early is now overwritten.
                    [torch.full((2**n,), torch.nan, device="cuda") for n in range(14, 21)]
            return results

        outs = in_turn(lambda n: call(cases[n], inputs[n][0], where))
        grads = in_turn(lambda n: torch.autograd.grad(outs[n], *inputs[n]))
        torch.cuda.synchronize()
    return [on_the_cpu((out, *found)) for out, found in zip(outs, grads, strict=True)]


def check_micro_batches(nccl, case, wrapper=Wrapper):
    cases = [case.but(seed=seed) for seed in range(4)]
    by_rank = nccl.run(case.world, micro_batches, cases, wrapper)
    for each, parts in zip(cases, zip(*by_rank, strict=True), strict=True):
        assert_accurate(each, join(each.make_layout(), parts))


@pytest.mark.parametrize("route", ROUTES)
def test_a_lagging_stream_finds_no_race_on_a_buffer(nccl, route):
    check_micro_batches(nccl, ROUTES[route])


def test_the_lag_would_expose_a_missing_wait(nccl):
    with pytest.raises(AssertionError, match="Verdict"):
        check_micro_batches(nccl, ROUTES["ring"].but(world=2), NeverWaits)


def two_groups(world, case):
    """Each rank is in the whole group and in a pair, with a call of each in flight."""
    pair, _ = torch.distributed.new_subgroups(2)
    calls = [(case, world), (case.but(world=2, seed=1), pair)]
    inputs = [shards(each, group.rank()) for each, group in calls]
    outs = [call(each, x[0], {"group": g}) for (each, g), x in zip(calls, inputs, strict=True)]
    grads = [torch.autograd.grad(out, *x) for out, x in zip(outs, inputs, strict=True)]
    return [on_the_cpu((out, *found)) for out, found in zip(outs, grads, strict=True)]


def test_two_groups_may_have_calls_in_flight(nccl):
    whole, pairs = zip(*nccl.run(4, two_groups, BASE), strict=True)
    assert_accurate(BASE, join(BASE.make_layout(), whole))
    for parts in (pairs[:2], pairs[2:]):
        case = BASE.but(world=2, seed=1)
        assert_accurate(case, join(case.make_layout(), parts))


def captured(group, case):
    """Captures on one set of values, and replays on another."""
    (qkv, dout), (others, other_dout) = (shards(x, group.rank()) for x in (case.but(seed=1), case))
    with steering(group, case, Wrapper) as where, torch.cuda.stream(stream := torch.cuda.Stream()):

        def step():
            out = call(case, qkv, where)
            return out.detach(), *torch.autograd.grad(out, qkv, dout)

        torch.cuda.synchronize()
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            results = step()
        for target, source in zip([*qkv, dout], [*others, other_dout], strict=True):
            target.detach().copy_(source.detach())
        graph.replay()
        graph.replay()
        return on_the_cpu(results)


@pytest.mark.parametrize("route", ROUTES)
def test_a_cuda_graph_holds_a_whole_call_and_its_backward(nccl, route):
    case = ROUTES[route]
    assert_accurate(case, join(case.make_layout(), nccl.run(case.world, captured, case)))
