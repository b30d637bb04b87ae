"""The dropout mask in PyTorch: a hash of (seed, batch row, head, global query, global key).

`device.py` computes the same bits, and docs/reference.md defines them.
"""

import torch
from torch import Tensor

QUERY_SALT, KEY_SALT = 0x243F6A88, 0x13198A2E
RESOLUTION = 24  # Bits of the hash that are compared with the probability.
_WORD = 0xFFFFFFFF


def threshold(p: float) -> int:
    return round(p * 2**RESOLUTION)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64 because PyTorch's uint32 has no arithmetic."""
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def kept(seed: Tensor, p: float, batch: int, heads: range, queries: Tensor, keys: Tensor) -> Tensor:
    """A bool tensor [batch, heads, queries, keys]."""
    row = torch.arange(batch, device=seed.device).view(-1, 1, 1, 1)
    head = torch.arange(heads.start, heads.stop, device=seed.device).view(-1, 1, 1)

    def hashed(salt: int, token: Tensor) -> Tensor:
        state = _mix(seed + salt)
        for word in (seed >> 32, row, head, token):
            state = _mix(state + word)
        return state

    bits = _mix(hashed(QUERY_SALT, queries[:, None]) ^ hashed(KEY_SALT, keys))
    return bits >> 32 - RESOLUTION >= threshold(p)
