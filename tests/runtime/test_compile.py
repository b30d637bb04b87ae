"""`torch.compile(fullgraph=True)` around the public functions, on real ranks."""

import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import DeviceMesh

import ring_flash_attn
from ring_flash_attn import Layout, attention, llama3_flash_attn_prepare_cu_seqlens
from ring_flash_attn.training import shard_batch
from tests.support.cases import Case, assert_accurate, join
from tests.support.masks import draw_mask, made


def compiled(function, backend="aot_eager"):
    """The compiled function, and what counts its compiles."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True), counter


def differentiate(function, case, rank, *args):
    """One rank's results of `function(q, k, v, *args)`."""
    layout, x = case.make_layout(), case.tensors()
    cuts = {"q": layout, **dict.fromkeys("kv", case.make_kv_layout() or layout), "dout": layout}
    *qkv, dout = (cut.shard(x[name], rank, -3) for name, cut in cuts.items())
    out = function(*(leaf.requires_grad_() for leaf in qkv), *args)
    results = out, *torch.autograd.grad(out, qkv, dout)
    return {n: x.detach().cpu() for n, x in zip(("out", "dq", "dk", "dv"), results, strict=True)}


def twenty_packs(**settings):
    draw = random.Random(0)
    lengths = ([4 * draw.randint(1, 6) for _ in range(draw.randint(1, 7))] for _ in range(20))
    return [Case(tuple(pack), world=2, **settings) for pack in lengths]


def assert_few_compiles_and_accurate(cases, by_rank):
    assert all(1 <= compiles <= 3 for compiles, _ in by_rank), [n for n, _ in by_rank]
    for at, case in enumerate(cases):
        parts = [results[at] for _, results in by_rank]
        assert_accurate(case, join(case.make_layout(), parts, case.make_kv_layout()))


def _layouts(group, cases, backend, as_mesh=False):
    rank, options = group.rank(), cases[0].options({"alibi_slopes": None, "sinks": None})
    group = DeviceMesh.from_group(group, "cpu") if as_mesh else group

    def attend(q, k, v, layout):
        # Arithmetic on both sides gives the compiler code of its own, and strides to choose.
        return -attention(-q, -k, -v, layout, group=group, **options)

    function, counter = compiled(attend, backend)
    with torch._inductor.config.patch(compile_threads=1):
        results = [differentiate(function, case, rank, case.make_layout()) for case in cases]
    return counter.frame_count, results


@pytest.mark.parametrize("as_mesh", [False, True])
def test_twenty_packs_cost_at_most_three_compiles(gloo, as_mesh):
    cases = twenty_packs(window=(9, 0), softcap=2.0, dropout_p=0.25)
    assert_few_compiles_and_accurate(cases, gloo.run(2, _layouts, cases, "aot_eager", as_mesh))


def _masks(group, cases):
    def attend(q, k, v, layout, mask, kv_layout):
        return -attention(-q, -k, -v, layout, group=group, mask=mask, kv_layout=kv_layout)

    function, counter = compiled(attend)
    given = [(x.make_layout(), made(x.mask), x.make_kv_layout()) for x in cases]
    pairs = zip(cases, given, strict=True)
    results = [differentiate(function, case, group.rank(), *more) for case, more in pairs]
    return counter.frame_count, results


def test_a_new_mask_makes_no_new_graph(gloo):
    rng, case = random.Random(1), Case((30, 10), world=2, kv_lengths=(8, 16))
    cases = [case.but(mask=draw_mask(rng, 40, 24)) for _ in range(12)]
    assert_few_compiles_and_accurate(cases, gloo.run(2, _masks, cases))


def test_inductor_takes_attention(gloo):
    cases = [Case((13, 6), world=2)]
    assert_few_compiles_and_accurate(cases, gloo.run(2, _layouts, cases, "inductor"))


@pytest.mark.gpu
def test_inductor_takes_twenty_packs_on_the_gpu(nccl):
    cases = twenty_packs(size=128, dtype=torch.bfloat16, device="cuda")
    assert_few_compiles_and_accurate(cases, nccl.run(2, _layouts, cases, "inductor"))


PREFIXES = {
    "ring_flash_attn": "contiguous",
    "zigzag_ring_flash_attn": "zigzag",
    "stripe_flash_attn": "striped",
    "ring_flash_attn_varlen": "per_document",
    "zigzag_ring_flash_attn_varlen": "zigzag",
    "llama3_flash_attn_varlen": "contiguous",
}


def drop_in_arguments(prefix, case, rank):
    boundaries = torch.tensor(case.boundaries, dtype=torch.int32)
    if prefix.startswith("llama3"):
        *prepared, keys = llama3_flash_attn_prepare_cu_seqlens(boundaries, True, rank, case.world)
        return *prepared, 1, keys
    return (boundaries // case.world, max(case.lengths) // case.world) if "varlen" in prefix else ()


def _drop_in(group, prefix, packing, cases):
    drop_in, rank = getattr(ring_flash_attn, f"{prefix}_{packing}func"), group.rank()

    def attend(q, k, v, *extra):
        if packing == "kvpacked_":
            return drop_in(q, torch.stack([k, v], -3), *extra, causal=True, group=group)
        tensors = [torch.stack([q, k, v], -3)] if packing else [q, k, v]
        return drop_in(*tensors, *extra, causal=True, group=group)

    function, counter = compiled(attend)
    results = [differentiate(function, c, rank, *drop_in_arguments(prefix, c, rank)) for c in cases]
    return counter.frame_count, results


def packs_for(prefix):
    cases = twenty_packs(layout=PREFIXES[prefix], kv_heads=4)
    if "varlen" in prefix:
        return cases
    return [case.but(lengths=(sum(case.lengths),), batch=2) for case in cases]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.sweep
def test_a_drop_in_function_takes_twenty_packs_in_three_compiles(gloo, prefix):
    cases = packs_for(prefix)
    assert_few_compiles_and_accurate(cases, gloo.run(2, _drop_in, prefix, "", cases))


@pytest.mark.parametrize("packing", ["kvpacked_", "qkvpacked_"])
@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_packed_drop_in_function_compiles(gloo, prefix, packing):
    cases = packs_for(prefix)[:1]
    assert_few_compiles_and_accurate(cases, gloo.run(2, _drop_in, prefix, packing, cases))


def _one_rank_errs(group, changes):
    case = Case((8,), world=2)
    options = changes if group.rank() else {}
    function, _ = compiled(lambda *args: attention(*args, group=group, **options))
    with pytest.raises(ValueError) as error:
        differentiate(function, case, group.rank(), case.make_layout())
    return str(error.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"causal": True}, "disagree on causal"),
        ({"dropout_p": 2.0}, "dropout_p is 2.0"),
        ({"window": (1, 2, 3)}, "window is (1, 2, 3)"),
        ({"sinks": torch.zeros(3)}, "sinks is torch.float32 of shape (3,)"),
    ],
)
def test_bad_input_on_one_rank_is_an_error_on_all(gloo, changes, message):
    assert all(message in error for error in gloo.run(2, _one_rank_errs, changes))


def _autocast(group, case, compile_it):
    def attend(q, k, v, layout):
        with torch.autocast("cpu", torch.bfloat16):
            return attention(q.float(), k.float(), v, layout, group=group, causal=True)

    function = compiled(attend)[0] if compile_it else attend
    return differentiate(function, case, group.rank(), case.make_layout())


@pytest.mark.parametrize("compile_it", [False, True])
def test_autocast_narrows_the_inputs_and_nothing_else(gloo, compile_it):
    case = Case((29, 8), world=2, dtype=torch.bfloat16)
    results = join(case.make_layout(), gloo.run(2, _autocast, case, compile_it))
    assert results["out"].dtype == torch.bfloat16
    assert_accurate(case, results)


def test_layouts_and_batches_are_made_outside_the_graph():
    graphs, ids = [], torch.arange(12)[None]

    def on_the_host(edges):
        layout = Layout.balanced(edges, 3)
        parts = [layout.shard(ids, rank, 1) for rank in range(3)]
        return layout.positions(1), layout.unshard(parts, 1), shard_batch(ids).labels

    compiled = torch.compile(on_the_host, backend=lambda graph, _: graphs.append(graph) or graph)
    for edges in ([0, 7, 12], [0, 2, 3, 12]):
        torch.testing.assert_close(compiled(edges), on_the_host(edges))
    assert not graphs
