"""Sockets between a group's hosts, for messages that must not wait for the GPU.

In round k a rank sends to the rank 2^k after it, and receives from the one 2^k before it. So news
reaches everyone in log2(size) rounds, over two sockets for each.
"""

import contextlib
import json
import os
import socket
import struct
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from . import rendezvous
from .transport import SILENCE, Transport

CONNECT_SECONDS = 30.0
# Each second, a waiting rank looks at the group's timeout, which may change. Python's own timeouts
# would double the system calls.
_A_SECOND = struct.pack("ll", 1, 0)
_FORKED = "a forked process, such as a data loader's, is not a rank; pass check=False there"

# A child's copy of a socket would hide its parent's death, or write into its parent's messages.
_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [x.close() for x in _channels])


class Channel:
    """Making one is collective. If any rank cannot connect, all raise a `ConnectionError`."""

    def __init__(self, transport: Transport) -> None:
        self.rounds, self._transport = range((transport.size - 1).bit_length()), transport
        self._outgoing: dict[int, socket.socket] = {}
        self._incoming: dict[int, socket.socket] = {}
        self.close: Callable[[], object] = weakref.finalize(
            self, _close, self._outgoing, self._incoming
        )
        self._process = os.getpid()
        _channels.add(self)

        store, self._secret = rendezvous.meet(transport)
        self._deadline = time.monotonic() + CONNECT_SECONDS
        try:
            self._connect(store)
        except OSError as error:
            store.set("failure", f"on rank {transport.rank}: {error}")
        store.add("tried", 1)
        rendezvous.wait_for(lambda: store.add("tried", 0) >= transport.size, transport)
        failure = store.get("failure").decode() if store.check(["failure"]) else None
        # The first rank's process may host the store, so it must not leave before the others.
        store.add("told", 1)
        if transport.rank == 0:
            rendezvous.wait_for(lambda: store.add("told", 0) >= transport.size, transport)
        if failure:
            self.close()
            raise ConnectionError(failure)
        for link in (*self._outgoing.values(), *self._incoming.values()):
            link.settimeout(None)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _A_SECOND)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def swap(self, round_: int, message: bytes) -> bytes:
        """All ranks' messages have one length, which fits a socket's buffers."""
        answer, start = b"", time.monotonic()
        try:
            self._outgoing[round_].sendall(message)
            while len(answer) < len(message):
                try:
                    answer += _receive(self._incoming[round_], len(message) - len(answer))
                except (BlockingIOError, TimeoutError):
                    if time.monotonic() - start >= self._transport.timeout:
                        raise TimeoutError("timed out") from None
        except BaseException as error:
            self.close()  # Half a round cannot be made good. This also wakes the other ranks.
            if os.getpid() != self._process:
                raise RuntimeError(_FORKED) from None
            if isinstance(error, OSError):
                raise RuntimeError(f"{SILENCE} ({error})") from error
            raise
        return answer

    def _connect(self, store: dist.Store) -> None:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        with socket.create_server(("", 0), family=family, dualstack_ipv6=both) as server:
            place = rendezvous.addresses(), server.getsockname()[1]
            store.set(f"place {self._transport.rank}", json.dumps(place))
            server.settimeout(0.05)
            with ThreadPoolExecutor(len(self.rounds)) as threads:
                dials = [threads.submit(self._dial, store, round_) for round_ in self.rounds]
                while len(self._incoming) < len(self.rounds) and not store.check(["failure"]):
                    for dial in filter(lambda x: x.done(), dials):
                        dial.result()
                    if time.monotonic() > self._deadline:
                        raise TimeoutError(f"nobody reached it at {place[0]}")
                    with contextlib.suppress(OSError):
                        self._answer(server.accept()[0])
                for dial in dials if not store.check(["failure"]) else ():
                    dial.result()

    def _password(self, rank: int, round_: int) -> bytes:
        """One address may stand for several machines, so a port alone names nobody."""
        return f"{self._secret} {rank:4} {round_:2}".encode()

    def _answer(self, link: socket.socket) -> None:
        passwords = [self._password(self._transport.rank, round_) for round_ in self.rounds]
        with contextlib.ExitStack() as stranger:
            stranger.enter_context(link).settimeout(2)
            if (given := _receive(link, len(passwords[0]))) in passwords:
                link.sendall(given)
                self._incoming[passwords.index(given)] = link
                stranger.pop_all()

    def _dial(self, store: dist.Store, round_: int) -> None:
        peer = (self._transport.rank + (1 << round_)) % self._transport.size
        key, password, errors = f"place {peer}", self._password(peer, round_), []
        rendezvous.wait_for(lambda: store.check([key]) or store.check(["failure"]), self._transport)
        hosts, port = json.loads(store.get(key)) if store.check([key]) else ((), 0)
        for host in hosts:
            try:
                with contextlib.ExitStack() as stranger:
                    link = socket.create_connection((host, port), CONNECT_SECONDS / len(hosts))
                    stranger.enter_context(link).sendall(password)
                    if _receive(link, len(password)) == password:
                        self._outgoing[round_] = link
                        stranger.pop_all()
                        return
            except OSError as error:
                errors.append(f"{host}: {error}")
        raise ConnectionError(f"rank {peer} did not answer on port {port} ({'; '.join(errors)})")


def _receive(link: socket.socket, most: int) -> bytes:
    if not (received := link.recv(most)):
        raise ConnectionError("the connection was closed")
    return received


def _close(*links: dict[int, socket.socket]) -> None:
    for link in (link for some in links for link in some.values()):
        link.close()
