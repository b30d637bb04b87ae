"""Conversations on a `ShardedKVCache`: turns, steps and rejected drafts, in any order."""

import random
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch

from ring_flash_attn import Layout, ShardedKVCache, reference
from ring_flash_attn.comm.transport import Transport
from ring_flash_attn.decode import turn
from ring_flash_attn.decode.rows import Rows
from tests.decode.test_gpu import captured
from tests.support.cases import LAYOUTS, Case, make_layout, rank_in
from tests.support.masks import boundaries


class Conversation:
    """A cache beside the whole sequences. Each method judges the cache's answer."""

    def __init__(self, group, case, capacity):
        self.case, self.rank = case, rank_in(group)
        self.generator = torch.Generator().manual_seed(case.seed)
        names = "causal", "window", "scale", "softcap"
        self.options = {name: getattr(case, name) for name in names}
        self.options["sinks"] = case.tensors()["sinks"]
        layout, (_, self.keys, self.values), mine = self.draw(case.lengths, case.layout)
        self.cache = ShardedKVCache(*mine[1:], layout, capacity=capacity, group=group)

    def draw(self, lengths, kind="contiguous"):
        """A layout; q, k and v by sequence; and this rank's part of them."""
        case, layout = self.case, make_layout(kind, boundaries(lengths), self.case.world)
        sizes = (case.heads, case.size), (case.kv_heads, case.size), (case.kv_heads, case.v_size)
        lead = case.batch or 1, sum(lengths)
        whole = [torch.randn(*lead, h, n or case.size, generator=self.generator) for h, n in sizes]
        whole = [x.to(case.device, case.dtype) for x in whole]
        mine = [layout.shard(x if case.batch else x[0], self.rank, -3) for x in whole]
        return layout, [[part for row in x for part in row.split(lengths)] for x in whole], mine

    def expected(self, q, k, v):
        """Takes the tokens in. Returns their results as a pack, in fp64 and in their own type."""
        self.keys = [torch.cat(pair) for pair in zip(self.keys, k, strict=True)]
        self.values = [torch.cat(pair) for pair in zip(self.values, v, strict=True)]
        assert self.cache.lengths.tolist() == list(map(len, self.keys))
        queries, keys = (boundaries(map(len, x)) for x in (q, self.keys))
        options = reference.Options(queries, kv_cu_seqlens=keys, **self.options)
        packs = [torch.cat(x) for x in (q, self.keys, self.values)]
        return [reference.evaluate(*packs, options, dtype=x) for x in (torch.float64, q[0].dtype)]

    def judge(self, out, lse, expected, rows):
        exact, plain = ({"out": x["out"][rows], "lse": x["lse"][:, rows]} for x in expected)
        results = {"out": out.flatten(0, -3), "lse": lse.movedim(-2, 0).flatten(1)}
        assert out.dtype == self.case.dtype and results["out"].shape == exact["out"].shape
        verdicts = reference.judge(results, exact, plain if out.itemsize == 2 else None)
        assert all(verdict.passed for verdict in verdicts.values()), verdicts

    def extend(self, lengths, kind="zigzag"):
        layout, whole, mine = self.draw(lengths, kind)
        before, backend = [x.clone() for x in mine], self.case.backend
        out, lse = self.cache.extend(
            *mine, layout, backend=backend, return_lse=True, **self.options
        )
        assert all(map(torch.equal, mine, before)) and out.shape[:-1] == mine[0].shape[:-1]
        rows = torch.arange(self.case.batch or 1)[:, None] * sum(lengths) + layout.indices(
            self.rank
        )
        self.judge(out, lse, self.expected(*whole), rows.flatten())

    def step(self, tokens, call=None):
        _, whole, _ = self.draw((tokens,) * len(self.case.lengths))
        self.judge(
            *(call or self.call)(*map(torch.stack, whole)), self.expected(*whole), slice(None)
        )

    def call(self, q, k, v):
        self.cache.append(k, v)
        return self.cache.attend(q, return_lse=True, **self.options)

    def truncate(self, lengths, call=None):
        (call or self.cache.truncate)(lengths)
        self.keys = [x[:n] for x, n in zip(self.keys, lengths, strict=True)]
        self.values = [x[:n] for x, n in zip(self.values, lengths, strict=True)]
        assert self.cache.lengths.tolist() == list(lengths)

    def reject(self, tokens):
        """A draft of NaN."""
        lengths = self.cache.lengths
        _, (_, k, v), _ = self.draw((tokens,) * len(self.case.lengths))
        self.cache.append(torch.stack(k) * torch.nan, torch.stack(v) * torch.nan)
        self.cache.truncate(lengths)


def follow(group, case, script, capacity=2000, elements=2**26):
    conversation = Conversation(group, case, capacity)
    with mock.patch.object(turn, "_PART_ELEMENTS", elements):
        for name, *arguments in script:
            getattr(conversation, name)(*arguments)


def test_a_second_turn_sees_the_first(gloo):
    script = ("extend", (60,)), ("step", 1), ("extend", (1,)), ("step", 4)
    gloo.run(2, follow, Case(lengths=(37,), world=2), script, 103)


def test_the_step_after_a_rejected_draft_is_right(gloo):
    script = ("step", 3), ("truncate", (2, 8)), ("step", 1)
    gloo.run(2, follow, Case(lengths=(1, 5), world=2), script, 9)


def test_a_rank_makes_room_for_an_uneven_turn(gloo):
    script = ("extend", (300, 200), "balanced"), ("step", 2), ("extend", (9, 0)), ("step", 1)
    gloo.run(2, follow, Case(lengths=(5, 8), world=2), script, 320)


def draw_conversation(rng, longest, **how):
    kv_heads, documents, pick = rng.randint(1, 3), rng.randint(1, 3), rng.choice

    def draw_lengths():
        return tuple(pick([0, 1, *rng.sample(range(longest), 3)]) for _ in range(documents))

    case = Case(
        lengths=draw_lengths(), world=rng.randint(1, 4), layout=pick(LAYOUTS),
        batch=pick([None, 2]), heads=kv_heads * pick([1, 4]), kv_heads=kv_heads,
        v_size=pick([None, 6]), causal=pick([True, True, False]), softcap=pick([0.0, 2.0]),
        window=(pick([-1, -1, 0, 9]), pick([-1, 2])), sinks=pick([False, True]),
        seed=rng.getrandbits(32), **how,
    )  # fmt: skip
    script, lengths = [], [*case.lengths] * (case.batch or 1)
    for name in rng.choices(["extend", "extend", "step", "truncate", "reject"], k=5):
        if name == "extend":
            script.append((name, new := draw_lengths(), pick(LAYOUTS)))
            lengths = [n + new[at % documents] for at, n in enumerate(lengths)]
        elif name == "truncate":
            script.append((name, lengths := [rng.randint(0, n) for n in lengths]))
        else:
            script.append((name, tokens := pick([1, 1, 5])))
            lengths = [n + tokens * (name == "step") for n in lengths]
    return case, [*script, ("step", 1)], 6 * longest + 1, pick([1, 2**12, 2**26])


@pytest.mark.parametrize("seed", range(24))
def test_a_drawn_conversation_is_accurate(gloo, seed):
    dtype = [torch.float32, torch.bfloat16, torch.float64][seed % 3]
    drawn = draw_conversation(random.Random(seed), 40, dtype=dtype)
    gloo.run(drawn[0].world, follow, *drawn)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(2))
def test_a_drawn_conversation_is_accurate_in_the_interpreter(gloo, seed):
    pytest.importorskip("triton")
    drawn = draw_conversation(random.Random(seed), 20, dtype=torch.float16, backend="triton")
    gloo.run(drawn[0].world, follow, *drawn)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_conversation_is_accurate_over_nccl(nccl, seed):
    how = {"dtype": torch.bfloat16, "device": "cuda", "size": 128}
    drawn = draw_conversation(random.Random(seed), 900, **how)
    nccl.run(drawn[0].world, follow, *drawn)


def converse_with_graphs(group, case):
    talk = Conversation(group, case, 400)
    talk.step(2)
    inputs, kept = [torch.stack(x) for x in talk.draw((2, 2))[1]], talk.cache.lengths
    (stepping, result), (cutting, _) = (
        captured(call) for call in (lambda: talk.call(*inputs), lambda: talk.cache.truncate(kept))
    )

    def step(*new):
        torch._foreach_copy_(inputs, new)
        stepping.replay()
        return result

    def cut(lengths):
        kept.copy_(torch.tensor(lengths))
        cutting.replay()

    talk.step(2, step)
    talk.truncate((8, 12), cut)
    talk.extend((51, 7))
    talk.step(2, step)
    with pytest.raises(ValueError, match="cannot grow; make a new cache"):
        talk.extend((330, 330), "contiguous")
    talk.step(2, step)
    cut((3, 999))
    assert [x.isnan().all().item() for x in step(*inputs)[0]] == [False, True]


@pytest.mark.gpu
def test_graphs_follow_turns_and_rejected_drafts(nccl):
    case = Case(lengths=(5, 8), world=2, dtype=torch.bfloat16, device="cuda", size=128)
    nccl.run(2, converse_with_graphs, case)


@pytest.mark.gpu
def test_a_turn_and_a_truncation_do_not_wait_for_the_gpu():
    talk = Conversation(
        None, Case(lengths=(5, 8), dtype=torch.bfloat16, device="cuda", size=128), 99
    )
    layout, _, new = talk.draw((20, 7), "zigzag")
    talk.cache.extend(*new, layout)  # Compiles.
    torch.cuda.set_sync_debug_mode("error")
    try:
        talk.cache.truncate([5, 8])
        talk.cache.extend(*new, layout)
        talk.cache.truncate([5, 8])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    talk.step(1)


def refused_on_rank_1(group, changes):
    talk = Conversation(group, Case(lengths=(5, 8), world=2), 30)
    layout, _, (q, k, v) = talk.draw((4, 4), "zigzag")
    given = {"q": q, "k": k, "v": v, "layout": layout}
    with pytest.raises(ValueError) as caught:
        talk.cache.extend(**given | (changes if talk.rank == 1 else {}))
    talk.step(3)
    talk.extend((3, 2))
    return str(caught.value)


def turn_of(*lengths):
    layout = Layout.zigzag(boundaries(lengths), 2)
    q, k = (torch.zeros(len(layout.indices(1)), n, Case.size) for n in (Case.heads, Case.kv_heads))
    return {"q": q, "k": k, "v": k, "layout": layout}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            turn_of(2, 23),
            "full: sequence 1 has 8 tokens, and 23 more would pass its capacity of 30",
        ),
        (turn_of(8), "layout has 1 documents in 1 batch rows, but the cache holds 2 sequences"),
        (turn_of(2, 6), "disagree on layout"),
        ({"window": (3, 0)}, "disagree on window"),
        ({"layout": 8}, "layout is 8; pass a Layout"),
        ({"q": turn_of(2, 2)["q"]}, "q has 2 tokens"),
        ({"q": turn_of(4, 4)["q"].requires_grad_()}, "inference only"),
        ({"v": torch.zeros(4, Case.kv_heads, 3)}, "the cache's 2 heads of size"),
        ({n: turn_of(4, 4)[n].double() for n in "qkv"}, "but the cache is torch.float32"),
        ({"backend": "best"}, "backend is 'best'"),
    ],
)
def test_a_refused_turn_raises_on_every_rank_and_changes_nothing(gloo, changes, message):
    errors = gloo.run(2, refused_on_rank_1, changes)
    assert all(message in error for error in errors), errors


def fail_on_rank_1(group):
    talk = Conversation(group, Case(lengths=(5, 8), world=2), 30)
    forward = mock.Mock(side_effect=RuntimeError("no room") if talk.rank else turn.run.forward)
    with mock.patch.object(turn.run, "forward", forward), pytest.raises(RuntimeError, match="room"):
        talk.extend((4, 4))
    talk.extend((3, 2))


def test_a_turn_that_fails_on_one_rank_raises_on_all_and_changes_nothing(gloo):
    gloo.run(2, fail_on_rank_1)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([6, 3], r"lengths\[0\] is 6; pass the tokens to keep, from 0 to the 5"),
        ([1, -1], r"lengths\[1\] is -1"),
        ([1], "lengths has 1 entries, but the cache holds 2"),
        ([1.0, 2.0], "lengths holds float64"),
        (3, "lengths is 3"),
    ],
)
def test_a_refused_truncation_changes_nothing(lengths, message):
    talk = Conversation(None, Case(lengths=(5, 8)), 30)
    with pytest.raises(ValueError, match=message):
        talk.cache.truncate(lengths)
    talk.step(1)


def test_a_caches_memory_follows_the_ranks_share():
    transport, layout = Transport(), Layout.zigzag(5 * 10**6, 4096)
    transport.size, transport.rank = 4096, 1000
    k = torch.zeros(len(layout.indices(1000)), 8, 128, dtype=torch.bfloat16)
    tracemalloc.start()
    cache = ShardedKVCache(k, k, layout, capacity=10**7, group=transport)
    host = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    state = *vars(cache).values(), *cache._rows
    held = sum(x.nbytes for x in state if isinstance(x, torch.Tensor))
    assert held + host < 1.1 * 10**7 / 4096 * 2 * k[0].nbytes


def test_the_hosts_work_for_a_turn_does_not_grow_with_the_cache():
    """tracemalloc sees NumPy's arrays, and not the tensors, which would be on the device."""
    tokens, layout = 2**16, Layout.zigzag(4, 1)
    k, new = torch.zeros(tokens, 1, 4), torch.zeros(4, 1, 4)
    first, second = (ShardedKVCache(k, k, Layout.striped(tokens, 1), capacity=2**18) for _ in "ab")
    with mock.patch.object(turn.Turn, "attend", return_value=(None, None)):
        first.extend(new, new, new, layout)  # Imports, and fills caches.
        tracemalloc.start()
        second.extend(new, new, new, layout)
        host = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert host < tokens and second.lengths.tolist() == [tokens + 4]


@pytest.mark.parametrize("seed", range(8))
def test_every_position_has_one_row_and_the_host_knows_which(seed):
    rng, capacity, sequences = random.Random(seed), 200, np.arange(4)
    world, x = rng.randint(1, 5), torch.zeros(2, capacity, 1, 1)
    ranks, lengths = [Rows.empty(x, x, 4, capacity)] * world, 0 * sequences
    for _ in range(6):
        new = [rng.choice([0, 1, rng.randrange(30)]) for _ in range(2)]
        layout = make_layout(rng.choice(LAYOUTS), boundaries(new), world)
        for rank in range(world):
            mine = layout.shard(x[:, : sum(new)], rank, 1)
            ranks[rank] = rows = ranks[rank].with_turn(mine, mine, layout, rank, lengths)
            every = torch.arange(capacity + 1).repeat(4, 1)
            found = rows.runs.rows_before(sequences[:, None], every.numpy())
            assert found.tolist() == torch.searchsorted(rows.positions, every).tolist()
        for positions in torch.cat([rows.positions for rows in ranks], 1):
            assert sorted(positions[positions < capacity].tolist()) == list(range(capacity))
        lengths = np.array([rng.choice([n, rng.randint(0, n)]) for n in lengths + new * 2])
