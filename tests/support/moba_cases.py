"""A whole MoBA problem, which a test runs on real ranks and compares with the oracle."""

from dataclasses import dataclass

import torch

from ring_flash_attn import moba_attention, reference_moba
from ring_flash_attn.moba.api import STRATEGIES
from tests.support.cases import Case, join, rank_in, restride, steering
from tests.support.drawing import draw_call


@dataclass(frozen=True)
class MobaCase(Case):
    chunk_size: int = 4
    top_k: int = 3
    strategy: str = "auto"

    @property
    def definition(self):
        return reference_moba.Options(self.boundaries, self.chunk_size, self.top_k, self.scale)

    def batched(self):
        """q, k, v and dout as the oracle takes them."""
        x = self.tensors()
        return [self.with_batch(x[name]) for name in ("q", "k", "v", "dout")]

    def with_batch(self, x):
        return x[None] if self.batch is None else x

    def call(self, q, k, v, group=None, layout=None, **more):
        names = "chunk_size", "top_k", "scale", "deterministic", "strategy", "backend"
        options = {name: getattr(self, name) for name in names} | more
        return moba_attention(q, k, v, layout or self.make_layout(), group=group, **options)

    def shards(self, rank):
        layout, x = self.make_layout(), self.tensors()
        parts = (layout.shard(x[name], rank, -3) for name in ("q", "k", "v", "dout"))
        return [restride(part, self.strides) for part in parts]


def run_rank(group, case):
    *leaves, dout = inputs = case.shards(rank_in(group))
    before = [x.clone() for x in inputs]
    with steering(group, case) as where:
        out, chunks = case.call(*(x.requires_grad_() for x in leaves), return_chunks=True, **where)
    results = out, chunks, *torch.autograd.grad(out, leaves, dout)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
    names = "out", "chunks", "dq", "dk", "dv"
    return {name: x.detach().cpu() for name, x in zip(names, results, strict=True)}


def run(case, pool=None):
    """Global results, with a batch dimension. With no pool, a one-rank case runs here."""
    parts = pool.run(case.world, run_rank, case) if pool else [run_rank(None, case)]
    return {name: case.with_batch(x) for name, x in join(case.make_layout(), parts).items()}


def check(case, pool=None, exact_choice=False):
    """The choice is the oracle's but for near ties, and given it the accuracy rule holds."""
    results = run(case, pool)
    (q, k, v, dout), options = case.batched(), case.definition
    ours = {name: x.to(q.device) for name, x in results.items()}
    assert ours["chunks"].dtype == torch.int32
    if exact_choice:
        assert torch.equal(ours["chunks"], reference_moba.choose(q, k, options)), case
    verdicts, _ = reference_moba.judge(ours, q, k, v, options, dout)
    failures = {name: verdict for name, verdict in verdicts.items() if not verdict.passed}
    assert not failures, f"{failures} in {case}"
    return results


def listed(world, **settings):
    """Small shapes, as (batch, tokens, heads, size, chunk_size, top_k)."""
    shapes = (1, 8, 2, 4, 2, 0), (1, 16, 2, 64, 4, 0), (1, 16, 2, 64, 4, 2), (2, 12, 3, 64, 4, 1)
    for batch, tokens, heads, size, chunk_size, top_k in (*shapes, (1, 7, 2, 4, 3, 0)):
        shape = {"batch": batch, "heads": heads, "kv_heads": heads, "size": size}
        yield MobaCase((tokens,), world, chunk_size=chunk_size, top_k=top_k, **shape, **settings)


def check_with_weights(case, pool):
    """Also the softmax weights: one-hot values show those of as many keys as a head is wide."""
    check(case, pool, exact_choice=True)
    v = case.tensors()["v"].cpu()
    tokens, size = v.shape[-3], v.shape[-1]
    for first in range(0, tokens, size):
        one_hot = torch.arange(tokens)[:, None, None] == first + torch.arange(size)
        check(case.but(given={"v": one_hot.expand(v.shape).contiguous()}), pool, exact_choice=True)


def draw(rng, kernel, longest):
    """Everything that needs no kernel of its own: packs, layouts, strategies and sparsity."""
    call = draw_call(rng, kernel, [1, 2, 3, 4], longest)
    return call.but(
        lengths=(*call.lengths[1:], rng.randint(longest // 2, longest)),
        strategy=rng.choice(STRATEGIES),
        chunk_size=rng.choice([rng.randint(1, 8), *[rng.randint(2, longest // 4)] * 3]),
        top_k=rng.choice([0, 1, 2, 2, 3, 3, 4, 5, 9]),
    )
