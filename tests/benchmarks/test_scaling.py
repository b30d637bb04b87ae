"""The benchmarks' arithmetic and reports. No test here judges a speed."""

import importlib.util
import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

import modelled
import overlap

ROOT = Path(__file__).parents[2]
STRATEGIES = "ring", "direct", "allgather", "ulysses"
PLOTS = importlib.util.find_spec("matplotlib") is not None


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scaling")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += [ROOT / "benchmarks/scaling.py", "--json", folder / "out.json"]
    command += ["--plot", folder / "out.png"] * PLOTS
    options = "--strong-tokens 94 --weak-tokens 32 --heads 4 --kv-heads 2 --head-size 16"
    options += " --rounds 1 --seconds 0.01"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    done = subprocess.run([*command, *options.split()], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    saved = json.loads((folder / "out.json").read_text())
    return SimpleNamespace(printed=done.stdout, folder=folder, **saved)


@pytest.mark.sweep
def test_one_launch_sweeps_every_world_size_layout_and_strategy(sweep):
    calls = [(1, "zigzag", "ring"), *product([2], ("zigzag", "balanced"), STRATEGIES)]
    expected = product(("strong", "weak"), ("forward", "forward+backward"), calls)
    assert [
        (row["scaling"], row["passes"], (row["world_size"], row["layout"], row["strategy"]))
        for row in sweep.results
    ] == list(expected)


def test_rates_and_efficiency_follow_from_the_times(sweep):
    for row in sweep.results:
        world, seconds = row["world_size"], row["ms"] / 1e3
        tokens = 96 if row["scaling"] == "strong" else 32 * world
        flop = 4 * 16 * 4 * tokens * (tokens + 1) / 2 * (1 if row["passes"] == "forward" else 3.5)
        rate = flop / world / seconds / 1e12
        if world == 1:
            alone = rate
        assert row["tokens"] == tokens
        assert row["tokens_per_second"] == pytest.approx(tokens / seconds)
        assert row["tflops_per_gpu"] == pytest.approx(rate)
        assert row["efficiency"] == pytest.approx(rate / alone)
        assert (row["exposed_ms"] == 0) == (world == 1) and row["exposed_ms"] < row["ms"]


def test_the_table_shows_each_row_once_and_says_that_cpus_are_not_gpus(sweep):
    lines = [x for x in sweep.printed.splitlines() if x.startswith(("zigzag,", "balanced,"))]
    for line, row in zip(lines, sweep.results, strict=True):
        assert line.startswith(row["name"])
        assert {f"{row['ms']:,.2f}", f"{row['efficiency']:.1%}"} <= set(line.split())
    assert "say nothing about GPU scaling" in sweep.note and sweep.note in sweep.printed


def test_the_measured_links_are_shown_and_every_row_has_the_models_prediction(sweep):
    assert f"link: measured {sweep.rates['link']:.3g} GB/s; the model assumes 300" in sweep.printed
    assert f"RING_FLASH_ATTN_RATES=link={sweep.rates['link']:.3g}" in sweep.printed
    assert all(row["modelled_ms"] > 0 for row in sweep.results)


@pytest.mark.skipif(not PLOTS, reason="needs matplotlib")
def test_the_sweep_is_drawn(sweep):
    assert (sweep.folder / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_slowed_message_waits_for_both_ends_and_for_both_links(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(overlap, "time", clock)
    links = overlap.Links(4)

    def post(rank, targets=(), sources=()):
        """Messages of ten bytes, at a byte a second."""
        return links.book(1.0, rank, *([(peer, 10) for peer in x] for x in (targets, sources)))

    def done(arrive):
        clock.now = 5.0
        arrive()
        return clock.now

    sender = post(0, targets=[1, 2])
    clock.now = 5.0
    first, second, third = post(1, sources=[0]), post(2, sources=[0, 3]), post(3, targets=[2])
    assert [done(x) for x in (first, sender, third, second)] == [15, 25, 35, 35]


def test_the_documented_efficiencies_are_the_models(monkeypatch, capsys, tmp_path):
    outputs = ["--json", f"{tmp_path}/out.json", *["--plot", f"{tmp_path}/out.svg"] * PLOTS]
    monkeypatch.setattr(sys, "argv", ["modelled.py", "--gpus", "8", "16", "64", *outputs])
    modelled.main()
    rows = [line for line in capsys.readouterr().out.splitlines() if "%" in line]
    assert len(rows) == 9
    assert set(rows) <= set((ROOT / "docs/performance.md").read_text().splitlines())

    saved = json.loads((tmp_path / "out.json").read_text())
    tables = saved["results"].values()
    cells = [f"{x[gpus]:.1f}%" for t in tables for gpus in ("8", "16", "64") for x in t.values()]
    assert cells == [word for word in " ".join(rows).split() if word.endswith("%")]
    assert saved["note"].startswith("A model, not a measurement")
    assert not PLOTS or saved["note"] in (tmp_path / "out.svg").read_text()
