"""The one-GPU benchmark's checks and arithmetic, on the CPU. No test here judges a speed."""

import pytest
import torch

from common import kernels_contestants, kernels_race, timing
from common.kernels_tables import (
    CUDNN,
    FLASH_2,
    NAIVE,
    OURS,
    SDPA,
    TABLES,
    TRITON,
    VENDOR,
    Row,
    Table,
)

SMALL = Row((24,), torch.bfloat16, batch=2, heads=4, kv_heads=2, size=16, causal=True)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(kernels_contestants, "DEVICE", "cpu")
    monkeypatch.setattr(timing, "extra_mebibytes", lambda step: 0.0)


def measure(row, names):
    return kernels_race.measure(Table("", [row], SDPA, 1.0), row, names, rounds=1, seconds=1e-3)


@pytest.mark.parametrize("backward", [False, True])
def test_every_contestant_computes_the_same_attention(backward):
    row, names = SMALL._replace(backward=backward), [OURS, SDPA, FLASH_2, NAIVE]
    cells = measure(row, names)
    assert list(cells) == names
    flop = 2 * 4 * 4 * 16 * (24 * 25 / 2) * (2.5 if backward else 1)
    assert all(x["tflops"] == pytest.approx(flop / x["ms"] / 1e9) for x in cells.values())
    assert list(measure(row._replace(lengths=(9, 15), batch=1), [OURS, NAIVE])) == [OURS, NAIVE]


def test_a_wrong_result_is_never_timed(monkeypatch, capsys):
    function = kernels_contestants._function
    monkeypatch.setattr(kernels_contestants, "_function", lambda name, row: function(name, SMALL))
    full = SMALL._replace(causal=False)
    assert measure(full, [NAIVE]) == {} and "accuracy rule" in capsys.readouterr().out
    with pytest.raises(ArithmeticError, match=r"ours on .* breaks the accuracy rule"):
        measure(full, [OURS])


@pytest.mark.parametrize("name", [TRITON, VENDOR])
def test_a_wrong_result_of_our_other_back_ends_stops_the_run(monkeypatch, name):
    causal = kernels_contestants._function(OURS, SMALL)
    monkeypatch.setattr(kernels_contestants, "_function", lambda *_: causal)
    monkeypatch.setattr(kernels_race, "takes_part", lambda *_: True)
    with pytest.raises(ArithmeticError, match="breaks the accuracy rule"):
        measure(SMALL._replace(causal=False), [name])


def test_the_report_sets_the_geometric_mean_beside_the_target():
    def cells(*times):
        names = OURS, CUDNN, FLASH_2
        return {n: {"ms": ms, "tflops": 1, "mib": 1} for n, ms in zip(names, times, strict=True)}

    text = kernels_race.report(TABLES["models"], {"a": cells(1, 8, 2), "b": cells(4, 2, 3)})
    assert "Geometric mean 2.000x, target 1.00x: met" in text
    assert "Worst row 0.75x FlashAttention-2, target above 1x: missed" in text


@pytest.mark.parametrize(("ms", "verdict"), [(0.05, "met"), (0.07, "missed")])
def test_host_time_may_meet_either_of_its_targets(ms, verdict):
    cells = {name: {"ms": x, "tflops": 1, "mib": 1} for name, x in ((OURS, ms), (SDPA, 0.01))}
    assert kernels_race.report(TABLES["host"], {"a": cells}).endswith(f"0.06 ms: {verdict}")
