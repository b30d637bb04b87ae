"""Drawn layouts and masks, each with the dense mask that it stands for."""

import random

import numpy as np
from hypothesis import strategies as st

from ring_flash_attn.planning.mask import Window
from ring_flash_attn.planning.spec import Shape, Spec
from tests.support.cases import LAYOUTS, make_layout
from tests.support.masks import boundaries, draw_mask, made, visible

SHAPE = Shape(heads=12, kv_heads=6, head_dim=8, v_head_dim=8)
_LENGTH = st.integers(0, 3) | st.integers(0, 90)


@st.composite
def problems(draw, worlds=(1, 2, 3, 4, 5, 6, 8, 9), plain=False):
    """A Spec and its dense mask. A `plain` one has a window, and the queries' own keys."""
    world, documents = draw(st.sampled_from(worlds)), draw(st.integers(1, 6))

    def draw_layout():
        edges = boundaries(draw(st.lists(_LENGTH, min_size=documents, max_size=documents)))
        return edges, make_layout(draw(st.sampled_from(LAYOUTS)), edges, world, seed=edges[-1])

    queries, layout = draw_layout()
    keys, kv_layout = (queries, None) if plain or draw(st.booleans()) else draw_layout()
    if plain or draw(st.booleans()):
        sides = st.just(-1) | st.integers(0, 4) | st.integers(0, 60)
        left, right = draw(sides), draw(st.just(0) | sides)
        mask, recipe = Window.of(False, (left, right)), ("window", queries, left, right, keys)
    else:
        recipe = draw_mask(random.Random(draw(st.integers(0, 2**32))), queries[-1], keys[-1])
        mask = made(recipe)
    return Spec(layout, mask, SHAPE, kv_layout=kv_layout), visible(recipe).numpy()


def dense(spans):
    column = np.arange(spans.columns)
    return (spans.first[:, None] <= column) & (column < spans.stop[:, None])
