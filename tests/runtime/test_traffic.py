"""The bytes that real ranks hand to the transport are those that `plan` predicts."""

import contextlib
import json
import random

import pytest
import torch

from ring_flash_attn import attention
from ring_flash_attn.cli import main
from tests.planning.test_balanced import lognormal_pack
from tests.support.cases import LAYOUTS, STRATEGIES, Case, modelled, steering, without_kernels
from tests.support.drawing import masked
from tests.support.masks import made
from tests.support.transports import Counting


def count_bytes(group, case, compute=True):
    """What this rank sends in the forward, and in the backward."""
    layout, x = case.make_layout(), case.tensors()
    cuts = {"q": layout} | dict.fromkeys("kv", case.make_kv_layout() or layout)
    qkv = [cut.shard(x[name], group.rank(), -3).requires_grad_() for name, cut in cuts.items()]
    options = case.options(x) | {"strategy": case.strategy, "kv_layout": cuts["k"]}
    options["mask"] = case.mask and made(case.mask)
    with steering(group, case, Counting) as where, contextlib.ExitStack() as stack:
        if not compute:
            stack.enter_context(without_kernels())
        out, log = attention(*qkv, layout, **where, **options), where["group"].log
        forward = sum(sent for _, sent, _ in log)
        out.sum().backward()
    return [forward, sum(sent for _, sent, _ in log) - forward]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("seed", range(18))
def test_the_model_predicts_every_ranks_bytes(gloo, strategy, seed):
    rng = random.Random(seed)
    kv_heads = rng.choice([1, 2, 4, 6, 7])
    case = Case(
        lengths=tuple(rng.choice([0, 1, 5, 23, 60]) for _ in range(rng.randint(1, 5))),
        world=rng.choice([2, 3, 4, 6, 8]),
        layout=LAYOUTS[seed % len(LAYOUTS)],
        batch=rng.choice([1, 2]),
        heads=kv_heads * rng.choice([1, 3]),
        kv_heads=kv_heads,
        size=8,
        v_size=rng.choice([8, 5]),
        dtype=rng.choice([torch.bfloat16, torch.float32, torch.float64]),
        causal=rng.random() < 0.6,
        window=rng.choice([(-1, -1), (-1, -1), (2, 1), (12, 7)]),
        strategy=strategy,
        stages=rng.choice([0, 1, 3]),
        slices=rng.choice([0, 2, 4]),
        per_host=rng.choice([0, 2]),
    )
    case = masked(rng, case, 60) if seed % 2 else case
    assert gloo.run(case.world, count_bytes, case) == modelled(case).sent().T.tolist()


def test_the_command_predicts_the_bytes_of_64k_packs_and_direct_sends_at_most_40_percent(
    gloo, capsys
):
    shares = []
    for seed in range(6):
        lengths = tuple(torch.tensor(lognormal_pack(seed)).diff().tolist())
        flags = "--layout balanced --heads 2 --head-size 2 --dtype fp32 --json"
        assert main(["plan", *map(str, lengths), *flags.split()]) == 0
        for option in json.loads(capsys.readouterr().out)["options"]:
            if seed == 0 or option["strategy"] == "direct":
                case = Case(lengths, 8, "balanced", heads=2, size=2, strategy=option["strategy"])
                # The kernels send nothing, and at this length they would take minutes.
                forward, backward = map(
                    list, zip(*gloo.run(8, count_bytes, case, False), strict=True)
                )
                assert (forward, backward) == (option["forward_bytes"], option["backward_bytes"])
            if option["strategy"] == "direct":
                row = 2 * case.kv_heads * case.size * case.dtype.itemsize
                shares.append(sum(forward) / row / (7 * 65536))
    assert 0 < sum(shares) / len(shares) <= 0.4
