"""Bad input to the drop-in functions raises on every rank."""

import pytest
import torch
import torch.distributed as dist

import ring_flash_attn as package
from tests.support.drop_in import (
    LLAMA3,
    RING,
    RING_VARLEN,
    STRIPE,
    ZIGZAG,
    ZIGZAG_VARLEN,
    find,
    inputs,
    make_case,
    through,
    verify,
)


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
