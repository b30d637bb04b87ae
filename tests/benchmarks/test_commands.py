"""Most benchmarks need a GPU. Here they at least start."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"
SCRIPTS = sorted(path for path in FOLDER.glob("*.py") if path.name != "model.py")


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_benchmark_starts_and_explains_itself(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script.name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert "--json" in capsys.readouterr().out


@pytest.mark.sweep
def test_no_benchmark_hides_a_package_from_transformers():
    pytest.importorskip("transformers")
    command = [sys.executable, FOLDER / "model.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "--json" in done.stdout, done.stderr
