import contextlib
import io
import json
from unittest import mock

import pytest
import torch

from examples import per_rank_diff
from ring_flash_attn import cli, reference
from ring_flash_attn.cli import launch

pytest.importorskip("tqdm")
from examples import train


def printed_differences(group):
    with contextlib.redirect_stdout(io.StringIO()) as out, launch.process_group() as device:
        per_rank_diff.main(device)
    return out.getvalue()


def test_the_short_script_reports_every_result_on_every_rank(gloo):
    first, *others = gloo.run(8, printed_differences)
    assert first.count(": ok") == first.count("rank 7: max") == 5
    assert not any(others)


def trained(group, line):
    """Trains, and returns the first step's gradients, before they are clipped."""
    steps, clip = [], torch.nn.utils.clip_grad_norm_

    def record(parameters, limit):
        parameters = list(parameters)
        steps.append(torch.cat([x.grad.flatten() for x in parameters]).cpu())
        return clip(parameters, limit)

    with mock.patch.object(torch.nn.utils, "clip_grad_norm_", record):
        train.main(line.split())
    return steps[0]


@pytest.mark.sweep
def test_training_on_the_ring_has_the_gradients_and_losses_of_one_process(gloo, tmp_path):
    ring, alone = tmp_path / "ring.json", tmp_path / "alone.json"
    line = "--tokens 203 --steps 5"
    gradients = gloo.run(8, trained, f"{line} --losses {ring}")
    with mock.patch.object(launch, "_claim_device", lambda: torch.device("cpu")):
        expected = trained(None, f"{line} --baseline --losses {alone}")
    torch.testing.assert_close(gradients[5], expected, rtol=1e-3, atol=1e-6)
    ring, alone = (json.loads(path.read_text()) for path in (ring, alone))
    assert ring == pytest.approx(alone, rel=1e-4)
    assert len(ring) == 5 and ring[-1] < 0.9 * ring[0]


def test_a_label_is_the_next_byte_of_the_same_document(tmp_path):
    for name, content in {"a": b"abc", "b": b"xyz", ".c": b"no", "d": b"n\0", "e": b""}.items():
        (tmp_path / name).write_bytes(content)
    ids, labels, lengths = next(train.packs(train.text_files(tmp_path, ""), 6))
    assert lengths == [3, 3]
    expected = {a: b for a, b in zip(b"abxy", b"bcyz", strict=True)} | dict.fromkeys(b"cz", -100)
    assert dict(zip(ids.tolist(), labels.tolist(), strict=True)) == expected


def test_a_folder_without_text_is_refused(tmp_path, capsys):
    (tmp_path / "image.png").write_bytes(b"\x89PNG\0")
    with pytest.raises(SystemExit):
        train.main(["--data", str(tmp_path)])
    assert "is not a folder with UTF-8 text files" in capsys.readouterr().err


def test_captured_inputs_give_the_models_own_attention_and_pass_the_check(tmp_path):
    transformers = pytest.importorskip("transformers")
    from safetensors.torch import load_file

    from examples import capture_qkv

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model, seen = transformers.LlamaModel(config), []
    peaked = model.layers[2].self_attn
    peaked.q_proj.weight.data *= 50  # So that a capture before RoPE would be far off.
    peaked.o_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].cpu()))
    with (
        mock.patch.object(capture_qkv, "AutoModel") as models,
        mock.patch.object(capture_qkv, "AutoTokenizer") as tokenizers,
    ):
        models.from_pretrained.return_value = model
        tokenizers.from_pretrained.return_value.return_value = {"input_ids": list(range(20))}
        capture_qkv.main(["tiny", "--layer", "peaked", "--folder", str(tmp_path)])

    path = tmp_path / "tiny-peaked.safetensors"
    x = load_file(path)
    assert x["k"].shape == (20, 2, 16) and x["k"].dtype == torch.bfloat16
    options = reference.Options(causal=True, scale=x["scale"].item())
    out = reference.evaluate(x["q"], x["k"], x["v"], options)["out"]
    torch.testing.assert_close(out.flatten(1).float(), seen[0], rtol=0, atol=5e-3)
    assert cli.main(["check", "--input", str(path)]) == 0
