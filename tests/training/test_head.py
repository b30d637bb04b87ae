"""Losses from hidden states and from a sharded vocabulary, and moving per-token tensors."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

from ring_flash_attn.training import head as chunks
from ring_flash_attn.training import shard_batch
from tests.training.test_batch import (
    DEVICES,
    VOCABULARY,
    assert_like_one_process,
    collate,
    documents_of,
    gradients,
    pool_for,
)

BATCH = collate(documents_of(700, 3, 420), "left")
IDS = BATCH["input_ids"]
LABELS = IDS.where(BATCH["attention_mask"].cumsum(1) > 1, -100)


def bigrams(words=VOCABULARY):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, words)).double()


def exact(labels, words=VOCABULARY):
    model = bigrams(words)
    loss = F.cross_entropy(model(IDS)[:, :-1].mT, labels[:, 1:])
    loss.backward()
    return loss.detach(), gradients(model)


def _chunked(group, labels, method, device):
    model, rows = bigrams().to(device), []
    model[1].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    batch = shard_batch(**BATCH, labels=labels, group=group, layout="contiguous", device=device)
    hidden, saved = model[0](batch.inputs["input_ids"]), []
    with (
        mock.patch.object(chunks, "_LOGITS_IN_A_CHUNK", 1),
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        loss = getattr(batch, method)(hidden, head=model[1])
    loss = loss if method == "loss" else -loss.sum() / batch.num_targets
    loss.backward()
    assert max(rows) <= 256 and not any(x.shape[-1:] == (VOCABULARY,) for x in saved)
    return loss.detach().cpu(), gradients(model.cpu())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["loss", "log_probs"])
@pytest.mark.parametrize("ignored", [0, 1], ids=["all ranks have targets", "one has none"])
def test_a_head_gives_the_loss_of_its_logits_and_keeps_none(request, method, ignored, device):
    labels = LABELS.where(torch.arange(3)[:, None] >= ignored, -100)
    results = pool_for(request, device).run(2, _chunked, labels, method, device)
    assert_like_one_process(results, *exact(labels))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_head_in_16_bits_is_as_accurate_as_its_whole_logits(dtype):
    batch, errors = shard_batch(**BATCH), []
    for whole in (True, False):
        model = bigrams().to(dtype)
        hidden = model[0](batch.inputs["input_ids"])
        (batch.loss(model[1](hidden)) if whole else batch.loss(hidden, head=model[1])).backward()
        errors.append((model[1].weight.grad - exact(LABELS)[1]["1.weight"]).norm())
    assert errors[1] < 2 * errors[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", ["bf16", "autocast", "function"])
def test_many_chunks_add_no_error_to_the_heads_gradient(monkeypatch, how, device):
    monkeypatch.setattr(chunks, "_LOGITS_IN_A_CHUNK", 1)
    ids = documents_of(80 * 256)[0].to(device)
    words, head = bigrams().to(device, torch.bfloat16)
    hidden, weight, bias = (x.detach().double() for x in (words(ids), head.weight, head.bias))
    F.cross_entropy(F.linear(hidden[:-1], weight.requires_grad_(), bias), ids[1:]).backward()

    head = head.float() if how == "autocast" else head
    with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
        given = (lambda x: x @ head.weight.T + head.bias) if how == "function" else head
        loss = shard_batch(ids[None]).loss(hidden.bfloat16(), head=given)
    loss.backward(retain_graph=True)
    loss.backward()
    # Whole logits are off by 0.3% to 0.45%, and chunks that are added in bf16 by 1%.
    assert (head.weight.grad / 2 - weight.grad).norm() < 0.006 * weight.grad.norm()


def _sharded_vocabulary(_):
    shape = dist.get_world_size() // 4, 2, 2
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copy", "context", "tensor"))
    batch, results = shard_batch(**BATCH, group=mesh["context"]), []
    for from_hidden in (False, True):
        model = bigrams(VOCABULARY + 1)  # It does not divide.
        style = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
        head = parallelize_module(model[1], mesh["tensor"], style)
        hidden = model[0](batch.inputs["input_ids"])
        with loss_parallel():
            loss = batch.loss(hidden, head=head) if from_hidden else batch.loss(head(hidden))
            loss.backward()
        whole = {n: x if n == "0.weight" else x.full_tensor() for n, x in gradients(model).items()}
        results.append((loss.detach(), whole))
    return results


@pytest.mark.sweep
def test_the_vocabulary_may_be_sharded(gloo):
    for results in zip(*gloo.run(8, _sharded_vocabulary), strict=True):
        assert_like_one_process(results, *exact(LABELS, VOCABULARY + 1))


def _there_and_back(group, arguments, x):
    batch = shard_batch(**arguments, group=group)
    assert torch.equal(batch.shard(arguments["input_ids"]), batch.inputs["input_ids"])
    whole = batch.gather(batch.shard(x.requires_grad_()).square())
    whole.sum().backward()
    return whole.detach(), {"x": x.grad}


@pytest.mark.parametrize("lengths", [(9, 2, 5), (1, 1)])
def test_per_token_tensors_go_to_the_ranks_and_back(gloo, lengths):
    arguments = collate(documents_of(*lengths), "left")
    real = arguments["attention_mask"][..., None]
    x = torch.arange(2.0 * real.numel()).view(*real.shape[:2], 2)
    results = gloo.run(3, _there_and_back, arguments, x)
    assert_like_one_process(results, x.square() * real, {"x": 2 * x * real})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda batch: batch.shard(IDS.T), r"pass the whole batch's \[3, 700, ...\]"),
        (lambda batch: batch.gather(torch.zeros(2, 1123)), r"pass this rank's \[1, 1123, ...\]"),
        (lambda batch: batch.loss(torch.zeros(1, 1123, 8), head=3), "head is 3"),
        (lambda batch: batch.loss(torch.zeros(1, 1123, 9), head=nn.Linear(8, 32)), "of hidden"),
        (lambda batch: batch.loss(torch.zeros(1, 1123, 8), head=nn.Linear(8, 9)), "labels holds"),
    ],
)
def test_a_wrong_tensor_or_head_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(shard_batch(**BATCH))
