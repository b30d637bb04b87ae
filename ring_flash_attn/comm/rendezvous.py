"""How a group's hosts find each other, with nothing but the store that started the group."""

import contextlib
import hashlib
import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Callable

import psutil
import torch.distributed as dist

from .transport import SILENCE, Transport

_MOST_ADDRESSES = 3


def meet(transport: Transport) -> tuple[dist.Store, str]:
    """Waits for all ranks. Returns a store with none of an earlier run's keys, and a shared secret.

    It uses the world's store, since the ranks of a split group may not agree on that group's.
    """
    groups = list(dist.distributed_c10d._world.pg_group_ranks.items())
    twins = [group for group, ranks in groups if list(ranks) == transport.members]
    which = str((transport.members, twins.index(transport.group)))
    name = hashlib.blake2b(which.encode(), digest_size=8).hexdigest()
    lobby = dist.PrefixStore(f"ring_flash_attn/{name}", dist.distributed_c10d._get_default_store())
    first, secret = transport.rank == 0, secrets.token_hex(16) if transport.rank == 0 else ""
    if first:
        lobby.set("secret", secret)

    def admitted() -> bool:
        # A secret may be that of a first rank that has died. Its successor's then replaces it.
        nonlocal secret
        if first:
            return lobby.add(f"{secret}/arrived", 0) == transport.size - 1
        offered = lobby.get("secret").decode() if lobby.check(["secret"]) else ""
        if secret and lobby.check([f"{secret}/admitted"]):
            return True
        if offered not in ("", secret):
            lobby.add(f"{(secret := offered)}/arrived", 1)
        return False

    wait_for(admitted, transport)
    if first:  # In this order, so that no secret on offer has ever admitted anyone.
        lobby.set("secret", "")
        lobby.set(f"{secret}/admitted", "")
    return dist.PrefixStore(secret, lobby), secret


def wait_for(condition: Callable[[], bool], transport: Transport) -> None:
    """It polls, since a store's own wait would hold up the store's other users."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) > transport.timeout:
            raise RuntimeError(SILENCE)
        time.sleep(min(0.002 + waited / 10, 0.2))


def addresses() -> list[str]:
    """Those by which other ranks may reach this machine, the likeliest first."""
    routed = _route_to_the_store()
    found = sorted(
        (
            not _named(name),
            ipaddress.ip_address(x.address).is_loopback,
            x.address != routed,
            name.startswith(("docker", "virbr")),
            x.family,
            x.address,
        )
        for name, some in psutil.net_if_addrs().items()
        for x in some
        if x.family in (socket.AF_INET, socket.AF_INET6) and "%" not in x.address
    )
    return list(dict.fromkeys([*(x[-1] for x in found[:_MOST_ADDRESSES]), "127.0.0.1"]))


def _named(interface: str) -> bool:
    """NCCL's variable lists prefixes: exact names after a `=`, and those to avoid after a `^`."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return interface in names.split(",")
    text = os.environ.get("NCCL_SOCKET_IFNAME", "")
    listed = tuple(filter(None, text.lstrip("^=").split(",")))
    matches = interface in listed if "=" in text else interface.startswith(listed)
    return matches != text.startswith("^") and (matches or interface != "lo")


def _route_to_the_store() -> str | None:
    store = dist.distributed_c10d._get_default_store()
    store = getattr(store, "_underlying_non_prefix_store", store)
    if isinstance(store, dist.TCPStore):
        with contextlib.suppress(OSError):
            family, *_, place = socket.getaddrinfo(store.host, store.port)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(place)  # Sends nothing.
                return probe.getsockname()[0]
    return None
