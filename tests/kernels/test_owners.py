"""More owners of dK and dV take more memory, so they must fill a card that would be idle."""

import numpy as np
import pytest

from ring_flash_attn.planning.spans import Spans

owners = pytest.importorskip("ring_flash_attn.kernels.triton.owners", reason="needs Triton")


@pytest.mark.parametrize(
    ("tiles", "kv_heads", "expected"),
    # Four owners of 92 or 124 tiles would gain about 2% at best.
    [(33, 1, 4), (34, 8, 4), *((tiles, 8, 1) for tiles in (48, 64, 92, 96, 124, 128, 150))],
)
def test_a_group_is_split_only_to_fill_one_of_few_waves(tiles, kv_heads, expected):
    first = np.zeros(128 * tiles, np.int32)
    tiling = Spans(first, first + 16384, 16384).tiled(128)
    assert owners._count(tiling, kv_heads, group=4, slots=132) == expected
