"""The hosts find each other wherever the group has started, or else go on without comparing."""

import contextlib
import datetime
import os
import shutil
import socket
import subprocess
import sys
import time
import warnings
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from ring_flash_attn.comm import agreement, channel, rendezvous
from ring_flash_attn.comm.transport import Transport, transport_of
from tests.support.faults import Layer


def assert_compared(group):
    (layer := Layer(group)).assert_right()
    with pytest.raises(ValueError, match="disagree on scale"):
        Layer(group, scale=1.0 + group.rank()).attend()
    return layer


def fresh(_, function, *args):
    """On a pair of ranks that has no channel yet."""
    group = dist.new_group([0, 1], datetime.timedelta(seconds=60))
    return function(group, *args) if dist.get_rank() < 2 else None


def with_stores_of_their_own(group):
    with mock.patch.object(dist.ProcessGroup, "get_group_store", lambda _: dist.HashStore()):
        assert_compared(group)


def test_the_groups_own_store_may_differ_by_rank(gloo):
    gloo.run(8, fresh, with_stores_of_their_own)


def after_a_dead_run(group, survivor):
    """One rank of an earlier run waited in vain, and left its keys. It is now the late one."""
    if group.rank() == survivor:
        with mock.patch.object(Transport, "timeout", 0.05), pytest.raises(RuntimeError):
            rendezvous.meet(transport_of(group))
    dist.barrier(group)
    time.sleep(0.3 * (group.rank() == survivor))
    assert_compared(group)


@pytest.mark.parametrize("survivor", [0, 1])
def test_an_earlier_runs_keys_mislead_nobody(gloo, survivor):
    gloo.run(8, fresh, after_a_dead_run, survivor)


def without_gloo(group):
    with mock.patch.object(dist, "ProcessGroupGloo", None):
        assert_compared(group)


def test_the_comparison_needs_no_gloo(gloo):
    gloo.run(8, fresh, without_gloo)


def behind_a_stranger(group):
    """Rank 1's first address leads to a server that is not it, and that never answers."""

    def dial(place, seconds, original=socket.create_connection):
        assert seconds <= channel.CONNECT_SECONDS / 2  # Or none would be left for the second.
        if place[0] == "stranger":
            return original(stranger.getsockname(), 0.1)
        return original(place, seconds)

    with (
        socket.create_server(("127.0.0.1", 0)) as stranger,
        mock.patch.object(rendezvous, "addresses", lambda: ["stranger", "127.0.0.1"]),
        mock.patch.object(socket, "create_connection", dial),
    ):
        assert_compared(group)


def test_the_next_address_is_tried_when_one_leads_elsewhere(gloo):
    gloo.run(8, fresh, behind_a_stranger)


def walled_in(group, name, error):
    layer = Layer(group)
    broken = mock.patch.object(socket, name, side_effect=error)
    with mock.patch.object(channel, "CONNECT_SECONDS", 1.0), pytest.warns(RuntimeWarning) as caught:
        with broken if group.rank() else contextlib.nullcontext():
            layer.assert_right()
            layer.assert_right()
    return [str(x.message) for x in caught]


@pytest.mark.parametrize(
    ("name", "error"),
    [("create_connection", TimeoutError("timed out")), ("create_server", PermissionError("no"))],
)
def test_if_one_rank_cannot_connect_all_warn_once_and_go_on(gloo, name, error):
    first, second = gloo.run(8, fresh, walled_in, name, error)[:2]
    assert first == second and len(first) == 1 and "are not compared" in first[0]


def switched(group, setting):
    with (
        mock.patch.dict(os.environ, {agreement.CHECK_VARIABLE: setting}),
        mock.patch.object(socket, "create_server", side_effect=AssertionError),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error")
        if setting == "0":
            return Layer(group).assert_right()
        with pytest.raises(ValueError, match=r"RING_FLASH_ATTN_CHECK is 'no'; set it to 0 or 1"):
            Layer(group).attend()


@pytest.mark.parametrize("setting", ["0", "no"])
def test_a_variable_turns_the_comparison_off(gloo, setting):
    gloo.run(8, fresh, switched, setting)


def late_after_a_longer_timeout(group):
    def set_timeout(seconds):
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=seconds), group)

    layer = assert_compared(group)
    set_timeout(0.5)
    assert transport_of(group).timeout == 0.5
    set_timeout(60)
    time.sleep(1.5 * group.rank())
    layer.assert_right()
    set_timeout(0.5)
    if group.rank() == 0:
        with pytest.raises(RuntimeError, match="did not make this call within"):
            layer.attend()


def test_the_groups_timeout_is_read_when_it_matters(gloo):
    gloo.run(8, fresh, late_after_a_longer_timeout)


INTERFACES = {"lo": "127.0.0.1", "docker0": "10.0.0.1", "eth0": "10.1.0.1", "eth01": "10.2.0.1"}
INTERFACES |= {"ib0": "10.3.0.1", "ib1": "10.4.0.1"}


@pytest.mark.parametrize(
    ("variables", "routed", "first"),
    [
        ({}, None, "eth0"),
        ({}, "ib1", "ib1"),
        ({}, "lo", "eth0"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "eth0", "ib0"),
        ({"NCCL_SOCKET_IFNAME": "=eth01,ib"}, "eth0", "eth01"),
        ({"NCCL_SOCKET_IFNAME": "^docker,eth"}, "eth0", "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^=eth0"}, "eth0", "eth01"),
        ({"NCCL_SOCKET_IFNAME": "lo"}, "eth0", "lo"),
        ({"NCCL_SOCKET_IFNAME": "eth", "GLOO_SOCKET_IFNAME": "ib1"}, None, "ib1"),
    ],
)
def test_the_first_address_is_the_one_known_to_work(monkeypatch, variables, routed, first):
    found = {x: [SimpleNamespace(family=socket.AF_INET, address=y)] for x, y in INTERFACES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(rendezvous, "_route_to_the_store", lambda: INTERFACES.get(routed))
    monkeypatch.setattr(os, "environ", variables)
    assert rendezvous.addresses()[0] == INTERFACES[first]


ON_A_HOST = """
import os, sys, warnings
import torch.distributed as dist
from tests.comm.test_clusters import assert_compared

# gloo stands in for NCCL, and is told of the interface only while it starts.
os.environ["GLOO_SOCKET_IFNAME"] = "wire"
dist.init_process_group("gloo", sys.argv[1], world_size=2, rank=int(sys.argv[2]))
del os.environ["GLOO_SOCKET_IFNAME"]
warnings.simplefilter("error", RuntimeWarning)
assert_compared(dist.group.WORLD)
dist.barrier()
"""


@pytest.fixture
def two_hosts():
    """Network namespaces with one wire between them, and an address of each that leads nowhere."""
    names = [f"ring-flash-attn-{os.getpid()}-{n}" for n in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands += [f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}"]
    for n, name in enumerate(names):
        commands += [f"-n {name} address add 192.168.77.{n + 1}/24 dev wire"]
        commands += [f"-n {name} link add eth0 type veth peer name eth1"]
        commands += [f"-n {name} address add 10.{n}.0.1/24 dev eth0"]
        commands += [f"-n {name} link set {device} up" for device in ("lo", "wire", "eth0")]
    if not shutil.which("ip"):
        pytest.skip("needs the ip command")
    try:
        for command in commands:
            if (done := subprocess.run(["ip", *command.split()], capture_output=True)).returncode:
                pytest.skip(f"cannot make network namespaces: {done.stderr.decode().strip()}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.sweep
@pytest.mark.parametrize("variables", [{"NCCL_SOCKET_IFNAME": "wire"}, {}], ids=["named", "routed"])
def test_two_hosts_whose_names_lead_nowhere(two_hosts, variables):
    command = [sys.executable, "-c", ON_A_HOST, "tcp://192.168.77.1:29500"]
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, *command, str(n)], env=os.environ | variables
        )
        for n, name in enumerate(two_hosts)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def under_torchrun(script, *flags):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += [*flags, "--no-python", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and done.stdout.count("compared") == 2, done.stderr[-3000:]


@pytest.mark.gpu
def test_a_mesh_that_nccl_has_split_off_is_compared():
    under_torchrun("""
import warnings
import torch.distributed as dist
from ring_flash_attn.cli.launch import _claim_device
from tests.comm.test_clusters import assert_compared

dist.init_process_group("nccl", device_id=_claim_device())
dist.new_group([0])
warnings.simplefilter("error", RuntimeWarning)
mesh = dist.init_device_mesh("cuda", (1, 2), mesh_dim_names=("dp", "cp"))
assert_compared(mesh.get_group("cp"))
print("compared")
dist.destroy_process_group()
""")


@pytest.mark.gpu  # gloo itself trips over the keys of the run before.
def test_torchrun_may_restart_ranks_of_which_one_waited_for_a_dead_one():
    script = """
import os, time, warnings
import torch.distributed as dist
from ring_flash_attn.cli.launch import _claim_device
from tests.comm.test_clusters import assert_compared

_claim_device()
dist.init_process_group("nccl")
if (os.environ["TORCHELASTIC_RESTART_COUNT"], dist.get_rank()) == ("0", 1):
    time.sleep(6)
    os._exit(1)
warnings.simplefilter("error", RuntimeWarning)
assert_compared(dist.group.WORLD)
print("compared")
dist.destroy_process_group()
"""
    under_torchrun(script, "--max-restarts=1")


def one_of_many(rank, size, folder, results):
    """On a fake group, since gloo's own mesh would take most of the time."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group("fake", rank=rank, world_size=size, store=store)
    transport, before = transport_of(None), psutil.Process().num_fds()
    transport.peers = True
    agreement.agreed(transport, True, lambda: (None, {"x": 1}))
    with pytest.raises(ValueError) as caught:
        agreement.agreed(transport, True, lambda: (None, {"x": rank == 41}))
    results.put((psutil.Process().num_fds() - before, str(caught.value)))


@pytest.mark.sweep
def test_64_processes_agree_over_few_descriptors(tmp_path):
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch.testing._internal.distributed.fake_pg"])
    queue = context.SimpleQueue()
    torch.multiprocessing.start_processes(
        one_of_many, (64, tmp_path, queue), 64, start_method="forkserver"
    )
    descriptors, errors = zip(*(queue.get() for _ in range(64)), strict=True)
    assert max(descriptors) <= 20
    assert len(set(errors)) == 1 and "and 55 more, but True on rank 41;" in errors[0]
