"""Reading and writing a plan's choice of rows, by a view where they are consecutive."""

from torch import Tensor

from ..kernels.upload import upload
from ..planning.plans import Rows


def take(x: Tensor, rows: Rows, dim: int = 1) -> Tensor:
    if rows.as_slice is not None:
        return x if len(rows) == x.shape[dim] else x.narrow(dim, rows.as_slice.start, len(rows))
    return x.index_select(dim, _index(rows, x))


def put(x: Tensor, rows: Rows, values: Tensor, dim: int = 1) -> None:
    if rows.as_slice is not None:
        take(x, rows, dim).copy_(values)
    else:
        x.index_copy_(dim, _index(rows, x), values)


def add(x: Tensor, rows: Rows, values: Tensor, dim: int = 1) -> None:
    if rows.as_slice is not None:
        take(x, rows, dim).add_(values)
    else:
        x.index_add_(dim, _index(rows, x), values)


def _index(rows: Rows, x: Tensor) -> Tensor:
    return upload(rows, "index", x.device, lambda: [rows.index])[0]
