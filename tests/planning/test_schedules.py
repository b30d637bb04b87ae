"""Plans against a dense mask, and the rule that picks a strategy."""

import logging
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ring_flash_attn.planning.needs import Demand

from ring_flash_attn import Layout
from ring_flash_attn.planning import plans, strategies
from ring_flash_attn.planning.cache import Cache
from ring_flash_attn.planning.spans import Block, Sight, Window, count_below
from ring_flash_attn.planning.strategies import Route, Shape, choose
from tests.support.cases import LAYOUTS, make_layout


@st.composite
def problems(draw, worlds=(1, 2, 3, 4, 5, 6, 8, 9)):
    """A layout, a window, and the dense mask that they stand for."""
    lengths = draw(st.lists(st.integers(0, 3) | st.integers(0, 90), min_size=1, max_size=6))
    kind, world = draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from(worlds))
    causal, sides = draw(st.booleans()), st.just(-1) | st.integers(0, 4) | st.integers(0, 60)
    left, right = draw(sides), draw(sides)

    document = np.repeat(np.arange(len(lengths)), lengths)
    ahead = np.arange(len(document)) - np.arange(len(document))[:, None]
    mask = (document == document[:, None]) & ((ahead <= 0) | (not causal))
    mask &= ((-ahead <= left) | (left < 0)) & ((ahead <= right) | (right < 0))
    layout = make_layout(kind, [0, *accumulate(lengths)], world, seed=sum(lengths))
    return layout, Window.of(causal, (left, right)), mask


def dense(spans):
    column = np.arange(spans.columns)
    return (spans.first[:, None] <= column) & (column < spans.stop[:, None])


def blocks(plan):
    if isinstance(plan, plans.GatherPlan):
        return [plan.block]
    return [plan.own, *(step.block for step in plan.steps if step.block)]


def all_plans(layout, window, strategy, team=1):
    return [plans.plan(layout, rank, window, strategy, team) for rank in range(layout.world_size)]


def rings(layout, window, strategy):
    """The plans of one ring's ranks. For "ulysses", that of the teams' first members."""
    if strategy != "ulysses":
        return all_plans(layout, window, strategy)
    team = next((n for n in (2, 3) if layout.world_size % n == 0), 1)
    return [plan.ring for plan in all_plans(layout, window, strategy, team)[::team]]


@pytest.mark.parametrize("strategy", ["ring", "direct", "allgather", "ulysses"])
@given(problems())
def test_every_visible_pair_is_covered_exactly_once(strategy, problem):
    layout, window, mask = problem
    covered = np.zeros(mask.shape, int)
    for plan in rings(layout, window, strategy):
        for block in blocks(plan):
            covered[np.ix_(block.queries.token, block.keys)] += dense(block.spans)
    assert np.array_equal(covered, mask)


@pytest.mark.parametrize("strategy", ["ring", "direct", "ulysses"])
@given(problems())
def test_every_send_has_its_receive_and_gradients_come_home_whole(strategy, problem):
    """Plays the plans with token numbers for keys, and lists of ranks for their gradients."""
    ring = rings(*problem[:2], strategy)
    held, sums, computed, returned = {}, {}, [], []
    for steps in zip(*(plan.steps for plan in ring), strict=True):
        sent = {}
        for rank, step in enumerate(steps):
            assert not (step.lend and step.relay_to is not None)
            if step.lend:
                sent[rank, step.lend.peer] = ring[rank].own.keys[step.lend.rows.index].tolist()
            if step.relay_to is not None:
                sent[rank, step.relay_to] = held[rank]

        held, leaving = {}, {}
        for rank, step in enumerate(steps):
            assert (step.block is None) == (step.keys_from is None) == (step.sums_to is None)
            if step.block:
                held[rank] = sent.pop((step.keys_from, rank))
                assert held[rank] == step.block.keys.tolist() != []
                keys, so_far = sums.pop((step.sums_from, rank), (held[rank], []))
                assert keys == held[rank] and bool(so_far) == (step.sums_from is not None)
                leaving[rank, step.sums_to] = keys, [*so_far, rank]
                computed += [(rank, key) for key in keys]
        assert not sent and not sums

        for rank, step in enumerate(steps):
            if step.collect:
                keys, adders = leaving.pop((step.collect.peer, rank))
                assert keys == ring[rank].own.keys[step.collect.rows.index].tolist()
                returned += [(adder, key) for adder in adders for key in keys]
        sums = leaving
    assert not sums and sorted(returned) == sorted(computed)


@given(problems())
def test_direct_moves_no_key_that_is_not_seen_and_keeps_the_rings_order(problem):
    layout, window, _ = problem
    for rank, plan in enumerate(all_plans(layout, window, "direct")):
        visits = [step for step in plan.steps if step.block]
        assert all(dense(step.block.spans).any(0).all() for step in visits)
        distances = [(rank - step.keys_from) % layout.world_size for step in visits]
        assert distances == sorted(set(distances)) and len(plan.steps) < layout.world_size


def test_the_holders_of_a_document_form_a_ring_of_their_own_in_direct():
    indices = [range(start, start // 32 * 32 + 32, 4) for start in (0, 1, 2, 3, 32, 33, 34, 35)]
    layout = Layout.from_indices([0, 32, 64], indices)
    for plan in all_plans(layout, Window.of(True), "direct"):
        assert [step.block is not None for step in plan.steps] == [True] * 3


def test_the_ring_stops_when_nobody_needs_more():
    layout = Layout.contiguous(80, 8)
    for reach, steps in ((0, 0), (10, 1), (11, 2), (-1, 7)):
        assert len(plans.plan(layout, 3, Window.of(True, (reach, 0)), "ring").steps) == steps


@given(problems())
def test_gathered_and_traded_rows_are_the_right_tokens(problem):
    layout, window, _ = problem
    world = layout.world_size
    shards = [layout.indices(rank).numpy() for rank in range(world)]
    for plan in all_plans(layout, window, "allgather"):
        gathered = np.concatenate(
            [np.resize([*x, *[-1] * plan.padded], plan.padded) for x in shards]
        )
        assert np.array_equal(gathered[plan.keys.index], plan.block.keys)
    for rank, plan in enumerate(all_plans(layout, window, "ulysses", 2 - world % 2)):
        team = shards[rank - plan.member :][: len(plan.counts)]
        assert plan.counts == tuple(map(len, team))
        assert np.array_equal(plan.ring.own.keys[plan.to_members.index], np.concatenate(team))
        assert np.array_equal(np.concatenate(team)[plan.to_order.index], plan.ring.own.keys)


@settings(max_examples=200)
@given(problems(worlds=(1, 2, 3, 5, 8, 64, 70)))
def test_demand_matches_the_dense_mask(problem):
    layout, window, mask = problem
    holds = np.zeros((layout.world_size, len(mask)))
    for rank, row in enumerate(holds):
        row[layout.indices(rank).numpy()] = 1
    demand, sees = Demand.of(layout, window), holds @ mask > 0
    assert np.array_equal(demand.needs, sees @ holds.T > 0)
    assert np.array_equal(demand.foreign_rows, (sees * (1 - holds)).sum(1))
    if "striped" not in repr(layout):
        assert np.array_equal(demand.work, holds @ mask.sum(1))


@given(problems(worlds=(1, 2, 3)), st.sampled_from([1, 4, 16]))
def test_transposes_splits_and_tilings_hold_the_same_pairs(problem, size):
    layout, window, _ = problem
    queries = Sight.of(layout.indices(0).numpy(), layout._boundaries, window)
    spans = Block.of(queries, layout.indices(layout.world_size - 1).numpy()).spans
    assert spans.pairs == dense(spans).sum()
    assert np.array_equal(dense(spans.transposed), dense(spans).T)
    early, late = (dense(x).astype(int) for x in spans.split(0.3))
    late[:, : early.shape[1]] += early
    assert np.array_equal(late, dense(spans)) and early[:, -1:].any() == bool(early.shape[1])

    for some in (spans, spans.transposed, *spans.split(0.3)):
        assert (np.diff(some.first) >= 0).all() and (np.diff(some.stop) >= 0).all()
        table, busy, edges = some.tiled(size)
        mask = np.pad(dense(some), ((0, -len(some.first) % size), (0, 0)))
        column = np.arange(some.columns)
        assert np.array_equal((edges[:, :1] <= column) & (column < edges[:, 1:]), mask)
        assert sorted(table[:, 0]) == list(range(0, len(mask), size))
        assert (np.diff(table[:, 2] - table[:, 1]) <= 0).all()
        for line, (row, start, stop, clear_start, clear_stop) in enumerate(table):
            seen = np.flatnonzero(mask[row : row + size].any(0))
            assert (line < busy) == bool(len(seen))
            assert (start, stop) == ((seen[0], seen[-1] + 1) if len(seen) else (0, 0))
            assert mask[row : row + size, clear_start:clear_stop].all()


def test_equal_layouts_share_a_plan_and_new_packs_do_not_pile_up():
    window = Window.of(True)
    first, again = (plans.plan(Layout.zigzag(50, 2), 0, window, "ring") for _ in range(2))
    assert first is again
    for tokens in range(100, 200):
        plans.plan(Layout.zigzag(tokens, 2), 0, window, "ring")
    assert len(plans.cache) <= 32
    assert plans.plan(Layout.zigzag(50, 2), 0, window, "ring") is not first


def test_the_cache_drops_the_least_recently_used_by_count_and_by_weight():
    cache, built = Cache(max_entries=3, max_weight=10), []
    for key in "abcadab":
        cache.get(key, lambda key=key: built.append(key), weight=1)
    assert "".join(built) == "abcdb"
    for key in "xyz":
        cache.get(key, list, weight=100)
    assert len(cache) == 2


LLAMA = Shape(heads=32, kv_heads=8, head_size=128, v_head_size=128)
MIXED = [0, *accumulate([20000, 9000, 5000, *[1000] * 31, 536])]
SHORT = range(0, 65537, 1024)
ONE_HOST, TWO_HOSTS = [0] * 8, [0] * 8 + [1] * 8


@pytest.mark.parametrize(
    ("layout", "reach", "shape", "hosts", "route"),
    [
        (Layout.zigzag(65536, 8), -1, LLAMA, ONE_HOST, Route("ring")),
        (Layout.striped(65536, 8), -1, LLAMA, ONE_HOST, Route("ring")),
        (Layout.zigzag(64, 8), -1, LLAMA, ONE_HOST, Route("ring")),
        (Layout.balanced(SHORT, 8), -1, LLAMA, ONE_HOST, Route("ring")),
        (Layout.balanced(MIXED, 8), -1, LLAMA, ONE_HOST, Route("direct")),
        (Layout.contiguous(65536, 8), 512, LLAMA, ONE_HOST, Route("direct")),
        (Layout.zigzag(SHORT, 8), -1, LLAMA, ONE_HOST, Route("ulysses", 8)),
        (Layout.zigzag(SHORT, 8), -1, LLAMA._replace(kv_heads=1), ONE_HOST, Route("ring")),
        (Layout.zigzag(SHORT, 8), -1, LLAMA, range(8), Route("ring")),
        (Layout.contiguous(65536, 8), -1, LLAMA, ONE_HOST, Route("ulysses", 8)),
        (Layout.zigzag(65536, 16), -1, LLAMA, TWO_HOSTS, Route("ulysses", 8)),
        (Layout.zigzag(2**20, 16), -1, LLAMA, TWO_HOSTS, Route("ring")),
        (Layout.zigzag(0, 8), -1, LLAMA, ONE_HOST, Route("ring")),
    ],
)
def test_auto_leaves_the_ring_only_for_a_clear_saving(layout, reach, shape, hosts, route):
    assert choose("auto", layout, Window.of(True, (reach, 0)), shape, lambda: hosts) == route


def test_auto_decides_and_logs_once_but_asks_for_the_hosts_every_time(caplog):
    asked = []

    def hosts():
        asked.append(True)
        return ONE_HOST

    with caplog.at_level(logging.DEBUG, "ring_flash_attn"):
        for _ in range(3):
            choose("auto", Layout.contiguous(8000, 8), Window.of(True, (10, 0)), LLAMA, hosts)
    assert len(asked) == 3
    (message,) = caplog.messages
    assert 'takes "direct"' in message and "direct moves 70 K/V rows, and ring 7,000" in message


@pytest.mark.parametrize(
    ("kv_heads", "hosts", "size"),
    [
        (8, ONE_HOST, 8),
        (2, ONE_HOST, 2),
        (32, TWO_HOSTS, 8),
        (8, [0] * 6 + [1] * 2, 2),
        (8, [0, 1] * 4, 1),
        (3, ONE_HOST, 1),
    ],
)
def test_a_team_never_leaves_its_machine(kv_heads, hosts, size):
    assert strategies.team_size(kv_heads, hosts) == size


@pytest.mark.parametrize(("strategy", "rows"), [("ring", 8192), ("direct", 4095)])
def test_a_short_window_moves_only_the_neighbours_keys(strategy, rows):
    plans = all_plans(Layout.contiguous(65536, 8), Window.of(True, (4095, 0)), strategy)
    for rank, plan in enumerate(plans):
        visits = [(step.keys_from, len(step.block.keys)) for step in plan.steps if step.block]
        assert visits == ([(rank - 1, rows)] if rank else [])


@pytest.mark.parametrize("repeats", [1, 30])
@given(st.sets(st.integers(0, 20)), st.lists(st.integers(-2, 22)))
def test_counting_below_is_a_search_whether_or_not_limits_repeat(repeats, tokens, limits):
    tokens, limits = (np.array(sorted(x), np.int64) for x in (tokens, limits * repeats))
    found = count_below(tokens, limits)
    assert found.dtype == np.int32 and found.tolist() == np.searchsorted(tokens, limits).tolist()
