"""The words of a Schedule: sets of rows, links between ranks, and tensors' places in buffers."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from .spec import Shape, accum_dtype

ALIGNMENT = 16  # Bytes: the widest load, and what TMA asks of addresses and strides.
KV, DKV = ("k", "v"), ("dk", "dv")


class Link(NamedTuple):
    """Who sends rows to whom. Results go back over the same link, but a ring's go on as "sums"."""

    # "team" carries queries and their own keys. Keys that are other tokens go by "key team".
    kind: Literal["ring", "sums", "direct", "gather", "team", "key team"]
    step: int = 0


class Index(NamedTuple):
    """Finds each row of one set in another.

    "pick" finds the sent rows among the own, and "collect" the own among the sent. "order" finds
    the ordered rows among the received, and "unorder" the other way round.
    """

    kind: Literal["pick", "collect", "order", "unorder"]
    link: Link


class Rows(NamedTuple):
    """A set of tokens on a rank.

    "local" is the rank's queries, "own" those of its whole team, and likewise for keys. "early" and
    "late" are own keys, in the backward's two parts. A link has the rows "sent" and "received", as
    they lie on the wire, and those of the latter that a kernel reads, "ordered" as in the pack.
    """

    which: Literal[
        "local", "own", "local keys", "own keys", "early", "late", "sent", "received", "ordered"
    ]
    link: Link | None = None


LOCAL, OWN = Rows("local"), Rows("own")
LOCAL_KEYS, OWN_KEYS = Rows("local keys"), Rows("own keys")
_KEYS_OF = {LOCAL: LOCAL_KEYS, OWN: OWN_KEYS}


class Field(NamedTuple):
    """Some heads of a tensor of [batch, rows, heads, dim], and where they lie in a buffer."""

    buffer: str
    rows: Rows
    heads: range
    dim: int
    dtype: torch.dtype
    # What comes first after the batch: "rows", or "heads" as in lse. On the "wire" rows come before
    # the batch, so that those for one peer are one message.
    order: Literal["rows", "heads", "wire"]
    all_heads: int
    pitch: int  # Elements from one head to the next.
    width: int  # The buffer's bytes for one row.
    offset: int = 0  # Bytes into a row on the wire.
    members: int = 1  # One repeat for each member of a team: further heads or, on the wire, rows.

    @property
    def row_bytes(self) -> int:
        """Of the whole buffer, for each of `rows`."""
        return self.width * (self.members if self.order == "wire" else 1)


Fields = dict[str, Field]  # By tensor: "q", "lse", "dk" and so on.


class Tensors:
    """Lays out the tensors of a Shape, each time in new buffers. `heads` are query heads."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.accum = shape, accum_dtype(shape.dtype)
        self.group, self._numbers = shape.heads // shape.kv_heads, itertools.count()

    def callers(self, names: Sequence[str]) -> Fields:
        """The caller's own tensors, whose buffers have their names."""
        fields = self.dense(names, LOCAL, range(self.shape.heads))
        return {name: x._replace(buffer=name) for name, x in fields.items()}

    def dense(
        self, names: Sequence[str], rows: Rows, heads: range, dtype: torch.dtype | None = None,
        aligned: bool = False,
    ) -> Fields:  # fmt: skip
        """A buffer for each. Kernels write contiguous tensors, and read `aligned` ones."""
        shape, fields = self.shape, {}
        order: Literal["rows", "heads"]
        for name in names:
            buffer, count = f"{name} {next(self._numbers)}", len(self._heads(name, heads))
            if name in ("lse", "dlse", "delta"):
                order, dim, kind = "heads", 1, dtype or self.accum
            else:
                dim = shape.head_dim if name in ("q", "k", "dq", "dk") else shape.v_head_dim
                order, kind = "rows", dtype or (shape.out_dtype if name == "out" else shape.dtype)
            pitch = _aligned(dim, kind.itemsize) if aligned and order == "rows" else dim
            width = shape.batch * count * pitch * kind.itemsize
            its = _KEYS_OF.get(rows, rows) if name in KV + DKV else rows
            fields[name] = Field(buffer, its, range(count), dim, kind, order, count, pitch, width)
        return fields

    def wire(self, names: Sequence[str], rows: Rows, like: Fields, team: int = 1) -> Fields:
        """One buffer, whose rows hold these tensors side by side, each aligned."""
        buffer, fields, width = f"wire {next(self._numbers)}", {}, 0
        read_in_place = rows.link is not None and rows.link.kind == "ring"
        for name in names:
            x, count = like[name], len(like[name].heads)
            pitch = _aligned(x.dim, x.dtype.itemsize) if read_in_place else x.dim
            place = "wire", count, pitch, 0, width, team
            fields[name] = Field(buffer, rows, range(count), x.dim, x.dtype, *place)  # type: ignore[arg-type]
            width += _aligned(self.shape.batch * count * pitch * x.dtype.itemsize, 1)
        return {name: x._replace(width=width) for name, x in fields.items()}

    def sliced(self, fields: Fields, heads: range, team: int = 1) -> Fields:
        """With a `team`, these heads of each member's share."""
        return {n: x._replace(heads=self._heads(n, heads), members=team) for n, x in fields.items()}

    def _heads(self, name: str, heads: range) -> range:
        if name in KV + DKV:
            return range(heads.start // self.group, -(-heads.stop // self.group))
        return heads


def _aligned(count: int, itemsize: int) -> int:
    return count + -count % (ALIGNMENT // itemsize)
