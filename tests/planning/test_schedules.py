"""Schedules, and each rank's share of them, against a dense mask. No tensor is made here."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ring_flash_attn import Layout
from ring_flash_attn.planning import routes
from ring_flash_attn.planning.cluster import Cluster
from ring_flash_attn.planning.fields import Index, Link, Rows
from ring_flash_attn.planning.mask import Window
from ring_flash_attn.planning.schedule import Attend, Exchange, Move, Wait, reads, writes
from ring_flash_attn.planning.share import Share
from ring_flash_attn.planning.spec import Route, Spec
from ring_flash_attn.planning.strategies import Pass, schedule
from ring_flash_attn.planning.traffic import Survey, hops
from tests.support.problems import SHAPE, dense, problems

STRATEGIES = "ring", "direct", "allgather", "ulysses"
ROUTES = [
    *(Route("ring", steps) for steps in (1, 2, 5)),
    *(Route("direct", stages) for stages in (1, 2, 3)),
    *(Route("allgather", heads=heads) for heads in (2, 8, 12)),
    *(Route("ulysses", steps, heads, 3) for steps in (0, 2) for heads in (1, 2, 4)),
]
PASSES = [Pass(), Pass(True), Pass(True, key_grads=False), Pass(True, dlse=True, accumulate=True)]
PASSES += [Pass(cross=True), Pass(True, cross=True), Pass(True, finishes_dq=True)]


def shares(spec, strategy, stages=0):
    """Every rank's. Teams have two or three ranks, where the world allows."""
    spec, world = spec._replace(strategy=strategy), spec.layout.world_size
    team = next((n for n in (2, 3) if world % n == 0), 1)
    route = routes.choose(spec, Cluster([rank // team for rank in range(world)]))
    if route.strategy == "direct" and stages:
        route = route._replace(stages=min(stages, world - 1))
    return [Share(spec, route, rank) for rank in range(world)]


def kernels(share, task=PASSES[0]):
    steps = schedule(share.route, SHAPE, task.under(share.spec)).steps
    return [op for op, _, _ in steps if type(op) is Attend]


def by_peer(share, link, direction):
    peers, rows = share.flows(link, share.route.stages)[direction]
    return {
        peer: n for peer, n in sorted(zip(peers[0].tolist(), rows[0].tolist(), strict=True)) if n
    }


@pytest.mark.parametrize("task", PASSES[:2], ids=["forward", "backward"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(max_examples=50)
@given(problems(), st.integers(1, 8))
def test_every_visible_pair_is_covered_once_for_each_head(strategy, task, problem, stages):
    spec, mask = problem
    covered = np.zeros(mask.shape, int)
    for share in shares(spec, strategy, stages):
        for op in kernels(share, task):
            for x in share.blocks(op.keys):
                covered[np.ix_(x.queries.token, x.keys)] += len(op.heads) * dense(x.spans)
    assert np.array_equal(covered, SHAPE.heads * mask)


@pytest.mark.parametrize("strategy", STRATEGIES)
@given(problems(), st.integers(1, 8))
def test_every_send_has_its_receive(strategy, problem, stages):
    everyone = shares(problem[0], strategy, stages)
    steps = schedule(everyone[0].route, SHAPE, Pass(True).under(problem[0])).steps
    for link in {x.link for op, _, _ in steps if type(op) is Exchange for x in op.messages}:
        sent = {(x.rank, to): n for x in everyone for to, n in by_peer(x, link, 0).items()}
        assert sent == {(of, x.rank): n for x in everyone for of, n in by_peer(x, link, 1).items()}


def arrivals(everyone, link, outgoing):
    """What each rank receives, if each sends its line of `outgoing`."""
    parts = [
        dict(zip(counts, np.split(rows, np.cumsum([*counts.values()])[:-1]), strict=False))
        for rows, counts in zip(outgoing, (by_peer(x, link, 0) for x in everyone), strict=True)
    ]
    return [
        np.concatenate([[], *(parts[of][x.rank] for of in by_peer(x, link, 1))]) for x in everyone
    ]


@given(problems(worlds=(2, 3, 5, 8, 9)), st.integers(1, 8))
def test_direct_moves_just_the_keys_that_are_seen_and_their_gradients_find_home(problem, stages):
    """Plays the indices with token numbers for keys."""
    everyone = shares(problem[0], "direct", stages)
    for link in (Link("direct", step) for step in range(everyone[0].route.stages)):
        sent = [x.keys[x.index(Index("pick", link))[0]] for x in everyone]
        for share, mine, arrived in zip(
            everyone, sent, arrivals(everyone, link, sent), strict=True
        ):
            block, *_ = blocks = share.blocks(Rows("ordered", link))
            assert np.array_equal(arrived[share.index(Index("order", link))[0]], block.keys)
            assert np.array_equal(block.keys[share.index(Index("unorder", link))[0]], arrived)
            assert sum(dense(x.spans) for x in blocks).any(0).all()
            table = share.index(Index("collect", link))
            assert sorted(table[table >= 0]) == list(range(len(mine)))
            assert np.array_equal(mine[table[table >= 0]], share.keys[(table >= 0).nonzero()[1]])


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@given(problems())
def test_a_rings_sums_follow_their_keys_and_come_home(strategy, problem):
    """Plays the ring with each rank's number for its keys and for their sums."""
    everyone = shares(problem[0], strategy)
    keys, sums = {x.rank: x.rank for x in everyone}, {}
    for step in range(1, everyone[0].route.stages + 1):
        ring, onward = Link("ring", step), Link("sums", step)
        keys = {x.rank: keys[of] for x in everyone for of in by_peer(x, ring, 1)}
        for rank, owner in keys.items():
            block = everyone[rank].blocks(Rows("ordered", ring))[0]
            assert np.array_equal(block.keys, everyone[owner].keys)
            assert sums.setdefault(rank, owner) == owner and (step == 1 or len(sums) >= len(keys))
        arrived = {x.rank: sums.pop(of) for x in everyone for of in by_peer(x, onward, 1)}
        assert not sums
        sums = arrived
    assert all(rank == owner for rank, owner in sums.items())


@given(problems(worlds=(2, 3, 4, 6, 9)))
def test_gathered_and_traded_rows_are_the_right_tokens(problem):
    spec, ranks = problem[0], range(problem[0].layout.world_size)
    queries, keys = ([x.indices(n).numpy() for n in ranks] for x in (spec.layout, spec.key_layout))
    longest, link = max(map(len, keys)), Link("gather")
    gathered = np.concatenate([np.resize([*x, *[-1] * longest], longest) for x in keys])
    for share in shares(spec, "allgather"):
        seen = share.blocks(Rows("ordered", link))[0].keys
        assert np.array_equal(gathered[share.index(Index("order", link))[0]], seen)

    everyone = shares(spec, "ulysses")
    for link, shards in ((Link("team"), queries), (Link("key team"), keys)):
        sent = [np.tile(x, everyone[0].team) for x in shards]
        for share, arrived in zip(everyone, arrivals(everyone, link, sent), strict=True):
            held = share.queries.token if link.kind == "team" else share.keys
            assert np.array_equal(arrived[share.index(Index("order", link))[0]], held)
            assert np.array_equal(held[share.index(Index("unorder", link))[0]], arrived)


@pytest.mark.parametrize("task", PASSES, ids=str)
@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_no_op_touches_a_buffer_that_is_in_flight_unwritten_or_freed(route, task):
    plan = schedule(route, SHAPE, task)
    alive, written, flying = set(plan.given), set(plan.given), {}
    for place, (op, allocate, free) in enumerate(plan.steps):
        alive |= set(allocate)
        assert reads(op) | writes(op) <= alive and reads(op) <= written | writes(op)
        assert not writes(op) & set(plan.given)
        if type(op) is Wait:
            del flying[op.place]
        else:
            for other in flying.values():
                assert not writes(other) & (reads(op) | writes(op)) and not reads(other) & writes(
                    op
                )
        written |= set() if type(op) is Exchange else writes(op)
        flying |= {place: op} if type(op) is Exchange else {}
        alive -= set(free)
        assert all(reads(other) | writes(other) <= alive for other in flying.values())
    assert not flying and alive == {*plan.given, *plan.results}
    assert set(plan.results) - written <= (set() if task.key_grads else {"dk", "dv"})


@pytest.mark.parametrize("task", PASSES[:2], ids=["forward", "backward"])
@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_transfers_have_a_kernel_to_hide_behind(route, task):
    """But for the first and the last slice of the heads, before and after which there is none."""
    steps = [step.op for step in schedule(route, SHAPE, task).steps]
    waits = [(op.place, place) for place, op in enumerate(steps) if type(op) is Wait]
    exposed = [start for start, stop in waits if Attend not in map(type, steps[start:stop])]
    assert set(exposed) <= ({waits[0][0], waits[-1][0]} if route.heads else set())


@pytest.mark.parametrize("task", PASSES[:2], ids=["forward", "backward"])
def test_the_last_results_leave_before_earlier_ones_are_awaited(task):
    steps = schedule(Route("ulysses", 0, 1, 3), SHAPE, task).steps
    kinds = [type(step.op) for step in steps]
    assert kinds[-7:] == [Attend, Move, Exchange, Wait, Move, Wait, Move]


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_dq_has_a_sum_just_where_several_kernels_add_to_it(route, accumulate):
    plan = schedule(route, SHAPE, Pass(True, accumulate=accumulate, finishes_dq=True))
    kinds = {op.fields["dq"].dtype for op, _, _ in plan.steps if type(op) is Attend}
    scaled = [x.scaled for op, _, _ in plan.steps if type(op) is Move for x in op.sums]
    summed = bool(route.stages or accumulate)
    assert kinds == {torch.float32 if summed else SHAPE.dtype} and any(scaled) == summed


def test_one_rank_never_holds_all_gradients_both_summed_and_rounded():
    plan = schedule(Route("ring", 0), SHAPE, Pass(True, accumulate=True))
    *_, keys, last = plan.steps
    assert {"dk", "dv"} <= set(keys.allocate) and "dq" in last.allocate
    assert set(keys.free) == reads(keys.op) and len(keys.free) == 2


def test_the_ring_stops_when_nobody_needs_more():
    layout = Layout.contiguous(80, 8)
    for reach, steps in ((0, 0), (10, 1), (11, 2), (-1, 7)):
        assert (
            shares(Spec(layout, Window.of(True, (reach, 0)), SHAPE), "ring")[3].route.stages
            == steps
        )


@pytest.mark.parametrize(("strategy", "rows"), [("ring", 8192), ("direct", 4095)])
def test_a_short_window_moves_only_the_neighbours_keys(strategy, rows):
    for share in shares(
        Spec(Layout.contiguous(65536, 8), Window.of(True, (4095, 0)), SHAPE), strategy
    ):
        visits = [by_peer(share, op.keys.link, 1) for op in kernels(share) if op.keys.link]
        assert visits == [{share.rank - 1: rows} if share.rank else {}]


@settings(max_examples=200)
@given(problems(worlds=(1, 2, 3, 5, 8, 64, 70)))
def test_the_survey_matches_the_dense_mask(problem):
    (spec, mask), world = problem, problem[0].layout.world_size
    holds, holds_keys = (np.zeros((world, tokens)) for tokens in mask.shape)
    for rank in range(world):
        holds[rank, spec.layout.indices(rank).numpy()] = 1
        holds_keys[rank, spec.key_layout.indices(rank).numpy()] = 1
    survey, rank = Survey(spec, exact=True), np.arange(world)[:, None]
    rows, distance = (holds @ mask > 0) @ holds_keys.T, (rank - rank.T) % world  # [reader, owner]
    assert np.array_equal(survey.received[rank, distance][distance > 0], rows[distance > 0])
    assert np.array_equal(survey.sent[rank.T, distance][distance > 0], rows[distance > 0])
    assert np.array_equal(survey.pairs, holds @ mask.sum(1))
    assert (hops(spec, 1) >= ((rows > 0) * distance).max(0)).all()


@pytest.mark.parametrize(
    ("layout", "reach"),
    [(Layout.zigzag(range(0, 10**7, 100), 512), -1), (Layout.striped(10**7, 4096), 15)],
)
def test_a_share_lists_no_more_runs_than_its_rank_has_rows_to_do_with(layout, reach, monkeypatch):
    """The packs have 10M runs each."""
    cut, listed = layout._cut, []
    runs = type(cut)._runs
    monkeypatch.setattr(type(cut), "_runs", lambda *x: listed.append(runs(*x)) or listed[-1])
    share = Share(Spec(layout, Window.of(True, (reach, 0)), SHAPE), Route("direct", 1), 200)
    rows = share.sent.sum() + share.received.sum() + 2 * len(share.queries.token)
    assert 0 < sum(len(x.tag) for x in listed) <= rows < 10**7 / 4
