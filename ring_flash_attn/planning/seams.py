"""Whether one pack explains the llama3 arguments of all ranks, each of which states only its own.

It does if each rank's documents have the keys that lie with their queries, and neighbours say the
same of any document that crosses from one to the other.
"""

from typing import NamedTuple

import numpy as np

from .boundaries import Array

# In place of a document's [start, stop): there is none, or the rank's arguments fit no pack.
_NONE, _ASTRAY = (-1, -1), (-2, -2)
_UNKNOWN = 0  # A causal rank is not told where a document stops, or whether its last goes on.


class Seams(NamedTuple):
    """The documents that cross into a rank's rows and out of them. Each number fits an int32."""

    in_start: int
    in_stop: int
    out_start: int
    out_stop: int

    @classmethod
    def of(cls, queries: Array, keys: Array, start: int, stop: int, causal: bool) -> "Seams":
        """For a rank that holds the rows [start, stop). `keys` are global boundaries."""
        held = np.flatnonzero(np.diff(queries))
        if not held.size:
            return NO_SEAMS
        first, last = keys[held], keys[held + 1]
        # Only the ends of a rank's rows cut a document, and a causal one's keys end with them.
        cut = first.clip(min=start), last if causal else last.clip(max=stop)
        if not np.array_equal(cut, (queries[held] + start, queries[held + 1] + start)):
            return cls(*_ASTRAY, *_NONE)
        head, tail = ((int(first[n]), _UNKNOWN if causal else int(last[n])) for n in (0, -1))
        crosses = last[-1] == stop if causal else last[-1] > stop
        return cls(*(head if first[0] < start else _NONE), *(tail if crosses else _NONE))

    def follows(self, before: "Seams") -> bool:
        """The first rank follows the last."""
        return self[:2] == before[2:] or (self[:2] == _NONE and before.out_stop == _UNKNOWN)

    def mismatch(self, before: "Seams") -> str:
        """Why it does not follow the rank before."""
        fault = (
            "give a document other keys than its own"
            if self[:2] == _ASTRAY
            else f"differ on the document that crosses into this rank: {_describe(*self[:2])} "
            f"here, but {_describe(*before[2:])} on the rank before"
        )
        return (
            f"cu_seqlens_k and local_k_slice {fault}; pass what "
            "llama3_flash_attn_prepare_cu_seqlens returns for each rank, given the same "
            "cu_seqlens on all, the rank inside the group, and this call's causal"
        )


NO_SEAMS = Seams(*_NONE, *_NONE)


def _describe(start: int, stop: int) -> str:
    if (start, stop) == _NONE:
        return "there is none"
    return f"it runs from token {start}" + f" to {stop}" * (stop != _UNKNOWN)
