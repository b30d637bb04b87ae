"""Which forward a backward belongs to, in terms that the ranks can compare.

Autograd numbers its nodes as it makes them. Those numbers differ between ranks, but not how many
of a group's calls came before a node. That count names the forward of whichever node is running:
ours, a compiled graph's, a user's own Function, or a checkpoint that recomputes a call.
"""

import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import torch

UNKNOWN = -1
_REMEMBERED = 2**16  # Calls, at least.


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


class Order:
    def __init__(self) -> None:
        self._marks: list[int] = []  # For each call, the number of the next node.
        self._forgotten = 0
        self._threads: set[threading.Thread] = set()  # Each has numbers of its own.
        self._outermost: tuple[int, Callable[[], Any]] = -1, lambda: None

    def note(self) -> None:
        """A call outside any backward, which all ranks have made."""
        self._marks.append(torch._C._autograd._get_sequence_nr())
        if len(self._threads) < 2:
            self._threads.add(threading.current_thread())
        if len(self._marks) == 2 * _REMEMBERED:
            self._marks, self._forgotten = self._marks[_REMEMBERED:], self._forgotten + _REMEMBERED

    def origin(self) -> int:
        """In a backward: the calls that came before the running node was made."""
        node: Any = torch._C._current_autograd_node()
        if node is None or len(self._threads) != 1 or self._nested():
            return UNKNOWN
        count = bisect_right(self._marks, node._sequence_nr())
        return UNKNOWN if self._forgotten and not count else self._forgotten + count

    def _nested(self) -> bool:
        """A reentrant checkpoint makes nodes on autograd's thread, once it has been compared."""
        task = torch._C._current_graph_task_id()
        if self._outermost[1]() is None:
            # A backward owns its callbacks, so this one lives just as long, even if that raises.
            torch.autograd.Variable._execution_engine.queue_callback(callback := lambda: None)
            self._outermost = task, weakref.ref(callback)
        return task != self._outermost[0]
