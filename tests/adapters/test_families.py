"""Hybrids, vision-language models and encoders, against each document alone in one process."""

import copy
import importlib
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ring_flash_attn.adapters.hf import parallelize, unparallelize
from ring_flash_attn.training import shard_batch
from tests.support import hf_families
from tests.support.hf_families import FAMILIES
from tests.support.hf_models import largest_error, needs_transformers, transformers

pytestmark = [pytest.mark.sweep, needs_transformers(5, 27)]


def scored(logits):
    """A loss in which every token counts differently."""
    return (logits.float().log_softmax(-1)[:, 3] * torch.arange(len(logits)).cos()).sum()


def results(model, loss, logits, group=None):
    weights = dict(model.named_parameters())
    loss.backward()
    grads = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in weights.items()}
    for grad in grads.values() if group else ():
        dist.all_reduce(grad.div_(group.size()), group=group)
    reached = {name for name, x in weights.items() if x.grad is not None}
    return logits.detach(), loss.item(), grads, reached


def one_by_one(name):
    model, documents = hf_families.build(name)
    logits = torch.cat([model(**x, use_cache=False).logits[0] for x in documents])
    return results(model, scored(logits), logits)


def together(group, name, how, layout, checkpointing):
    model, documents = hf_families.build(name)
    batch, real = hf_families.collate(model, documents, how)
    parallelize(model, group, layout=layout)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    held = []
    for path, layer in model.named_modules():
        if re.search(r"\.layers?\.\d+$", path) and not re.search("vis", path):
            layer.register_forward_pre_hook(lambda _, x: held.append(x[0].shape[1]))
    logits = model(**batch).logits[real]
    assert held and max(held) <= -(-real.numel() // group.size())
    return results(model, scored(logits), logits, group)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_one_process(gloo, name):
    logits, loss, grads, reached = one_by_one(name)
    assert all(grads[x].any() for x in grads if "patch_embed" in x and "weight" in x)
    for world, *how in ((2, "padded", "balanced", False), (3, "packed", "zigzag", True)):
        for found in gloo.run(world, together, name, *how):
            torch.testing.assert_close(found[0], logits, rtol=0, atol=1e-4 * logits.abs().max())
            assert found[1] == pytest.approx(loss, rel=1e-4) and found[3] >= reached
            assert largest_error(found[2], grads) < 1e-4


def test_the_docs_table_is_that_of_the_families_tested():
    page = (Path(__file__).parents[2] / "docs/huggingface.md").read_text()
    rows = re.findall(
        r"^\| .*? \| (.*?) \|", page.partition("## Families")[2].split("\n## ")[0], re.M
    )
    assert {name for row in rows[1:] for name in row.split(", ")} >= FAMILIES.keys()


def on_shards(group, name):
    model, documents = hf_families.build(name)
    pack = torch.cat([x["input_ids"] for x in documents], 1)
    edges = [0, documents[0]["input_ids"].numel(), pack.numel()]
    batch = shard_batch(pack, cu_seqlens=edges, group=group, layout="striped")
    return batch.gather(parallelize(model, group)(**batch.inputs).logits)[0].detach()


@pytest.mark.parametrize("name", ["Qwen3.5", "Nemotron-H"])
def test_a_hybrid_takes_shards_on_more_ranks_than_it_has_heads(gloo, name):
    torch.testing.assert_close(
        gloo.run(5, on_shards, name)[4], one_by_one(name)[0], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["Jamba", "Nemotron-H"])
def test_many_documents_add_no_error_to_mambas_gradients_in_bf16(name):
    model, documents = hf_families.build(name)
    ids, model = documents[0]["input_ids"][:, :4], parallelize(model.bfloat16())
    weights = [x for path, x in model.named_parameters() if path.endswith(".D")]
    one, many = (
        torch.cat(torch.autograd.grad(model(x, labels=x).loss, weights)).float()
        for x in (ids, ids.repeat(128, 1))
    )
    assert (many - one).norm() < 2**-8 * one.norm()


def left_padded(group, name):
    model, documents = hf_families.build(name)
    batch, real = hf_families.collate(model, documents, "left")
    plain = copy.deepcopy(parallelize(model, group))
    return [x(**batch).logits[real].detach() for x in (model, unparallelize(plain))]


@pytest.mark.parametrize("name", ["Qwen3.5", "Nemotron-H", "Llama 4", "Gemma 3", "RoBERTa"])
def test_padding_on_the_left_is_as_in_the_plain_model(gloo, name):
    torch.testing.assert_close(*gloo.run(2, left_padded, name)[1], atol=1e-4, rtol=0)


def pooled(group):
    model, documents = hf_families.build("BERT")
    batch = hf_families.collate(model, documents, "left")[0]
    model = transformers.BertForSequenceClassification(model.config).eval()
    expected = model(**batch).logits
    with pytest.raises(ValueError, match="would take this rank's shard"):
        parallelize(model, group).bert(**shard_batch(batch["input_ids"], group=group).inputs)
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-5, rtol=0)


def test_an_encoders_pooler_sees_each_rows_first_token(gloo):
    gloo.run(3, pooled)


def test_a_recurrent_layer_refuses_shared_prefixes():
    model, documents = hf_families.build("LFM2")
    batch = shard_batch(documents[0]["input_ids"].repeat(2, 1), share_prefixes=True)
    with pytest.raises(ValueError, match=r"Lfm2ShortConv is recurrent.* share_prefixes=False"):
        parallelize(model)(**batch.inputs)


def hooked(group, first):
    import accelerate.hooks

    class Doubling(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    def hook(model):
        accelerate.hooks.add_hook_to_module(model.model.layers[0].conv, Doubling())
        return model

    (plain, documents), (model, _) = hf_families.build("LFM2"), hf_families.build("LFM2")
    expected = hook(plain)(**documents[0]).logits
    parallelize(hook(model if first == "hook" else parallelize(model, group)), group)
    torch.testing.assert_close(model(**documents[0]).logits, expected)
    torch.testing.assert_close(unparallelize(model)(**documents[0]).logits, expected)


@pytest.mark.parametrize("first", ["hook", "parallelize"])
def test_a_recurrent_layer_keeps_accelerates_hook(gloo, first):
    pytest.importorskip("accelerate")
    gloo.run(2, hooked, first)


def test_a_recurrent_layers_weights_may_be_offloaded():
    model, documents = hf_families.build("LFM2")
    expected = model(**documents[0]).logits
    pytest.importorskip("accelerate").cpu_offload(model, execution_device="cpu")
    torch.testing.assert_close(parallelize(model)(**documents[0]).logits, expected)


def test_a_recurrent_layer_may_get_another_forward_only_afterwards():
    def doubled(model):
        layer, own = model.model.layers[0].conv, model.model.layers[0].conv.forward
        layer.forward = lambda *args, **kwargs: 2 * own(*args, **kwargs)
        return model

    (plain, documents), (model, _) = hf_families.build("LFM2"), hf_families.build("LFM2")
    with pytest.raises(ValueError, match=r"Lfm2ShortConv.* call parallelize first"):
        parallelize(doubled(plain))
    expected = plain(**documents[0]).logits
    doubled(parallelize(model))
    for change in (parallelize, unparallelize):
        torch.testing.assert_close(change(model)(**documents[0]).logits, expected)


def bf16_loss(group, name):
    model, documents = hf_families.build(name)
    batch = {n: x.cuda() for n, x in hf_families.collate(model, documents, "padded")[0].items()}
    model = model.to("cuda", torch.bfloat16)
    model = parallelize(model, group) if group else model
    # Or transformers' fallback would pass.
    kernel = importlib.import_module("fla.ops.gated_delta_rule.chunk").ChunkGatedDeltaRuleFunction
    with mock.patch.object(kernel, "apply", wraps=kernel.apply) as applied:
        (loss := model(**batch, labels=batch["input_ids"]).loss).backward()
    assert applied.called
    return loss.item()


@pytest.mark.gpu
def test_a_hybrid_follows_one_process_on_flas_kernels(nccl):
    pytest.importorskip("fla")
    expected = [bf16_loss(None, "Qwen3.5")] * 2
    assert nccl.run(2, bf16_loss, "Qwen3.5") == pytest.approx(expected, rel=0.01)
