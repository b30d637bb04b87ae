"""`attention`, `gather` and `merge`. docs/reference.md defines what their arguments mean."""

from typing import Any

import torch
from torch import Tensor

from .comm.transport import transport_of
from .kernels.merge import merge_rows
from .planning.layout import Layout
from .planning.mask import Mask
from .runtime import gather as collective
from .runtime.call import Arguments, Sharding, is_dtensor
from .runtime.op import attend
from .runtime.run import result_shapes
from .runtime.validate import check_like


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    *,
    group: Any = None,
    mask: Mask | None = None,
    kv_layout: Layout | None = None,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    scale: float | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    deterministic: bool = False,
    strategy: str = "auto",
    backend: str = "auto",
    check: bool = True,
    return_lse: bool = False,
) -> Any:
    """Exact attention over a sequence that is split across the ranks of `group`.

    Every rank calls it with its own tokens, and gets the result for those tokens.

    Args:
        q: `[tokens, heads, head_dim]` or `[batch, tokens, heads, head_dim]`, with any strides.
            For tensor parallel, `q`, `k`, `v` and the results are DTensors that are split by heads.
        k: Like `q`, with a number of heads that divides `q`'s.
        v: Like `k`, with a head size of its own.
        layout: Which tokens each rank holds. With no `mask`, a token sees only its own document.
        group: A process group or 1-D `DeviceMesh`. By default all ranks, if there are any.
        mask: Which keys each query sees, in place of the documents, `causal` and `window`.
        kv_layout: Which keys each rank holds, if they are not the queries' tokens. It has as many
            documents as `layout`, and a document's last query lines up with its last key.
        causal: A token sees no later token.
        window: How far a token sees to the left and right, inclusive; -1 is unbounded.
        scale: The factor of `q . k`. By default `head_dim ** -0.5`.
        softcap: If positive, scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: `[heads]`, or a row of them for each batch row or document.
        sinks: `[heads]`: one more logit in every row, which has no value.
        dropout_p: The share of weights to drop. The mask is the same however the tokens are split.
        seed: For dropout. By default the first rank draws one from the generator of `q`'s device.
        deterministic: Give the same bits on every run.
        strategy: "ring", "direct", "allgather" or "ulysses"; "auto" chooses.
        backend: "hopper", "vendor", "triton" or "torch"; "auto" takes the first that can.
        check: Compare the arguments between the ranks first. Without it, a mismatch can hang.
        return_lse: Return the rows' log-sum-exp too.

    Returns:
        `out`, shaped like `q` with `v`'s head size; or with `return_lse`, `(out, lse)`, where `lse`
        is `[heads, tokens]` or `[batch, heads, tokens]` in fp32. Both are differentiable.

    Raises:
        ValueError: On every rank, if any rank's input is bad or the ranks disagree.
    """
    arguments, split = Arguments(), None
    if is_dtensor(q):
        from .runtime.dtensor import HeadSplit  # It takes a while to import.

        split = HeadSplit(q, v, group, arguments)  # type: ignore[arg-type]
        q, k, v = split.local("q", q), split.local("k", k), split.local("v", v)
        sinks = split.per_head("sinks", sinks)
        alibi_slopes = split.per_head("alibi_slopes", alibi_slopes)
    keys = None if kv_layout is None else arguments.layout(kv_layout, "kv_layout")
    sharding = Sharding("layout", arguments.layout(layout), keys)
    return_lse = arguments.flag("return_lse", return_lse)
    call = arguments.call(
        q, k, v, sharding, group=group, causal=causal, window=window, scale=scale, softcap=softcap,
        alibi_slopes=alibi_slopes, sinks=sinks, dropout_p=dropout_p, seed=seed,
        deterministic=deterministic, strategy=strategy, backend=backend, check=check, mask=mask,
    )  # fmt: skip
    out, lse = split.results(*attend(split.reseeded(call))) if split else attend(call)
    return (out, lse) if return_lse else out


def gather(
    x: Tensor, layout: Layout, group: Any = None, dim: int = 0, *, check: bool = True
) -> Tensor:
    """Every rank's `x`, joined along `dim` in global order, on every rank.

    The backward sums all ranks' gradients. So a loss that every rank computes alike has the right
    gradients once they are averaged over the ranks, as DDP and FSDP do.
    """
    return collective.gather(x, layout, transport_of(group), dim, check)


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """From the same queries' attention over two separate sets of keys, that over both.

    Shapes are those that `attention` returns. The result is differentiable, and is rounded once,
    to the wider type of `out_a` and `out_b`: keep a running result in fp32.
    """
    given = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
    for name, x in given.items():
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} is a {type(x).__name__}; pass a tensor")
    if out_a.dim() not in (3, 4):
        raise ValueError(
            f"out_a has shape {tuple(out_a.shape)}; "
            "pass [tokens, heads, head_dim] or [batch, tokens, heads, head_dim]"
        )
    for (name, x), shape in zip(given.items(), result_shapes(out_a, out_a) * 2, strict=True):
        check_like(name, x, shape, out_a.device)

    out, lse = merge_rows(out_a, lse_a.mT[..., None], out_b, lse_b.mT[..., None])
    return out.to(torch.promote_types(out_a.dtype, out_b.dtype)), lse[..., 0].mT.contiguous()
