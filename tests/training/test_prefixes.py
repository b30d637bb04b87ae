"""`share_prefixes=True`, against the rows run separately."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ring_flash_attn.adapters.hf import parallelize
from ring_flash_attn.training import shard_batch
from tests.support.hf_models import build, largest_error
from tests.training.test_batch import DEVICES, averaged, collate, documents_of, gradients, pool_for

SYSTEM, FIRST, SECOND, *ANSWERS = documents_of(6, 20, 18, 5, 9, 3)
# Two prompts after one system prompt, a repeated row, one that ends early, and one on its own.
ROWS = [torch.cat([SYSTEM, prompt, x]) for x in ANSWERS for prompt in (FIRST, SECOND)]
ROWS += [ROWS[0], ROWS[1][:10], ANSWERS[1]]
ADVANTAGES = torch.linspace(-1, 2, len(ROWS))[:, None]


def _finish(model, loss, log_probs):
    loss, log_probs = loss.cpu(), log_probs.cpu()
    (loss + (ADVANTAGES * log_probs).mean()).backward()
    return (loss.detach(), log_probs.detach()), gradients(model.cpu())


def _shared(group, family, layout, changes, device):
    model = parallelize(build(family, **changes).to(device), group)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    options = {"group": group, "layout": layout, "device": device, "share_prefixes": True}
    batch = shard_batch(**collate(ROWS, "left"), **options)
    assert batch.layout.num_tokens < sum(map(len, ROWS)) / 2
    hidden = model.model(**batch.inputs).last_hidden_state
    loss = batch.loss(model(**batch.inputs).logits)
    return _finish(model, loss, batch.log_probs(hidden, head=model.lm_head))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "layout", "changes"),
    [
        ("llama", "zigzag", {}),
        ("gemma2", "balanced", {"sliding_window": 35, "final_logit_softcapping": 1.0}),
    ],
)
def test_results_and_gradients_are_those_of_the_rows_run_separately(
    request, family, layout, changes, device
):
    model = build(family, **changes)
    rows = [-F.cross_entropy(model(x[None]).logits[0, :-1], x[1:], reduction="none") for x in ROWS]
    padded = torch.stack([F.pad(x, (35 - len(x), 0)) for x in rows])
    expected, grads = _finish(model, -torch.cat(rows).mean(), padded)
    pool = pool_for(request, device)
    results, ours = zip(*pool.run(3, _shared, family, layout, changes, device), strict=True)
    torch.testing.assert_close(results, (expected,) * 3, rtol=1e-5, atol=1e-4)
    assert largest_error(averaged(ours), grads) < 1e-4


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=4), min_size=1, max_size=6))
def test_a_token_sees_exactly_its_own_rows_earlier_tokens(blocks):
    rows = [torch.tensor(row).repeat_interleave(9) for row in blocks]
    batch = shard_batch(**collate(rows, "right"), share_prefixes=True)
    plain = shard_batch(**collate(rows, "right"))
    assert batch.num_targets == plain.num_targets
    assert torch.equal(batch.gather(batch.labels), plain.gather(plain.labels))
    if batch.mask is not None:
        visible, places = batch.mask.dense(), batch.gather(torch.arange(batch.mask.shape[0])[None])
        for row, mine in zip(rows, places, strict=True):
            assert torch.equal(batch.inputs["input_ids"][0, mine[: len(row)]], row)
            for at in range(len(row)):
                assert torch.equal(visible[mine[at]].nonzero()[:, 0], mine[: at + 1])


def test_a_window_that_is_shorter_than_a_row_is_refused():
    batch = shard_batch(**collate(ROWS, "right"), share_prefixes=True)
    with pytest.raises(ValueError, match=r"sliding_window of 34.* pass share_prefixes=False"):
        parallelize(build("mistral", sliding_window=34))(**batch.inputs)


def test_a_shared_token_cannot_take_two_values():
    arguments = collate(ROWS, "right")
    batch = shard_batch(**arguments, share_prefixes=True)
    assert torch.equal(batch.shard(arguments["input_ids"]), batch.inputs["input_ids"])
    with pytest.raises(ValueError, match="x differs between rows"):
        batch.shard(ADVANTAGES.expand(-1, 35))
