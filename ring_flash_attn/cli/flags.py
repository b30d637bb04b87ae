"""The flags that `check` and `plan` share: their numbers, their clashes and what they describe."""

import argparse
import functools
import math
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ..planning.boundaries import read_boundaries
from ..planning.layout import Layout
from ..planning.limits import MAX_HEAD_DIM, MAX_TOKENS
from ..planning.mask import Mask, Window
from ..planning.spec import Shape
from . import lengths, masks
from .words import several

LAYOUTS: dict[str, Callable[..., Layout]] = {
    "zigzag": Layout.zigzag,
    "balanced": Layout.balanced,
    "contiguous": Layout.contiguous,
    "striped": Layout.striped,
    "per-document": functools.partial(Layout.contiguous, per_document=True),
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.half, "fp32": torch.float, "fp64": torch.double}
SHAPE = "--batch", "--heads", "--kv-heads", "--head-size"
PATTERN = "--no-causal", "--window", "--mask", "--keys"


def number(wanted: str, least: float = 1, most: float = math.inf, kind: type = int) -> Callable:
    """The `type` of a flag that takes a number. `wanted` says in words which numbers those are."""

    def read(text: str) -> Any:
        value = lengths.number(text, suffixes=kind is int)  # A rate of 400M is a mistake.
        if not (math.isfinite(value) and least <= value <= most and kind(value) == value):
            raise argparse.ArgumentTypeError(f"got {text!r}; pass {wanted}")
        return kind(value)

    return read


count = number("a whole number from 1 up")


class Lengths(argparse.Action):
    """The `action` of a flag that takes lengths. One word, such as 8x1k, may hold several."""

    def __call__(self, _: Any, args: Any, words: Any, flag: str | None = None) -> None:
        setattr(args, self.dest, lengths.typed(words, flag or "LENGTH") if words else None)


def given(args: argparse.Namespace) -> list[str]:
    """The flags that are not at their defaults, spelt as they are typed."""
    names = (name for name, value in vars(args).items() if value != args.default_of(name))
    return ["--" + name.replace("_", "-") for name in names]


def refuse(args: argparse.Namespace, flag: str, others: Iterable[str], reason: str) -> None:
    """Raises if `flag` is given together with any of the `others`."""
    typed = given(args)
    if flag in typed and (clashes := [other for other in others if other in typed]):
        raise ValueError(
            f"{flag} does not go with {' or '.join(clashes)}: {reason}; "
            f"leave out {' and '.join(clashes)}, or else {flag}"
        )


def add_shape(add: Callable[..., Any], heads: int) -> None:
    """`shape` fills in the defaults, so that `given` can tell which flags were typed."""
    head_dim = number(f"a whole number from 1 to the limit of {MAX_HEAD_DIM}", most=MAX_HEAD_DIM)
    add("--batch", type=count, metavar="N", help="default: 1")
    add("--heads", type=count, metavar="N", help=f"default: {heads}")
    add("--kv-heads", type=count, metavar="N", help="default: as --heads")
    add("--head-size", type=head_dim, metavar="N", help="default: 128")
    add("--dtype", choices=DTYPES, help="default: bf16")


def shape(args: argparse.Namespace, default_heads: int) -> Shape:
    heads, head_dim = args.heads or default_heads, args.head_size or 128
    kv_heads, dtype = args.kv_heads or heads, DTYPES[args.dtype or "bf16"]
    if heads % kv_heads:
        raise ValueError(f"--heads is {heads}; pass a multiple of --kv-heads, {kv_heads}")
    return Shape(heads, kv_heads, head_dim, head_dim, args.batch or 1, dtype, dtype)


class Pattern(NamedTuple):
    """Which keys each query sees."""

    boundaries: list[int]
    key_boundaries: list[int] | None  # None if the keys are the queries' own tokens.
    causal: bool
    window: tuple[int, int]
    named: masks.Named | None
    mask: Mask | None  # `named` over these documents. It replaces `causal` and `window`.

    def layouts(self, name: str, world_size: int) -> tuple[Layout, Layout | None]:
        """The `layout` and `kv_layout` of `attention`."""
        cut, keys, mask = LAYOUTS[name], self.key_boundaries, self.mask
        work: dict[str, Any] = {}
        if name == "balanced":  # The only layout that depends on what a query sees.
            if keys:
                mask = Mask.window(self.boundaries, *Window.of(self.causal, self.window), keys)
            work = {"mask": mask} if mask else {"causal": self.causal, "window": self.window}
        kv_layout = cut(keys, world_size) if keys and keys != self.boundaries else None
        return cut(self.boundaries, world_size, **work), kv_layout


def add_pattern(add: Callable[..., Any]) -> None:
    reach = number("a number of tokens, or -1 for no bound", least=-1)
    add("--no-causal", action="store_true", help="let tokens see later ones")
    meaning = "how many earlier and later tokens each one sees; -1 is no bound"
    add("--window", nargs=2, type=reach, default=[-1, -1], metavar=("LEFT", "RIGHT"), help=meaning)
    add("--mask", nargs="+", metavar=("KIND", "SIZE"), help=f"one of {masks.USAGE}")
    meaning = "the keys' lengths, if not the queries': one for all documents, or one for each"
    add("--keys", nargs="+", action=Lengths, metavar="LENGTH", help=meaning)


def pattern(args: argparse.Namespace, boundaries: list[int]) -> Pattern:
    refuse(args, "--mask", ("--no-causal", "--window", "--keys"), "it says all that a token sees")
    named = masks.named(args.mask) if args.mask else None
    mask = named.over(boundaries) if named else None
    keys, documents = None, len(boundaries) - 1
    if args.keys:
        if len(args.keys) not in (1, documents):
            raise ValueError(
                f"--keys has {len(args.keys)} lengths for {several(documents, 'document')}; "
                "pass one for each, or one for all"
            )
        each = args.keys * (documents // len(args.keys))
        keys = read_boundaries([0, *accumulate(each)], "--keys").tolist()
    # Any wider window means the same, and would overflow in the reference.
    left, right = (min(side, MAX_TOKENS) for side in args.window)
    return Pattern(boundaries, keys, not (args.no_causal or named), (left, right), named, mask)
