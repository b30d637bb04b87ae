"""Seeded random cases, which combine layouts, documents, shapes, strides and features."""

import torch

from tests.support.cases import LAYOUTS, STRATEGIES, STRIDES, Case
from tests.support.masks import draw_mask


def draw_kernel(rng, dtypes, **fixed):
    """The choices for which a GPU back end compiles its own kernels."""
    size = rng.choice([rng.randint(1, 256), rng.randrange(8, 257, 8), 64, 128, 256])
    kv_heads = rng.choice([1, 2, 3, 4])
    case = Case(
        dtype=rng.choice(dtypes),
        size=size,
        v_size=rng.choice([size, size, rng.randint(1, 256)]),
        kv_heads=kv_heads,
        heads=kv_heads * rng.choice([1, 2, 3]),
        softcap=rng.choice([0.0, 0.0, 2.0, 30.0]),
        alibi=rng.choice([None, None, "all"]),
        sinks=rng.random() < 0.3,
        dropout_p=rng.choice([0.0, 0.0, 0.25]),
    )
    return case.but(**fixed)


def draw_hopper_kernel(rng):
    case = draw_kernel(rng, [torch.float16, torch.bfloat16], deterministic=rng.random() < 0.3)
    sizes = {name: -(-getattr(case, name) // 8) * 8 for name in ("size", "v_size")}
    return case.but(backend="hopper", **sizes)


def draw_call(rng, kernel, worlds, longest):
    """Everything else."""
    reach = [-1, -1, 0, 1, rng.randint(0, longest // 4), rng.randint(0, longest)]
    lengths = [0, 1, 2, *(rng.randint(1, n) for n in (16, longest // 4, longest, longest))]
    return kernel.but(
        lengths=tuple(rng.choice(lengths) for _ in range(rng.choice([1, 1, 2, 3, 6]))),
        world=rng.choice(worlds),
        layout=rng.choice(LAYOUTS),
        strategy=rng.choice([*STRATEGIES, "auto"]),
        batch=rng.choice([None, 1, 2]),
        strides=rng.choice(STRIDES),
        causal=rng.random() < 0.6,
        window=(rng.choice(reach), rng.choice(reach)) if rng.random() < 0.5 else (-1, -1),
        scale=rng.choice([None, None, 0.05, 0.2]),
        alibi=kernel.alibi and rng.choice(["all", "batch", "document"]),
        dlse=rng.random() < 0.3,
        seed=rng.getrandbits(63),
        stages=rng.choice([0, 1, 2, 3, 7]),
        slices=rng.choice([0, 1, 2, 4]),
        per_host=rng.choice([0, 0, 2, 4]),
    )


def draw_masked_call(rng, kernel, worlds, longest):
    return masked(rng, draw_call(rng, kernel, worlds, longest), longest)


def masked(rng, case, longest):
    """With a mask, or keys that are other tokens, or both."""
    kind = rng.choice(["mask", "mask", "keys", "both"])
    if kind != "mask":
        lengths = (
            rng.choice([0, 1, n, *(rng.randint(1, longest) for _ in range(3))])
            for n in case.lengths
        )
        case = case.but(kv_lengths=tuple(lengths), kv_layout=rng.choice(LAYOUTS))
    if kind != "keys":
        case = case.but(
            mask=draw_mask(rng, sum(case.lengths), sum(case.kv_lengths or case.lengths))
        )
    return case


ALL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
