"""The names, signatures and small tools that programs written for ring-flash-attn rely on."""

import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter

import ring_flash_attn as package
from ring_flash_attn import llama3_flash_attn_prepare_cu_seqlens as prepare
from ring_flash_attn import reference, triton_utils, utils
from ring_flash_attn.adapters import hf_adapter
from ring_flash_attn.zigzag_ring_flash_attn_varlen import get_half_index, get_half_lse
from tests.support.drop_in import CLASSES, FAMILIES, LLAMA3, VARLEN, ZIGZAG_VARLEN, find

INF = torch.inf


@pytest.mark.parametrize("family", FAMILIES)
def test_functions_have_their_signatures_and_pickle_by_name(family):
    extra = "cu_seqlens, max_seqlen, " if family in VARLEN else ""
    if family == LLAMA3:
        extra = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, "
        extra += "heads_k_stride, local_k_slice, "
    shared = "window_size=(-1, -1), alibi_slopes=None, deterministic=False"
    rest = f"{extra}dropout_p=0.0, softmax_scale=None, causal=False, {shared}, "
    rest += "return_attn_probs=False, group=None"
    halves = "half_index0, half_index1, " if family == ZIGZAG_VARLEN else ""
    raw = f"{extra}{halves}softmax_scale, dropout_p=0, causal=True, {shared}"
    signatures = {
        "func": f"(q, k, v, {rest})",
        "kvpacked_func": f"(q, kv, {rest})",
        "qkvpacked_func": f"(qkv, {rest})",
        "forward": f"(process_group, q, k, v, {raw})",
        "backward": f"(process_group, dout, q, k, v, out, softmax_lse, {raw})",
    }
    assert inspect.ismodule(getattr(package, family))
    for suffix, signature in signatures.items():
        function = find(family, name := f"{family}_{suffix}")
        found = inspect.signature(function).parameters.values()
        assert f"({', '.join(str(x.replace(annotation=x.empty)) for x in found)})" == signature
        assert inspect.getsource(function).startswith(f"def {name}(")
        assert (function.__module__, function.__name__) == (f"ring_flash_attn.{family}", name)
        assert function.__doc__ and pickle.loads(pickle.dumps(function)) is function
        assert "func" not in suffix or getattr(package, name) is function
    cls = find(family, CLASSES[family])
    assert issubclass(cls, torch.autograd.Function) and pickle.loads(pickle.dumps(cls)) is cls


@pytest.mark.parametrize(
    ("causal", "rank", "queries", "keys", "ends"),
    [
        (True, 0, [0, 3, 4], [0, 3, 4], (0, 4)),
        (True, 1, [0, 4], [0, 4], (4, 8)),
        (True, 2, [0, 4], [0, 8], (4, 12)),
        (True, 3, [0, 1, 4], [0, 9, 12], (4, 16)),
        (False, 0, [0, 3, 4], [0, 3, 4], (0, 4)),
        (False, 1, [0, 4], [0, 9], (4, 13)),
        (False, 2, [0, 4], [0, 9], (4, 13)),
        (False, 3, [0, 1, 4], [0, 9, 12], (4, 16)),
    ],
)
def test_prepare_gives_each_rank_its_documents(causal, rank, queries, keys, ends):
    for dtype in (torch.int32, torch.int64):
        expected = [torch.tensor(x, dtype=dtype) for x in (queries, keys)]
        found = prepare(torch.tensor([0, 3, 4, 13, 16], dtype=dtype), causal, rank, 4)
        torch.testing.assert_close(list(found[:2]), expected)
        assert found[2:] == (*(int(x.diff().max()) for x in expected), slice(*ends))
        assert {type(x) for x in (*found[2:4], found[4].start, found[4].stop)} == {int}


def test_prepare_refuses_a_bad_padded_length_and_a_rank_outside_the_group():
    for length in (12, 18, 16.0, 2**31):
        with pytest.raises(ValueError, match=f"padded_length is {length}; pass a multiple"):
            prepare(torch.tensor([0, 15]), True, 0, 4, padded_length=length)
    with pytest.raises(ValueError, match="rank is 4"):
        prepare(torch.tensor([0, 16]), True, 4, 4)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_updates_with_blocks_of_keys_give_attention_over_all_of_them(batch):
    q, k, v = torch.randn(3, *batch, 6, 2, 4, generator=torch.Generator().manual_seed(0))

    def block(rows, keys):
        scores = torch.einsum("...ihd,...jhd->...hij", q[..., rows, :, :], k[..., keys, :, :]) / 2
        out = torch.einsum("...hij,...jhd->...ihd", scores.softmax(-1), v[..., keys, :, :])
        return out, scores.logsumexp(-1)

    first = block(slice(6), slice(2))
    out, lse = utils.update_out_and_lse(None, None, *first)
    for rows in (slice(4), slice(4, 6)):
        where = (*[slice(None)] * len(batch), rows)
        found = utils.update_out_and_lse(out, lse, *block(rows, slice(2, 4)), slice_=where)
        assert found[0] is out and found[1] is lse
    out, lse = utils.update_out_and_lse(out, lse, *block(slice(6), slice(4, 6)))

    exact = reference.evaluate(q, k, v, reference.Options())
    torch.testing.assert_close(out, exact["out"].float())
    torch.testing.assert_close(lse, exact["lse"].mT[..., None].float())
    torch.testing.assert_close(first, block(slice(6), slice(2)))
    with pytest.raises(RuntimeError, match="slice_"):
        utils.update_out_and_lse(None, None, *first, slice_=slice(2))


def test_updating_an_empty_result_with_an_empty_block_gives_no_nan():
    empty = torch.zeros(3, 2, 4, dtype=torch.bfloat16), torch.full((2, 3), -INF)
    out, lse = utils.update_out_and_lse(*utils.update_out_and_lse(None, None, *empty), *empty)
    assert out.dtype == torch.float32 and (out == 0).all() and (lse == -INF).all()


@pytest.mark.parametrize("module", [utils, triton_utils])
def test_lse_goes_between_flat_and_padded(module):
    boundaries, flat = torch.tensor([0, 1, 1, 3]), torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    padded = torch.tensor([[[1, -INF], [4, -INF]], [[-INF] * 2] * 2, [[2, 3], [5, 6]]])
    assert torch.equal(module.unflatten_varlen_lse(flat.T[..., None], boundaries, 2), padded)
    assert torch.equal(module.flatten_varlen_lse(padded, boundaries), flat)
    with pytest.raises(ValueError, match="max_seqlen is 1"):
        module.unflatten_varlen_lse(flat.T[..., None], boundaries, 1)
    with pytest.raises(ValueError, match="lse has shape"):
        module.flatten_varlen_lse(padded[:2], boundaries)


@pytest.mark.parametrize(("front", "picked"), [(True, [0, 2, 3]), (False, [1, 4, 5])])
def test_halves_are_taken_of_every_document(front, picked):
    boundaries, lse = torch.tensor([0, 2, 6]), torch.arange(6.0)[None]
    assert get_half_index(boundaries, front=front).nonzero()[:, 0].tolist() == picked
    whole = get_half_index(torch.tensor([0, 6]), front=front)
    assert whole == (slice(None, 3) if front else slice(3, None))
    assert get_half_lse(lse, boundaries, front=front).tolist() == [picked]
    padded = utils.unflatten_varlen_lse(lse.T[..., None], boundaries, 4)
    halves = get_half_lse(padded, boundaries, front=front)
    assert halves.tolist() == [[[picked[0], -INF]], [picked[1:]]]
    with pytest.raises(ValueError, match="odd length"):
        get_half_lse(lse, torch.tensor([0, 3, 6]), front=front)


def test_host_side_helpers_give_their_plain_results_under_compile_with_no_graph(monkeypatch):
    monkeypatch.setattr(hf_adapter, "DATA_PARAMS", {})
    boundaries, lse = torch.tensor([0, 6, 14, 16]), torch.arange(48.0).view(3, 2, 8)
    flat = utils.flatten_varlen_lse(lse, boundaries)
    calls = [
        *((prepare, (torch.tensor([0, 7, 14, 16]), True, rank, 8), {}) for rank in range(8)),
        (package.update_ring_flash_attn_params, (boundaries, None), {}),
        (utils.flatten_varlen_lse, (lse, boundaries), {}),
        (utils.unflatten_varlen_lse, (flat.T[..., None], boundaries, 8), {}),
        (get_half_index, (boundaries,), {"front": True}),
        (get_half_lse, (flat, boundaries), {"front": False}),
    ]
    torch.compiler.reset()
    for function, args, options in calls:
        found = torch.compile(function, backend=(counter := CompileCounter()))(*args, **options)
        assert repr(found) == repr(function(*args, **options)) and not counter.frame_count


def test_default_args_cover_functions_and_custom_ops():
    def kernel(q: torch.Tensor, softcap: float, causal: bool = True) -> torch.Tensor:
        return q.clone()

    op = torch.library.custom_op("test_compat::kernel", kernel, mutates_args=())
    for function in (kernel, op):
        assert utils.get_default_args(function) == {"q": None, "softcap": 0.0, "causal": True}


def communicate(group):
    def of(rank):
        return torch.arange(6.0).view(2, 3) + 10 * rank

    members, ring = dist.get_process_group_ranks(group), utils.RingComm(group)
    assert (members[ring.rank], ring.world_size) == (dist.get_rank(), len(members))
    mine, buffer = of(dist.get_rank()), torch.zeros(3, 2).T
    k, v = ring.send_recv_kv(mine.T, -mine, v_buffer=buffer)
    with pytest.raises(RuntimeError, match="call wait first"):
        ring.commit()
    ring.wait()
    assert torch.equal(k, of(ring.recv_rank).T) and v is buffer and torch.equal(v, -k.T)
    again = ring.send_recv(k)
    with pytest.raises(RuntimeError, match="call commit first"):
        ring.wait()
    ring.commit()
    ring.wait()
    assert torch.equal(again, of(members[(ring.rank - 2) % len(members)]).T)

    gather, everyones = utils.AllGatherComm(group), torch.stack([of(rank) for rank in members])
    stacked, joined = torch.zeros_like(everyones), torch.zeros(2 * len(members), 3)
    gather.all_gather(stacked, mine)
    gather.all_gather(joined, mine)
    gather.wait()
    assert torch.equal(stacked, everyones) and torch.equal(joined, everyones.flatten(0, 1))
    return ring.send_rank, ring.recv_rank


def test_the_communication_classes_use_global_ranks_inside_subgroups(gloo):
    peers = gloo.run([[0, 2, 5], [1, 3], [4]], communicate)
    assert peers == [(2, 5), (5, 0), (0, 2), (3, 3), (1, 1), (4, 4)]
