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


def zero_hidden_rows(given: Memory, spec: Spec, rank: int, tables: Tables, sinks: bool) -> Memory:
    """Copies, with zeros for the queries that see nothing and for the keys that nothing sees.

    Kernels compute whole tiles and give such rows the weight 0, but 0 times NaN is NaN.
    """
    queries, keys = tables.derive("hidden rows", lambda: _hidden_rows(spec, rank, tables))
    given = dict(given)
    for name, hidden in (("q", queries), ("dout", queries), ("k", keys), ("v", keys)):
        if hidden is not None and name in given:
            given[name] = given[name].masked_fill(hidden[:, None, None], 0)
    if queries is not None and "dlse" in given and not sinks:  # With sinks, their lse is the sink.
        given["dlse"] = given["dlse"].masked_fill(queries, 0)
    return given


def _hidden_rows(spec: Spec, rank: int, tables: Tables) -> list[Tensor | None]:
    """Among the rank's queries, and among its keys. None where there are none."""
    found = {
        "hidden queries": _unseen([layer.transposed for layer in spec.layers], spec.layout, rank),
        "hidden keys": _unseen(spec.layers, spec.key_layout, rank),
    }
    return [tables.upload(name, x.copy) if x.any() else None for name, x in found.items()]


def _unseen(layers: list[Layer], layout: Layout, rank: int) -> Array:
    """For each of the rank's tokens, whether it is outside all the layers' columns."""
    seen, token = Ranges.united([layer.columns for layer in layers]), layout._cut.indices(rank)
    return np.searchsorted(seen.first, token, "right") == np.searchsorted(seen.stop, token, "right")
