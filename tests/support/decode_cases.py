"""Decode problems, which tests run on real ranks and compare with dense attention."""

import dataclasses
from dataclasses import dataclass

import torch

from ring_flash_attn import ShardedKVCache, decode_attention, reference
from ring_flash_attn.kernels import decode as kernels
from ring_flash_attn.kernels.interface import Scoring
from ring_flash_attn.runtime.validate import shape_of
from tests.support.cases import rank_in, restride


@dataclass(frozen=True)
class Step:
    """One call of `decode_attention`."""

    lengths: tuple = ((37, 5),)  # By rank, then by sequence.
    rows: int = 0  # Of a cache. By default a few more than a rank needs.
    queries: int = 1
    heads: int = 4
    kv_heads: int = 2
    size: int = 16
    v_size: int | None = None
    page_size: int | None = None
    dtype: torch.dtype = torch.float32
    index_dtype: torch.dtype = torch.int32
    device: str = "cpu"
    strides: str = "contiguous"
    scale: float | None = None
    softcap: float = 0.0
    sinks: bool = False
    backend: str = "auto"

    but = dataclasses.replace

    def tensors(self):
        """q, the sinks, and each sequence's K and V over all ranks."""
        generator = torch.Generator().manual_seed(0)

        def draw(*shape):
            return torch.randn(shape, generator=generator).to(self.device, self.dtype)

        totals = [sum(each) for each in zip(*self.lengths, strict=True)]
        q = draw(len(totals), self.queries, self.heads, self.size)
        keys = [draw(n, self.kv_heads, self.size) for n in totals]
        values = [draw(n, self.kv_heads, self.v_size or self.size) for n in totals]
        return q, draw(self.heads) if self.sinks else None, keys, values

    def arguments(self, rank):
        """Whatever the call may not read is NaN, or a page that does not exist."""
        q, sinks, *whole = self.tensors()
        lengths, page = self.lengths[rank], self.page_size or 1
        rows = -(-(self.rows or max(lengths) + 3) // page) * page
        caches = [x[0].new_full((len(q), rows, *x[0].shape[1:]), torch.nan) for x in whole]
        for cache, sequences in zip(caches, whole, strict=True):
            for b, x in enumerate(sequences):
                cache[b, : lengths[b]] = x.split([each[b] for each in self.lengths])[rank]
        lengths, table = torch.tensor(lengths, dtype=self.index_dtype, device=self.device), None
        if self.page_size:
            order = torch.randperm(
                len(q) * rows // page, generator=torch.Generator().manual_seed(1)
            )
            caches = [x.view(-1, page, *x.shape[2:])[order] for x in caches]
            table = order.argsort().view(len(q), -1).to(lengths)
            table[torch.arange(0, rows, page, device=self.device) >= lengths[:, None]] = 2**31 - 1
        q, k, v = (restride(x, self.strides) for x in (q, *caches))
        given = {"q": q, "k_cache": k, "v_cache": v, "cache_seqlens": lengths, "block_table": table}
        names = "scale", "softcap", "backend"
        return given | {name: getattr(self, name) for name in names} | {"sinks": sinks}

    def reference(self, dtype=torch.float64):
        q, sinks, keys, values = self.tensors()
        results = []
        for queries, k, v in zip(q.to(dtype), keys, values, strict=True):
            k, v = (x.to(dtype).repeat_interleave(self.heads // self.kv_heads, 1) for x in (k, v))
            scale = self.size**-0.5 if self.scale is None else self.scale
            scores = torch.einsum("ihd,jhd->hij", queries * scale, k)
            if self.softcap:
                scores = self.softcap * torch.tanh(scores / self.softcap)
            if self.sinks:
                scores = torch.cat(
                    [scores, sinks.to(dtype)[:, None, None].repeat(1, q.shape[1], 1)], 2
                )
            out = torch.einsum("hij,jhd->ihd", scores.softmax(2)[..., : len(k)], v)
            results.append((out, scores.logsumexp(2)))
        return dict(zip(("out", "lse"), map(torch.stack, zip(*results, strict=True)), strict=True))


def run_step(group, step):
    arguments = step.arguments(rank_in(group))
    tensors = [x for x in arguments.values() if isinstance(x, torch.Tensor)]
    before = [x.clone() for x in tensors]
    out, lse = decode_attention(**arguments, group=group, return_lse=True)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
    return {"out": out.cpu(), "lse": lse.cpu()}


def assert_right(results, evaluate, dtype):
    """Every rank has the same bits, and they meet the accuracy rule."""
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
    exact = evaluate(torch.float64)
    assert results[0]["out"].dtype == dtype
    assert all(x.shape == exact[name].shape for name, x in results[0].items())
    verdicts = reference.judge(results[0], exact, evaluate(dtype) if dtype.itemsize == 2 else None)
    assert all(verdict.passed for verdict in verdicts.values()), verdicts


def check_step(step, pool=None):
    results = pool.run(len(step.lengths), run_step, step) if pool else [run_step(None, step)]
    assert_right(results, step.but(device="cpu").reference, step.dtype)


def assert_out_of_range_is_nan(group, step):
    """Calls the back end itself, as on a CPU `decode_attention` would refuse first."""
    for rows, page_size in ((40, None), (1200, None), (1200, 2)):
        case = step.but(lengths=((rows - 1,) * 5,), rows=rows, page_size=page_size)
        x = case.but(index_dtype=torch.int64).arguments(0)
        q, k, v, lengths, table = list(x.values())[:5]
        lengths[0], lengths[1], lengths[2] = -1, rows + 1, 2**32 + 1
        if page_size:
            lengths[1:3], table[1, -1], table[2, 0] = rows - 1, len(k), -1
        out, lse = q.new_zeros(q.shape), torch.zeros(5, step.heads, 1, device=q.device)
        scoring = Scoring(step.size**-0.5)
        backend = kernels.choose(step.backend, q, shape_of(q, v), scoring)
        backend.attend(
            q, kernels.Share(k, v, lengths, None, table), scoring, kernels.Result(out, lse)
        )
        assert out[:3].isnan().all() and lse[:3].isnan().all()
        assert out[3:].isfinite().all() and lse[3:].isfinite().all()


@dataclass(frozen=True)
class Generation:
    """A `Case`, of whose documents the last tokens are decoded, `chunks` at a time."""

    case: object
    chunks: tuple = (1, 1, 3, 1)

    @property
    def whole(self):
        return self.case.but(lengths=tuple(n + sum(self.chunks) for n in self.case.lengths))

    def cut(self, x):
        """The prompts as a pack, and the new tokens as [sequences, tokens, ...]."""
        x, new = x if self.case.batch else x[None], sum(self.chunks)
        documents = x.split(self.whole.lengths, 1)
        prompts = torch.cat([d[:, :-new] for d in documents], 1)
        rest = torch.stack([d[:, -new:] for d in documents], 1).flatten(0, 1)
        return prompts if self.case.batch else prompts[0], rest

    def start(self, group):
        """A cache that has just enough room, the new q, k and v, and the options of `attend`."""
        case, x, layout = self.case, self.whole.tensors(), self.case.make_layout()
        prompts, new = zip(*(self.cut(x[name]) for name in "qkv"), strict=True)
        k, v = (restride(layout.shard(p, rank_in(group), -3), case.strides) for p in prompts[1:])
        cache = ShardedKVCache(k, v, layout, capacity=max(self.whole.lengths), group=group)
        names = "causal", "window", "scale", "softcap", "backend"
        options = {name: getattr(case, name) for name in names}
        return cache, new, options | {"sinks": x["sinks"], "return_lse": True}

    def reference(self, dtype):
        whole = self.whole.but(device="cpu")
        x = whole.tensors()
        options = reference.Options(whole.boundaries, **whole.options(x))
        found = reference.evaluate(x["q"], x["k"], x["v"], options, dtype=dtype)
        return {"out": self.cut(found["out"])[1], "lse": self.cut(found["lse"].mT)[1].mT}


def joined(results):
    outs, lses = zip(*results, strict=True)
    return {"out": torch.cat(outs, 1).cpu(), "lse": torch.cat(lses, 2).cpu()}


def run_generation(group, generation):
    cache, new, options = generation.start(group)
    results = []
    for q, k, v in zip(*(x.split(generation.chunks, 1) for x in new), strict=True):
        cache.append(k, v)
        results.append(cache.attend(q, **options))
    assert cache.lengths.tolist() == [*generation.whole.lengths] * (generation.case.batch or 1)
    return joined(results)


def check_generation(generation, pool=None, run=run_generation):
    case = generation.case
    results = pool.run(case.world, run, generation) if pool else [run(None, generation)]
    assert_right(results, generation.reference, case.dtype)
