"""transformers' masks, which are functions of two indices, as ours.

transformers builds them from nested closures. We read the closures' names and variables, and never
call them, which would take time and memory for each pair of tokens.
"""

import functools
import inspect
import operator
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch import Tensor
from transformers import masking_utils

from ..planning.boundaries import Array
from ..planning.eager import eager
from ..planning.mask import Mask
from ..planning.runs import ranges
from ..training.packing import Pack, unpadded

_JOINS = {"and_masks": operator.and_, "or_masks": operator.or_}
_UNKNOWN = "a mask with an overlay"
_CAUSAL = masking_utils.causal_mask_function
_FULL = getattr(masking_utils, "bidirectional_mask_function", _CAUSAL)  # From transformers 5 on.


class Band(NamedTuple):
    """What `causal` and `window` can say."""

    causal: bool
    window: tuple[int, int] = (-1, -1)


class Rule:
    """What a layer's mask would have said. Some families state their window nowhere else."""

    def __init__(self, band: Band | None = None, function: Any = None) -> None:
        self.band, self.function = band, function

    def __radd__(self, _: Tensor) -> NoReturn:
        raise ValueError(
            "the model adds the mask to scores of its own, outside transformers' "
            "AttentionInterface, so it cannot be sharded; use another model"
        )


def make_rule(
    *, mask_function: Any, config: Any, local_size: int | None = None, **more: Any
) -> Rule:
    """Our entry in transformers' registry of masks.

    It refuses nothing, as models also make masks that no layer uses. `mask_for` does that.
    """
    if mask_function is _CAUSAL or mask_function is _FULL:
        return Rule(Band(mask_function is _CAUSAL))
    plain = local_size and not more.get("use_vmap") and mask_function.__name__ == "and_mask"
    if not plain or local_size == getattr(config, "attention_chunk_size", None):
        return Rule(function=mask_function)
    if "allow_is_bidirectional_skip" in more:
        return Rule(Band(False, (local_size, local_size)))  # type: ignore[arg-type]
    return Rule(Band(True, (local_size - 1, -1)))  # type: ignore[operator]


def is_plain(mask: Any, decoder: str) -> bool:
    """Whether a decoder's mask says no more than the batch does. A dict holds its layers' masks."""
    if isinstance(mask, Rule) and mask.band == Band(causal=True):
        return True
    if isinstance(mask, Rule) or (isinstance(mask, Tensor) and mask.dim() != 2):
        raise ValueError(
            f"{decoder} is handed a mask that is not just causal, which cannot be sharded; "
            "use another model, or its language model alone"
        )
    return not isinstance(mask, dict)


@eager
def mask_for(rule: Band | Any, pack: Pack, layer: str) -> Mask:
    """Of a band or a function, without the keys that are padding."""
    try:
        found = _band(rule, pack) if isinstance(rule, Band) else _translated(rule, pack)
    except NotImplementedError as what:
        raise ValueError(
            f"{layer} has {what}, which cannot be sharded; use another model"
        ) from None
    return found if pack.seen is None else found & unpadded(pack)


def _band(band: Band, pack: Pack) -> Mask:
    left, right = band.window
    return Mask.window(pack.boundaries, left, 0 if band.causal else right)


def _translated(function: Any, pack: Pack) -> Mask:
    if function is _CAUSAL or function is _FULL:
        return _band(Band(function is _CAUSAL), pack)
    if getattr(function, "__module__", None) != masking_utils.__name__:
        raise NotImplementedError(_UNKNOWN)
    maker, cells = function.__qualname__.split(".")[0], inspect.getclosurevars(function).nonlocals
    if maker in _JOINS:
        return functools.reduce(
            _JOINS[maker], (_translated(x, pack) for x in cells["mask_functions"])
        )
    if maker == "sliding_window_overlay":
        return _band(Band(False, (cells["sliding_window"] - 1, -1)), pack)
    if maker == "sliding_window_bidirectional_overlay":
        return _band(Band(False, (cells["sliding_window"],) * 2), pack)
    if maker == "chunked_overlay":
        return _chunks(cells["chunk_size"], pack)
    if maker == "blockwise_overlay":
        return _blocks(cells["block_sequence_ids"].cpu().numpy(), pack)
    raise NotImplementedError(_UNKNOWN)


def _chunks(size: int, pack: Pack) -> Mask:
    """They count from each document's first token that is no padding."""
    first, stop = pack.boundaries[:-1], pack.boundaries[1:]
    if pack.seen is not None:
        real = np.append(np.flatnonzero(pack.seen), stop[-1])
        first = np.minimum(real[real.searchsorted(first)], stop)
    counts = -((first - stop) // size)
    return Mask.full(
        np.union1d(pack.boundaries, first.repeat(counts) + size * ranges(0 * counts, counts))
    )


def _blocks(ids: Array, pack: Pack) -> Mask:
    """Tokens with one id, from 0 up, see each other, as those of an image do."""
    if ids.shape != pack.sources.shape:
        raise NotImplementedError("a mask of blocks that it takes from the shard")
    tokens, block = int(pack.boundaries[-1]), ids.take(pack.places)
    edges = np.union1d(np.flatnonzero(np.diff(block)) + 1, pack.boundaries.clip(max=len(block)))
    start, stop = (x[block[edges[:-1]] >= 0] for x in (edges[:-1], edges[1:]))
    owners = np.stack([pack.boundaries.searchsorted(start, "right"), block[start]])
    if np.unique(owners, axis=1).shape != owners.shape:
        raise NotImplementedError("a block of tokens that lie apart")
    return Mask.from_ranges((tokens, tokens), np.stack([start, stop, start, stop], 1))
