"""Draws the pictures of docs/masks.md from the code beside them: `python docs/masks/draw.py`."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch

from ring_flash_attn import Mask

PAGE = Path(__file__).parents[1] / "masks.md"
_ROW = re.compile(r"^\| !\[\]\((.+?)\) \|.+?\| `(.+?)` \| (?:`(.+)` )?\|$", re.MULTILINE)


def rows() -> Iterator[tuple[Path, Mask, str]]:
    """Each picture's file, its mask, and its name for the commands."""
    for file, code, name in _ROW.findall(PAGE.read_text("utf-8")):
        mask = eval(code.replace(r"\|", "|"), {"Mask": Mask, "torch": torch})
        yield PAGE.parent / file, mask, name


def picture(mask: Mask) -> str:
    height, width = (8 * tokens for tokens in mask.shape)
    cells = "".join(f"M{8 * j} {8 * i}h7v7h-7" for i, j in mask.dense().nonzero().tolist())
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">'
        f'<path fill="#e8edf2" d="M0 0H{width}V{height}H0"/>'
        f'<path fill="#2171b5" d="{cells}"/></svg>\n'
    )


if __name__ == "__main__":
    for path, mask, _ in rows():
        path.write_text(picture(mask), "utf-8")
