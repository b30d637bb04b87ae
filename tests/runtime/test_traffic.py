"""The bytes that real ranks hand to the transport are those that `plan` predicts."""

import contextlib
import json
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ring_flash_attn.planning.costs import Model
from ring_flash_attn.planning.needs import Demand

from ring_flash_attn import attention
from ring_flash_attn.cli import main
from ring_flash_attn.comm.transport import Ranks
from ring_flash_attn.kernels.interface import Kernels
from ring_flash_attn.planning.spans import Window
from ring_flash_attn.planning.strategies import Rates, Shape, choose
from tests.planning.test_balanced import lognormal_pack
from tests.support.cases import LAYOUTS, STRATEGIES, Case

# What a call of each method sends. A collective sends each peer one part.
SENDS = {
    "post": lambda ranks, sends, receives: sum(message.tensor.nbytes for message in sends),
    # One within part of the group goes through `post`.
    "all_to_all": lambda ranks, x, sent, *_: (
        x.nbytes - x[: sent[ranks.rank]].nbytes if len(sent) == ranks.size else 0
    ),
    "all_gather": lambda ranks, whole, part: (ranks.size - 1) * part.nbytes,
    "reduce_scatter": lambda ranks, part, whole: (ranks.size - 1) * part.nbytes,
}


def count_bytes(group, case, compute=True):
    """What this rank sends in the forward, and in the backward."""
    sent = [0]

    def counting(name):
        original = getattr(Ranks, name)

        def method(*args):
            sent[-1] += SENDS[name](*args)
            return original(*args)

        return mock.patch.object(Ranks, name, method)

    layout, x = case.make_layout(), case.tensors()
    qkv = [layout.shard(x[name], dist.get_rank(group), -3).requires_grad_() for name in "qkv"]
    with contextlib.ExitStack() as stack:
        for name in SENDS:
            stack.enter_context(counting(name))
        for name in () if compute else ("forward", "backward"):
            stack.enter_context(mock.patch.object(Kernels, name))
        mask = {"causal": case.causal, "window": case.window}
        out = attention(*qkv, layout, group=group, strategy=case.strategy, **mask)
        sent.append(0)
        out.sum().backward()
    return sent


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
    )
    layout, window, hosts = (
        case.make_layout(),
        Window.of(case.causal, case.window),
        [0] * case.world,
    )
    shape = Shape(case.heads, kv_heads, case.size, case.v_size, case.dtype.itemsize, case.batch)
    route = choose(strategy, layout, window, shape, lambda: hosts)
    cost = Model(Demand.of(layout, window), shape, hosts, Rates()).cost(route)
    assert gloo.run(case.world, count_bytes, case) == cost.sent.T.tolist()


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
