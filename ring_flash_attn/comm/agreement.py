"""Every call makes sure that the ranks are about to do the same thing.

NCCL hangs or corrupts data when they are not. The comparison runs on the host, so it never waits
for the GPU, and it is the only thing that a refused call sends, so the group stays usable.
"""

import hashlib
import os
import struct
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ..planning.seams import NO_SEAMS, Seams
from . import reports
from .channel import Channel
from .order import UNKNOWN, Order, Origin, in_backward
from .reports import Report
from .transport import Transport

T = TypeVar("T")
Fields = dict[str, object]

CHECK_VARIABLE = "RING_FLASH_ATTN_CHECK"
# Where a call has its data before it returns, the ranks also compare how it ended.
_SYNCHRONOUS = ("cpu",)
SEAMS = "seams"  # The one field that need not be equal: it must follow that of the rank before.
# What a stretch of consecutive ranks says: its fields' digest, the first and last call whose
# backward it may be in, and the `Seams` at its two ends.
_SUMMARY = struct.Struct("8s2q4i")
_DIFFERENT = bytes(8)  # In place of the digest, once any of them have disagreed.
_SEAMLESS = struct.pack("4i", *NO_SEAMS)
_CROWDED = (
    "two threads are in calls on one group, whose order may differ between the ranks; "
    "give each thread a group of its own"
)

# By group, so that a channel closes with its group, however long plans keep the transport.
_agreements: "weakref.WeakKeyDictionary[Any, _Agreement | str]" = weakref.WeakKeyDictionary()
_opening: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # Locks.


def agreed(
    transport: Transport,
    check: bool,
    prepare: Callable[[], tuple[T, Fields]],
    finish: Callable[[T], Any] = lambda prepared: prepared,
    forward: int | None = None,
) -> Any:
    """All ranks raise if `prepare` does on any, or if its fields differ. Else they `finish`.

    So whatever can fail belongs in `prepare`, and whatever sends in `finish`. A backward may
    name its `forward`, as `last_call` gave it.
    """
    if not (check and transport.peers) or isinstance(agreement := state(transport), str):
        return finish(prepare()[0])
    return agreement.call(transport, prepare, finish, forward)


def last_call(transport: Transport) -> int | None:
    """Its number, if it was compared and no backward was running."""
    found = _agreements.get(transport.group)
    return found.last if isinstance(found, _Agreement) else None


def state(transport: Transport) -> "_Agreement | str":
    """Collective the first time. A string says why the group's calls are not compared."""
    if (found := _agreements.get(group := transport.group)) is None:
        with _opening.setdefault(group, threading.Lock()):
            found = _agreements[group] = _agreements.get(group) or _open(transport)
    return found


def _open(transport: Transport) -> "_Agreement | str":
    if (setting := os.environ.get(CHECK_VARIABLE) or "1") not in ("0", "1"):
        raise ValueError(f"{CHECK_VARIABLE} is {setting!r}; set it to 0 or 1 on every rank")
    if setting == "0":
        return f"{CHECK_VARIABLE} is 0"
    try:
        return _Agreement(Channel(transport))
    except ConnectionError as error:
        warnings.warn(
            f"the ranks' hosts cannot reach each other ({error}), so their calls are not compared, "
            "and a mismatch may hang or give wrong results; set NCCL_SOCKET_IFNAME to an "
            f"interface that is open between them, or {CHECK_VARIABLE}=0 to go without",
            RuntimeWarning,
            stacklevel=2,
        )
        return str(error)


class _Agreement:
    def __init__(self, channel: Channel) -> None:
        self.channel, self._order, self._turn = channel, Order(), threading.RLock()
        self._crowded, self._failure = False, ""  # Of a call that the others know nothing of yet.
        self.last: int | None = None

    def call(self, transport: Transport, prepare: Any, finish: Any, forward: int | None) -> Any:
        if crowded := not self._turn.acquire(blocking=False):
            self._crowded = True
            self._turn.acquire()
        try:
            try:
                if crowded:
                    raise RuntimeError(_CROWDED)
                prepared, fields = prepare()
            except Exception as error:
                self._compare(transport, reports.of_error(error))
                raise
            backward = in_backward()
            fields = {**fields, "whether a backward is running": backward}
            if forward is None:
                self._compare(transport, fields, self._order.origin() if backward else UNKNOWN)
            else:
                self._compare(transport, fields, (forward, forward))
            self.last = None if backward else self._order.note()
            return self._finish(transport, finish, prepared, fields.get("device") in _SYNCHRONOUS)
        finally:
            self._crowded &= not crowded
            self._turn.release()

    def _finish(self, transport: Transport, finish: Any, prepared: Any, settle: bool) -> Any:
        try:
            result = finish(prepared)
            if self._crowded:  # Other ranks may have let the other thread in first.
                raise RuntimeError(_CROWDED)
        except BaseException as error:
            if transport.stranded or not isinstance(error, Exception):
                self.channel.close()
            elif settle:
                self._compare(transport, reports.of_error(error))
            else:
                self._failure = reports.of_error(error)[reports.ERROR]
            raise
        if settle:
            self._compare(transport, {"the call": "its end"})
        return result

    def _compare(self, transport: Transport, fields: Any, origin: Origin = UNKNOWN) -> None:
        """Raises what the ranks' fields show, unless these hold an error of this rank's own."""
        failure, self._failure, seams = self._failure, "", fields.pop(SEAMS, NO_SEAMS)
        text = "\n".join([*fields, *map(str, fields.values()), str(bool(failure))])
        digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
        summary, heard = _SUMMARY.pack(digest, *origin, *seams), []
        for round_ in self.channel.rounds:  # Each doubles the stretch that ends with this rank.
            heard.append(theirs := self.channel.swap(round_, summary))
            if theirs != summary or not summary.endswith(_SEAMLESS):
                summary = _joined(theirs, summary)
        if transport.size == 1 << len(heard) and not summary.endswith(_SEAMLESS):
            # The stretch is the whole ring, but for one seam.
            summary = _joined(summary, summary)
        if not summary.startswith(_DIFFERENT):
            return

        report: Report = {name: str(value)[: reports.LONGEST] for name, value in fields.items()}
        neighbours, _, _, *before = _SUMMARY.unpack(heard[0])
        if neighbours == digest and not seams.follows(Seams(*before)):
            report = reports.of_error(ValueError(seams.mismatch(Seams(*before))))
        report |= {reports.FAILURE: failure} if failure else {}
        report |= {reports.ORIGIN: str(origin[1])} if origin != UNKNOWN else {}
        everyones = reports.gather(report, transport.rank, self.channel)
        if reports.ERROR not in fields:
            raise reports.explain(everyones)


def _joined(earlier: bytes, later: bytes) -> bytes:
    """The summary of two stretches of ranks that adjoin."""
    digest, first, last, *before = _SUMMARY.unpack(earlier)
    later_digest, later_first, later_last, *after = _SUMMARY.unpack(later)
    first, last = max(first, later_first), min(last, later_last)
    fit = digest == later_digest and first <= last and Seams(*after).follows(Seams(*before))
    return _SUMMARY.pack(digest if fit else _DIFFERENT, first, last, *before[:2], *after[2:])
