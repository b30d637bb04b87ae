"""diffusers' transformers on real ranks, against the plain model in one process."""

import copy
import re
from pathlib import Path

import pytest
import torch

from tests.support.diffusers_models import MODELS, TOKENS, build, diffusers

adapter = pytest.importorskip("ring_flash_attn.adapters.diffusers")
pytestmark = pytest.mark.sweep  # Each rank takes seconds to import diffusers.


def trained(group, name, checkpointing=False, lora=False, **how):
    """The outputs, the gradients, and the most tokens that the last feed-forward layer took in."""
    (model, inputs), held = build(name), []
    model = model.to(**how) if how else model
    inputs = {n: x.to(**how) if how and torch.is_tensor(x) else x for n, x in inputs.items()}
    if group is not None:
        adapter.parallelize(model, group)
    if checkpointing:
        model.enable_gradient_checkpointing()
    if lora:
        torch.manual_seed(0)
        config = pytest.importorskip("peft").LoraConfig
        model.add_adapter(config(target_modules=["to_k", "proj_out"], init_lora_weights=False))
    *_, last = (
        x
        for n, x in model.named_modules()
        if re.search(r"blocks\.\d\.\w+\.to_q$", n) and "audio" not in n
    )
    last.register_forward_pre_hook(lambda _, x: held.append(x[0].shape[1]))
    outputs = model(**inputs, return_dict=False)
    sum(x.float().square().mean() for x in outputs).backward()
    grads = {n: x.grad.cpu() for n, x in model.named_parameters() if x.grad is not None}
    return [x.detach().cpu() for x in outputs], grads, max(held)


def assert_alike(results, expected, tolerance=1e-4):
    outputs, grads, tokens = expected
    for found, _, held in results:
        torch.testing.assert_close(found, outputs, rtol=0, atol=tolerance * outputs[0].abs().max())
        assert held <= tokens / len(results) + 2
    largest = max(x.abs().max() for x in grads.values())
    means = {n: sum(found[n] for _, found, _ in results) / len(results) for n in results[0][1]}
    assert means.keys() == grads.keys()
    for name, x in grads.items():
        assert (means[name] - x).abs().max() <= tolerance * max(x.abs().max(), 1e-2 * largest), name


@pytest.mark.parametrize("name", MODELS)
def test_ranks_train_as_one_process_does(gloo, name):
    expected = trained(None, name)
    assert_alike(gloo.run(2, trained, name), expected)
    assert_alike(gloo.run(3, trained, name, True), expected)


def test_a_lora_may_be_added_afterwards(gloo):
    assert_alike(gloo.run(2, trained, "Wan", False, True), trained(None, "Wan", False, True))


@pytest.mark.gpu
def test_gpu_ranks_follow_one_process_in_bf16(nccl):
    how = {"device": "cuda", "dtype": torch.bfloat16}
    loss, *others = (
        outputs[0].float().square().mean().item()
        for outputs, *_ in (trained(None, "Wan", **how), *nccl.run(2, trained, "Wan", True, **how))
    )
    assert others == pytest.approx([loss] * 2, rel=0.01)


def test_the_docs_name_every_model_that_has_a_plan():
    names = (name for name in dir(diffusers) if re.search(r"Transformer\w*Model$", name))
    planned = {name for name in names if getattr(getattr(diffusers, name), "_cp_plan", None)}
    assert planned == {kind for kind, *_ in MODELS.values()}
    page = " ".join((Path(__file__).parents[2] / "docs/diffusers.md").read_text().split())
    assert all(name.partition(",")[0] in page for name in MODELS)


def generated(group, seed):
    transformer, inputs = build("Wan")
    if group is not None:
        adapter.parallelize(transformer, group)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, transformer)
    pipeline.set_progress_bar_config(disable=True)
    text, negative = inputs["encoder_hidden_states"].split(1)
    return pipeline(
        prompt_embeds=text, negative_prompt_embeds=negative, height=80, width=112, num_frames=5,
        num_inference_steps=3, output_type="latent", generator=torch.Generator().manual_seed(seed),
    ).frames  # fmt: skip


def test_a_pipeline_runs_unchanged(gloo):
    torch.testing.assert_close(
        gloo.run(3, generated, 0), [generated(None, 0)] * 3, atol=1e-4, rtol=0
    )


def dropping(group, name, checkpointing):
    model, inputs = build(name)
    masks = []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.5
    model.proj_out.register_forward_pre_hook(lambda _, x: torch.nn.functional.dropout(x[0]))
    dropout = next(x for path, x in model.named_modules() if re.search(r"blocks.*\.net\.1$", path))
    dropout.register_forward_hook(lambda _, __, out: masks.append(out[0, :8] == 0))
    if checkpointing:
        model.enable_gradient_checkpointing()
    torch.manual_seed(0)
    (output := adapter.parallelize(model, group)(**inputs).sample).square().mean().backward()
    return masks[0], (output.detach(), torch.rand(4)), [x.grad for x in model.parameters()]


@pytest.mark.parametrize("name", ["Qwen-Image", "Helios"])  # Helios joins in every layer.
def test_ranks_draw_their_own_dropout_and_keep_one_generator(gloo, name):
    first, second = plain = gloo.run(2, dropping, name, False)
    assert not torch.equal(first[0], second[0])
    torch.testing.assert_close(first[1], second[1])
    torch.testing.assert_close(gloo.run(2, dropping, name, True), plain)


def copied(group):
    model, inputs = build("Wan")
    twin = copy.deepcopy(adapter.parallelize(model, group))
    held = []
    twin.blocks[0].register_forward_pre_hook(lambda _, x: held.append(x[0].shape[1]))
    outputs = [x(**inputs).sample for x in (adapter.unparallelize(model), twin)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)
    adapter.unparallelize(twin)(**inputs)
    return held


def test_a_copy_is_split_over_the_same_group_and_undone_on_its_own(gloo):
    assert gloo.run(2, copied) == [[18, TOKENS], [17, TOKENS]]


@pytest.mark.parametrize("name", ["group", "strategy", "backend", "deterministic"])
def test_a_bad_option_is_refused_at_once(name):
    with pytest.raises(ValueError, match=f"{name} is 'spiral'; pass"):
        adapter.parallelize(build("Wan")[0], **{name: "spiral"})


def differing(group):
    def called(name, argument, change):
        model, inputs = build(name)
        inputs |= {argument: change(inputs[argument])} if group.rank() else {}
        return adapter.parallelize(model, group)(**inputs)

    for name, argument, change in [
        ("Wan", "timestep", lambda x: 1.01 * x),
        ("LTX", "timestep", lambda x: 1.01 * x),  # One for each token.
        ("LTX", "height", lambda x: x + 1),
        ("Qwen-Image", "img_shapes", lambda _: [[(1, 5, 5), (1, 2, 5)]] * 2),
        ("Wan", "encoder_hidden_states", lambda x: x.flip(0)),
    ]:
        with pytest.raises(ValueError, match=f"{argument}.* rank"):
            called(name, argument, change)
    called("Wan", "encoder_hidden_states", lambda x: x.bfloat16().float())


def test_inputs_may_differ_between_the_ranks_only_by_an_encoders_rounding(gloo):
    gloo.run(2, differing)


def refusals(group):
    with pytest.raises(ValueError, match="hidden_states differs between ranks 0 and 1; pass"):
        generated(group, group.rank())
    model, inputs = build("Flux")
    adapter.parallelize(model, group)
    text, ids = inputs["encoder_hidden_states"], inputs["txt_ids"]
    whole = {"attention_mask": torch.ones(2, TOKENS + len(ids), dtype=torch.bool)}
    for changes, message in [
        ({"encoder_hidden_states": text[:, :1], "txt_ids": ids[:1]}, "1 tokens, but the 2 ranks"),
        ({"encoder_hidden_states": text[:, group.rank() :]}, "disagree on encoder_hidden_states"),
        ({"joint_attention_kwargs": whole}, r"mask is torch.bool of shape \(2, 42\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(**inputs | changes)
    expected = model(**inputs).sample
    model.enable_cache(diffusers.FirstBlockCacheConfig())
    with pytest.raises(ValueError, match="call disable_cache"):
        model(**inputs)
    model.disable_cache()
    if group.rank():  # Alone now, so it would hang if it still needed the others.
        torch.testing.assert_close(adapter.unparallelize(model)(**inputs).sample, expected)

    model, inputs = build("Helios", is_amplify_history=True)
    with pytest.raises(ValueError, match="is_amplify_history is set"):
        adapter.parallelize(model, group)(**inputs)
    with pytest.raises(ValueError, match="Linear, which declares no context-parallel plan"):
        adapter.parallelize(torch.nn.Linear(1, 1))


def test_what_cannot_be_split_is_refused_on_every_rank(gloo):
    gloo.run(2, refusals)
