"""The flags that both commands take: `--mask`, `--keys`, `--window` and the shape."""

import random

import pytest
import torch

from ring_flash_attn import reference_masks
from ring_flash_attn.cli.masks import _KINDS, Named
from tests.cli.test_check import SMALL, passing, refusal, this_process_stays_on_the_cpu
from tests.cli.test_plan import options, run
from tests.support.masks import boundaries

__all__ = ["options", "run", "this_process_stays_on_the_cpu"]  # Fixtures.


@pytest.mark.parametrize("kind", _KINDS)
def test_a_named_mask_is_what_the_reference_takes_it_for(kind):
    rng = random.Random(kind)
    for _ in range(20):
        edges = boundaries([rng.choice([0, 1, rng.randint(1, 40)]) for _ in range(3)] + [30])
        sizes = [rng.randint(1, 12) for _ in _KINDS[kind][0].split()]
        sizes, at = sorted(sizes) if kind == "images" else sizes, torch.arange(edges[-1])
        expected = reference_masks.within_each(kind, sizes, edges)(at[:, None], at[None])
        assert torch.equal(Named(kind, sizes).over(edges).dense(), expected), (edges, sizes)


def test_check_takes_a_mask_and_other_keys(gloo):
    line = f"{SMALL} --documents 40 23 --layout balanced"
    (masked,) = passing(f"{line} --mask answers 10 4", gloo)
    (cross,) = passing(f"{line} --keys 9 70", gloo)
    assert (masked["mask"], masked["causal"]) == ("answers 10 4", False)
    assert (cross["kv_cu_seqlens"], cross["shapes"]["k"][1]) == ([0, 9, 79], 79)


@pytest.mark.parametrize(
    ("flags", "pairs"), [("--mask answers 4 2", 10 + 4 * 11 + 6), ("--keys 20", 174 + 57)]
)
def test_plan_counts_their_pairs_and_draws_them(options, tmp_path, flags, pairs):
    found = options(f"12 3 --world-size 3 {flags} --layout balanced --plot {tmp_path}/plan.png")
    assert [round(sum(option["pairs"])) for option in found.values()] == [pairs] * len(found)
    assert (tmp_path / "plan.png").stat().st_size


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mask stairs 3", "--mask is stairs 3; pass one of prefix LENGTH, chunks SIZE"),
        ("--mask frames", "--mask is frames; pass frames SIZE"),
        ("--mask images 3", "images SIZE EVERY"),
        ("--mask images 0 5", "with sizes from 1"),
        ("--mask images 9 5", "pass a SIZE of at most EVERY"),
        ("--mask frames big", "--mask is frames big; pass frames SIZE, with sizes from 1"),
        ("--mask frames 0", "--mask is frames 0; pass frames SIZE"),
        ("--mask frames 1e30", "--mask is frames 1e30; pass frames SIZE"),
        ("--mask images 2x4", "--mask is images 2x4; pass images SIZE EVERY"),
        ("--mask frames 4 --no-causal", "--mask does not go with --no-causal"),
        ("--mask frames 4 --keys 9", "--mask does not go with --keys"),
        ("--keys 4 5", "--keys has 2 lengths for 3 documents"),
        ("--keys 0", "--keys adds up to 0"),
        ("--keys many", "error: --keys: 'many' is not a length"),
        ("--window 1.5 0", "--window: got '1.5'; pass a number of tokens, or -1 for no bound"),
        ("--heads 6 --kv-heads 4", "--heads is 6; pass a multiple of --kv-heads, 4"),
        ("--batch 0", "--batch: got '0'; pass a whole number from 1 up"),
        ("--heads inf", "--heads: got 'inf'; pass a whole number from 1 up"),
        ("--head-size 1k", "--head-size: got '1k'; pass a whole number from 1 to the limit of 512"),
        ("--layout spiral", "--layout: invalid choice: 'spiral'"),
    ],
)
def test_both_commands_name_a_bad_one(run, flags, message):
    (line,) = run(f"8 8 8 {flags}", status=2).splitlines()
    assert message in line and refusal(f"{SMALL} {flags}") == line + "\n"


def test_what_cannot_take_them_says_so(run):
    assert "too ragged" in run("2047m --mask chunks 1", status=2)
    assert "--keys does not go with --function" in refusal(
        "--keys 8 --function ring_flash_attn_func"
    )
    assert "--moba does not go with --mask" in refusal("--moba 8 2 --mask frames 4")
