"""Joining the ranks that torchrun started, for the commands, examples and benchmarks."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist


@contextlib.contextmanager
def process_group() -> Iterator[torch.device]:
    """Provides the default process group, and yields this rank's device.

    The group is NCCL where there is a GPU and gloo elsewhere. Without torchrun it has one rank.
    A group that already exists is used as it is, and left open.
    """
    if dist.is_initialized():
        on_gpu = "nccl" in dist.get_backend()
        yield torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        return

    device = _claim_device()
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield device
    except BaseException:
        # NCCL's shutdown can wait for peers that are waiting for this rank. torchrun ends them.
        if backend == "gloo" or dist.get_world_size() == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def shares_gpu() -> bool:
    """Whether this machine has more ranks than cards, which makes any timing meaningless."""
    return 0 < torch.cuda.device_count() < local_ranks()


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _claim_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if shares_gpu():
        # NCCL refuses two ranks on one card of one host, so each poses as a host of its own.
        os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
