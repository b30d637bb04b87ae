"""More owners of dK and dV take more memory, so they must fill a card that would be idle."""

import numpy as np
import pytest

from ring_flash_attn.planning.spans import Spans

owners = pytest.importorskip("ring_flash_attn.kernels.triton.owners", reason="needs Triton")


@pytest.mark.parametrize(
    ("tiles", "kv_heads", "expected"),
    [(33, 1, 4), (34, 8, 4), (48, 8, 1), (64, 8, 1), (96, 8, 1), (128, 8, 1), (150, 8, 1)],
)
def test_a_group_is_split_only_to_fill_one_of_few_waves(tiles, kv_heads, expected):
    first = np.zeros(128 * tiles, np.int32)
    tiling = Spans(first, first + 16384, 16384).tiled(128)
    assert owners._count(tiling, kv_heads, group=4, slots=132) == expected
