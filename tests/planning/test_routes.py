"""The choices of "auto", and the model behind them."""

import gc
import logging
import statistics
import weakref
from itertools import accumulate

import pytest

from common.workloads import lognormal_pack
from ring_flash_attn import Layout, Mask
from ring_flash_attn.planning import routes
from ring_flash_attn.planning.cache import Cache
from ring_flash_attn.planning.cluster import RATES_VARIABLE, Cluster, Rates
from ring_flash_attn.planning.cuts import Cut
from ring_flash_attn.planning.mask import Window
from ring_flash_attn.planning.routes import choose
from ring_flash_attn.planning.simulate import Simulator
from ring_flash_attn.planning.spec import STRATEGIES, Route, Shape, Spec
from ring_flash_attn.planning.traffic import Survey

LLAMA = Shape(heads=32, kv_heads=8, head_dim=128, v_head_dim=128)
ONE_KV_HEAD = LLAMA._replace(heads=4, kv_heads=1)
MIXED = [0, *accumulate([20000, 9000, 5000, *[1000] * 31, 536])]
SHORT = range(0, 65537, 1024)
ONE_HOST, TWO_HOSTS = [0] * 8, [0] * 8 + [1] * 8
CAUSAL = Window.of(True)
WORKLOADS = [
    (Layout.zigzag(65536, 8), -1, LLAMA, ONE_HOST, "ulysses"),
    (Layout.zigzag(65536, 8), -1, LLAMA, range(8), "ring"),
    (Layout.zigzag(65536, 8), -1, ONE_KV_HEAD, ONE_HOST, "direct"),
    (Layout.balanced(SHORT, 8), -1, LLAMA, ONE_HOST, "ring"),
    (Layout.balanced(MIXED, 8), -1, LLAMA, range(8), "direct"),
    (Layout.contiguous(65536, 8), 512, LLAMA, ONE_HOST, "direct"),
    (Layout.zigzag(SHORT, 8), -1, LLAMA, ONE_HOST, "ulysses"),
    (Layout.contiguous(65536, 8), -1, LLAMA, ONE_HOST, "ulysses"),
    (Layout.zigzag(65536, 16), -1, LLAMA, TWO_HOSTS, "ulysses"),
    (Layout.zigzag(2**20, 8), -1, ONE_KV_HEAD._replace(heads=32), ONE_HOST, "direct"),
]


def simulator(spec, cluster, route=None):
    route = route or choose(spec, cluster)
    return Simulator(Survey(spec, route.team, exact=True), route, cluster)


@pytest.mark.parametrize(("layout", "reach", "shape", "hosts", "strategy"), WORKLOADS)
def test_auto_is_close_to_the_fastest_strategy_on_all_ranks(layout, reach, shape, hosts, strategy):
    spec, cluster = Spec(layout, Window.of(True, (reach, 0)), shape), Cluster(hosts)
    assert choose(spec, cluster).strategy == strategy
    auto, *others = (
        simulator(spec._replace(strategy=x), cluster).run().seconds for x in STRATEGIES
    )
    assert auto <= 1.1 * min(others)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_empty_pack_has_a_route(strategy):
    spec = Spec(Layout.zigzag(0, 8), CAUSAL, LLAMA, strategy)
    assert not simulator(spec, Cluster(ONE_HOST)).sent().any()


@pytest.mark.parametrize("tokens", [2**16, 2**20, 2**23])
def test_auto_keeps_to_its_memory_however_many_keys_a_rank_sees(tokens):
    spec = Spec(Layout.zigzag(tokens, 32), CAUSAL, LLAMA._replace(heads=7, kv_heads=7))
    inputs = 3 * 7 * 128 * 2 * tokens // 32
    assert simulator(spec, Cluster([0] * 32)).memory().max() <= max(1.25 * 2**30, 8 * inputs)


def test_packs_that_are_alike_share_a_choice_whichever_comes_first(monkeypatch):
    packs = [[0, *accumulate([9000 + 7 * n, *[2000 + n] * 28])] for n in range(6)]
    specs = [Spec(Layout.balanced(pack, 8), CAUSAL, LLAMA) for pack in packs]
    found = set()
    for order in (specs, specs[::-1]):
        monkeypatch.setattr(routes, "_simulated", Cache())
        found |= {choose(spec, Cluster(ONE_HOST)) for spec in order}
        assert len(routes._simulated) == 1
    assert found == {Route("direct", 1)}


def test_remembered_choices_keep_no_pack_alive():
    def chosen_for(tokens):
        layout, keys = Layout.balanced(tokens, 2), Layout.striped(tokens, 2)
        choose(Spec(layout, mask := Mask.causal(tokens), LLAMA, kv_layout=keys), Cluster([0, 0]))
        return [weakref.ref(x) for x in (layout, keys, mask)]

    first, *_ = map(chosen_for, range(500, 510))
    gc.collect()
    assert [reference() for reference in first] == [None] * 3


@pytest.mark.parametrize("cut", [Layout.zigzag, Layout.balanced, Layout.contiguous])
def test_a_typical_packs_choice_suits_the_real_ones(cut):
    cluster, regrets = Cluster(ONE_HOST), []
    for seed in range(12):
        layout = cut([0, *accumulate(lognormal_pack(2**16, seed))], 8)
        specs = (Spec(layout, CAUSAL, LLAMA, strategy) for strategy in STRATEGIES)
        auto, *others = (simulator(spec, cluster).run().seconds for spec in specs)
        regrets.append(auto / min(others))
    assert statistics.mean(regrets) < 1.03


def test_the_longest_pack_has_a_route():
    spec = Spec(Layout.zigzag(2**31 - 1, 4096), Window.of(True, (99, 0)), LLAMA, "ulysses")
    assert choose(spec, Cluster([n // 8 for n in range(4096)])).team == 8


def test_short_shards_get_few_stages_because_the_host_counts():
    spec, cluster = Spec(Layout.zigzag(8192, 8), CAUSAL, ONE_KV_HEAD), Cluster(ONE_HOST)
    assert choose(spec, cluster) == Route("direct", 1)
    cost = simulator(spec, cluster, Route("ring", 7)).run()
    assert cost.seconds == cost.host > max(span.stop.max() for span in cost.timeline)


def test_a_ring_across_many_machines_is_held_back_by_nccls_channels():
    spec, hosts = Spec(Layout.zigzag(2**19, 64), CAUSAL, LLAMA, "ring"), [n // 8 for n in range(64)]
    seconds = [simulator(spec, Cluster(hosts, Rates(peer=x))).run().seconds for x in (0, 25, 50)]
    assert seconds[0] == seconds[1] > 1.5 * seconds[2]


def test_stated_speeds_change_the_choice(monkeypatch):
    spec = Spec(Layout.balanced([0, 16384, 28672, *range(32768, 65537, 2048)], 8), CAUSAL, LLAMA)
    monkeypatch.setenv(RATES_VARIABLE, "tflops=300, link=900")
    assert Rates.stated() == Rates(tflops=300, link=900)
    slow, fast = (choose(spec, Cluster(ONE_HOST, rates)) for rates in (Rates(), Rates.stated()))
    assert (slow.strategy, fast.strategy) == ("direct", "ulysses")


@pytest.mark.parametrize(
    "text", ["300", "link=fast", "link=0", "link=inf", "nvlink=3", "link=3GB/s"]
)
def test_badly_stated_speeds_are_named(monkeypatch, text):
    monkeypatch.setenv(RATES_VARIABLE, text)
    with pytest.raises(ValueError, match=f"{RATES_VARIABLE} is '{text}'; set some of tflops, link"):
        Rates.stated()


def test_auto_logs_its_reason(caplog):
    spec = Spec(Layout.contiguous(8000, 8), Window.of(True, (10, 0)), LLAMA)
    with caplog.at_level(logging.DEBUG, "ring_flash_attn"):
        choose(spec, Cluster(ONE_HOST))
    (message,) = caplog.messages
    assert "takes Route(strategy='direct'" in message and "modelled: direct" in message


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
    assert Cluster(hosts).team(kv_heads) == size


@pytest.mark.parametrize("causal", [False, True])
def test_an_estimate_looks_at_few_runs_even_where_a_rank_sees_one_long_range(causal, monkeypatch):
    layout, listed, sample = Layout.zigzag(range(0, 64 * 4000 + 1, 64), 64), [], Cut.sample
    monkeypatch.setattr(Cut, "sample", lambda *x: listed.append(y := sample(*x)) or y)
    survey = Survey(Spec(layout, Window.of(causal), LLAMA))
    assert sum(len(laps) for _, laps, _ in listed) < 20_000  # The last rank sees 256,000.
    assert survey.received[-1] == pytest.approx(4000, rel=0.02)
