"""Which forward a backward belongs to, in terms that the ranks can compare.

A group numbers its calls. Where a backward was not handed its forward's number, autograd's count
of nodes tells. That differs between ranks, but not which calls were made inside a node: ours, a
compiled graph's, a user's own Function, or a checkpoint that recomputes them.
"""

import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import torch

Origin = tuple[int, int]  # The first and last call that it may be. Compiled graphs hold several.
UNKNOWN: Origin = 0, 2**62
_REMEMBERED = 2**16  # Calls, at least.


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


class Order:
    def __init__(self) -> None:
        self._marks: list[int] = []  # For each call, the number of the next node.
        self._forgotten = 0
        self._threads: set[threading.Thread] = set()  # Each has numbers of its own.
        self._outermost: tuple[int, Callable[[], Any]] = -1, lambda: None

    def note(self) -> int:
        """Numbers a call outside any backward, which all ranks have made."""
        self._marks.append(torch._C._autograd._get_sequence_nr())
        if len(self._threads) < 2:
            self._threads.add(threading.current_thread())
        if len(self._marks) == 2 * _REMEMBERED:
            self._marks, self._forgotten = self._marks[_REMEMBERED:], self._forgotten + _REMEMBERED
        return self._forgotten + len(self._marks) - 1

    def origin(self) -> Origin:
        """In a backward: the calls that were made as the running node was."""
        node: Any = torch._C._current_autograd_node()
        if node is None or len(self._threads) != 1 or self._nested():
            return UNKNOWN
        # A checkpoint that is not reentrant recomputes for any node. Its backward is compared.
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            return UNKNOWN
        first, stop = (bisect_right(self._marks, node._sequence_nr() + n) for n in (0, 1))
        if self._forgotten and not first:
            return UNKNOWN
        return self._forgotten + first, self._forgotten + max(first, stop - 1)

    def _nested(self) -> bool:
        """A reentrant checkpoint makes nodes on autograd's thread, once it has been compared."""
        task = torch._C._current_graph_task_id()
        if self._outermost[1]() is None:
            # A backward owns its callbacks, so this one lives just as long, even if that raises.
            torch.autograd.Variable._execution_engine.queue_callback(callback := lambda: None)
            self._outermost = task, weakref.ref(callback)
        return task != self._outermost[0]
