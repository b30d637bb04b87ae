"""A least-recently-used cache that is bounded by size as well as by count."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Weights are in tokens. Two entries always stay: a model may alternate between two masks."""

    def __init__(self, max_entries: int = 32, max_weight: int = 2**23) -> None:
        self._max_entries, self._max_weight = max_entries, max_weight
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.RLock()  # Autograd runs the backward on threads of its own.

    def get(self, key: Hashable, build: Callable[[], T], weight: int = 0) -> T:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = build(), weight
                while len(self._entries) > 2 and self._overfull():
                    self._entries.popitem(last=False)
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def _overfull(self) -> bool:
        weight = sum(weight for _, weight in self._entries.values())
        return len(self._entries) > self._max_entries or weight > self._max_weight

    def __len__(self) -> int:
        return len(self._entries)
