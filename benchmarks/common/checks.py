"""What the benchmarks do before they time a call: hold its results to the accuracy rule.

The package is imported late, because the process that runs its namesake imports this file too.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Results = Mapping[str, Tensor]
GRADIENTS = "dq", "dk", "dv"


def require(what: str, found: Results, exact: Results, plain: Results) -> None:
    """`exact` and `plain` are the reference's results, in fp64 and in the inputs' type."""
    from ring_flash_attn import reference

    verdicts = reference.judge({"out": plain["out"], **found}, dict(exact), dict(plain))
    if wrong := {name: verdicts[name] for name in found if not verdicts[name].passed}:
        raise ArithmeticError(f"{what} breaks the accuracy rule: {wrong}")


def references(tensors: Sequence[Tensor], **options: Any) -> tuple[Results, Results]:
    """`exact` and `plain` for q, k, v and perhaps dout."""
    from ring_flash_attn import reference

    given = *tensors[:3], reference.Options(**options), *tensors[3:]
    return reference.evaluate(*given), reference.evaluate(*given, dtype=tensors[0].dtype)


def causal_shard(
    what: str,
    gradients: Callable[[list[Tensor]], Sequence[Tensor]],
    layout: Any,
    rank: int,
    shape: tuple[int, int, int],
    device: torch.device,
) -> None:
    """Checks what `gradients` returns for one rank's q, k, v and dout: dq, and perhaps dk and dv.

    `shape` is the query heads, the K/V heads and the head size. Every rank of `layout` calls it.
    """
    generator, (heads, kv_heads, size) = torch.Generator().manual_seed(0), shape
    tensors = [
        torch.randn(1, layout.num_tokens, n, size, generator=generator).to(device, torch.bfloat16)
        for n in (heads, kv_heads, kv_heads, heads)
    ]
    found = gradients([layout.shard(x, rank, 1) for x in tensors])
    exact, plain = (
        {name: layout.shard(x[name], rank, 1) for name in ("out", *GRADIENTS)}
        for x in references(tensors, cu_seqlens=layout._boundaries, causal=True)
    )
    require(what, dict(zip(GRADIENTS, found, strict=False)), exact, plain)
