"""Tensor parallel: heads do not interact, so each rank attends with the heads that it holds."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..comm.transport import group_name, transport_named
from .call import Arguments, Call
from .run import result_shapes

_SALT = 0x9E3779B97F4A7C15


class HeadSplit:
    """How q, k and v lie on their mesh. Complaints go to `arguments`."""

    def __init__(self, q: DTensor, v: Any, group: Any, arguments: Arguments) -> None:
        self._q, self._mesh, self._arguments = q, q.device_mesh, arguments
        self._shapes = result_shapes(q, v if isinstance(v, Tensor) else q)
        # For each dimension of the mesh, what it splits, counted from the end. 0 is nothing.
        self._dims = [p.dim % q.dim() - q.dim() if type(p) is Shard else 0 for p in q.placements]
        self._parts, self._part = 1, 0
        for n, (placement, dim) in enumerate(zip(q.placements, self._dims, strict=True)):
            shared, same = _overlap(self._mesh.get_group(n).group_name, group_name(group))
            if dim == -2 and not shared:
                self._parts *= self._mesh.size(n)
                self._part = self._part * self._mesh.size(n) + self._mesh.get_local_rank(n)
            elif not (placement.is_replicate() or (dim == -3 and same)):
                self._complain(
                    f"q has placements {q.placements}; split only its heads, over ranks outside "
                    "the group, and pass the ranks that split the tokens, as in group=mesh['cp']"
                )

    def local(self, name: str, x: Any) -> Any:
        if not isinstance(x, DTensor):
            self._complain(f"q is a DTensor, but {name} is not; pass all three alike")
            return x
        if (x.device_mesh, x.placements) != (self._mesh, self._q.placements):
            self._complain(
                f"{name} has placements {x.placements} on {x.device_mesh}, but q "
                f"{self._q.placements} on {self._mesh}; split them alike"
            )
        elif x.dim() > 1 and x.shape[-2] % self._parts:
            self._complain(
                f"{name} has {x.shape[-2]} heads, which {self._parts} ranks cannot share equally; "
                "repeat the K/V heads, or split over fewer ranks"
            )
        return x.to_local()

    def per_head(self, name: str, x: Any) -> Any:
        """This rank's heads of sinks or slopes. A plain tensor has all heads."""
        if not isinstance(x, Tensor) or self._arguments.error:
            return x
        heads, mesh = self._q.shape[-2], getattr(x, "device_mesh", self._mesh)
        if x.shape[-1:] != (heads,) or mesh != self._mesh:
            self._complain(
                f"{name} has shape {tuple(x.shape)} on {mesh}; pass a value for each of the "
                f"{heads} heads, as a plain tensor or on q's {self._mesh}"
            )
            return x
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self._mesh, [Replicate()] * self._mesh.ndim)
        mine = [Shard(x.dim() - 1) if dim == -2 else Replicate() for dim in self._dims]
        grads = [Partial() if dim == -3 else p for dim, p in zip(self._dims, mine, strict=True)]
        return x.redistribute(self._mesh, mine).to_local(grad_placements=grads)

    def reseeded(self, call: Call) -> Call:
        """Dropout counts heads from 0 on every rank, so one seed would repeat its pattern."""
        salt = self._part * _SALT % 2**62
        tensor, number = (None if x is None else x ^ salt for x in (call.seed_tensor, call.seed))
        return call._replace(seed_tensor=tensor, seed=number)  # type: ignore[arg-type]

    def results(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        swapped = [Shard(lse.dim() + {-2: -2, -3: -1}[n]) if n else Replicate() for n in self._dims]
        return self._wrap(out, self._q.placements, 0), self._wrap(lse, swapped, 1)

    def _wrap(self, x: Tensor, placements: Any, which: int) -> Tensor:
        shape = torch.Size(self._shapes[which])
        strides = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
        return DTensor.from_local(x, self._mesh, placements, shape=shape, stride=strides)

    def _complain(self, message: str) -> None:
        self._arguments.error = self._arguments.error or message


@torch.compiler.assume_constant_result
def _overlap(dimension: str, group: str) -> tuple[bool, bool]:
    """Whether the two groups have another rank in common, and whether they are the same ranks."""
    ours, theirs = (transport_named(name).members for name in (group, dimension))
    return bool({*ours} & {*theirs} - {dist.get_rank()}), ours == theirs
