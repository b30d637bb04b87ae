"""The drop-in functions on real ranks. Shards are cut by hand here, never through `Layout`."""

import importlib
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

import ring_flash_attn as package
from ring_flash_attn import llama3_flash_attn_prepare_cu_seqlens as prepare
from ring_flash_attn.kernels import backends
from tests.support.cases import Case, assert_accurate

CLASSES = {
    "ring_flash_attn": "RingFlashAttnFunc",
    "zigzag_ring_flash_attn": "ZigZagRingFlashAttnFunc",
    "stripe_flash_attn": "StripeFlashAttnFunc",
    "ring_flash_attn_varlen": "RingFlashAttnVarlenFunc",
    "zigzag_ring_flash_attn_varlen": "ZigZagRingFlashAttnVarlenFunc",
    "llama3_flash_attn_varlen": "Llama3FlashAttnVarlenFunc",
}
RING, ZIGZAG, STRIPE, RING_VARLEN, ZIGZAG_VARLEN, LLAMA3 = FAMILIES = tuple(CLASSES)
VARLEN = FAMILIES[3:]
# What the first rank draws for dropout after torch.manual_seed(0).
SEED = int(torch.randint(2**62, (1,), generator=torch.Generator().manual_seed(0)))


def find(family, name):
    return getattr(importlib.import_module(f"ring_flash_attn.{family}"), name)


def make_case(family, world, unit=1, **changes):
    lengths = [2 * world * n * unit for n in (1, 0, 4, 2)]
    if family == LLAMA3:  # Only the whole pack has to divide.
        lengths = [3, 0, 1, sum(lengths) - 9, 5]
    shape = {"lengths": tuple(lengths)} if family in VARLEN else {"lengths": (sum(lengths),)}
    return Case(world=world, batch=None if family in VARLEN else 2, seed=SEED, **shape).but(
        **changes
    )


def held(family, case, rank):
    """The global indices of a rank's tokens."""
    world, everything = case.world, torch.arange(case.boundaries[-1])
    if family == STRIPE:
        return everything[rank::world]
    if family == LLAMA3:
        return everything.view(world, -1)[rank]
    chunks = [rank, 2 * world - 1 - rank] if "zigzag" in family else [rank]
    documents = (everything[a:b] for a, b in pairwise(case.boundaries) if b > a)
    return torch.cat([x.view(len(chunks) * world, -1)[chunks].flatten() for x in documents])


def side(case, name):
    """The case whose tokens are this tensor's."""
    return case.but(lengths=case.kv_lengths) if case.kv_lengths and name[-1] in "kv" else case


def extra_arguments(family, case, rank, heads_k_stride=1):
    boundaries = torch.tensor(case.boundaries, dtype=torch.int32, device=case.device)
    if family == LLAMA3 and case.kv_lengths:  # A document on each rank, whose keys lie anywhere.
        keys = side(case, "k").boundaries[rank : rank + 2]
        edges = case.lengths[rank], case.kv_lengths[rank]
        return [*(torch.tensor([0, n]) for n in edges), *edges, heads_k_stride, slice(*keys)]
    if family == LLAMA3:
        *prepared, keys = prepare(boundaries, case.causal, rank, case.world)
        return [*prepared, heads_k_stride, keys]
    return [boundaries // case.world, max(case.lengths) // case.world] if family in VARLEN else []


def inputs(group, family, case):
    """q, k, v, dout, the family's own arguments, and the options in their order."""
    rank, x = dist.get_rank(group), case.tensors()
    rows = {name: held(family, side(case, name), rank) for name in ("q", "k", "v", "dout")}
    q, k, v, dout = (x[name].index_select(-3, at.to(case.device)) for name, at in rows.items())
    options = [case.dropout_p, case.scale, case.causal, case.window, x["alibi_slopes"], False]
    torch.manual_seed(rank)
    return q, k, v, dout, extra_arguments(family, case, rank), options


def results(out, lse, grads):
    named = zip(("out", "lse", "dq", "dk", "dv"), (out, lse, *grads), strict=True)
    return {name: x.detach().cpu() for name, x in named}


def through(group, family, case, way="func"):
    q, k, v, dout, extra, options = inputs(group, family, case)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    if way == "kvpacked_func":
        tensors = q, torch.stack([k, v], -3)
    else:
        tensors = [torch.stack(leaves, -3)] if way == "qkvpacked_func" else leaves

    if way == "subclass":
        base, calls = find(family, CLASSES[family]), []

        class Wrapper(base):
            @staticmethod
            def forward(ctx, *args):
                calls.append("forward")
                return base.forward(ctx, *args)

            @staticmethod
            def backward(ctx, *grads):
                calls.append("backward")
                return base.backward(ctx, *grads)

        function = Wrapper.apply
    elif way == "class":
        function = find(family, CLASSES[family]).apply
    else:
        function = getattr(package, f"{family}_{way}")

    out, lse, nothing = function(*tensors, *extra, *options, True, group)
    grads = torch.autograd.grad(out, leaves, dout)
    assert nothing is None and lse.dtype == torch.float32
    assert {x.dtype for x in (out, *grads)} == {case.dtype}
    assert way != "subclass" or calls == ["forward", "backward"]
    return results(out, lse, grads)


def verify(family, case, parts):
    def joined(name, dim):
        rows = torch.cat([held(family, side(case, name), rank) for rank in range(case.world)])
        return torch.cat([part[name] for part in parts], dim).index_select(dim, rows.argsort())

    assert_accurate(case, {name: joined(name, -1 if name == "lse" else -3) for name in parts[0]})


def check(pool, function, family, case, *args):
    verify(family, case, pool.run(case.world, function, family, case, *args))


@pytest.mark.parametrize("way", ["func", "kvpacked_func", "qkvpacked_func"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_function_matches_the_reference(gloo, family, way):
    kv_heads = 4 if way == "qkvpacked_func" else 2
    for world, causal in ((3, True), (2, False)):
        check(
            gloo, through, family, make_case(family, world, causal=causal, kv_heads=kv_heads), way
        )


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_window_alibi_and_dropout_act_on_global_positions(gloo, family, causal):
    options = {"window": (17, 5), "alibi": "all", "dropout_p": 0.3, "scale": 0.4}
    check(gloo, through, family, make_case(family, 4, causal=causal, **options))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("family", [RING, ZIGZAG, STRIPE, LLAMA3])
def test_keys_may_have_another_length(gloo, family, causal):
    lengths = [((24,), (36,)), ((24,), (6,))] if family != LLAMA3 else [((8, 8, 8), (3, 20, 7))]
    for queries, keys in lengths:
        case = make_case(family, 3, lengths=queries, kv_lengths=keys, causal=causal, alibi="all")
        check(gloo, through, family, case, "kvpacked_func")


@pytest.mark.parametrize("family", FAMILIES)
def test_one_rank_and_16_bits_work(gloo, family):
    check(gloo, through, family, make_case(family, 1, dtype=torch.float16))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_autograd_class_can_be_applied_and_subclassed(gloo, family):
    case = make_case(family, 2, alibi="all", dropout_p=0.2)
    for way in ("class", "subclass"):
        check(gloo, through, family, case, way)


def by_hand(group, family, case):
    q, k, v, dout, extra, (_, *options) = inputs(group, family, case)
    q.requires_grad_(dist.get_rank(group) == 0)  # Makes no graph, and no disagreement.
    if family == ZIGZAG_VARLEN:
        extra += [find(family, "get_half_index")(extra[0], front=x) for x in (True, False)]
    rest = *extra, options[0], 0, *options[1:]
    out, lse = find(family, f"{family}_forward")(group, q, k, v, *rest)
    grads = find(family, f"{family}_backward")(group, dout, q, k, v, out, lse, *rest)
    assert not any(x.requires_grad for x in (out, lse, *grads))
    return results(out, lse, grads)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_raw_pair_gives_all_gradients_and_no_graph(gloo, family):
    check(gloo, by_hand, family, make_case(family, 3, window=(20, -1), scale=0.3))


def in_own_group(group, family, cases):
    return through(group, family, cases[dist.get_rank() % 2])


@pytest.mark.parametrize("family", [ZIGZAG, RING_VARLEN, LLAMA3])
def test_subgroups_each_match_their_own_reference(gloo, family):
    cases = make_case(family, 2, seed=1), make_case(family, 2, unit=2, seed=2)
    parts = gloo.run([[0, 2], [1, 3]], in_own_group, family, cases)
    verify(family, cases[0], parts[:2])
    verify(family, cases[1], parts[2:])


def with_stride(group, family, case, heads_k_stride):
    q, k, v, dout, extra, options = inputs(group, family, case)
    extra[2:5] = object(), object(), heads_k_stride  # The longest lengths are never read.
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out, lse, _ = package.llama3_flash_attn_varlen_func(*leaves, *extra, *options, True, group)
    return results(out, lse, torch.autograd.grad(out, leaves, dout))


@pytest.mark.parametrize("heads_k_stride", [2, 3, 8])
def test_any_heads_k_stride_gives_the_same_result(gloo, heads_k_stride):
    case = make_case(LLAMA3, 2, heads=6, kv_heads=3, alibi="all", dropout_p=0.1)
    check(gloo, with_stride, LLAMA3, case, heads_k_stride)


def test_a_causal_llama3_document_ends_with_its_keys():
    q, v = torch.zeros(6, 1, 1), torch.arange(6.0).view(6, 1, 1)
    # Two queries on four keys, then four queries on two: the first two of those see nothing.
    boundaries = torch.tensor([0, 2, 6]), torch.tensor([0, 4, 6])
    out = package.llama3_flash_attn_varlen_func(
        q, q, v, *boundaries, 4, 4, 1, slice(None), causal=True
    )
    torch.testing.assert_close(out.flatten(), torch.tensor([1, 1.5, 0, 0, 4, 4.5]))


def padded(group, family, case):
    q, k, v, dout, extra, options = inputs(group, family, case)
    rows, rank = len(q), dist.get_rank(group)
    padding = 2 + rank  # Only the boundaries have to agree.
    q, k, v, dout = (
        torch.nn.functional.pad(x, (0, 0, 0, 0, 0, padding), value=torch.nan)
        for x in (q, k, v, dout)
    )
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out, lse, _ = getattr(package, f"{family}_func")(*leaves, *extra, *options, True, group)
    grads = torch.autograd.grad(out, leaves, dout)
    assert all(len(x) == rows + padding and (x[rows:] == 0).all() for x in (out, *grads))
    assert (lse[:, rows:] == -torch.inf).all()
    return results(out[:rows], lse[:, :rows], [x[:rows] for x in grads])


@pytest.mark.parametrize("family", VARLEN)
def test_rows_past_the_last_boundary_get_zero_output_and_gradient(gloo, family):
    check(gloo, padded, family, make_case(family, 1 if family == LLAMA3 else 2))


def padded_pack(group, case, padded_length):
    rank, x, tokens = dist.get_rank(group), case.tensors(), case.boundaries[-1]
    padding = padded_length - tokens if padded_length else -tokens % case.world
    q, k, v, dout = (
        torch.nn.functional.pad(x[name], (0, 0, 0, 0, 0, padding), value=torch.nan).chunk(
            case.world
        )[rank]
        for name in ("q", "k", "v", "dout")
    )
    *extra, keys = prepare(
        torch.tensor(case.boundaries), case.causal, rank, case.world, padded_length=padded_length
    )
    leaves = [x.requires_grad_() for x in (q, k, v)]
    options = 0.0, None, case.causal, case.window, None, False, True, group
    # These functions have no argument for the back end.
    with mock.patch.object(backends, "candidates", return_value=[case.backend]) as asked:
        out, lse, _ = package.llama3_flash_attn_varlen_func(*leaves, *extra, 1, keys, *options)
    assert asked.called
    return results(out, lse.T, torch.autograd.grad(out, leaves, dout))


@pytest.mark.parametrize(
    ("lengths", "world", "padded_length", "changes"),
    [
        ((6,), 2, 8, {}),
        ((2, 4), 4, None, {"causal": False}),  # The last rank has only padding.
        ((3, 0, 7, 0), 3, None, {"window": (4, -1)}),
        ((5, 21), 3, 60, {"causal": False}),
    ],
)
@pytest.mark.parametrize(("backend", "dtype"), [("torch", torch.float32), ("triton", torch.half)])
def test_nan_past_a_llama3_pack_is_harmless(
    gloo, lengths, world, padded_length, changes, backend, dtype
):
    if backend == "triton":
        pytest.importorskip("triton")
    case = Case(lengths=lengths, world=world, backend=backend, dtype=dtype, **changes)
    parts, tokens = gloo.run(world, padded_pack, case, padded_length), sum(lengths)
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    lse = joined.pop("lse")
    assert_accurate(case, {"lse": lse[:tokens].T} | {n: x[:tokens] for n, x in joined.items()})
    assert all((x[tokens:] == 0).all() for x in joined.values())
    assert (lse[tokens:] == -torch.inf).all()


def refilled(group, family, cases, compiled=False):
    """Both forwards, then both backwards, with one set of boundary tensors."""
    function = getattr(package, f"{family}_func")
    function = (
        torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    )
    buffers, pending = {}, []
    for case in cases:
        q, k, v, dout, extra, options = inputs(group, family, case)
        for at, x in enumerate(extra):
            if isinstance(x, torch.Tensor):
                extra[at] = buffers.setdefault(at, torch.empty_like(x)).copy_(x)
        leaves = [x.requires_grad_() for x in (q, k, v)]
        pending.append((*function(*leaves, *extra, *options, True, group)[:2], leaves, dout))
    for buffer in buffers.values():
        buffer.zero_()
    return [results(out, lse, torch.autograd.grad(out, x, dout)) for out, lse, x, dout in pending]


def check_refilled(pool, family, compiled=False, **changes):
    cases = [Case(lengths=x, world=2, **changes) for x in ((4, 16, 4), (8, 8, 8))]
    by_rank = pool.run(2, refilled, family, cases, compiled)
    for case, parts in zip(cases, zip(*by_rank, strict=True), strict=True):
        verify(family, case, parts)


@pytest.mark.parametrize("family", VARLEN)
def test_boundaries_may_be_refilled_in_place_even_before_the_backward(gloo, family):
    check_refilled(gloo, family)


def test_compiled_ranks_match_the_reference_with_refilled_boundaries(gloo):
    check_refilled(gloo, LLAMA3, compiled=True)


@pytest.mark.parametrize(
    ("family", "way"),
    [
        (ZIGZAG, "qkvpacked_func"),
        (RING_VARLEN, "kvpacked_func"),
        (LLAMA3, "func"),
        (LLAMA3, "class"),
    ],
)
def test_new_boundaries_do_not_each_cause_a_compile(family, way):
    cls = find(family, CLASSES[family])
    function = getattr(package, f"{family}_{'func' if way == 'class' else way}")

    def model(qkv, *extra):
        q, k, v = qkv.unbind(-3)
        if way == "class":
            return cls.apply(q, k, v, *extra, 0.0, None, True, (-1, -1), None, False, False, None)
        tensors = {"func": (q, k, v), "kvpacked_func": (q, qkv[..., 1:, :, :])}.get(way, [qkv])
        return function(*tensors, *extra, causal=True)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for n in range(2, 8):
        lengths = tuple(range(2, 2 * n + 1, 2)) if family in VARLEN else (4 * n,)
        case = make_case(family, 1, lengths=lengths, kv_heads=4)
        x = case.tensors()
        qkv = torch.stack([x["q"], x["k"], x["v"]], -3).requires_grad_()
        out = compiled(qkv, *extra_arguments(family, case, 0))
        grads = torch.autograd.grad(out, qkv, x["dout"])[0].unbind(-3)
        assert_accurate(case, dict(zip(("out", "dq", "dk", "dv"), (out, *grads), strict=True)))
    assert counter.frame_count <= 2


def shaped(*shape):
    return dict.fromkeys("qkv", torch.zeros(shape))


# What the second of two ranks passes instead, and what both must say.
MISTAKES = [
    (RING, "func", shaped(2, 12, 4, 16), r"disagree on the token count.*Layout.*14 on rank 0"),
    (LLAMA3, "func", shaped(15, 4, 16), "cu_seqlens_q ends at 14, but q has 15 tokens"),
    (ZIGZAG, "func", shaped(2, 13, 4, 16), r"q has 13 tokens.*Layout\.zigzag"),
    (STRIPE, "func", shaped(14, 4, 16), r"q has shape \(14, 4, 16\).*\[batch, tokens"),
    (RING_VARLEN, "func", shaped(1, 14, 4, 16), r"take \[tokens, heads, head_dim\]"),
    (RING, "qkvpacked_func", {"qkv": torch.zeros(2, 14, 2, 4, 16)}, r"qkv is .*tokens, 3, heads"),
    (RING_VARLEN, "kvpacked_func", {"kv": None}, "kv is None"),
    (RING, "func", {"softmax_scale": "1"}, "softmax_scale is '1'"),
    (RING, "func", {"window_size": 3}, "window_size is 3"),
    (RING, "func", {"causal": False}, "disagree on causal"),
    (RING_VARLEN, "func", {"cu_seqlens": torch.tensor([0, 14])}, r"cu_seqlens .*Layout.*\[0, 14\]"),
    (RING_VARLEN, "func", {"cu_seqlens": torch.tensor([0, 28])}, "cu_seqlens ends at 28"),
    (RING_VARLEN, "func", {"cu_seqlens": torch.tensor([0.0, 14])}, "cu_seqlens holds float32"),
    (RING_VARLEN, "func", {"cu_seqlens": None}, "cu_seqlens is None"),
    (ZIGZAG_VARLEN, "func", {"cu_seqlens": torch.tensor([0, 3, 14])}, r"3 tokens.*Layout\.zigzag"),
    (LLAMA3, "func", {"heads_k_stride": 2}, "disagree on heads_k_stride"),
    (LLAMA3, "func", {"heads_k_stride": 0}, "heads_k_stride is 0"),
    (LLAMA3, "func", {"local_k_slice": slice(0, 28, 2)}, "local_k_slice is slice"),
    (LLAMA3, "func", {"local_k_slice": slice(4, 8)}, "local_k_slice takes 4 of the 28"),
    (LLAMA3, "func", {"cu_seqlens_k": torch.tensor([0, 24])}, "cu_seqlens_k has 1 documents"),
    (RING, "forward", {"dropout_p": 0.1}, "dropout_p is 0.1; no seed"),
    (RING, "backward", {"dropout_p": 0.1}, "dropout_p is 0.1; no seed"),
    (RING, "backward", {"softmax_lse": None}, "softmax_lse is None"),
    (RING, "backward", {"dout": torch.zeros(3)}, r"dout is .* shape \(3,\)"),
]


def make_mistakes(group):
    for family, way, changes, message in MISTAKES:
        case = make_case(family, 2, kv_heads=4)
        q, k, v, dout, extra, _ = inputs(group, family, case)
        function = find(family, f"{family}_{way}")
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        own = [name for name in names if "seqlen" in name or "_k_" in name]
        given = {"q": q, "k": k, "v": v, "dout": dout, "out": dout, "softmax_lse": q[..., 0].mT}
        given |= {"kv": torch.stack([k, v], -3), "qkv": torch.stack([q, k, v], -3)}
        given |= {"softmax_scale": None, "causal": True, "group": group, "process_group": group}
        given |= dict(zip(own, extra, strict=True)) | (changes if dist.get_rank(group) else {})
        with pytest.raises(ValueError, match=message):
            function(**{name: given[name] for name in names if name in given})

    rank = dist.get_rank(group)
    x, boundaries = torch.zeros(1, 4 + 2 * rank, 2, 8), torch.tensor([0, 4 + 2 * rank])
    with pytest.raises(ValueError, match=r"disagree on the token count.*Layout"):
        package.llama3_flash_attn_varlen_func(
            *[x[0]] * 3, boundaries, boundaries, 6, 6, 1, slice(None), group=group
        )
    with pytest.raises(ValueError, match="disagree on the function"):
        getattr(package, f"{(RING, STRIPE)[rank]}_func")(*[x[:, :4]] * 3, group=group)
    return through(group, RING, make_case(RING, 2))


def test_one_ranks_mistake_raises_on_all_and_the_group_still_works(gloo):
    verify(RING, make_case(RING, 2), gloo.run(2, make_mistakes))


def test_a_lone_rank_may_hold_an_odd_zigzag_length():
    case = Case(lengths=(7,), batch=1)
    x = case.tensors()
    out = package.zigzag_ring_flash_attn_func(x["q"], x["k"], x["v"], causal=True)
    assert_accurate(case, {"out": out})


ON_GPU = {"device": "cuda", "dtype": torch.bfloat16, "size": 128}


@pytest.mark.gpu
@pytest.mark.parametrize(("world", "way"), [(2, "qkvpacked_func"), (4, "func")])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_the_reference_over_nccl(nccl, family, world, way):
    kv_heads = 4 if way == "qkvpacked_func" else 2
    case = make_case(family, world, unit=19, kv_heads=kv_heads, **ON_GPU)
    check(nccl, through, family, case, way)


@pytest.mark.gpu
@pytest.mark.parametrize("family", [ZIGZAG_VARLEN, LLAMA3])
def test_boundaries_on_the_gpu_may_be_refilled_in_place(nccl, family):
    check_refilled(nccl, family, **ON_GPU)


def repeated_without_waiting(group, family, case):
    q, k, v, dout, extra, options = inputs(group, family, case)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    extra = [torch.tensor(x, device="cuda") if type(x) is int and x > 1 else x for x in extra]

    def step():
        out, lse, _ = getattr(package, f"{family}_func")(*leaves, *extra, *options, True, group)
        return out, lse, torch.autograd.grad(out, leaves, dout)

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return results(*found)


@pytest.mark.gpu
@pytest.mark.parametrize("family", VARLEN)
def test_a_repeated_call_with_gpu_boundaries_and_lengths_never_waits(nccl, family):
    check(nccl, repeated_without_waiting, family, make_case(family, 2, unit=19, **ON_GPU))
