"""`check --model`."""

import contextlib
import io
import json
from unittest import mock

import pytest

from ring_flash_attn import cli
from ring_flash_attn.adapters import hf_attention
from ring_flash_attn.cli import check_model
from ring_flash_attn.cli.shrink import shrunken
from tests.support.hf_models import build, config_of, needs_transformers, transformers


def _check(_, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return cli.main(["check", *map(str, arguments)]), out.getvalue()


@pytest.mark.sweep
def test_every_rank_is_compared_on_real_weights_and_on_a_shrunken_copy(gloo, tmp_path):
    build("mistral", head="SequenceClassification").save_pretrained(tmp_path / "reward")
    codes, (text, *_) = zip(*gloo.run(8, _check, "--model", tmp_path / "reward"), strict=True)
    assert codes == (0,) * 8 and text.startswith("MistralForSequenceClassification")

    large = {"hidden_size": 2**16, "vocab_size": 2**20, "sliding_window": 4096}
    config_of("gemma2", **large).save_pretrained(tmp_path / "large")
    report = json.loads(
        gloo.run(8, _check, "--model", tmp_path / "large", "--shrink", "--json")[0][1]
    )
    assert report["passed"] and len(report["ranks"]) == 8
    assert all(0 < rank["logits"] < 1e-4 and rank["gradients"] < 1e-4 for rank in report["ranks"])


def test_a_model_that_is_split_wrongly_fails(tmp_path):
    def without_window(*args, window, **kwargs):
        return attention(*args, **kwargs)

    build("mistral").save_pretrained(tmp_path)
    attention, arguments = hf_attention.attention, ("--model", tmp_path, "--documents", 20)
    assert _check(None, *arguments)[0] == 0
    with mock.patch.object(hf_attention, "attention", without_window):
        code, text = _check(None, *arguments)
    assert code == 1 and "FAILED" in text


@needs_transformers(5, 0)  # Before it, GPT-2 is refused.
def test_only_rope_may_go_past_the_trained_length(tmp_path, capsys):
    arguments = "--model", tmp_path, "--shrink", "--documents"
    transformers.GPT2Config(n_positions=20).save_pretrained(tmp_path)
    assert [_check(None, *arguments, length)[0] for length in (20, 21)] == [0, 2]
    assert "row of 21 does not suit this model; make it 2 to 20" in capsys.readouterr().err
    config_of("llama", max_position_embeddings=20).save_pretrained(tmp_path)
    assert _check(None, *arguments, 21)[0] == 0


def test_nan_fails_and_leaves_the_json_valid(tmp_path):
    config_of("llama").save_pretrained(tmp_path)
    with mock.patch.object(check_model, "compare", return_value={"loss": float("nan")}):
        code, text = _check(None, "--model", tmp_path, "--shrink", "--json")
    assert code == 1 and json.loads(text)["ranks"] == [{"loss": None}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shrink", "--shrink is given without a model"),
        ("--model {folder} --heads 2", "leave out --heads, or else --model"),
        ("--model {folder} --no-causal --kv-heads 2", "leave out --no-causal and --kv-heads,"),
        ("--model {folder}/large --shrink --documents 1", "row of 1 does not suit this model"),
        ("--model {folder}/large --shrink --documents 16m", "; pass shorter rows"),
        ("--model {folder}/large", "pass --shrink"),
        ("--model {folder}/missing/model", "transformers cannot load"),
        ("--model {folder}", "transformers cannot load"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, tmp_path, capsys):
    config_of("llama", hidden_size=2**20, vocab_size=2**20).save_pretrained(tmp_path / "large")
    assert _check(None, *arguments.format(folder=tmp_path).split())[0] == 2
    assert message in capsys.readouterr().err


def test_a_width_shrinks_under_distilberts_names_too():
    """At its own width, the large weights make fp32's rounding exceed the tolerance."""
    config = shrunken(transformers.DistilBertConfig())
    assert (config.hidden_size, config.hidden_dim) == (32, 32)
