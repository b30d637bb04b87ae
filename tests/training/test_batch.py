"""`shard_batch` and its loss, with a small model that needs no transformers."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from ring_flash_attn import Layout, attention, reference
from ring_flash_attn.training import shard_batch

VOCABULARY = 32
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def pool_for(request, device):
    return request.getfixturevalue("nccl" if device == "cuda" else "gloo")


class Toy(nn.Module):
    """One layer of attention over learned positions, in fp64."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(VOCABULARY, 16), nn.Embedding(64, 16)
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, VOCABULARY)
        self.double()

    def forward(self, ids, positions, attend):
        x = self.words(ids) + self.places(positions)
        return self.head(x + attend(*self.qkv(x).unflatten(-1, (3, 2, 8)).unbind(2)).flatten(2))

    def alone(self, document):
        """The log-probability of each token of a document but the first, by PyTorch's attention."""

        def attend(*qkv):
            heads_first = [x.transpose(1, 2) for x in qkv]
            return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

        logits = self(document[None], torch.arange(len(document))[None], attend)[0]
        return -F.cross_entropy(logits[:-1], document[1:], reduction="none")


def sharded_logits(model, batch, group):
    def attend(q, k, v):
        return attention(q, k, v, batch.layout, group=group, causal=True)

    return model(batch.inputs["input_ids"], batch.inputs["position_ids"], attend)


def documents_of(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, VOCABULARY, (n,), generator=generator) for n in lengths]


def collate(documents, how):
    """The arguments of `shard_batch`, as each kind of collator makes them."""
    lengths = torch.tensor([len(document) for document in documents])
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    if how == "cu_seqlens":
        return {"input_ids": torch.cat(documents)[None], how: F.pad(lengths.cumsum(0), (1, 0))}
    if how == "position_ids":
        return {"input_ids": torch.cat(documents)[None], how: positions}
    ids = nn.utils.rnn.pad_sequence(documents, batch_first=True, padding_side=how)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def averaged(results):
    """The ranks' gradients, as DDP would combine them."""
    return {name: sum(r[name] for r in results) / len(results) for name in results[0]}


def one_process(documents, first_target=0):
    model = Toy()
    loss = -torch.cat([model.alone(document) for document in documents])[first_target:].mean()
    loss.backward()
    return loss.detach(), gradients(model)


def _shard(group, arguments):
    batch = shard_batch(**arguments, group=group)
    ids, positions = (batch.inputs[name][0].tolist() for name in ("input_ids", "position_ids"))
    return {"ids": ids, "positions": positions, "labels": batch.labels[0].tolist()}


def _step(group, arguments):
    model, batch = Toy(), shard_batch(**arguments, group=group)
    loss = batch.loss(sharded_logits(model, batch, group))
    loss.backward()
    return loss.detach(), gradients(model)


def assert_like_one_process(results, loss, grads):
    torch.testing.assert_close([mine for mine, _ in results], [loss] * len(results))
    torch.testing.assert_close(averaged([mine for _, mine in results]), grads)


def test_labels_are_shifted_before_sharding(gloo):
    shards = gloo.run(2, _shard, {"input_ids": torch.arange(10, 18)[None]})
    assert [shard["labels"] for shard in shards] == [[11, 12, 17, -100], [13, 14, 15, 16]]


def test_positions_count_from_each_documents_start(gloo):
    shards = gloo.run(2, _shard, {"input_ids": torch.arange(12)[None], "cu_seqlens": [0, 4, 12]})
    assert [shard["ids"] for shard in shards] == [[0, 3, 4, 5, 10, 11], [1, 2, 6, 7, 8, 9]]
    assert [shard["positions"] for shard in shards] == [[0, 3, 0, 1, 6, 7], [1, 2, 2, 3, 4, 5]]


def test_packed_rows_with_padding_keep_their_positions_and_documents():
    arguments = {
        "input_ids": torch.tensor([[1, 2, 3, 4, 0], [0, 5, 6, 0, 7]]),
        "position_ids": torch.tensor([[4, 9, 0, 1, 0], [1, 2, 3, 1, 4]]),
        "attention_mask": torch.tensor([[1.0, 1, 1, 1, 0], [0, 1, 1, 0, 1]]),
    }
    before = {name: x.clone() for name, x in arguments.items()}
    assert _shard(None, arguments) == {
        "ids": [1, 2, 3, 4, 5, 6, 7],
        "positions": [4, 9, 0, 1, 2, 3, 4],
        "labels": [2, -100, 4, -100, 6, 7, -100],
    }
    torch.testing.assert_close(arguments, before)


def test_cu_seqlens_counts_padding_and_may_hold_empty_documents():
    ids = torch.tensor([[1, 2, 3, 0], [4, 5, 6, 7]])
    batch = shard_batch(ids, attention_mask=ids != 0, cu_seqlens=[0, 2, 2, 6, 8])
    assert batch.layout.cu_seqlens.tolist() == [0, 2, 3, 5, 7]
    assert batch.num_targets == 3


def _attend_to_table(group, ids, table):
    batch = shard_batch(ids, attention_mask=ids != 0, group=group)
    q, k, v = table[:, batch.inputs["input_ids"][0]]
    return batch.layout, attention(q, k, v, batch.layout, group=group)


def test_padding_is_never_attended_to(gloo):
    table = torch.randn(3, 8, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    table[2, 0] = 1e30
    layouts, outs = zip(*gloo.run(2, _attend_to_table, torch.arange(8)[None], table), strict=True)
    expected = reference.evaluate(*table[:, 1:], reference.Options())["out"]
    torch.testing.assert_close(layouts[0].unshard(outs), expected)


def per_document(cu_seqlens, world_size):
    return Layout.contiguous(cu_seqlens, world_size, per_document=True)


@pytest.mark.parametrize("layout", ["zigzag", "balanced", "contiguous", "striped", per_document])
@pytest.mark.parametrize("how", ["cu_seqlens", "position_ids", "left", "right"])
def test_loss_and_gradients_are_those_of_one_process(gloo, how, layout):
    documents = documents_of(13, 1, 29, 2, 5)
    results = gloo.run(3, _step, collate(documents, how) | {"layout": layout})
    assert_like_one_process(results, *one_process(documents))


def test_a_rank_may_have_no_targets(gloo):
    (document,) = documents_of(16)
    labels = document.masked_fill(torch.arange(16) < 10, -100)
    arguments = {"input_ids": document[None], "labels": labels[None], "layout": "contiguous"}
    assert set(gloo.run(2, _shard, arguments)[0]["labels"]) == {-100}
    assert_like_one_process(gloo.run(2, _step, arguments), *one_process([document], 9))


@pytest.mark.parametrize("layout", ["zigzag", "balanced", "contiguous", "striped"])
def test_no_rank_is_left_without_a_token(gloo, layout):
    documents = documents_of(3)
    arguments = collate(documents, "right") | {"layout": layout}
    assert [len(shard["ids"]) for shard in gloo.run(8, _shard, arguments)] == [1] * 8
    assert_like_one_process(gloo.run(8, _step, arguments), *one_process(documents))


def test_a_batch_of_nothing_but_padding_has_loss_and_gradients_of_zero(gloo):
    ids = torch.ones(2, 3, dtype=torch.int64)
    for loss, grads in gloo.run(2, _step, {"input_ids": ids, "attention_mask": 0 * ids}):
        assert loss == 0 and not any(grad.any() for grad in grads.values())


def _accumulate(group, replicas, documents):
    model, replica = Toy(), dist.get_rank() // dist.get_world_size(group)
    share = sum(len(document) - 1 for document in documents) / replicas
    total = 0
    for document in documents[replica::replicas]:
        batch = shard_batch(document[None], group=group)
        loss = batch.loss(sharded_logits(model, batch, group), share)
        loss.backward()
        total += loss.detach()
    return total, gradients(model)


@pytest.mark.parametrize("replicas", [4, 2, 1])
def test_data_parallelism_and_accumulation_weigh_every_target_alike(gloo, replicas):
    documents = documents_of(30, 3, 11, 2, 7, 1, 19, 8)
    groups = torch.arange(4).view(replicas, -1).tolist()
    losses, grads = zip(*gloo.run(groups, _accumulate, replicas, documents), strict=True)
    torch.testing.assert_close((sum(losses) / 4, averaged(grads)), one_process(documents))


def preference(sums):
    return -F.logsigmoid(sums[0] - 2 * sums[1])


def _prefer(group, arguments):
    model, batch = Toy(), shard_batch(**arguments, group=group)
    log_probs = batch.log_probs(sharded_logits(model, batch, group))
    preference(log_probs.sum(1)).backward()
    return log_probs.detach(), gradients(model)


@pytest.mark.parametrize(("world", "lengths"), [(3, (11, 4)), (8, (3, 2))])
@pytest.mark.parametrize("side", ["left", "right"])
def test_log_probs_stand_where_their_labels_stood(gloo, side, world, lengths):
    documents, model = documents_of(*lengths), Toy()
    rows = [F.pad(model.alone(document), (1, 0)) for document in documents]
    expected = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    preference(expected.sum(1)).backward()
    results = gloo.run(world, _prefer, collate(documents, side))
    assert_like_one_process(results, expected.detach(), gradients(model))


IDS = torch.arange(1, 9).view(2, 4)


def _complaint(group, changes, loss_changes):
    """Only the last rank makes the changes."""
    last = dist.get_rank(group) == dist.get_world_size(group) - 1
    with pytest.raises(ValueError) as error:
        batch = shard_batch(**{"input_ids": IDS} | (changes if last else {}), group=group)
        batch.loss(**{"logits": torch.zeros(1, 4, 9)} | (loss_changes if last else {}))
    assert shard_batch(IDS, group=group).num_targets == 6
    return str(error.value)


@pytest.mark.parametrize(
    ("changes", "loss_changes", "message"),
    [
        ({"input_ids": IDS[0]}, {}, "input_ids is a torch.int64 tensor of shape (4,)"),
        ({"input_ids": IDS.tolist()}, {}, "input_ids is [[1, 2, 3, 4], [5, 6, 7, 8]]"),
        ({"input_ids": IDS.flip(0)}, {}, "the ranks disagree on input_ids"),
        ({"labels": IDS[:, 1:]}, {}, "labels has shape (2, 3)"),
        ({"labels": -IDS}, {}, "labels holds -2"),
        ({"position_ids": IDS.float()}, {}, "position_ids is a torch.float32 tensor"),
        ({"attention_mask": IDS}, {}, "attention_mask holds 2"),
        ({"cu_seqlens": [0, 4]}, {}, "cu_seqlens ends at 4"),
        ({"layout": "diagonal"}, {}, "layout is 'diagonal'"),
        ({"layout": "striped"}, {}, "the ranks disagree on layout"),
        ({}, {"logits": torch.zeros(2, 4, 9)}, "pass this rank's [1, 4, vocabulary]"),
        ({}, {"logits": torch.zeros(1, 4, 8)}, "labels holds 8"),
        ({}, {"num_targets": -1}, "num_targets is -1"),
        ({}, {"num_targets": torch.tensor([3, 3])}, "num_targets is a torch.int64 tensor"),
    ],
)
def test_bad_input_on_one_rank_is_an_error_on_all(gloo, changes, loss_changes, message):
    for error in gloo.run(2, _complaint, changes, loss_changes):
        assert message in error


def _loss_with_counts(group, counts, message):
    batch = shard_batch(documents_of(8)[0][None], group=group)
    with pytest.raises(ValueError, match=message):
        batch.loss(torch.zeros(1, 4, VOCABULARY), counts[group.rank()])


@pytest.mark.parametrize(
    ("counts", "message"), [((10, 11), "disagree on num_targets"), ((0, 0), "num_targets is 0")]
)
def test_a_wrong_count_of_targets_is_refused(gloo, counts, message):
    gloo.run(2, _loss_with_counts, counts, message)
