"""The tile sizes of all kernels. Registers and shared memory leave little choice."""

from dataclasses import dataclass

from ..interface import Operands, Scoring


@dataclass(frozen=True)
class Config:
    """A program owns `rows` queries or keys, and visits `columns` of the others in one step.

    Shared memory is the busiest unit, so the leading part of each vector that a program owns stays
    in what registers are left: `held` numbers of q or k, and `v_held` of v.
    """

    head_dim: int
    v_head_dim: int
    width: int  # Of the tiles of q and k. TMA fills them up with zeros: there is no copy.
    v_width: int
    used: int  # The part of `width` that is multiplied, which need not be a power of two.
    rows: int
    columns: int
    held: int = 0
    v_held: int = 0
    stages: int = 2  # The steps whose tiles lie in shared memory at once.

    @property
    def shares_keys(self) -> bool:
        """Whether dK and dV outgrow the registers of one warpgroup."""
        return self.rows == 64


def configure(kernel: str, x: Operands, scoring: Scoring) -> Config:
    """For "forward", "backward" or "dq"."""
    dims = x.q.shape[3], x.v.shape[3]
    width, v_width = (max(32, 1 << (n - 1).bit_length()) for n in dims)
    if kernel == "backward":
        width = max(width, 64)  # The rows of a product, for dQ transposed.
    used = 192 if 128 < dims[0] <= 192 else width
    widest = max(used, v_width)
    plain = not (scoring.softcap or scoring.slopes or scoring.dropout_p)  # These need registers.

    def config(rows: int, columns: int, **more: int) -> Config:
        return Config(*dims, width, v_width, used, rows, columns, **more)

    if kernel == "forward":
        held = used if v_width <= 128 and not scoring.dropout_p else 0
        stages = 3 if widest == 192 else 2
        return config(128, 128 if widest <= 128 else 64, held=held, stages=stages)
    if kernel == "dq" and widest <= 128:
        return config(128, 128 if plain else 64)
    if kernel == "dq":
        return config(128, 64, held=used if plain and widest == 192 else 0)
    if widest <= 128:
        columns = 128 if plain and widest == 64 else 64
        return config(128, columns, v_held=64 if plain and v_width == 128 else 0)
    if widest == 192 and plain:
        return config(128, 32, stages=3)
    return config(64, 64, held=min(used, 128) * plain, v_held=min(v_width, 128) * plain)
