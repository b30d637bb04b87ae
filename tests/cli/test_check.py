import contextlib
import io
import json
import socket
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import ring_flash_attn
from ring_flash_attn import cli, reference
from ring_flash_attn.cli import check_calls, check_ranks, flags, launch

SMALL = "--heads 2 --head-size 8"


def command(group, line):
    """The exit status, stdout and stderr. In a pool it runs on all of the pool's ranks."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main(["check", *line.split()])
    return status, out.getvalue(), err.getvalue()


def passing(line, pool=None):
    """The JSON's checks."""
    line += " --json"
    first, *others = pool.run(pool.size, command, line) if pool else [command(None, line)]
    assert first[0] == 0, first
    assert all(other[:2] == (0, "") for other in others)
    report = json.loads(first[1])
    assert report["passed"]
    return report["checks"]


def refusal(line):
    status, out, err = command(None, line)
    assert status == 2 and "==" not in out
    return err


@pytest.fixture(autouse=True)
def this_process_stays_on_the_cpu(monkeypatch):
    monkeypatch.setattr(launch, "_claim_device", lambda: torch.device("cpu"))


@pytest.fixture
def saved(tmp_path):
    """Writes q, k and v with some changes, where None removes a tensor."""
    save_file = pytest.importorskip("safetensors.torch").save_file

    def save(metadata=None, **changes):
        tensors = {name: torch.ones(6, 2, 8) for name in "qkv"} | changes
        path = tmp_path / "qkv.safetensors"
        save_file({name: x for name, x in tensors.items() if x is not None}, path, metadata)
        return path

    return save


def test_torchrun_with_no_options_checks_packed_qkv_varlen_and_zigzag():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run(
        [*torchrun, "-m", "ring_flash_attn", "check"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert [line.split()[1] for line in done.stdout.splitlines() if line.startswith("==")] == [
        "ring_flash_attn_qkvpacked_func",
        "ring_flash_attn_varlen_qkvpacked_func",
        "zigzag_ring_flash_attn_varlen_qkvpacked_func",
    ]
    assert done.stdout.count("  rank 1 ") == done.stdout.count("ok:") == 3 * 5
    assert "PASSED" in done.stdout


def test_every_drop_in_function_passes(gloo):
    names = [name for name in ring_flash_attn.__all__ if name.endswith("_func")]
    checks = passing(f"--function {' '.join(names)} --documents 16 32 {SMALL}", gloo)
    assert len(checks) == 18
    for name, check in zip(names, checks, strict=True):
        assert (check["function"], check["backend"]) == (name, "torch")
        assert check["cu_seqlens"] == ([0, 16, 48] if "varlen" in name else [0, 48])


def test_every_layout_passes_with_idle_ranks_a_batch_and_a_window(gloo):
    checks = passing(
        f"--layout {' '.join(flags.LAYOUTS)} --documents 5 2 --batch 2 {SMALL} --kv-heads 1 "
        "--no-causal --window -1 2 --dtype fp32",
        gloo,
    )
    assert len(checks) == 5
    for check in checks:
        assert check["shapes"]["k"] == [2, 7, 1, 8]
        assert (check["causal"], check["window"], check["dtype"]) == (False, [-1, 2], "float32")
        assert check["results"]["out"]["error"]["ranks"][7] == {"max": 0, "mean": 0}


def test_every_length_may_be_typed_as_for_plan():
    [check] = passing(f"--layout zigzag --documents 0.25k 2x3 0 --window 1k 0 {SMALL}")
    assert (check["cu_seqlens"], check["window"]) == ([0, 256, 259, 262, 262], [1024, 0])
    [check] = passing(f"--moba 1k 2 --documents 8 {SMALL}")
    assert check["moba"]["chunk_size"] == 1024


def test_a_flag_at_its_default_clashes_with_nothing():
    passing(f"--function ring_flash_attn_func --backend auto --documents 8 {SMALL}")
    passing(f"--moba 4 2 --window -1 -1 --documents 8 {SMALL}")


def test_balanced_is_cut_for_the_window_that_is_checked():
    with mock.patch.dict(flags.LAYOUTS, balanced=mock.Mock(wraps=flags.LAYOUTS["balanced"])):
        passing(f"--layout balanced --no-causal --window 1 2 --documents 8 {SMALL}")
        assert flags.LAYOUTS["balanced"].call_args.kwargs == {"causal": False, "window": (1, 2)}


def spoiled(group, line, key, amount):
    """The command, with `amount` added to one number of one result on rank 3."""
    differentiate = check_calls._differentiate

    def spoil(*args):
        results = differentiate(*args)
        if torch.distributed.get_rank() == 3:
            results[key][0, 0, 0] += amount
        return results

    with mock.patch.object(check_calls, "_differentiate", spoil):
        return command(group, line)


@pytest.mark.parametrize("key", ["out", "lse", "dq", "dk", "dv"])
def test_a_wrong_result_fails_and_is_traced_to_its_rank(gloo, key):
    line = f"--layout zigzag --documents 32 {SMALL} --json"
    status, out, _ = gloo.run(8, spoiled, line, key, 1.0)[0]
    report = json.loads(out)
    results = report["checks"][0]["results"]
    assert status == 1 and not report["passed"]
    assert [name for name, result in results.items() if not result["rule"]["passed"]] == [key]
    errors = [rank["max"] for rank in results[key]["error"]["ranks"]]
    assert errors == pytest.approx([0, 0, 0, 1, 0, 0, 0, 0], abs=0.05)


def test_nan_fails_and_leaves_the_json_valid(gloo):
    line = f"--layout zigzag --documents 32 {SMALL}"
    status, out, _ = gloo.run(8, spoiled, line, "dk", torch.nan)[0]
    assert status == 1 and out.endswith("FAILED: dk of attention (zigzag)\n")
    out = gloo.run(8, spoiled, f"{line} --json", "dk", torch.nan)[0][1]
    assert json.loads(out)["checks"][0]["results"]["dk"]["error"]["max"] is None


def test_the_named_back_end_and_strategy_reach_the_call(gloo):
    pytest.importorskip("triton")
    line = "--backend triton --strategy allgather --documents 8 --heads 1 --head-size 16"
    [check] = passing(f"{line} --dtype fp32", gloo)
    assert (check["backend"], check["strategy"]) == ("triton", "allgather")
    with mock.patch.object(ring_flash_attn, "attention", wraps=ring_flash_attn.attention) as spy:
        passing(f"--backend torch --strategy direct --documents 8 {SMALL}")
    assert spy.call_args.kwargs.items() >= {"backend": "torch", "strategy": "direct"}.items()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "--function ring_flash_attn_func --backend torch",
            "leave out --backend, or else --function",
        ),
        (
            "--function ring_flash_attn_func --strategy ring",
            "leave out --strategy, or else --function",
        ),
        ("--function ring_flash_attn_qkvpacked_func --kv-heads 1", "cannot stack"),
        ("--function ring_flash_attn_varlen_func --batch 2", "takes no batch"),
        ("--function zigzag_ring_flash_attn_func --documents 7", "7 tokens into 2 equal"),
        ("--heads 3 --kv-heads 2", "--heads is 3; pass a multiple of --kv-heads, 2"),
        ("--window -2 0", "--window: got '-2'; pass a number of tokens, or -1"),
        ("--backend hopper --dtype fp64", "backend is 'hopper'"),
        ("--against flash-attn --dtype fp32", "--against flash-attn needs"),
        ("--input absent.safetensors --heads 2", "leave out --heads"),
        ("--input absent.safetensors --batch 1 --keys 4", "leave out --batch and --keys, or else"),
        ("--documents 4kb", "error: --documents: '4kb' is not a length"),
        ("--documents 0", "--documents adds up to 0"),
        ("--moba 8 two", "--moba: got 'two'; pass a whole number"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(line, message):
    assert message in refusal(line)


def test_a_file_gives_the_values_scale_boundaries_and_upstream_gradient(saved):
    path = saved(
        v=torch.full((6, 2, 4), 3.0),
        dout=torch.zeros(6, 2, 4),
        scale=torch.tensor(0.5),
        cu_seqlens=torch.tensor([0, 2, 6], dtype=torch.int32),
    )
    [check] = passing(f"--input {path}")
    values = {name: result["value"]["max"] for name, result in check["results"].items()}
    lse = 0.5 * 8 + torch.tensor(4.0).log().item()
    assert values == pytest.approx({"out": 3, "lse": lse, "dq": 0, "dk": 0, "dv": 0})


def test_a_file_may_hold_a_batch_and_be_cast_and_cut(saved):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, 6, 2, 8, generator=generator) for _ in range(3))
    [check] = passing(f"--input {saved(q=q, k=k, v=v.half())} --dtype bf16 --documents 1 5")
    assert check["shapes"]["q"] == [2, 6, 2, 8]
    assert (check["dtype"], check["cu_seqlens"]) == ("bfloat16", [0, 1, 6])


@pytest.mark.parametrize(
    ("changes", "more", "message"),
    [
        ({"q": None, "query": torch.ones(6, 2, 8)}, "", "it holds k, query, v"),
        ({"softmax_scale": torch.ones(1)}, "", "it holds k, q, softmax_scale, v"),
        ({"metadata": {"scale": "0.5"}}, "", "scale is in the metadata"),
        ({"scale": torch.ones(2)}, "", "one finite number"),
        ({"q": torch.ones(6, 16)}, "", "save each as"),
        ({name: torch.ones(0, 2, 8) for name in "qkv"}, "", "none empty"),
        ({"q": torch.ones(12, 2, 8)}, "", "the same tokens"),
        ({name: torch.ones(1, 2, 200, 8) for name in "qkv"}, "", "before the heads"),
        ({"dout": torch.ones(6, 2, 4)}, "", "dout has shape"),
        ({"v": torch.ones(6, 2, 8).half()}, "", "pass --dtype"),
        ({"k": torch.ones(6, 2, 8).long()}, "", "floating-point"),
        ({"k": torch.full((6, 2, 8), torch.nan)}, "", "k has NaN"),
        ({"k": torch.full((6, 2, 8), 1e6)}, "--dtype fp16", "infinite values in torch.float16"),
        ({"cu_seqlens": torch.tensor([2, 4])}, "", "starts at 2"),
        ({"cu_seqlens": torch.tensor([0, 4])}, "", "cu_seqlens covers 4"),
        ({"cu_seqlens": torch.tensor([0, 6])}, "--documents 6", "leave out --documents"),
        ({}, "--documents 3 4", "--documents covers 7"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_cause(saved, changes, more, message):
    path = saved(**changes)
    error = refusal(f"--input {path} {more}")
    assert str(path) in error and message in error


def test_files_of_other_kinds_are_refused(saved):
    path = saved()
    path.write_bytes(path.read_bytes()[:-5])
    assert "copy it whole" in refusal(f"--input {path}")
    torch.save({"q": torch.ones(1)}, path)
    assert "safetensors.torch.save_file" in refusal(f"--input {path}")
    assert "no such file" in refusal(f"--input {path.parent}")


def test_the_flash_attn_package_is_used_where_installed(monkeypatch):
    """Its stand-in is exact but for an lse that is 0.25 too high."""

    def varlen(q, k, v, cu_q, cu_k, max_q, max_k, *, softmax_scale, causal, window_size, **_):
        assert (cu_q.tolist(), max_q) == ([0, 3, 8, 11, 16], 5)
        layout = ring_flash_attn.Layout.contiguous(cu_q, 1)
        options = {"scale": softmax_scale, "causal": causal, "window": window_size}
        out, lse = ring_flash_attn.attention(q, k, v, layout, return_lse=True, **options)
        return out, lse + 0.25, None

    package = types.SimpleNamespace(__version__="2.8", flash_attn_varlen_func=varlen)
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    monkeypatch.setattr(check_calls, "check_flash_attention", lambda *_: None)
    line = f"--against flash-attn --batch 2 --documents 3 5 --window 2 0 {SMALL} --dtype fp32"
    [check] = passing(line)
    for name, result in check["results"].items():
        expected = pytest.approx(0.25 * (name == "lse"), abs=1e-5)
        assert result["flash_attn"]["error"]["mean"] == expected
        assert result["flash_attn"]["difference"]["ranks"][0]["max"] == expected
    assert "the flash-attn package, 2.8" in command(None, line)[1]


def test_the_reference_is_computed_on_the_first_rank_alone(gloo):
    assert gloo.run(8, count_references) == [1] + [0] * 7


def count_references(group):
    with mock.patch.object(reference, "evaluate", wraps=reference.evaluate) as spy:
        command(group, f"--layout striped --documents 8 {SMALL} --dtype fp32")
    return spy.call_count


@pytest.mark.gpu
@pytest.mark.parametrize("more", ["", "--batch 2 --heads 4 --kv-heads 2 --window 100 0"])
def test_on_a_gpu_the_mean_error_is_close_to_flash_attentions(nccl, more):
    for check in passing(f"--against flash-attn {more}", nccl):
        assert check["backend"] != "torch"
        for name in ("out", "dq", "dk", "dv"):
            result = check["results"][name]
            theirs = result["flash_attn"]["error"]
            assert theirs["max"] <= result["rule"]["allowed"]
            assert result["error"]["mean"] <= 1.25 * theirs["mean"]


def with_another_version_on_rank_5(group):
    version = "0.1" if group.rank() == 5 else check_ranks.__version__
    with mock.patch.object(check_ranks, "__version__", version):
        return [command(group, f"--layout zigzag {SMALL} {how}")[1] for how in ("", "--json")]


def test_each_rank_is_described_and_one_that_differs_is_flagged(gloo):
    text, data = gloo.run(8, with_another_version_on_rank_5)[0]
    ranks = json.loads(data)["ranks"]
    assert [n for n, x in enumerate(ranks) if "versions" in x["differs"]] == [5]
    assert all(x["channel"] == "connected" and 0 < x["transfer_ms"] < 60_000 for x in ranks)
    assert f"rank 7 on {socket.gethostname()}: CPU, back end torch" in text
    assert text.index("rank 5 on") < text.index("in versions") < text.index("rank 6 on")


def test_a_link_is_slow_only_beside_those_of_its_kind():
    alike = dict.fromkeys(["card", "versions", "backend", "channel"], "")
    times = [1, 1, 1, 8, 1, 4, 1, 9]  # Ranks 3 and 7 send to the other machine.
    ranks = [alike | {"host": n // 4, "transfer_ms": ms} for n, ms in enumerate(times)]
    assert check_ranks.oddities(ranks) == [[]] * 5 + [["transfer_ms"]] + [[]] * 2
    ranks[7]["transfer_ms"] = 3000
    assert check_ranks.oddities(ranks)[7] == ["transfer_ms"]


def switched_off_on_rank_2(group):
    with mock.patch.dict("os.environ", RING_FLASH_ATTN_CHECK=str(int(group.rank() != 2))):
        return command(group, SMALL)


def test_a_rank_that_would_not_compare_is_named_at_once(gloo):
    for status, _, error in gloo.run(8, switched_off_on_rank_2):
        assert status == 2 and "RING_FLASH_ATTN_CHECK is ['1', '1', '0', '1'," in error
