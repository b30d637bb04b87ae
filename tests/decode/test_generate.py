"""examples/generate.py, against transformers' own `generate` in one process."""

import contextlib
import io
from pathlib import Path

import pytest
import torch

from ring_flash_attn.adapters.hf import call_with, parallelize
from tests.adapters.test_hf_slow import PRETRAINED
from tests.support.hf_models import build, transformers
from tests.support.pool import Pool
from tests.training.test_batch import documents_of

example = pytest.importorskip("examples.generate")
LATER = documents_of(50, 20, 10)
PROMPTS = [x[:n] for x, n in zip(LATER, (23, 1, 9), strict=True)]


def generated(group, model, turns, count):
    """Each turn's tokens and their logits: with no group, by transformers' own `generate`.

    A turn has the whole text so far of each conversation.
    """
    logits, rows = [], len(turns) * len(turns[0])
    model.lm_head.register_forward_hook(lambda _, __, x: logits.append(x[:, -1].cpu()))
    if group is not None:
        conversations = example.Conversations(model, max(map(len, turns[-1])) + count, group)
        replies = [list(conversations.reply([x.tolist() for x in turn], count)) for turn in turns]
        logits = torch.stack(logits).unflatten(0, (-1, count)).transpose(1, 2)
        return torch.tensor(replies).mT.reshape(rows, count).tolist(), logits.flatten(0, 1)
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    tokens = [
        model.eval().generate(x[None], attention_mask=torch.ones_like(x[None]), **options)
        for turn in turns
        for x in turn
    ]
    return [x[0, -count:].tolist() for x in tokens], torch.cat(logits).view(rows, count, -1)


def assert_alike(results, expected):
    """Returns the largest error of a logit, over the largest logit."""
    assert [tokens for tokens, _ in results] == [expected[0]] * len(results)
    error = max((logits - expected[1]).abs().max() for _, logits in results)
    assert error < 1e-4 * expected[1].abs().max()
    return error / expected[1].abs().max()


def tiny(group, family, device="cpu"):
    return generated(group, build(family).to(device), [PROMPTS, LATER], 4)


# Between them: windows, a soft cap, sinks, and values with a head size of their own.
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_ranks_generate_as_one_process_does(gloo, family):
    assert_alike(gloo.run(2, tiny, family), tiny(None, family))


@pytest.mark.gpu
def test_gpu_ranks_generate_as_one_process_does(nccl):
    assert_alike(nccl.run(2, tiny, "gemma2", "cuda"), tiny(None, "gemma2"))


def too_short(group):
    with pytest.raises(SystemExit) as caught:
        generated(group, build(), [PROMPTS[1:2]], 1)
    return str(caught.value)


def test_a_prompt_that_leaves_a_rank_no_token_is_refused(gloo):
    assert "need 1, one each; pass longer prompts" in gloo.run(1, too_short)[0]


def test_call_with_refuses_what_would_be_ignored():
    model, ids = build(), PROMPTS[0][None]
    with pytest.raises(ValueError, match=r"call parallelize\(model\) first"):
        call_with(model, print, input_ids=ids, position_ids=ids)
    parallelize(model)
    with pytest.raises(ValueError, match="position_ids is None"):
        call_with(model, print, input_ids=ids)
    for name in ("attention_mask", "labels", "past_key_values"):
        with pytest.raises(ValueError, match=f"{name} is given"):
            call_with(model, print, input_ids=ids, position_ids=ids, **{name: ids})


def printed(group, arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        example.main(arguments)
    return out.getvalue()


def pretrained(group, prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    return generated(group, model, [prompts], 32)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_pretrained_model_generates_as_in_one_process():
    words = (Path(__file__).parents[2] / "LICENSE").read_text().split()
    texts = [" ".join(words[:300]) + "\n\nWhat is this text about?", "Why is the sky blue?"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    prompts = [torch.tensor(example.encode(tokenizer, [text])) for text in texts]
    expected = pretrained(None, prompts)
    with contextlib.closing(Pool(4, env={"CUDA_VISIBLE_DEVICES": ""}, timeout=600)) as pool:
        error = assert_alike(pool.run(4, pretrained, prompts), expected)
        first, *others = pool.run(4, printed, [texts[1], "--tokens=6", f"--model={PRETRAINED}"])
    assert first == f"> {texts[1]}\n{tokenizer.decode(expected[0][1][:6])}\n\n" and not any(others)
    print(f"\nPrompts of {list(map(len, prompts))} tokens; the logits differ by {error:.1e}")
    print(*map(tokenizer.decode, expected[0]), sep="\n")
