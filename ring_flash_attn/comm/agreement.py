"""Every call makes sure that the ranks are about to do the same thing.

NCCL hangs or corrupts data when they are not. The exchange runs on the host, so it never waits
for the GPU, and it is the only thing a refused call sends, so the group stays usable.
"""

import contextlib
import hashlib
import json
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .transport import Transport

T = TypeVar("T")
Fields = dict[str, object]

# By group, so that a channel closes with its group, however long plans keep the transport.
_channels: "weakref.WeakKeyDictionary[Any, _Channel]" = weakref.WeakKeyDictionary()


def agreed(transport: Transport, check: bool, validate: Callable[[], tuple[T, Fields]]) -> T:
    """Run `validate` on every rank. All raise if it fails on any, or if their fields differ."""
    if not (check and transport.peers):
        return validate()[0]

    if (channel := _channels.get(transport.group)) is None:
        channel = _channels[transport.group] = _Channel(transport)
    try:
        result, fields = validate()
    except Exception as error:
        channel.compare({"error": str(error)})
        raise
    if reports := channel.compare({name: str(value) for name, value in fields.items()}):
        raise ValueError(_explain(reports))
    return result


class _Channel:
    """A private gloo group. `new_group` would deadlock unless the whole world called it."""

    def __init__(self, transport: Transport) -> None:
        store = dist.PrefixStore("ring_flash_attn", transport.group.get_group_store())
        self._rank, self._size, timeout = transport.rank, transport.size, _timeout(transport.group)
        try:
            self._gloo: Any = dist.ProcessGroupGloo(store, self._rank, self._size, timeout)
        except RuntimeError as error:
            raise RuntimeError(
                "the ranks could not connect over gloo to compare their arguments. Either a rank "
                "did not make this call, or the machines cannot reach each other by their host "
                f"names: set GLOO_SOCKET_IFNAME to the network interface, such as eth0 ({error})"
            ) from error
        # A store can outlive its group, and a successor would then dial this rank's old address.
        self._max([0])
        with contextlib.suppress(RuntimeError):  # Not every kind of store can delete.
            store.delete_key(f"0/{self._rank}")

    def compare(self, report: dict[str, str]) -> list[dict[str, str]]:
        """Nothing if all ranks' reports are equal, else all of them."""
        text = json.dumps(report)
        digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")
        highest, negated_lowest, longest = self._max([digest, -digest, len(text)])
        if highest == -negated_lowest:
            return []
        return [json.loads(text) for text in self._gather(text, longest)]

    def _max(self, values: list[int]) -> list[int]:
        """Each round doubles the ranks heard from. gloo's all-reduce takes 2 (size - 1) hops."""
        theirs = torch.empty(len(values), dtype=torch.int64, device="cpu")
        for round_ in range((self._size - 1).bit_length()):
            mine, distance = torch.tensor(values, device="cpu"), 1 << round_
            with _explaining_silence():
                arrival = self._gloo.recv([theirs], (self._rank - distance) % self._size, round_)
                self._gloo.send([mine], (self._rank + distance) % self._size, round_).wait()
                arrival.wait()
            values = list(map(max, values, theirs.tolist()))
        return values

    def _gather(self, text: str, width: int) -> list[str]:
        mine = torch.frombuffer(bytearray(text.ljust(width), "ascii"), dtype=torch.uint8)
        everyones = [torch.empty_like(mine) for _ in range(self._size)]
        with _explaining_silence():
            self._gloo.allgather([everyones], [mine]).wait()
        return [x.numpy().tobytes().decode() for x in everyones]


@contextlib.contextmanager
def _explaining_silence() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "a rank of the group has died, or did not make this call within the group's timeout; "
            f"every rank must make the same calls in the same order ({error})"
        ) from error


def _timeout(group: Any) -> Any:
    """The timeout that the group was made with, which PyTorch keeps only on its back ends."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except AttributeError:
        return dist.default_pg_timeout


def _explain(reports: list[dict[str, str]]) -> str:
    def by_value(field: str) -> dict[str, list[int]]:
        ranks: dict[str, list[int]] = {}
        for rank, report in enumerate(reports):
            if field in report:
                ranks.setdefault(report[field], []).append(rank)
        return ranks

    if errors := by_value("error"):
        return "\n".join(f"on {_name(ranks)}: {error}" for error, ranks in errors.items())
    differences = [
        f"{field}: " + ", but ".join(f"{x} on {_name(ranks)}" for x, ranks in values.items())
        for field in reports[0]
        if len(values := by_value(field)) > 1
    ]
    return f"the ranks disagree on {'; and on '.join(differences)}; pass the same on every rank"


def _name(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
