"""Trading tokens for heads, around a running sum, which needs its tokens whole and in order."""

import pytest
import torch

from ring_flash_attn.comm.transport import transport_of
from ring_flash_attn.runtime.trade import Trade
from tests.support.cases import make_layout
from tests.support.faults import GPU, device_of


def running(x, grouped, weight):
    return (x * grouped.repeat_interleave(x.shape[1] // grouped.shape[1], 1)).cumsum(0) * weight


def differentiated(group, kind, tokens, heads, groups):
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, heads, 3), (tokens, groups, 3), (tokens, heads, 3), (heads, 3)
    *given, weight = (torch.randn(x, generator=generator, dtype=torch.float64) for x in shapes)
    if group is not None:
        layout = make_layout(kind, [0, tokens], group.size())
        given = [layout.shard(x, group.rank()).to(device_of(group)) for x in given]
        weight = weight.to(device_of(group))
    *leaves, weight = (x.requires_grad_() for x in (*given[:2], weight))
    if group is None:
        out = running(*leaves, weight)
    else:
        out = Trade(layout, transport_of(group), True).by_heads(running, leaves, [weight])
    return [x.detach().cpu() for x in (out, *torch.autograd.grad(out, [*leaves, weight], given[2]))]


@pytest.mark.parametrize(
    ("world", "kind", "tokens", "heads", "groups"),
    [
        (2, "zigzag", 11, 4, 2),
        (3, "scattered", 20, 8, 4),
        (4, "striped", 9, 12, 2),
        (4, "contiguous", 3, 2, 1),
    ],
    ids=["even", "uneven", "few groups", "ranks with no heads and no tokens"],
)
@pytest.mark.parametrize("pool", ["gloo", pytest.param("nccl", marks=GPU)])
def test_results_and_gradients_match_one_process(request, pool, world, kind, tokens, heads, groups):
    by_rank = request.getfixturevalue(pool).run(world, differentiated, kind, tokens, heads, groups)
    *parts, dweight = zip(*by_rank, strict=True)
    found = *map(make_layout(kind, [0, tokens], world).unshard, parts), sum(dweight)
    torch.testing.assert_close(found, differentiated(None, kind, tokens, heads, groups))
