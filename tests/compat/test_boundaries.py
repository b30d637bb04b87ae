"""The drop-in functions' boundaries: padding past them, refilling them, and new ones."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

import ring_flash_attn as package
from ring_flash_attn import llama3_flash_attn_prepare_cu_seqlens as prepare
from ring_flash_attn.kernels import backends
from tests.support.cases import Case, assert_accurate
from tests.support.drop_in import (
    CLASSES,
    LLAMA3,
    ON_GPU,
    RING_VARLEN,
    VARLEN,
    ZIGZAG,
    ZIGZAG_VARLEN,
    check,
    extra_arguments,
    find,
    inputs,
    make_case,
    results,
    verify,
)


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
