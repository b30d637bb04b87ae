"""Dropout in a model that takes whole batches, on ranks that were seeded alike."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ring_flash_attn.adapters.hf import parallelize
from tests.support.hf_models import build, transformers
from tests.training.test_batch import DEVICES, documents_of, gradients, pool_for

DROPPING = {"family": "phi", "resid_pdrop": 0.5, "embd_pdrop": 0.5, "attention_dropout": 0.1}


def masks_of(dropout):
    """A list that fills with what each call of a layer drops."""
    masks = []
    dropout.register_forward_hook(lambda _, __, out: masks.append((out == 0).cpu()))
    return masks


def _masks(group, device):
    model = parallelize(build(**DROPPING).to(device), group)
    masks = masks_of(model.model.embed_dropout)
    for _ in range(2):
        model(documents_of(16)[0][None].to(device))
    return masks


@pytest.mark.parametrize("device", DEVICES)
def test_each_rank_and_each_call_draws_its_own_masks(request, device):
    masks = [x for mine in pool_for(request, device).run(2, _masks, device) for x in mine]
    assert len(torch.stack(masks).unique(dim=0)) == 4


def _two_steps(group, head, device):
    ids = documents_of(15)[0][None].to(device)  # The shards are uneven.
    if head == "pooled":
        model, labels = build("bert", "SequenceClassification"), ids[:, 0] % 2
    elif head == "by token":
        model, labels = build(head="TokenClassification"), ids % 2
    else:  # As with a LoRA on the head, which runs in chunks.
        model, labels = build(), ids
        model.lm_head.register_forward_pre_hook(lambda _, x: nn.functional.dropout(x[0]))
    parallelize(model.to(device), group)
    losses = [model(ids, labels=labels).loss.item() for _ in range(2)]
    return losses, torch.rand(4, device=device).tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("head", ["pooled", "by token", "language"])
def test_the_ranks_keep_the_same_loss_and_the_same_generator(request, head, device):
    if head == "pooled" and transformers.__version__.startswith("4."):
        pytest.skip("refused before transformers 5")
    first, second = pool_for(request, device).run(2, _two_steps, head, device)
    assert first == second and first[0][0] != first[0][1]


def _checkpointed(group):
    ids, results = documents_of(15)[0][None], []
    for how in (None, "reentrant layers", "layers", "model"):
        model = parallelize(build(**DROPPING), group)
        if how and "layers" in how:
            model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in how})

        def loss(model=model):
            return model(ids, labels=ids).loss

        losses = [checkpoint(loss, use_reentrant=False) if how == "model" else loss() for _ in "ab"]
        sum(losses).backward()
        results.append((gradients(model), torch.rand(4)))
    return results


def test_checkpointing_draws_the_same_masks_again(gloo):
    for plain, *others in gloo.run(2, _checkpointed):
        torch.testing.assert_close(others, [plain] * 3)


def test_a_model_without_dropout_leaves_the_generator_alone():
    model, before = parallelize(build()), torch.get_rng_state()
    model(documents_of(8)[0][None])
    assert torch.equal(torch.get_rng_state(), before)


def test_layers_that_each_rank_would_skip_by_its_own_draw_are_refused():
    model = parallelize(build("opt", layerdrop=0.5, ffn_dim=32))
    with pytest.raises(ValueError, match=r"layerdrop is 0\.5.* set it to 0"):
        model(documents_of(8)[0][None])
