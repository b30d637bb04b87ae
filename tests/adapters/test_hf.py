"""`parallelize` on tiny random models, against eager attention in one process."""

import copy
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist

from ring_flash_attn import gather
from ring_flash_attn.adapters.hf import parallelize, unparallelize
from ring_flash_attn.training import shard_batch
from tests.support.hf_models import (
    FAMILIES,
    build,
    config_of,
    eager_loss,
    largest_error,
    needs_transformers,
    transformers,
)
from tests.training.test_batch import averaged, collate, documents_of, gradients

DOCUMENTS = documents_of(23, 1, 9, 4)


def _step(group, family, arguments, device="cpu"):
    model = parallelize(build(family).to(device), group)
    batch = shard_batch(**arguments, group=group, device=device)
    loss = batch.loss(model(**batch.inputs).logits)
    loss.backward()
    return loss.item(), gradients(model.cpu())


def assert_matches_eager(results, model, documents=DOCUMENTS):
    loss = eager_loss(model, documents)
    loss.backward()
    losses, grads = zip(*results, strict=True)
    assert losses == pytest.approx([loss.item()] * len(losses), rel=1e-5)
    assert largest_error(averaged(grads), gradients(model)) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_eager_attention(gloo, family):
    if family in ("qwen2_moe", "gpt2") and transformers.__version__.startswith("4."):
        pytest.skip("refused before transformers 5")
    if family == "gpt2" and transformers.__version__.startswith("5.3."):
        with pytest.raises(ValueError, match="a scale that only eager attention applies"):
            parallelize(build(family))
        return
    results = gloo.run(2, _step, family, collate(DOCUMENTS, "position_ids"))
    assert_matches_eager(results, build(family))


@pytest.mark.gpu
def test_windows_and_softcap_match_eager_attention_on_the_gpu(nccl):
    results = nccl.run(4, _step, "gemma2", collate(DOCUMENTS, "left"), "cuda")
    assert_matches_eager(results, build("gemma2"))


@pytest.mark.parametrize(
    ("how", "layout", "documents"),
    [("left", "striped", DOCUMENTS), ("right", "zigzag", documents_of(2))],
)
def test_padded_and_tiny_batches_match_eager_attention(gloo, how, layout, documents):
    results = gloo.run(3, _step, "mistral", collate(documents, how) | {"layout": layout})
    assert_matches_eager(results, build("mistral"), documents)


def _logits(group, arguments, **changes):
    model, batch = parallelize(build(**changes), group), shard_batch(**arguments, group=group)
    with torch.no_grad():
        return gather(model(**batch.inputs).logits[0], batch.layout, group)


def test_documents_do_not_see_each_other(gloo):
    changed = [DOCUMENTS[0].roll(1), *DOCUMENTS[1:]]
    before, after = (
        gloo.run(2, _logits, collate(x, "cu_seqlens"))[0] for x in (DOCUMENTS, changed)
    )
    assert torch.equal(before[23:], after[23:])
    assert not torch.allclose(before[:23], after[:23])


def test_attention_dropout_is_applied_and_does_not_depend_on_the_split(gloo):
    arguments = collate(DOCUMENTS, "cu_seqlens")
    split = gloo.run(2, _logits, arguments, attention_dropout=0.5)[0]
    whole = _logits(None, arguments, attention_dropout=0.5)
    torch.testing.assert_close(split, whole, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(whole, _logits(None, arguments), atol=0.1)


def _two_in_flight(group, reentrant):
    model = parallelize(build("gemma2"), group)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    halves = DOCUMENTS[:1], DOCUMENTS[1:]
    batches = [shard_batch(**collate(half, "left"), group=group) for half in halves]
    targets = sum(batch.num_targets for batch in batches)
    losses = [batch.loss(model(**batch.inputs).logits, targets) for batch in batches]
    for loss in losses:
        loss.backward()
    return sum(losses).item(), gradients(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_checkpointed_micro_batches_can_be_in_flight(gloo, reentrant):
    assert_matches_eager(gloo.run(2, _two_in_flight, reentrant), build("gemma2"))


def _twins(group):
    model = build()
    twin = type(model)(model.config)
    twin.load_state_dict(model.state_dict())
    frozen = copy.deepcopy(parallelize(model, group))
    batch = shard_batch(DOCUMENTS[0][None], group=group)
    losses = [batch.loss(m(**batch.inputs).logits) for m in (model, frozen)]
    losses.append(eager_loss(twin, DOCUMENTS[:1]))
    losses.append(eager_loss(unparallelize(frozen), DOCUMENTS[:1]))
    losses.append(batch.loss(model(**batch.inputs).logits))
    return [loss.item() for loss in losses]


def test_models_that_share_a_config_or_are_copies_do_not_disturb_each_other(gloo):
    expected = eager_loss(build(), DOCUMENTS[:1]).item()
    assert gloo.run(2, _twins)[0] == pytest.approx([expected] * 5, rel=1e-5)


def test_a_model_generates_again_once_it_is_undone():
    model, prompt = build().eval(), DOCUMENTS[2][None]
    before = model.generate(prompt, max_new_tokens=4, do_sample=False)
    parallelize(parallelize(model))
    with pytest.raises(ValueError, match=r"unparallelize\(model\) to generate"):
        model.generate(prompt, max_new_tokens=4, do_sample=False)
    after = unparallelize(model).generate(prompt, max_new_tokens=4, do_sample=False)
    assert torch.equal(before, after)


def test_the_body_of_a_wrapped_model_can_be_called_for_a_fused_loss():
    model, batch = build(), shard_batch(**collate(DOCUMENTS, "right"))
    parallelize(torch.nn.Sequential(model))
    hidden = model.model(**batch.inputs).last_hidden_state
    torch.testing.assert_close(batch.loss(model.lm_head(hidden)), eager_loss(build(), DOCUMENTS))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_model_that_was_not_parallelized_cannot_take_a_shard(family):
    with pytest.raises(AttributeError, match=r"parallelize\(model\) first"):
        build(family)(**shard_batch(DOCUMENTS[0][None]).inputs)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"labels": DOCUMENTS[0][None]}, "labels is given"),
        ({"use_cache": True}, "use_cache is given"),
        ({"logits_to_keep": 1}, "logits_to_keep would take this rank's shard .* whole batch"),
        ({"position_bias": torch.ones(1, 4, 23, 23)}, "passes position_bias"),
        ({"output_attentions": True}, "output_attentions"),
        ({"encoder_hidden_states": torch.ones(1, 4, 32)}, "cross-attention is not sharded"),
    ],
)
def test_an_argument_that_a_shard_cannot_honour_is_refused(extra, message):
    with pytest.raises(ValueError, match=message):
        parallelize(build())(**shard_batch(DOCUMENTS[0][None]).inputs | extra)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        pytest.param(
            "deepseek_v32", {}, "indexed_attention layers", marks=needs_transformers(5, 17)
        ),
        ("recurrent_gemma", {}, "convolutional layers"),
        ("bloom", {}, "attention code of its own"),
        ("doge", {}, "a learned mask"),
    ],
)
def test_a_model_that_cannot_be_sharded_is_refused_by_name(family, changes, message):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config_of(family, **changes))
    with pytest.raises(ValueError, match=message):
        parallelize(model)
    assert model.config._attn_implementation in ("eager", "sdpa")


@needs_transformers(5, 27)
def test_a_model_may_look_ahead():
    model, ids = build("gemma3_text", use_bidirectional_attention=True), DOCUMENTS[0][None]
    expected = model(ids).logits
    torch.testing.assert_close(
        parallelize(model)(**shard_batch(ids).inputs).logits, expected, atol=1e-4, rtol=0
    )


def test_a_mask_that_cannot_be_read_is_refused(monkeypatch):
    model = parallelize(build())
    module = sys.modules[type(model).__module__]
    strided = partial(module.create_causal_mask, and_mask_function=lambda *at: at[3] % 2 == 0)
    monkeypatch.setattr(module, "create_causal_mask", strided)
    with pytest.raises(ValueError, match="LlamaAttention has a mask with an overlay"):
        model(**shard_batch(DOCUMENTS[0][None]).inputs)


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(ValueError, match="strategy is 'spiral'"):
        parallelize(build(), strategy="spiral")
    with pytest.raises(ValueError, match="model is a Linear"):
        parallelize(torch.nn.Linear(1, 1))


def _other_group(group):
    batch = shard_batch(DOCUMENTS[0][None], group=group)
    with pytest.raises(ValueError, match="pass the same group") as error:
        parallelize(build(), dist.group.WORLD)(**batch.inputs)
    return str(error.value)


def test_a_batch_that_was_split_over_another_group_is_refused(gloo):
    assert all("over ranks [0, 1]" in error for error in gloo.run(2, _other_group))


def test_a_model_whose_attention_was_changed_afterwards_refuses_a_shard():
    model, batch = parallelize(build()), shard_batch(DOCUMENTS[0][None])
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="attention was then set to 'sdpa'"):
        model(**batch.inputs)


def test_two_models_in_one_module_are_parallelized_one_by_one():
    with pytest.raises(ValueError, match="several transformers models; call parallelize on each"):
        parallelize(torch.nn.ModuleDict({"policy": build(), "reference": build()}))


def test_shard_batch_takes_all_that_the_flattening_collator_makes():
    collator = transformers.DataCollatorWithFlattening(
        return_position_ids=False, return_flash_attn_kwargs=True, return_seq_idx=True
    )
    data = collator([{"input_ids": document.tolist()} for document in DOCUMENTS])
    batch = shard_batch(**data, token_type_ids=torch.zeros_like(data["input_ids"]))
    assert batch.layout.cu_seqlens.tolist() == [0, 23, 24, 33, 37]
    with pytest.raises(ValueError, match=r"token_type_ids is .* leave it out"):
        shard_batch(**data, token_type_ids=torch.ones_like(data["input_ids"]))
