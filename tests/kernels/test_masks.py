"""Every back end under masks of several layers, and with keys that are other tokens."""

import pytest
import torch

from tests.support.cases import STRATEGIES, run


def tree(unit):
    """Two prompts with answers, one of which has its own."""
    edges = tuple(unit * n for n in (0, 5, 7, 10, 11, 13, 14, 17, 19))
    return "tree", edges, (-1, 0, 0, 2, 2, -1, 5, 5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_tree_runs_on_every_strategy(target, strategy):
    unit = 3 if target.case.device == "cpu" else 170
    heads = {"heads": 2, "kv_heads": 2} if target.interpreted else {}
    target.check(lengths=(19 * unit,), mask=tree(unit), world=2, strategy=strategy, **heads)


def test_hidden_rows_may_hold_nan(target):
    """They lie inside the tiles that the kernels compute."""
    mask = "from_ranges", (40, 30), ((2, 9, 1, 12), (12, 38, 5, 8), (20, 30, 15, 29))
    found = target.check(lengths=(40,), kv_lengths=(30,), mask=mask, world=2)
    assert not found["out"][9:12].any() and found["lse"][:, 9:12].isneginf().all()
    assert not found["dq"][9:12].any() and not found["dk"][12:15].any()


@pytest.mark.parametrize("causal", [False, True])
def test_the_last_query_lines_up_with_the_last_key(target, causal):
    size = target.case.size
    given = {"q": torch.zeros(4, 4, size), "v": torch.arange(6.0).view(6, 1, 1).repeat(1, 2, size)}
    out = target.check(lengths=(4,), kv_lengths=(6,), world=2, causal=causal, given=given)["out"]
    assert out[:, 0, 0].tolist() == pytest.approx([1, 1.5, 2, 2.5] if causal else [2.5] * 4, 1e-2)


def test_layers_give_the_same_bits_when_deterministic(target):
    if target.case.device == "cpu":
        pytest.skip("only a GPU has races")
    backend = "auto" if target.case.backend == "vendor" else target.case.backend
    case = target.case.but(lengths=(1900,), mask=tree(100), world=2, backend=backend)
    first, second = (run(case.but(deterministic=True), target.pool) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
