"""Groups that come and go, and fake ones."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from ring_flash_attn import Layout, attention
from ring_flash_attn.comm import agreement
from ring_flash_attn.comm.transport import Transfer, Transport
from tests.support.cases import STRATEGIES


def call_and_destroy(_):
    group, x = dist.new_group(), torch.randn(4, 2, 8)
    attention(x, x, x, Layout.zigzag(4 * group.size(), group.size()), group=group)
    left = weakref.ref(group), weakref.ref(agreement._agreements[group].channel)
    dist.destroy_process_group(group)
    del group
    gc.collect()
    return [reference() is None for reference in left]


def test_a_cached_plan_keeps_no_connection_of_a_destroyed_group(gloo):
    assert gloo.run(8, call_and_destroy) == [[True, True]] * 8


def connections(group):
    transport, cpu = Transport(group), torch.device("cpu")
    with (
        mock.patch.object(transport, "all_gather") as gathered,
        mock.patch.object(torch, "tensor", return_value=torch.zeros(1, dtype=torch.int64)),
    ):
        for device in (cpu, cpu, torch.device("cuda", 0), torch.device("cuda", 1)):
            transport.connect(device)
    return gathered.call_count


def test_each_type_of_device_begins_with_a_call_of_all_ranks(gloo):
    assert gloo.run(2, connections) == [2, 2]


@pytest.mark.parametrize(
    ("backend", "waited_for"),
    [
        ("ProcessGroupNCCL", ["both"]),
        ("ProcessGroupNCCL2", ["first", "second"]),
        ("BackendWrapper", ["first", "second"]),
    ],
)
def test_collectives_are_joined_only_where_the_joint_work_covers_them(backend, waited_for):
    group, x = mock.Mock(), torch.zeros(2)
    group._get_backend.return_value = type(backend, (), {"supports_coalescing": True})()
    group._end_coalescing.return_value = "both"
    (transport := Transport()).size = 2
    with (
        mock.patch.object(Transport, "group", group),
        mock.patch.object(dist, "all_to_all_single", side_effect=["first", "second"]),
    ):
        assert transport.start([Transfer("all_to_all", x, x)] * 2) == waited_for


@pytest.mark.parametrize("rank", [0, 3, 7])
def test_a_fake_group_serves_ranks_that_only_send_or_only_receive(rank):
    dist.init_process_group("fake", rank=rank, world_size=8, store=FakeStore())
    try:
        x = torch.randn(16, 2, 8, requires_grad=True)
        for strategy in STRATEGIES:
            out = attention(x, x, x, Layout.contiguous(128, 8), causal=True, strategy=strategy)
            assert torch.autograd.grad(out.sum(), x)[0].shape == x.shape
    finally:
        dist.destroy_process_group()
