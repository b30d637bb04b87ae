"""Ranks that fall out of step raise, and are then in step again."""

import os
import threading
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import ring_flash_attn
from ring_flash_attn import Layout, gather
from ring_flash_attn.comm import agreement, order
from ring_flash_attn.comm.transport import transport_of
from ring_flash_attn.runtime import run
from ring_flash_attn.training import keep_attention, shard_batch
from ring_flash_attn.zigzag_ring_flash_attn import ZigZagRingFlashAttnFunc
from tests.support.faults import GPU, Layer, device_of

POOLS = ["gloo", pytest.param("nccl", marks=GPU)]


def through_a_function(layer, *qkv):
    options = 0.0, None, True, (-1, -1), None, False, False, layer.group
    return ZigZagRingFlashAttnFunc.apply(*(x[None] for x in qkv), *options)[0]


def nested(layer, *qkv):
    inner = partial(checkpoint, layer.attend, use_reentrant=True)
    return checkpoint(inner, *qkv, use_reentrant=True)


WAYS = {
    "plain": lambda layer, *qkv: layer.attend(*qkv),
    "Function": through_a_function,
    "reentrant": lambda layer, *qkv: checkpoint(layer.attend, *qkv, use_reentrant=True),
    "nested": nested,
    "checkpoint": lambda layer, *qkv: checkpoint(layer.attend, *qkv, use_reentrant=False),
    "kept": lambda layer, *qkv: checkpoint(
        layer.attend, *qkv, use_reentrant=False, context_fn=keep_attention
    ),
    "compiled checkpoint": lambda layer, *qkv: torch.compile(
        partial(checkpoint, layer.attend, use_reentrant=False), backend="aot_eager"
    )(*qkv),
    "compiled": lambda layer, *qkv: torch.compile(
        layer.attend, backend="aot_eager", fullgraph=True
    )(*qkv),
}


def micro_batches(group, way):
    """Rank 1 builds more nodes than rank 0, as experts or logging would make it."""
    layers, outs = [Layer(group, seed) for seed in range(4)], []
    for layer in layers:
        for _ in range(3 * group.rank()):
            layer.qkv[0].exp()
        outs.append(WAYS[way](layer, *layer.qkv))
    layers[2].assert_right(layers[2].backward(outs[2]))
    for number in (0, 1) if group.rank() else (1, 0):
        with pytest.raises(ValueError, match=r"out of step.*backward of call \d+ on rank 0, but"):
            layers[number].backward(outs[number])
    layers[3].assert_right(layers[3].backward(outs[3]))


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("way", WAYS)
def test_backwards_in_another_order_raise_on_all(request, pool, way):
    request.getfixturevalue(pool).run(2, micro_batches, way)


def with_graphs_that_differ(group, way):
    layer, attend = Layer(group), Layer(group).attend
    if way == "compiled checkpoints":
        attend = partial(checkpoint, attend, use_reentrant=False)

    def twice(*qkv):
        first = attend(*qkv)
        if rank == 0 and way != "checkpoint":
            torch._dynamo.graph_break()
        second = attend(qkv[0].neg().neg(), *qkv[1:])  # Or the compiler would join the two.
        return (
            (first + second) / torch.tensor(2.0) if rank else torch.stack([first, second]).mean(0)
        )

    rank = group.rank()
    if way == "checkpoint":
        run = partial(checkpoint, twice, use_reentrant=False)
    else:
        run = torch.compile(twice, backend="aot_eager")
    layer.assert_right(layer.backward(run(*layer.qkv)))


@pytest.mark.parametrize("way", ["checkpoint", "compiled", "compiled checkpoints"])
def test_ranks_whose_graphs_differ_are_in_step(gloo, way):
    gloo.run(2, with_graphs_that_differ, way)


def gathers(group, widths):
    layout = Layout.contiguous(4, 2)
    leaves = [torch.ones(2, n, device=device_of(group), requires_grad=True) for n in widths]
    outs = [gather(x, layout, group) for x in leaves]
    with pytest.raises(ValueError, match=r"out of step|disagree on shape"):
        outs[group.rank()].sum().backward()
    gather(leaves[0], layout, group).sum().backward()
    assert (leaves[0].grad == 2).all()


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("widths", [(3, 3), (3, 5)])
def test_a_gather_knows_its_backward(request, pool, widths):
    request.getfixturevalue(pool).run(2, gathers, widths)


def test_a_long_run_forgets_its_early_calls_and_still_tells_the_late_ones(monkeypatch):
    monkeypatch.setattr(order, "_REMEMBERED", 2)
    log, origins, x = order.Order(), [], torch.ones(1, requires_grad=True)
    for _ in range(7):
        x = x * 2
        x.grad_fn.register_prehook(lambda _: origins.append(log.origin()))
        log.note()
    x.backward()
    assert origins == [(6, 6), (5, 5), *[order.UNKNOWN] * 5]


def in_a_thread(function):
    (thread := threading.Thread(target=function)).start()
    return thread


def two_threads(group):
    layers, errors, inside = [Layer(group, seed) for seed in range(2)], [], threading.Event()
    layers[0].assert_right()

    def execute(*args, original=run.execute):
        inside.set()
        while not agreement.state(transport_of(group))._crowded:  # Until the second thread waits.
            time.sleep(0.01)
        original(*args)

    def call(layer):
        with pytest.raises(RuntimeError, match="two threads"):
            layer.attend()
        errors.append(layer)

    with mock.patch.object(run, "execute", execute):
        first = in_a_thread(partial(call, layers[group.rank()]))
        inside.wait()
        in_a_thread(partial(call, layers[1 - group.rank()])).join()
        first.join()
    layers[1].assert_right()
    return len(errors)


def test_two_threads_at_once_raise_on_all(gloo):
    assert gloo.run(2, two_threads) == [2, 2]


def threads_in_turn(_):
    layer, outs = Layer(dist.new_group()), []
    for _ in range(2):
        if layer.group.rank():
            in_a_thread(lambda: outs.append(layer.attend())).join()
        else:
            outs.append(layer.attend())
    for out in outs:
        layer.assert_right(layer.backward(out))
    outs = [layer.attend() for _ in range(2)]
    with pytest.raises(ValueError, match="out of step"):
        layer.backward(outs[layer.group.rank() == 3])


def test_threads_may_take_turns(gloo):
    gloo.run(8, threads_in_turn)


def a_group_for_each_thread(_):
    layers, done = [Layer(dist.new_group(), n, deterministic=bool(n)) for n in range(2)], []
    threads = []
    for layer in layers[:: 1 if dist.get_rank() % 2 else -1]:
        threads.append(in_a_thread(lambda x=layer: done.append(x.assert_right())))
        time.sleep(0.2)
    for thread in threads:
        thread.join()
    return len(done)


def test_threads_may_begin_their_own_groups_in_any_order(gloo):
    assert gloo.run(8, a_group_for_each_thread) == [2] * 8


def with_a_child(group):
    (layer := Layer(group)).assert_right()
    if not (child := os.fork()):
        try:
            shard_batch(torch.arange(8)[None], group=group)
        except RuntimeError as error:
            os._exit("pass check=False" not in str(error))
        finally:
            os._exit(2)
    status = os.waitpid(child, 0)[1]
    layer.assert_right()
    return status


def test_a_forked_child_keeps_out_of_its_parents_messages(gloo):
    assert gloo.run(2, with_a_child) == [0, 0]


def after_the_group(_, way):
    layer = Layer(group := dist.new_group())
    if way == "gather":
        out = gather(layer.qkv[0], layer.layout, group)
    else:
        out = WAYS[way](layer, *layer.qkv)
    dist.destroy_process_group(group)
    with pytest.raises(RuntimeError, match="process group was destroyed"):
        out.sum().backward()


@pytest.mark.parametrize("way", ["plain", "Function", "gather"])
def test_a_backward_after_its_group_raises(gloo, way):
    gloo.run(8, after_the_group, way)


@pytest.mark.parametrize("replaced", [False, True])
def test_so_does_one_after_the_default_group(replaced):
    def start(size):
        dist.init_process_group("fake", rank=0, world_size=size, store=dist.HashStore())

    pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    x = torch.randn(1, 4, 2, 8, requires_grad=True)
    start(2)
    outs = ring_flash_attn.ring_flash_attn_func(x, x, x), ZigZagRingFlashAttnFunc.apply(x, x, x)
    dist.destroy_process_group()
    try:
        if replaced:
            start(1)
        for out in outs:
            with pytest.raises(RuntimeError, match="process group was destroyed"):
                out.sum().backward()
    finally:
        if replaced:
            dist.destroy_process_group()
