"""A call that fails halfway, on all ranks or on one."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ring_flash_attn import gather, moba_attention
from ring_flash_attn.comm.agreement import agreed
from ring_flash_attn.comm.transport import Transport, transport_of
from ring_flash_attn.runtime.trade import Trade
from tests.support.cases import STRATEGIES
from tests.support.faults import EVERYWHERE, GPU, Layer, as_on_a_gpu, device_of, failing
from tests.support.pool import Pool


def assert_the_group_works(layer):
    dist.all_reduce(x := torch.ones(1, device=device_of(layer.group)), group=layer.group)
    assert x.item() == layer.group.size()
    layer.assert_right()


def all_fail(group, strategy, lagging):
    """In the same launch, or each in another."""
    layer = Layer(group, strategy=strategy)
    layer.assert_right()
    for backward, nth in itertools.product([False, True], [0, group.rank()]):
        with as_on_a_gpu(lagging):
            out = layer.attend()
            with failing("launch", nth), pytest.raises(torch.OutOfMemoryError):
                layer.backward(out) if backward else layer.attend()
            assert_the_group_works(layer)


@pytest.mark.parametrize(("pool", "lagging"), EVERYWHERE)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_group_is_usable_after_all_ranks_have_failed(request, pool, lagging, strategy):
    request.getfixturevalue(pool).run(2, all_fail, strategy, lagging)


def short_of_memory(group, strategy):
    layer = Layer(group, strategy=strategy)
    layer.assert_right()
    common = {"layout": layer.layout, "group": group}
    calls = [layer.attend, lambda: gather(layer.qkv[0], **common)]
    if strategy != "ulysses":
        moba = {"chunk_size": 4, "top_k": 2, "strategy": strategy}
        calls.append(lambda: moba_attention(*layer.qkv, **moba, **common))
    for call in calls:
        out = call()
        for attempt in (call, out.sum().backward):
            with as_on_a_gpu(), failing("allocation", when=group.rank() == 0):
                with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\."):
                    attempt()
            assert_the_group_works(layer)


@pytest.mark.parametrize("pool", ["gloo", pytest.param("nccl", marks=GPU)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_ranks_lack_of_memory_reaches_all_before_anything_is_sent(request, pool, strategy):
    request.getfixturevalue(pool).run(2, short_of_memory, strategy)


def with_a_full_card(group):
    layer, q = Layer(group), torch.zeros(1024, 8, 64, 128, device="cuda")  # 256 MiB.
    layer.assert_right()
    torch.cuda.empty_cache()
    room = (torch.cuda.memory_reserved() + 2**26) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(1.0 if group.rank() else room)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            layer.attend(q, q, q)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_the_group_works(layer)


@GPU
def test_so_does_that_of_the_real_allocator(nccl):
    nccl.run(2, with_a_full_card)


def one_fails_late(group, strategy, lagging):
    """In each launch in turn. Then it tries again, while the others go on to the next layer."""
    layer, following = Layer(group, strategy=strategy), Layer(group, 1, strategy=strategy)
    layer.assert_right()
    for nth in itertools.count():
        with as_on_a_gpu(lagging), failing("launch", nth, group.rank() == 0) as happened:
            try:
                found = [layer.attend()]
            except torch.OutOfMemoryError:
                found = None
        dist.all_reduce(failed := torch.tensor(len(happened), device=device_of(group)), group=group)
        if not failed:
            return nth
        assert (found is None) == (group.rank() == 0 or not lagging)
        if found:
            layer.assert_right(found, or_nan=True)
        if lagging:
            with pytest.raises(RuntimeError, match=r"(?s)out of step.*on rank 0: CUDA out of mem"):
                (following if found else layer).attend()
        layer.assert_right()


@pytest.mark.parametrize(("pool", "lagging"), EVERYWHERE)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_rank_that_fails_alone_leaves_no_wrong_number(request, pool, lagging, strategy):
    assert min(request.getfixturevalue(pool).run(4, one_fails_late, strategy, lagging)) >= 3


def cannot_send(group, call):
    layer = Layer(group, strategy="ring")
    layer.assert_right()
    trade = Trade(layer.layout, transport_of(group), True)
    attempt = layer.attend if call == "attention" else lambda: trade.by_heads(abs, layer.qkv[:1])
    if group.rank() == 0:
        with mock.patch.object(Transport, "start", side_effect=RuntimeError("no route")):
            with pytest.raises(RuntimeError, match="no route"):
                attempt()
    else:
        with pytest.raises(RuntimeError):
            attempt()
    with pytest.raises(RuntimeError, match="broke off an earlier one"):
        layer.attend()


@pytest.mark.parametrize("call", ["attention", "trade"])
@pytest.mark.sweep
def test_a_transfer_that_was_never_made_is_not_paired_with_the_next_calls(call):
    pool = Pool(2, timeout=10)
    try:
        pool.run(2, cannot_send, call)
    finally:
        pool.close()


def fails_without_a_word(group):
    layer = Layer(group)
    layer.assert_right()
    with as_on_a_gpu(), contextlib.suppress(NotImplementedError):
        finish = mock.Mock(side_effect=None if group.rank() else NotImplementedError)
        agreed(transport_of(group), True, lambda: (None, {}), finish)
    with pytest.raises(RuntimeError, match=r"(?s)out of step.*NotImplementedError"):
        layer.attend()


def test_an_error_with_no_text_is_not_forgotten(gloo):
    gloo.run(2, fails_without_a_word)
