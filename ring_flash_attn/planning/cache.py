"""A least-recently-used cache that is bounded by size as well as by count."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Weights are in tokens. Two entries always stay: a model may alternate between two masks."""

    def __init__(self, max_entries: int = 32, max_weight: int = 2**23) -> None:
        self._max_entries, self._room = max_entries, max_weight
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.RLock()  # Autograd runs the backward on threads of its own.

    def get(self, key: Hashable, build: Callable[[], T], weight: int = 0) -> T:
        with self._lock:
            if (found := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
                return found[0]
            self._entries[key] = (value := build()), weight
            self._room -= weight
            while len(self) > self._max_entries or (self._room < 0 and len(self) > 2):
                self._room += self._entries.popitem(last=False)[1][1]
            return value

    def __len__(self) -> int:
        return len(self._entries)
