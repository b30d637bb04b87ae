"""Moving per-token tensors between a batch's `[batch, tokens]` and a rank's `[1, local tokens]`."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..api import gather
from ..comm.transport import Transport, transport_of
from ..planning.boundaries import Array
from ..planning.layout import Layout, _send_to
from ..planning.mask import Mask
from .packing import Pack, bad_argument
from .prefixes import longest_row


class Split:
    """Where a batch's tokens lie. In a model's arguments it takes the place of `attention_mask`.

    transformers ignores unknown arguments, so under any other name a model that was never
    parallelized would quietly attend within its own shard. Here it trips.
    """

    def __init__(
        self, pack: Pack, layout: Layout, mask: Mask | None, transport: Transport, check: bool
    ) -> None:
        self.pack, self.layout, self.mask = pack, layout, mask
        self.transport, self.check = transport, check
        # A window that holds the longest row of a tree hides nothing in it.
        self.longest_row = None if pack.parents is None else longest_row(pack)
        self.mine = layout._cut.indices(transport.rank)
        self.members = str(transport.members)
        self.on_every_rank = transport.members == transport_of(None).members

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"the attention_mask from shard_batch is no tensor, and has no {name}; "
            "call ring_flash_attn.adapters.hf.parallelize(model) first"
        )

    def shard(self, x: Any, name: str = "x") -> Tensor:
        rows, tokens = self.pack.sources.shape
        if not isinstance(x, Tensor) or x.shape[:2] != (rows, tokens):
            raise bad_argument(name, x, f"pass the whole batch's [{rows}, {tokens}, ...]")
        places = self.pack.places[self.mine[self.mine < len(self.pack.places)]]
        found = x.flatten(0, 1).index_select(0, upload(places, x.device))
        if fillers := len(self.mine) - len(places):
            found = torch.cat([found, found.new_zeros(fillers, *x.shape[2:])])
        return found[None]

    def gather(self, x: Tensor, sources: Array | None = None) -> Tensor:
        """The pack's tokens `sources`, with zeros for -1. By default they are the whole batch's."""
        layout = self.layout
        if sources is None:
            sources = self.pack.sources
        elif 0 < 2 * sources.size < layout.num_tokens:  # So few that only they should travel.
            wanted, order = np.unique(sources.clip(0), return_inverse=True)
            held = (np.isin(wanted, layout._cut.indices(r)) for r in range(layout.world_size))
            layout = Layout.from_indices(len(wanted), [np.flatnonzero(x) for x in held])
            x = x.index_select(1, upload(np.flatnonzero(np.isin(self.mine, wanted)), x.device))
            sources = np.where(sources < 0, -1, order.reshape(sources.shape))

        packed = gather(x, layout, self.transport, 1, check=self.check)
        if len(packed) != 1:
            raise bad_argument("x", x, f"pass this rank's [1, {len(self.mine)}, ...]")
        packed, order = packed[0], sources.ravel()
        if not np.array_equal(order, np.arange(len(packed))):
            packed = packed.index_select(0, upload(order.clip(0), x.device))
            packed.index_fill_(0, upload(np.flatnonzero(order < 0), x.device), 0)
        return packed.unflatten(0, sources.shape)


def upload(values: Array, device: Any) -> Tensor:
    """Unlike `Tensor.to`, it does not wait for the GPU."""
    return _send_to(torch.from_numpy(values), torch.device(device))
