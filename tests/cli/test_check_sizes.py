"""`check` gives a result or one line, whatever sizes it is given."""

import pytest
import torch

from ring_flash_attn.cli import launch, words
from tests.cli.test_check import SMALL, passing, refusal

HUGE = 10**30


@pytest.fixture(autouse=True)
def a_small_machine(monkeypatch):
    monkeypatch.setattr(launch, "_claim_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(words, "_host_memory", lambda: 1 << 30)


@pytest.mark.parametrize("size", [100_000_000, HUGE])
@pytest.mark.parametrize("flags", ["--batch {0}", "--heads {0}", "--kv-heads {0} --heads {0}"])
def test_a_size_that_cannot_fit_gets_one_line(flags, size):
    (line,) = refusal(flags.format(size)).splitlines()
    assert "GiB, but this machine has 1; pass smaller" in line and flags.split()[0] in line


@pytest.mark.parametrize("flag", ["--documents", "--keys"])
def test_so_does_a_length(flag):
    (line,) = refusal(f"{flag} 100m").splitlines()
    assert "GiB, but this machine has 1; pass smaller" in line and flag in line
    assert refusal(f"{flag} {HUGE}") == (
        f"error: {flag}: '{HUGE}' is too long; pass 1 to 2147483647 tokens\n"
    )


def test_so_does_a_file_that_is_too_large_or_too_short(tmp_path, monkeypatch):
    save_file = pytest.importorskip("safetensors.torch").save_file
    save_file({name: torch.zeros(64, 2, 8) for name in "qkv"}, path := tmp_path / "qkv")
    assert f"--documents covers {2047 << 20}" in refusal(f"--input {path} --documents 2047m")
    monkeypatch.setattr(words, "_host_memory", lambda: 1 << 16)
    assert "save fewer tokens" in refusal(f"--input {path}")


@pytest.mark.parametrize("flags", ["--no-causal --window", "--moba"])
def test_a_window_or_chunk_of_any_size_gives_a_result(flags):
    passing(f"{SMALL} --documents 8 --layout zigzag {flags} {HUGE} {HUGE}")
