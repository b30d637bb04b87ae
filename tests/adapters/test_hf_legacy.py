"""The adapter of ring-flash-attn 0.1, without flash-attn."""

import contextlib
import subprocess
import sys
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ring_flash_attn import substitute_hf_flash_attn, update_ring_flash_attn_params
from ring_flash_attn.adapters import hf_adapter
from tests.adapters.test_hf import assert_matches_eager
from tests.support.hf_models import build, transformers
from tests.training.test_batch import documents_of, gradients

DOCUMENTS = documents_of(23, 1, 8, 4)
BOUNDARIES = torch.tensor([0, *accumulate(map(len, DOCUMENTS))], dtype=torch.int32)


@contextlib.contextmanager
def substituted(group, heads_k_stride=1):
    """Yields transformers' patched module, and cleans up for the tests that share the process."""
    from transformers import modeling_flash_attention_utils as utils

    with (
        mock.patch.object(utils, "_flash_attention_forward", utils._flash_attention_forward),
        mock.patch.dict(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._local_mapping),
        mock.patch.multiple(hf_adapter, DATA_PARAMS={}, RING_ATTN_SWITCH=True, _originals={}),
    ):
        substitute_hf_flash_attn(group, heads_k_stride)
        yield utils


def flash_model(family="llama"):
    model = build(family)
    model.config._attn_implementation = "flash_attention_2"
    return model


def _step(group, family, device="cpu"):
    model, rank, world = flash_model(family).to(device), group.rank(), group.size()
    ids, positions, labels = (
        torch.cat(parts).to(device).chunk(world)[rank][None]
        for parts in (
            DOCUMENTS,
            [torch.arange(len(document)) for document in DOCUMENTS],
            [F.pad(document[1:], (0, 1), value=-100) for document in DOCUMENTS],
        )
    )
    with substituted(group):
        update_ring_flash_attn_params(BOUNDARIES.to(device), group)
        logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits
        targets = sum(len(document) - 1 for document in DOCUMENTS)
        loss = F.cross_entropy(logits[0], labels[0], reduction="sum") / targets
        (loss * world).backward()
    dist.all_reduce(loss := loss.detach(), group=group)
    return loss.item(), gradients(model.cpu())


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_a_model_matches_eager_attention(gloo, family):
    assert_matches_eager(gloo.run(2, _step, family), build(family), DOCUMENTS)


@pytest.mark.gpu
def test_a_model_matches_eager_attention_on_the_gpu(nccl):
    assert_matches_eager(nccl.run(4, _step, "gemma2", "cuda"), build("gemma2"), DOCUMENTS)


def test_the_switch_hands_attention_back_to_transformers():
    x, own = torch.zeros(1, 2, 4, 8), mock.Mock()
    with substituted(None):
        substitute_hf_flash_attn(None, 2)
        assert hf_adapter._originals["layer"] is not hf_adapter.flash_attention_forward
        hf_adapter._originals["layer"] = own
        hf_adapter.use_ring_attn(False)
        assert hf_adapter.flash_attention_forward(None, x, x, x, None) is own.return_value


def test_a_framework_can_bring_its_own_forward():
    x, theirs = torch.zeros(1, 2, 4, 8), mock.Mock()
    with (
        mock.patch.object(hf_adapter, "create_ring_flash_attention_forward", lambda *_: [theirs]),
        substituted(None),
    ):
        out, _ = hf_adapter.flash_attention_forward(None, x, x, x, None, is_causal=True)
    assert out is theirs.return_value


def test_the_stand_in_has_transformers_signature_and_the_parameters_have_their_names():
    with substituted(None) as utils:
        (forward,) = hf_adapter.create_ring_flash_attention_forward(None, 1)
        assert hf_adapter.check_params(utils._flash_attention_forward, forward)
        assert not hf_adapter.check_params(lambda x: x, forward)
        update_ring_flash_attn_params(BOUNDARIES, None)
        assert hf_adapter.DATA_PARAMS["cu_seqlens_k"].tolist() == BOUNDARIES.tolist()
        assert hf_adapter.DATA_PARAMS["max_seqlen_q"] == 23
        assert hf_adapter.DATA_PARAMS["local_k_slice"] == slice(0, 36)


def _complaint(group, rows=1, update=True, **changes):
    """Only rank 1 is at fault."""
    if group.rank() == 0:
        rows, update, changes = 1, True, {}
    x = torch.zeros(rows, 2, 18, 8)
    with substituted(group), pytest.raises(ValueError) as error:
        if update:
            update_ring_flash_attn_params(BOUNDARIES, group)
        hf_adapter.flash_attention_forward(None, x, x, x, None, **{"is_causal": True} | changes)
    return str(error.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"update": False}, "call update_ring_flash_attn_params first"),
        ({"rows": 2}, "pack the batch into one row"),
        ({"is_causal": False}, "causal models only"),
        ({"position_bias": torch.zeros(1)}, "position_bias is"),
    ],
)
def test_bad_input_on_one_rank_is_an_error_on_all(gloo, fault, message):
    assert all(message in error for error in gloo.run(2, _complaint, **fault))


def test_the_package_exports_the_adapter_without_importing_transformers():
    program = (
        "import sys; sys.modules['transformers'] = None\n"
        "from ring_flash_attn import substitute_hf_flash_attn, training\n"
        "from ring_flash_attn.adapters.hf_adapter import DATA_PARAMS, use_ring_attn"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
