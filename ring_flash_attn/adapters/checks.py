"""What the adapters check alike: their options, and that every rank passes the same inputs."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path

from ..comm.agreement import Fields, agreed, state
from ..comm.transport import Transport
from ..kernels.backends import NAMES as BACKENDS
from ..planning.eager import eager
from ..planning.spec import STRATEGIES
from ..runtime.call import Arguments
from ..training.batch import checksum

_SMALL, _SAMPLES = 64, 4096  # Elements.
_STRIDE = 1_000_003  # A prime, so that the samples do not fall in one row or column.
_ROUNDING = 0.02  # As a share of the largest value.


def attention_options(
    strategy: Any = "auto", backend: Any = "auto", deterministic: Any = False, check: Any = True
) -> dict[str, Any]:
    """Keyword arguments for `attention`, checked now and not at the model's first call."""
    arguments = Arguments()
    options = {
        "strategy": arguments.choice("strategy", strategy, STRATEGIES),
        "backend": arguments.choice("backend", backend, BACKENDS),
        "deterministic": arguments.flag("deterministic", deterministic),
        "check": arguments.flag("check", check),
    }
    if arguments.error:
        raise ValueError(arguments.error)
    return options


@eager
def check_same_inputs(
    inputs: dict[str, Any], transport: Transport, rounded: Collection[str] = ()
) -> None:
    """Raises on every rank if the inputs differ between the ranks.

    Large float tensors are compared by a sample, and all else in full. The large float tensors
    among the inputs named in `rounded` may differ a little, as an encoder's results do.
    """
    if not transport.peers or isinstance(state(transport), str):
        return
    samples: dict[str, Tensor] = {}

    def prepare() -> tuple[None, Fields]:
        fields: Fields = {}
        for name in inputs:
            for path, x in tree_leaves_with_path(inputs[name]):
                label = name + keystr(path)
                if name in rounded and _is_large_float(x):
                    fields[label], samples[label] = f"shape {tuple(x.shape)}", _sample(x)
                elif x is not None:
                    fields[label] = _summary(x)
        return None, {"which inputs are given": sorted(fields), **dict(sorted(fields.items()))}

    agreed(transport, True, prepare)
    if samples:
        _check_close(dict(sorted(samples.items())), transport)


def _check_close(samples: dict[str, Tensor], transport: Transport) -> None:
    device = next((x.device for x in samples.values() if not x.is_cpu), "cpu")
    mine = torch.stack([x.to(device, torch.float32) for x in samples.values()])
    transport.all_gather(everyones := mine.new_empty(transport.size * mine.numel()), mine.view(-1))
    found = everyones.cpu().view(transport.size, *mine.shape)
    apart = (found - found[0]).abs().amax(2) > _ROUNDING * found[0].abs().amax(1)
    for rank, at in apart.nonzero().tolist():
        raise ValueError(
            f"{list(samples)[at]} differs between ranks 0 and {rank}; pass the same inputs on "
            "every rank, and give a pipeline a generator with the same seed"
        )


def _is_large_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.numel() > _SMALL


def _sample(x: Tensor) -> Tensor:
    return x.detach().take(torch.arange(_SAMPLES, device=x.device) * _STRIDE % x.numel())


def _summary(x: Any) -> str:
    if isinstance(x, Tensor):
        values = (_sample(x) if _is_large_float(x) else x.detach()).cpu()
        values = values.double() if values.is_floating_point() else values  # NumPy has no bf16.
        shown = values.tolist() if x.numel() <= 4 else checksum(values.numpy())
        return f"shape {tuple(x.shape)} with {shown}"
    if isinstance(x, np.ndarray) and x.dtype != object:
        return f"shape {x.shape} with {checksum(x)}"
    plain = isinstance(x, int | float | str | np.generic | torch.Size)
    return repr(x) if plain else f"a {type(x).__name__}"
