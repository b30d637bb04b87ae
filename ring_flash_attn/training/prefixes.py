"""Turns a pack into a tree, in which the documents' common leading tokens stand once."""

from collections import defaultdict

import numpy as np

from ..planning.boundaries import Array
from .packing import Pack

# Each level of the tree can cost a kernel launch, so below a root fewer tokens are not worth one.
_SHORTEST = 16


def with_shared_prefixes(pack: Pack) -> Pack:
    """Tokens are common if their ids, positions and targets are, so each still has one target."""
    tokens, starts, lengths = pack.tokens, pack.boundaries[:-1], np.diff(pack.boundaries)
    stands_for = np.empty(tokens.shape[1], np.int64)  # For each token of the pack, the tree's.
    segments: list[Array] = []
    parents, size = [], 0

    # Documents that agree up to `done`, are in the tree up to `placed`, and hang from `parent`.
    stack = [(x, 0, 0, -1) for x in _by_token(tokens, starts, np.arange(len(starts)))]
    while stack:
        group, placed, done, parent = stack.pop()
        done += _common(tokens, starts[group] + done, lengths[group].min() - done)
        going_on = group[lengths[group] > done]
        if parent < 0 or done - placed >= _SHORTEST or len(going_on) < len(group):
            span = np.arange(placed, done)
            stands_for[starts[group, None] + span] = size + span - placed
            segments.append(starts[group[0]] + span)
            parents.append(parent)
            placed, parent, size = done, len(parents) - 1, size + len(span)
        stack += [(x, placed, done, parent) for x in _by_token(tokens, starts + done, going_on)]

    if size == tokens.shape[1]:
        return pack
    kept = np.concatenate(segments)
    return Pack(
        tokens=tokens.take(kept, 1),
        boundaries=np.cumsum([0, *map(len, segments)]),
        places=pack.places[kept],
        sources=np.where(pack.sources < 0, -1, stands_for[pack.sources]),
        parents=np.array(parents),
    )


def longest_row(pack: Pack) -> int:
    """The most tokens on a way from a root to a leaf."""
    ends = [*np.diff(pack.boundaries), 0]
    for segment, parent in enumerate(() if pack.parents is None else pack.parents):
        ends[segment] += ends[parent]
    return int(max(ends))


def _by_token(tokens: Array, at: Array, documents: Array) -> list[Array]:
    """The documents, grouped by their token at `at`. The first group comes last, for a stack."""
    groups = defaultdict(list)
    for document, token in zip(documents, tokens[:, at[documents]].T.tolist(), strict=True):
        groups[tuple(token)].append(document)
    return [np.array(group) for group in reversed(groups.values())]


def _common(tokens: Array, starts: Array, most: int) -> int:
    """For how many tokens the stretches that begin at `starts` are the same."""
    first = tokens[:, starts[0] :]
    for start in starts[1:]:
        differs = (tokens[:, start : start + most] != first[:, :most]).any(0)
        most = int(differs.argmax()) if differs.any() else most
    return int(most)
