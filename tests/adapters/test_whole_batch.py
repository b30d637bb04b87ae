"""A parallelized model on a whole batch, against the plain model in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from ring_flash_attn.adapters.hf import parallelize, unparallelize
from ring_flash_attn.training import shard_batch
from tests.support.hf_models import build, eager_loss, largest_error, transformers
from tests.support.pool import Pool
from tests.training.test_batch import averaged, collate, documents_of, gradients, pool_for
from tests.training.test_fsdp import allow_side_effects

DOCUMENTS = documents_of(13, 4, 8)
RIGHT, LEFT, PACKED = (collate(DOCUMENTS, how) for how in ("right", "left", "position_ids"))
IDS = RIGHT["input_ids"]
HOLES = RIGHT | {"attention_mask": RIGHT["attention_mask"] * (torch.arange(13) % 4 != 2)}
EMBEDDED = {"inputs_embeds": torch.sin(IDS[..., None] * torch.arange(32.0))}
EMBEDDED |= {"attention_mask": RIGHT["attention_mask"]}
LONGROPE = {"rope_type": "longrope", "factor": 2.0, "original_max_position_embeddings": 12}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 8}
CAPPED = {"final_logit_softcapping": 1.0, "tie_word_embeddings": False}
REWARD = {"head": "SequenceClassification", "num_labels": 1, "pad_token_id": 0}


def labelled(batch):
    return batch | {"labels": batch["input_ids"].where(batch["input_ids"] != 0, -100)}


# The model's settings, and the call's arguments.
CASES = {
    "loss": ({}, labelled(RIGHT) | {"num_items_in_batch": torch.tensor(7)}),
    "left padding predicts": ({}, labelled(LEFT)),
    "padding has labels": ({}, RIGHT | {"labels": IDS}),
    "logits, with holes": ({}, HOLES),
    "packed": ({}, labelled(PACKED)),
    "shifted labels": ({}, RIGHT | {"labels": IDS, "shift_labels": IDS}),
    "embeddings": ({}, EMBEDDED | {"labels": labelled(RIGHT)["labels"]}),
    "last logits": ({}, LEFT | {"logits_to_keep": 1}),
    "chosen logits": ({}, RIGHT | {"logits_to_keep": torch.tensor([3, 0])}),
    "loss and logits": ({}, labelled(RIGHT) | {"skip_logits": False}),
    "fewer tokens than ranks": ({}, {"input_ids": IDS[:1, :2]}),
    "hidden states": ({"head": ""}, RIGHT | {"output_hidden_states": True}),
    "reward": (REWARD, RIGHT),
    "reward of embeddings": (REWARD, EMBEDDED),
    "tokens": ({"head": "TokenClassification"}, RIGHT | {"labels": IDS % 2}),
    "answers": (
        {"head": "QuestionAnswering"},
        RIGHT | {"start_positions": IDS[:, 0] % 2, "end_positions": IDS[:, 0] % 4},
    ),
    "soft cap": (CAPPED | {"family": "gemma2"}, labelled(RIGHT)),
    "scale": ({"family": "granite", "logits_scaling": 3.0}, labelled(RIGHT)),
    "router": ({"family": "qwen3_moe"}, labelled(RIGHT) | {"output_router_logits": True}),
    "dynamic RoPE": (DYNAMIC | {"family": "llama"}, labelled(RIGHT)),
    "longrope": ({"family": "llama", "rope_scaling": LONGROPE}, labelled(PACKED)),
}
ON_THE_GPU = ("packed", "logits, with holes", "embeddings", "last logits", "reward", "soft cap")


def _all_gradients(model):
    """An expert that a rank does not use may have none."""
    return {name: torch.zeros_like(x) for name, x in model.named_parameters()} | gradients(model)


def _results(model, inputs):
    """Every tensor that the model returns, and the gradients of a number made from them."""
    output = model(**inputs, use_cache=False)
    found = {name: x for name, x in output.items() if name != "router_logits"}
    found = {name: torch.stack(x) if isinstance(x, tuple) else x for name, x in found.items()}
    found.get("loss", sum(x.flatten().cumsum(0).sin().mean() for x in found.values())).backward()
    return {name: x.detach().cpu() for name, x in found.items()}, _all_gradients(model.cpu())


def _model(settings):
    model = build(**{"family": "mistral", "initializer_range": 0.1} | settings).eval()
    if model.config.model_type != "gemma2":  # Unlike eager, it gives 0 for a row that sees nothing.
        model.set_attn_implementation("sdpa")
    return model


def _split(group, case, device):
    settings, inputs = CASES[case]
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    before = copy.deepcopy(inputs)
    results = _results(parallelize(_model(settings).to(device), group), inputs)
    torch.testing.assert_close(inputs, before)
    return results


@pytest.mark.parametrize(
    ("case", "device"),
    [(case, "cpu") for case in CASES]
    + [pytest.param(case, "cuda", marks=pytest.mark.gpu) for case in ON_THE_GPU],
)
def test_every_rank_returns_what_the_plain_model_returns(request, case, device):
    settings, inputs = CASES[case]
    expected, grads = _results(_model(settings), inputs)
    if "labels" in inputs and "head" not in settings and "skip_logits" not in inputs:
        del expected["logits"]
    outputs, ours = zip(*pool_for(request, device).run(3, _split, case, device), strict=True)
    tolerance = 1e-5 if device == "cpu" else 1e-4
    torch.testing.assert_close(outputs, (expected,) * 3, rtol=tolerance, atol=tolerance)
    assert largest_error(averaged(ours), grads) < 1e-4


def test_a_count_may_be_a_tensor_of_one_element():
    inputs = labelled(RIGHT) | {"num_items_in_batch": torch.tensor([22])}
    expected = build()(**inputs).loss.item()
    assert parallelize(build())(**inputs).loss.item() == pytest.approx(expected, rel=1e-5)


def test_a_tuple_has_none_where_the_logits_stood():
    inputs = labelled(PACKED) | {"output_hidden_states": True, "use_cache": False}
    loss, _, hidden = _model({})(**inputs, return_dict=False)
    found = parallelize(_model({}))(**inputs, return_dict=False)
    assert len(found) == 3 and found[1] is None
    torch.testing.assert_close(found[::2], (loss, hidden))


@pytest.mark.gpu
def test_a_batch_from_the_cpu_goes_up_without_waiting_for_the_gpu():
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = shard_batch(**RIGHT, device="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(batch.labels.cpu(), shard_batch(**RIGHT).labels)


def _router_loss(model, inputs):
    loss = model(**inputs, output_router_logits=True).aux_loss
    loss.backward()
    return loss.detach(), _all_gradients(model)


def _router_loss_of_a_shard(group, batch):
    model = parallelize(build("qwen3_moe"), group)
    return _router_loss(model, shard_batch(**batch, group=group).inputs)


def test_the_routers_loss_on_a_shard_is_that_of_the_whole_batch(gloo):
    batch = collate(documents_of(5, 8), "right")
    loss, grads = _router_loss(build("qwen3_moe"), batch)
    losses, ours = zip(*gloo.run(2, _router_loss_of_a_shard, batch), strict=True)
    torch.testing.assert_close(losses, (loss, loss))
    assert largest_error(averaged(ours), grads) < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [(REWARD, "LlamaForSequenceClassification would take"), (DYNAMIC, "dynamic or longrope RoPE")],
)
def test_what_needs_the_whole_sequence_refuses_a_shard(settings, message):
    with pytest.raises(ValueError, match=f"{message}.* call the model on the whole batch"):
        parallelize(build(**settings))(**shard_batch(**RIGHT).inputs)


def test_a_mask_that_an_outer_level_makes_is_refused():
    def look_ahead(_, args, kwargs):
        return args, kwargs | {"attention_mask": torch.zeros(3, 1, 13, 13)}

    model = parallelize(build())
    model.model.register_forward_pre_hook(look_ahead, with_kwargs=True)
    with pytest.raises(ValueError, match="a mask that is not just causal"):
        model(**RIGHT)


def test_a_model_that_mixes_tokens_without_attention_is_refused():
    with pytest.raises(ValueError, match="no attention layers"):
        parallelize(build("fnet", head=""))


def test_a_head_that_was_replaced_keeps_the_models_soft_cap():
    model, batch = parallelize(build("gemma2", **CAPPED)), shard_batch(**RIGHT)
    model.resize_token_embeddings(40, mean_resizing=False)
    hidden = model.model(**batch.inputs).last_hidden_state
    loss = batch.loss(hidden, head=model.lm_head)
    torch.testing.assert_close(loss, eager_loss(unparallelize(model), DOCUMENTS))


def _complaints(group):
    model = parallelize(build(), group)
    for change in [
        {"input_ids": IDS.flip(0)},
        {"labels": IDS},
        {"attention_mask": torch.ones(3, 1, 13, 13)},
        {"num_items_in_batch": 3},
        {"use_cache": True},
    ]:
        with pytest.raises(ValueError) as caught:
            model(**labelled(RIGHT) | (change if group.rank() else {}))
        assert next(iter(change)) in str(caught.value)
    with pytest.raises(ValueError, match="input_ids holds 32"):
        model(input_ids=torch.tensor([[32, 1, 1, 1]]))
    return model(**labelled(RIGHT)).loss.item()


def test_a_batch_that_differs_or_is_bad_on_one_rank_is_an_error_on_all(gloo):
    expected = eager_loss(build(), DOCUMENTS).item()
    assert gloo.run(2, _complaints) == pytest.approx([expected] * 2, rel=1e-5)


class _CopiesToHost(TorchFunctionMode):
    largest = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.cpu, torch.Tensor.numpy, torch.Tensor.tolist):
            self.largest = max(self.largest, args[0].numel())
        return func(*args, **kwargs or {})


def _large_inputs(group):
    model, embeddings = parallelize(build(), group), EMBEDDED["inputs_embeds"]
    with pytest.raises(ValueError, match="disagree on inputs_embeds"):
        model(inputs_embeds=embeddings.roll(group.rank(), -1))
    pixels = torch.arange(1e6).view(1000, 1000)
    with _CopiesToHost() as copies, pytest.raises(ValueError, match="disagree on pixel_values"):
        model(**RIGHT, pixel_values=pixels + group.rank())
    return copies.largest


def test_large_inputs_are_compared_by_a_sample(gloo):
    assert all(0 < copied < 10_000 for copied in gloo.run(2, _large_inputs))


def _adapted(how):
    model = build("gemma2", final_logit_softcapping=1.0, tie_word_embeddings=how == "fsdp-tied")
    if how not in ("lora", "prompt"):
        return model
    import peft

    lora = peft.LoraConfig(target_modules=["v_proj", "lm_head"], init_lora_weights=False)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(model, lora if how == "lora" else prompt)


def _wrapped(group, how):
    model = call = parallelize(_adapted(how), group)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if "fsdp" in how:
        mesh = DeviceMesh.from_group(group, "cpu")
        head = [model.model.embed_tokens, model.lm_head] if "tied" in how else model.lm_head
        for part in [*model.model.layers, head, model]:
            fully_shard(part, mesh=mesh)
    else:
        call = DistributedDataParallel(model, process_group=group)
    torch.compiler.reset()
    counter = CompileCounter()
    if how == "compiled layers":
        for layer in model.model.layers:
            layer.compile(backend=counter, fullgraph=True)
    if how == "compiled model":
        call = torch.compile(call, backend=counter)
    with allow_side_effects():
        loss = call(**labelled(HOLES)).loss
    loss.backward()
    assert bool(counter.op_count) == ("compiled" in how)
    whole = {n: x.full_tensor() if "fsdp" in how else x for n, x in gradients(model).items()}
    return loss.detach(), whole


@pytest.mark.sweep
@pytest.mark.parametrize(
    "how", ["fsdp", "fsdp-tied", "lora", "prompt", "compiled layers", "compiled model"]
)
def test_a_wrapped_and_checkpointed_model_has_the_plain_models_gradients(gloo, how):
    if how in ("lora", "prompt"):
        pytest.importorskip("peft")
    model = _adapted(how)
    expected = model(**labelled(HOLES), use_cache=False).loss
    expected.backward()
    for loss, grads in gloo.run(2, _wrapped, how):
        torch.testing.assert_close(loss, expected.detach())
        assert largest_error(grads, gradients(model)) < 1e-4


def _before_the_group(_, folder):
    rank = dist.get_rank()
    dist.destroy_process_group()
    model = parallelize(build())
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    batch = shard_batch(**RIGHT)
    assert batch.labels.shape[1] <= 13
    return [model(**labelled(RIGHT)).loss.item(), batch.loss(model(**batch.inputs).logits).item()]


@pytest.mark.sweep
def test_a_model_may_be_parallelized_before_the_group_is_started(tmp_path):
    pool, expected = Pool(2), eager_loss(build(), DOCUMENTS).item()
    try:
        assert pool.run(2, _before_the_group, tmp_path) == [pytest.approx([expected] * 2)] * 2
    finally:
        pool.close()


_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 5}
_SHARED = _WINDOWS | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "laurel_rank": 4}
_SHARED |= {"vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 4}
_SHARED |= {"activation_sparsity_pattern": [0.0] * 4, "initializer_range": 0.1}
_SCALED = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
_SCALED |= {"original_max_position_embeddings": 2, "mscale": 1.0, "mscale_all_dim": 1.0}
# What older releases get wrong on a shard, and the refusal that may take the place of a result.
DELICATE = {
    "gemma3n_text": (_SHARED, "share K/V through the cache"),
    "ministral3": ({"rope_parameters": _SCALED, "max_position_embeddings": 8}, None),
    "qwen3_moe": ({"num_experts": 8, "num_experts_per_tok": 1}, "a module for each expert"),
}


def _delicate(group, family):
    model = build(family, **DELICATE[family][0])
    try:
        parallelize(model, group)
        for part in [*model.model.layers, model]:
            fully_shard(part, mesh=DeviceMesh.from_group(group, "cpu"))
        batch = shard_batch(DOCUMENTS[2][None], group=group)
        loss = batch.loss(model(**batch.inputs).logits)
    except ValueError as error:
        return str(error)
    loss.backward()
    return loss.detach(), {name: x.full_tensor() for name, x in gradients(model).items()}


@pytest.mark.sweep
@pytest.mark.parametrize("family", DELICATE)
def test_what_depends_on_the_release_is_right_or_refused_by_name(gloo, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("not in this release")
    model, ids = build(family, **DELICATE[family][0]), DOCUMENTS[2][None]
    expected = model(input_ids=ids, labels=ids, use_cache=True).loss
    expected.backward()
    for found in gloo.run(2, _delicate, family):
        if isinstance(found, str):
            assert DELICATE[family][1] in found and transformers.__version__[:4] in ("4.57", "5.3.")
        else:
            torch.testing.assert_close(found[0], expected.detach())
            assert largest_error(found[1], gradients(model)) < 1e-4
