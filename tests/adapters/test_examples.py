"""The examples for TRL and for RL, and the benchmark of fine-tuning."""

import contextlib
import io
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import finetune
from tests.support import trainers
from tests.support.hf_models import build, eager_loss, transformers


@pytest.fixture
def model(tmp_path):
    for part in (trainers.tokenizer(), build(initializer_range=0.02)):
        part.save_pretrained(tmp_path / "before")
    return tmp_path / "before"


def _printed(_, example, line):
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        __import__(f"examples.{example}", fromlist=["main"]).main(line.split())
    return out.getvalue() if dist.get_rank() == 0 else None


@pytest.mark.sweep
def test_the_sft_example_trains_and_saves_a_model(model, tmp_path):
    trainers.need("trl")
    for count in (4, 9):
        (tmp_path / f"{count}.txt").write_text("w3 w4 w5 " * count)
    line = f"--model {model} --text {tmp_path} --output {tmp_path}/after"
    trainers.on_ranks(2, _printed, "sft", f"{line} --tokens 20 --steps 12 --lr 0.03")
    load, text = transformers.AutoModelForCausalLM.from_pretrained, [torch.tensor([3, 4, 5] * 3)]
    assert eager_loss(load(tmp_path / "after"), text) < eager_loss(load(model), text) / 2


@pytest.mark.sweep
def test_the_rl_example_raises_the_reward_and_computes_the_prompt_once(model):
    line = f"--model {model} --prompt {'w3,' * 10} --answers 16 --tokens 4 --steps 10 --lr 0.03"
    printed = trainers.on_ranks(2, _printed, "rl_step", line)[0]
    steps = re.findall(r"reward (\S+), (\d+) of (\d+) tokens", printed)
    assert len(steps) == 10 and float(steps[-1][0]) > 1.1 * float(steps[0][0])
    assert all(int(computed) < int(whole) / 3 for _, computed, whole in steps)


def _benchmark(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--tiny", "--rounds=1", *map(str, arguments)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    finetune.main()


def test_the_benchmark_refuses_a_part_before_it_runs_any(monkeypatch, capsys):
    monkeypatch.setattr(finetune, "HYBRID", "bloom")  # Refused, as hybrids are before 5.27.
    with pytest.raises(SystemExit):
        _benchmark(monkeypatch, "head", "hybrid")
    printed = capsys.readouterr()
    assert not printed.out and "hybrid cannot run; install transformers 5.27" in printed.err


def test_the_benchmark_saves_each_part_as_it_ends(monkeypatch, tmp_path):
    monkeypatch.setattr(finetune.Bench, "whole", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        _benchmark(monkeypatch, "head", "whole", "--json", path := tmp_path / "new/figures")
    assert list(json.loads(path.read_text())["results"]) == ["head"]


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks/finetune.py"
    command = [sys.executable, script, "--tiny", "--rounds=1", "--json", tmp_path / "figures"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    results = json.loads((tmp_path / "figures").read_text())["results"]
    assert list(results) == ["head", "whole", "prefixes", "hybrid", "longest"]
    assert results["prefixes"]["Qwen3-1.7B, shared prefixes: ms"] > 0
