"""Numbers and lengths as people type and save them. Where a reading would be a guess, it stops."""

import csv
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, takewhile
from pathlib import Path

from ..planning.limits import MAX_DOCUMENTS, MAX_TOKENS
from .words import blaming

# Files are read as Unicode, where Windows-1252's hard space becomes \udca0 and its apostrophe
# \udc92. Its letters are in no number, so they can stay undecoded.
_BLANK = ' \t,;"\xa0\udca0\x1a'
# Digits in groups of three, as any country writes them: 12,000 or 12'000 or 12.000,00.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,._'\u2019\s\udca0\udc92])\d{3}(\1\d{3})*((?!\1)[.,]0+)?")
# The number of copies, as in 8x1k, and the length.
_LENGTH = re.compile(r"(?:(\d{1,9})[x*])?(\+?\d{1,40}(?:\.\d*)?(?:e[+-]?\d\d?)?[km]?)", re.I)
_NUMERIC = re.compile(r"\W*\d")
_DATA = re.compile(r"[^\w,;|\t]*\d")  # Its first cell is a number. pandas' ",0,length" is a header.
# A first line such as q024, lOO, #REF!, a dash or n/a is a bad length. It must not pass as a title.
# One that goes on with a word, as A100 run does, is a title.
_SLIP = re.compile(
    r"\w\d\d(?!.*[A-Za-z]{3})|#|([lIOo][\dlIOokmx,.]+|\W|(?i:[+-]?(inf(inity)?|n/?an?|null|none)))$"
)
_NAME = re.compile(r"(?<![a-z])((seq|doc)?len(gth)?s?|n?tokens?)(?![a-z])", re.I)
_TOTAL = re.compile(r"(grand )?(total|sum)\b\W*", re.I)
_REMARK = re.compile(r'[\s"]*(#(?!N/A|[A-Z/0]+[!?])|//|```)')  # Not a spreadsheet's #N/A or #REF!.

Line = tuple[str, str]  # Where it is, for errors, and its text.


def number(text: str, suffixes: bool = True) -> float:
    """As in 4096, 0.5 or 4k, where k is 1,024 and m is 1,024k. Any other text gives NaN."""
    unit = {"k": 2**10, "m": 2**20}.get(text[-1:].lower()) if suffixes else None
    try:
        return float(text[:-1]) * unit if unit else float(text)
    except ValueError:
        return math.nan


def typed(words: Sequence[str], flag: str) -> list[int]:
    return _lengths(flag, (item for word in words for item in _split(flag, word.strip("[]() "))))


def read(path: Path) -> list[int]:
    """A list, one length to a line, or the column of a table whose header says length or tokens."""
    with blaming(f"--file {path} cannot be read", "name a text file", OSError, UnicodeError):
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    if "\0" in text:
        raise ValueError(f"{path} is not a text file; save the lengths as CSV or plain text")
    csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.
    texts = re.split("\r\n?|\n", text)
    lines = [(f"{path}, line {n}", line) for n, line in enumerate(texts, 1)]
    above = takewhile(lambda line: _REMARK.match(line) or not _DATA.match(line), texts[:1000])
    headers = [at for at, x in enumerate(above) if _NAME.search(x) and not _REMARK.match(x)]
    tables = filter(None, (_table(lines[at:]) for at in headers))
    if not (items := next(tables, None) or _list(lines)):
        raise ValueError(f"{path} holds no lengths; write one on each line")
    lengths = _lengths(str(path), items)
    if len(lengths) > 2 and lengths[0] == 0 and lengths == sorted(lengths):
        raise ValueError(f"{path} rises from 0, like running totals; save the lengths, without 0")
    return lengths


def _rows(
    lines: Iterable[Line], delimiter: str, on_remark: Callable[[Line], object] = lambda _: None
) -> Iterator[tuple[str, list[str]]]:
    def record(where: str, line: str) -> Iterator[str]:
        yield line.strip(" \x1a")
        yield from (" " + more for _, more in rest)  # Asked for only inside quotes.
        raise ValueError(f"{where} opens a quote that never closes; close or remove it")

    for where, line in (rest := iter(lines)):
        if (remark := _REMARK.match(line)) and not line.startswith('"'):
            on_remark((where, line))
        elif line.strip(_BLANK):
            row = next(csv.reader(record(where, line), delimiter=delimiter, skipinitialspace=True))
            # Spreadsheets quote remarks, but Markdown or code in quotes has its length beside it.
            if not remark or any(map(_NUMERIC.match, row[1:])):
                yield where, [cell.strip(" \t\xa0\udca0") for cell in row]


def _table(lines: list[Line]) -> list[Line]:
    """The column of lengths, if the first line is a header with several columns."""
    start = [line for _, line in lines[:9]]  # A name in quotes may hold line breaks.
    widths = {x: len(next(csv.reader(start, delimiter=x))) for x in "\t;,|"}
    delimiter = max(widths, key=widths.__getitem__) if max(widths.values()) > 1 else " "
    cells = (row for _, row in _rows(lines, delimiter))
    names, first = next(cells), next(cells, [])
    named = [n for n, name in enumerate(names) if _NAME.search(name)]
    if len(names) < 2 or (delimiter == " " and len(first) != len(names)):
        return []
    # A title may say "length" too. It is no header unless a number comes before the next such line.
    below = takewhile(lambda row: not _NAME.search(" ".join(row)), chain([first], cells))
    if not any(map(_NUMERIC.match, chain(first, ("".join(x[named[0] :][:1]) for x in below)))):
        return []
    if len(named) > 1:
        both = " and ".join(repr(names[n]) for n in named[:2])
        raise ValueError(f"{lines[0][0]}: both {both} could be the lengths; rename or remove one")
    remarks: list[Line] = []
    rows = [(where, row) for where, row in _rows(lines, delimiter, remarks.append) if row != names]
    # Either a row that was commented out, or one whose text begins like a remark.
    if doubts := [where for where, line in remarks if re.search(rf"[{delimiter}]\W*\d", line)]:
        note = f"{doubts[0]} is skipped as a comment ({len(doubts)} in all)"
        print(f"warning: {note}; if it is a row, quote its first cell", file=sys.stderr)
    if rows and any(map(_TOTAL.fullmatch, rows[-1][1])):
        rows.pop()
    for where, row in rows:
        if len(row) <= named[0] or any(row[len(names) :]):
            remedy = f"fill every column, and quote any cell that holds {delimiter!r}"
            raise ValueError(f"{where} has {len(row)} cells, but the header {len(names)}; {remedy}")
    return [(where, row[named[0]]) for where, row in rows]


def _list(lines: list[Line]) -> list[Line]:
    """Numbers alone: in brackets, on one line, or in one column under any title."""
    lines = [(x, re.sub(r"(?<=.)#.*", "", row[0]).strip(_BLANK)) for x, row in _rows(lines, "\x1f")]
    if lines and "cu_seqlens" in lines[0][1]:
        raise ValueError(f"{lines[0][0]} names running totals; save their differences, the lengths")
    if lines and lines[0][1].startswith("[") and lines[-1][1].endswith("]"):
        if sum(line.count("[") for _, line in lines) > 1:
            raise ValueError(f"{lines[0][0]} begins lists within a list; save one flat list")
        return [(where, word) for where, line in lines for word in re.findall(r'[^][\s,"]+', line)]

    # Skip titles up to the last one that says "length" or the like. If none does, skip at most one.
    above = list(takewhile(lambda line: not _NUMERIC.match(line), (x for _, x in lines[:-1])))
    named = [n for n, line in enumerate(above, 1) if _NAME.search(line)]
    titles = max(named, default=int(bool(above) and not _SLIP.match(above[0])))
    title, lines = above[titles - 1] if titles else "", lines[titles:]
    if lines and _TOTAL.match(lines[-1][1]):
        lines.pop()
    # Lines that are all like 512,256 could be two columns, unless a title names just one.
    wide, items = re.search("[,;\t]", title), []
    single = (title and not wide) or not all(_GROUPED.fullmatch(line) for _, line in lines)
    for where, line in lines:
        found = [(where, line)] if single and _GROUPED.fullmatch(line) else _split(where, line)
        if len(found) > 1 and (wide or len(lines) > 1) and re.search(r"\d", line):
            remedy = 'keep one, or put a header above them that names one "length"'
            raise ValueError(f"{where} has several columns ({line[:40]!r}); {remedy}")
        items += found
    return items


def _split(where: str, line: str) -> list[Line]:
    if _GROUPED.fullmatch(line) and not re.fullmatch(r"\d+([, \t][1-9]\d\d)+", line):
        return [(where, line)]
    if len(words := re.split(r"[\s;\udca0]+", line)) > 1:  # In "1,024 2,048" commas do not split.
        return [item for word in words for item in _split(where, word.strip(_BLANK))]
    if _GROUPED.fullmatch(line) or re.search(r",0\d", line):
        one, several = (line[:40].replace(",", x) for x in ("", " "))
        remedy = f"write {one} or {several}"
        raise ValueError(f"{where}: {line[:40]!r} could be one length or several; {remedy}")
    return [(where, word.strip('"')) for word in line.split(",") if word]


def _lengths(source: str, items: Iterable[Line]) -> list[int]:
    lengths: list[int] = []
    for where, text in items:
        if doubt := re.fullmatch(r"([1-9]\d{0,2})\.000", text):
            raise ValueError(f"{where}: {text!r} could be {doubt[1]} or {doubt[1]}000; write one")
        digits = text.replace(grouped[1], "") if (grouped := _GROUPED.fullmatch(text)) else text
        match = _LENGTH.fullmatch(re.sub(r",(00?)$", r".\1", digits))  # 512,00 is 512.
        if not match or not (value := number(match[2])).is_integer():
            remedy = "write a whole number of tokens, as 4096 or 4k"
            raise ValueError(f"{where}: {text[:40]!r} is not a length; {remedy}")
        if value > MAX_TOKENS:
            raise ValueError(f"{where}: {text[:40]!r} is too long; pass 1 to {MAX_TOKENS} tokens")
        if len(lengths) + (copies := int(match[1] or 1)) > MAX_DOCUMENTS:
            raise ValueError(f"{where} passes the limit of {MAX_DOCUMENTS} documents; use fewer")
        lengths += [int(value)] * copies
    if not 0 < sum(lengths) <= MAX_TOKENS:
        raise ValueError(f"{source} adds up to {sum(lengths)}; pass 1 to {MAX_TOKENS} tokens")
    return lengths
