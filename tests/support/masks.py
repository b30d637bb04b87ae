"""Masks as recipes: nested tuples, from which come both a Mask and, by other code, its pairs."""

import operator
from itertools import accumulate, pairwise

import torch

from ring_flash_attn import Mask

_OPERATORS = {"|": operator.or_, "&": operator.and_}


def made(recipe):
    kind, *arguments = recipe
    if kind in _OPERATORS:
        return _OPERATORS[kind](*map(made, arguments))
    return Mask.from_dense(visible(recipe)) if kind == "noise" else getattr(Mask, kind)(*arguments)


def visible(recipe):
    """[queries, keys], straight from the definitions."""
    kind, *arguments = recipe
    if kind in _OPERATORS:
        return _OPERATORS[kind](*map(visible, arguments))
    if kind in ("full", "causal"):
        return _window(arguments[0], -1, -1 if kind == "full" else 0, *arguments[1:])
    return {"window": _window, "tree": _tree, "from_ranges": _ranges, "noise": _noise}[kind](
        *arguments
    )


def _window(queries, left, right, keys=None):
    seen = torch.zeros(queries[-1], (keys or queries)[-1], dtype=torch.bool)
    for (top, bottom), (first, stop) in zip(
        pairwise(queries), pairwise(keys or queries), strict=True
    ):
        block, shift = torch.ones(bottom - top, stop - first), stop - first - (bottom - top)
        block = block if left < 0 else block.triu(shift - left)
        seen[top:bottom, first:stop] = (block if right < 0 else block.tril(shift + right)) > 0
    return seen


def _tree(edges, parents):
    seen = _window(edges, -1, 0)
    for (top, bottom), ancestor in zip(pairwise(edges), parents, strict=True):
        while ancestor >= 0:
            seen[top:bottom, edges[ancestor] : edges[ancestor + 1]] = True
            ancestor = parents[ancestor]
    return seen


def _ranges(shape, rectangles):
    seen = torch.zeros(shape, dtype=torch.bool)
    for top, bottom, first, stop in rectangles:
        seen[top:bottom, first:stop] = True
    return seen


def _noise(shape, blocks, seed):
    """At most so many random blocks each way."""
    grid = torch.rand(blocks, blocks, generator=torch.Generator().manual_seed(seed)) < 0.5
    rows, columns = (torch.arange(n) * blocks // max(n, 1) for n in shape)
    return grid[rows][:, columns]


def draw_mask(rng, queries, keys, depth=2):
    """From `|` and `&` of every constructor."""
    if depth and rng.random() < 0.65:
        sides = (draw_mask(rng, queries, keys, depth - 1) for _ in range(2))
        return rng.choice("||&"), *sides

    def edges(tokens, parts):
        return 0, *sorted(rng.randint(0, tokens) for _ in range(parts - 1)), tokens

    parts = rng.choice([1, 2, 3, 6])
    documents = edges(queries, parts)
    others = None if queries == keys and rng.random() < 0.8 else edges(keys, parts)
    kind = rng.choice(
        ["full", "causal", "window", "from_ranges", "noise", *["tree"] * (queries == keys)]
    )
    if kind == "window":
        left, right = (rng.choice([-1, 0, 1, rng.randint(0, keys)]) for _ in range(2))
        return kind, documents, left, right, others
    if kind == "tree":
        return (
            kind,
            edges(queries, 2 * parts),
            tuple(rng.randint(-1, n - 1) for n in range(2 * parts)),
        )
    if kind == "from_ranges":
        rectangles = (edges(queries, 3)[1:3] + edges(keys, 3)[1:3] for _ in range(parts))
        return kind, (queries, keys), tuple(rectangles)
    if kind == "noise":
        return kind, (queries, keys), rng.choice([2, 5, 9]), rng.getrandbits(32)
    return kind, documents, others


def boundaries(lengths):
    return 0, *accumulate(lengths)
