"""`moba_attention`."""

from typing import Any

from torch import Tensor

from ..planning.layout import Layout
from ..planning.limits import MAX_TOKENS, is_integer
from ..runtime.call import Arguments, Call, Sharding
from . import run
from .plan import Settings

STRATEGIES = ("auto", "ring", "direct", "allgather")


def moba_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    *,
    chunk_size: int,
    top_k: int,
    group: Any = None,
    scale: float | None = None,
    deterministic: bool = False,
    strategy: str = "auto",
    backend: str = "auto",
    check: bool = True,
    return_chunks: bool = False,
) -> Any:
    """Causal attention in which each query reads only a few chunks of its past.

    Each document is cut into chunks from its start. For each query token and head, a past chunk
    scores `q . mean(its keys)`. The query attends, under one softmax, to its own chunk and to the
    `top_k - 1` best past chunks, the earlier on a tie. No gradient flows through the choice.

    Args:
        chunk_size: The tokens in a chunk. From 128 to 4,096 is fast.
        top_k: The chunks that a query reads, its own included. 0 reads all: dense attention.
        strategy: "ring", "direct" or "allgather"; "auto" chooses.
        return_chunks: Return the choice too.

    The other arguments are those of `attention`.

    Returns:
        `out`, shaped like `q` with `v`'s head size; or with `return_chunks`, `(out, chunks)`. In
        place of the head size, the int32 `chunks` has the past chunks that the query read, counted
        from the start of its document, ascending, and then -1 where it had too few.

    Raises:
        ValueError: On every rank, if any rank's input is bad or the ranks disagree.
    """
    arguments = Arguments()
    call = describe(
        arguments, q, k, v, layout, chunk_size, top_k, return_chunks, group=group, scale=scale,
        deterministic=deterministic, strategy=arguments.choice("strategy", strategy, STRATEGIES),
        backend=backend, check=check,
    )  # fmt: skip
    return run.apply(call)


def describe(
    arguments: Arguments, q: Any, k: Any, v: Any, layout: Any, chunk_size: Any, top_k: Any,
    return_chunks: Any,
    **options: Any,
) -> Call:  # fmt: skip
    """As for `attention`, nothing raises here: a complaint waits until all ranks can raise."""

    def count(name: str, value: Any, least: int, remedy: str) -> int:
        if is_integer(value) and value >= least:
            return min(int(value), MAX_TOKENS)
        arguments.complain(name, value, remedy)
        return least

    chunks = "pass a whole number of chunks for each query to read, its own included, or 0 for all"
    settings = Settings(
        count("chunk_size", chunk_size, 1, "pass a whole number of tokens, 1 or more, such as 512"),
        count("top_k", top_k, 0, chunks),
        arguments.flag("return_chunks", return_chunks),
    )
    sharding = Sharding("layout", arguments.layout(layout), numbers=settings)
    options |= {"causal": True, "window": None, "dropout_p": 0.0, "alibi_slopes": None}
    return arguments.call(q, k, v, sharding, **options)
