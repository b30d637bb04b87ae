"""Rows that hold no token, or one that the mask hides. They may hold anything, even NaN."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..kernels.launch import Memory
from ..kernels.tables import Tables
from ..planning.boundaries import Array
from ..planning.layers import Layer
from ..planning.layout import Layout
from ..planning.runs import Ranges
from ..planning.spec import Spec


def padded(x: Tensor, rows: int, dim: int = -3, fill: float = 0.0) -> Tensor:
    return F.pad(x, (0, 0) * (-1 - dim) + (0, rows), value=fill) if rows else x


class Hidden:
    """A rank's queries that see nothing, and its keys that nothing sees.

    Kernels compute whole tiles and give such rows the weight 0, but 0 times NaN is NaN. So the
    kernels get copies with zeros there.
    """

    def __init__(self, spec: Spec, rank: int, tables: Tables) -> None:
        self._tables = tables
        self._queries = _unseen([layer.transposed for layer in spec.layers], spec.layout, rank)
        self._keys = _unseen(spec.layers, spec.key_layout, rank)

    def zeroed(self, given: Memory, sinks: bool) -> Memory:
        given = dict(given)
        if self._queries.any():
            hidden = self._tables.upload("hidden queries", lambda: self._queries)
            for name in given.keys() & {"q", "dout"}:
                given[name] = given[name].masked_fill(hidden[:, None, None], 0)
            if "dlse" in given and not sinks:  # With sinks, such a row's lse is the sink.
                given["dlse"] = given["dlse"].masked_fill(hidden, 0)
        if self._keys.any():
            hidden = self._tables.upload("hidden keys", lambda: self._keys)
            for name in "kv":
                given[name] = given[name].masked_fill(hidden[:, None, None], 0)
        return given


def _unseen(layers: list[Layer], layout: Layout, rank: int) -> Array:
    """For each of the rank's tokens, whether it is outside all the layers' columns."""
    seen, token = Ranges.united([layer.columns for layer in layers]), layout._cut.indices(rank)
    return np.searchsorted(seen.first, token, "right") == np.searchsorted(seen.stop, token, "right")
