"""`check --moba`, and the checks inside MoBA's benchmark."""

from unittest import mock

import pytest
import torch

import moba as benchmark
from ring_flash_attn.moba.plan import MobaPlan
from tests.cli.test_check import SMALL, command, passing, refusal, this_process_stays_on_the_cpu  # noqa: F401


@pytest.fixture
def wrong_choice():
    """Every query chooses its worst chunks."""
    choose = MobaPlan.choose
    with mock.patch.object(MobaPlan, "choose", lambda plan, q, k: choose(plan, -q, k)):
        yield


def test_check_passes_on_every_layout(gloo):
    line = f"--moba 8 3 --layout contiguous striped --documents 50 7 30 {SMALL} --kv-heads 1"
    checks = passing(line, gloo)
    assert [(x["function"], x["layout"]) for x in checks] == [
        ("moba_attention", "contiguous"),
        ("moba_attention", "striped"),
    ]
    for check in checks:
        assert list(check["results"]) == ["out", "dq", "dk", "dv"]
        shown = [check["moba"][key] for key in ("chunk_size", "top_k", "queries", "differing")]
        assert shown == [8, 3, 87 * 2, 0]


def test_check_fails_a_wrong_choice_although_the_numbers_fit_it(wrong_choice):
    status, out, _ = command(None, f"--moba 8 3 --documents 50 {SMALL}")
    assert status == 1 and out.count("ok:") == 4
    assert out.endswith("FAILED: the choice of moba_attention (zigzag)\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--moba 0 2", "chunk_size is 0"),
        ("--moba 8 -1", "top_k is -1"),
        ("--moba 8 2 --no-causal --window 3 3", "does not go with --no-causal or --window"),
        ("--moba 8 2 --function ring_flash_attn_func", "does not go with --function"),
        ("--moba 8 2 --against flash-attn", "does not go with --against"),
        ("--moba 8 2 --strategy ulysses", "strategy is 'ulysses'"),
    ],
)
def test_check_refuses_what_makes_no_sense(line, message):
    assert message in refusal(f"{line} {SMALL}")


SHAPE = benchmark.Shape(100, batch=2, heads=4, kv_heads=2, size=16, chunk_size=8, top_k=3)


def test_the_benchmark_counts_visible_pairs_and_can_crowd_the_choice():
    assert SHAPE._replace(tokens=26).flop == 14 * 16 * 4 * 2 * (24 * 25 // 2 + 17 + 18)
    torch.manual_seed(0)
    crowded = SHAPE._replace(crowded=True)
    qkv = crowded.draw(100, "cpu")
    benchmark.check(crowded, qkv)
    _, chunks = crowded.bind(benchmark.Layout.contiguous(100, 1))(*qkv, return_chunks=True)
    assert (chunks[:, 16:] == torch.tensor([0, 1])).all()


def test_the_benchmark_times_no_wrong_result(wrong_choice):
    with pytest.raises(ArithmeticError, match="chunks"):
        benchmark.check(SHAPE, SHAPE.draw(100, "cpu"))
