"""Drawn layouts and windows, each with the dense mask that it stands for."""

from itertools import accumulate

import numpy as np
from hypothesis import strategies as st

from ring_flash_attn.planning.spans import Window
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
