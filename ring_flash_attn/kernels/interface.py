"""What the engine asks of a back end.

Tensors are `[batch, tokens, heads, head_dim]`; `lse` and `delta` are `[batch, heads, tokens]`.
Inputs may have any strides. Outputs, `lse` and `delta` are contiguous.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..planning.spans import Block
from .upload import upload


def accum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are kept."""
    return dtype if dtype == torch.float64 else torch.float32


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which takes a microsecond even to do nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def out_dtype(dtype: torch.dtype, dropout_p: float) -> torch.dtype:
    """The type of the output that the backward gets.

    Where one key has all the weight, `out . dout` must cancel `v . dout`. That is exact while `out`
    is `v`, but not once dropout has scaled it and it has been rounded.
    """
    return accum_dtype(dtype) if dropout_p else dtype


@dataclass(frozen=True)
class Scoring:
    """How products become weights, besides the mask."""

    scale: float
    softcap: float = 0.0
    slopes: Tensor | None = None  # [batch, documents, heads]
    sinks: Tensor | None = None  # [heads], contiguous
    dropout_p: float = 0.0
    seed: Tensor | None = None  # One int64, on the device.
    first_head: int = 0  # Where head 0 lies in the whole call, for dropout.

    def for_heads(self, heads: slice) -> "Scoring":
        return replace(
            self,
            slopes=None if self.slopes is None else self.slopes[..., heads],
            sinks=None if self.sinks is None else self.sinks[heads],
            first_head=self.first_head + heads.start,
        )

    def row_slopes(self, block: Block) -> Tensor | None:
        """The ALiBi slope of each query, laid out like `lse`."""
        if self.slopes is None:
            return None
        documents = block.queries.document
        index = upload(block.spans, "documents", self.slopes.device, lambda: [documents])[0]
        return self.slopes.transpose(1, 2).index_select(2, index).contiguous()


class Saved(NamedTuple):
    """What the backward knows about each query."""

    dout: Tensor
    q: Tensor
    lse: Tensor
    delta: Tensor  # The row's sum of out * dout, less the gradient of its lse.
    out: Tensor | None = None  # For `vendor`, if it is at hand and lse has no gradient.

    def for_heads(self, heads: slice) -> "Saved":
        lse, delta = (x[:, heads].contiguous() for x in (self.lse, self.delta))
        out = None if self.out is None else self.out[:, :, heads]
        return Saved(self.dout[:, :, heads], self.q[:, :, heads], lse, delta, out)


def global_indices(block: Block, device: torch.device) -> tuple[Tensor, ...]:
    """Where the block's queries and keys lie in the pack, as int32."""
    indices = block.queries.token, block.keys
    return upload(block.spans, "indices", device, lambda: [x.astype("int32") for x in indices])


class Backend(Protocol):
    """A module with these functions. `forward` and `backward` never get an empty block."""

    def refusal(self, q: Tensor, v: Tensor, scoring: Scoring, deterministic: bool) -> str | None:
        """Why it cannot do this call, if it cannot."""

    def readable(self, x: Tensor) -> Tensor:
        """`x`, or a copy if the kernels cannot read it in place. Saves a copy for every block."""

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        block: Block,
        scoring: Scoring,
        out: Tensor,
        lse: Tensor,
        carry: bool,
    ) -> None:
        """With `carry`, merge the block into (out, lse). Else overwrite them, counting sinks."""

    def delta(self, out: Tensor, dout: Tensor) -> Tensor:
        """The sum of `out * dout` over each row, in the wide type."""

    def backward(
        self,
        saved: Saved,
        k: Tensor,
        v: Tensor,
        block: Block,
        scoring: Scoring,
        dq: Tensor,
        dk: Tensor,
        dv: Tensor,
    ) -> None:
        """Overwrite `dk` and `dv`, and add to the wide `dq`, which lacks the factor `scale`."""


@dataclass(frozen=True)
class Kernels:
    """A back end bound to a call's scoring. Empty blocks end here."""

    backend: Backend
    scoring: Scoring

    def for_heads(self, heads: slice) -> "Kernels":
        return Kernels(self.backend, self.scoring.for_heads(heads))

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, out: Tensor, lse: Tensor, carry: bool
    ) -> None:
        if block.spans.pairs and q.numel():
            self.backend.forward(q, k, v, block, self.scoring, out, lse, carry)
        elif not carry:
            out.zero_()
            lse[:] = -torch.inf if self.scoring.sinks is None else self.scoring.sinks[:, None]

    def backward(
        self, saved: Saved, k: Tensor, v: Tensor, block: Block, dq: Tensor, dk: Tensor, dv: Tensor
    ) -> None:
        if block.spans.pairs and saved.q.numel():
            self.backend.backward(saved, k, v, block, self.scoring, dq, dk, dv)
        else:
            dk.zero_()
            dv.zero_()

    def finish_dq(self, total: Tensor, dq: Tensor) -> Tensor:
        """Scale the sum and round it into `dq`, in one pass."""
        return torch.mul(total, self.scoring.scale, out=dq)
