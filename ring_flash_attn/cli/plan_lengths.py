"""Document lengths as people type and save them. Where a reading would be a guess, it stops."""

import codecs
import csv
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import takewhile
from pathlib import Path

from ..planning.limits import MAX_DOCUMENTS, MAX_TOKENS

_NUMBER = re.compile(
    r"(?:(\d{1,9})[x*])?\+?(\d+(?:\.\d*)?(?:e[+-]?\d{1,2})?)([km]?)", re.IGNORECASE
)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,._'\u2019\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
_NUMERIC = re.compile(r"\W*\d")
_LENGTH_NAME = re.compile(r"(?<![a-z])(?:(?:seq|doc)?len(?:gth)?s?|n?tokens?)(?![a-z])")
_TOTAL = re.compile(r"(?:grand )?(?:total|sum)\b\W*", re.IGNORECASE)
_RECORD = re.compile(r'(?:(?<![^\n,;\t])"(?:[^"]|"")*"|[^\n])*\n?')
# A spreadsheet's #N/A or #DIV/0! is no remark.
_REMARK = re.compile(r'[\s"]*(?:#(?!N/A|[A-Z/0]+[!?])|//|```)')
_MISSING = re.compile(r"#.*|[+-]?(?:nan|inf|infinity|n/?a|null|none|)", re.IGNORECASE)
_UNITS = {"": 1, "k": 2**10, "m": 2**20}

Line = tuple[str, str]  # Where it is, for errors, and its text.


def typed(words: Sequence[str]) -> list[int]:
    return _expand([item for word in words for item in _list(("LENGTH", word.strip("[]() ")))])


def read(path: Path) -> list[int]:
    """A list, one length to a line, or the column of a table whose header says length or tokens."""
    lines = [
        (f"{path}, line {number}", line.strip(" "))
        for number, line in _records(_decode(path))
        if line.strip(' \t,;"\xa0') and not _REMARK.match(line)
    ]
    if lines and "cu_seqlens" in lines[0][1] and not re.search("[,;\t].*[a-z]", lines[0][1]):
        raise ValueError(f"{path} holds running totals; save their differences, the lengths")
    if lines and lines[0][1].startswith("[") and lines[-1][1].endswith("]"):  # JSON or Python.
        if sum(line.count("[") for _, line in lines) > 1:
            raise ValueError(f"{path} holds lists within a list; save one flat list of lengths")
        items = [(where, word) for where, line in lines for word in re.findall(r'[^][\s,"]+', line)]
    else:
        items = _table(lines) or _plain(lines)
    if not items:
        raise ValueError(f"{path} holds no lengths; write one on each line")
    lengths = _expand(items)
    if len(lengths) > 2 and lengths[0] == 0 and lengths == sorted(lengths):
        raise ValueError(f"{path} rises from 0, like running totals; save the lengths, without 0")
    return lengths


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror}); check --file") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError(f"{path} is not a text file; save the lengths as CSV or plain text")
    return text.rstrip("\x1a")


def _records(text: str) -> Iterator[tuple[int, str]]:
    """Numbered lines. A cell in quotes may hold line breaks, and then joins several."""
    number = 1
    for record in _RECORD.findall(re.sub(r"\r\n?", "\n", text)):
        yield number, record.rstrip("\n").replace("\n", " ")
        number += record.count("\n")


def _table(lines: list[Line]) -> list[Line]:
    """The column of lengths, if a header above all numbers has several columns."""
    for at, (where, header) in enumerate(lines[:-1]):
        delimiter = max("\t;,|", key=header.count)
        if delimiter not in header:
            delimiter = " "
        names = _cells(header, delimiter)
        if any(map(_NUMERIC.match, names[:1])):
            break
        found = [n for n, name in enumerate(names) if _LENGTH_NAME.search(name.lower())]
        below = _cells(lines[at + 1][1], delimiter)
        if not found or len(names) < 2 or not any(map(_NUMERIC.match, below)):
            continue
        if delimiter == " " and len(below) != len(names):  # One name of several words.
            continue
        if len(found) > 1:
            raise ValueError(
                f"{where}: both {names[found[0]]!r} and {names[found[1]]!r} could be the lengths; "
                "rename or remove one"
            )
        rows = [(place, _cells(line, delimiter)) for place, line in lines[at + 1 :]]
        rows = [(place, row) for place, row in rows if row != names]
        if any(map(_TOTAL.fullmatch, rows[-1][1])):
            rows.pop()
        for place, row in rows:
            if len(row) <= found[0] or any(row[len(names) :]):
                raise ValueError(
                    f"{place} has {len(row)} cells, but the header has {len(names)}; "
                    f"quote any cell that holds {delimiter!r}"
                )
        return [(place, row[found[0]]) for place, row in rows]
    return []


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # A cell past the module's size limit, as a long list on one line is.
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def _plain(lines: list[Line]) -> list[Line]:
    """Numbers alone, on one line or in one column, under any title."""
    lines = [(where, re.split(r"(?<=.)#", line)[0].strip(' \t,;"\xa0')) for where, line in lines]
    above = list(takewhile(lambda line: not _NUMERIC.match(line), (text for _, text in lines)))
    # Titles end at the one that names the lengths, so that a bad first length is not taken for one.
    named = [n for n, line in enumerate(above, 1) if _LENGTH_NAME.search(line.lower())]
    titles = max(named, default=int(bool(above) and not _MISSING.fullmatch(above[0])))
    title, lines = lines[titles - 1][1] if titles else "", lines[titles:]
    if lines and _TOTAL.match(lines[-1][1]):
        lines.pop()
    several = bool(re.search("[,;\t]", title))  # The title may name columns.
    if len(lines) == 1 and not several and not (title and _GROUPED.fullmatch(lines[0][1])):
        return _list(lines[0])

    # Rows that are all like 512,256 could as well be two columns.
    column = (title and not several) or not all(_GROUPED.fullmatch(line) for _, line in lines)
    for where, line in lines:
        if re.search(r"\d", line) and not (column and _GROUPED.fullmatch(line)):
            if len(_list((where, line))) > 1:
                raise ValueError(
                    f"{where} has several columns ({line[:40]!r}); "
                    'keep one, or put a header above them that names one "length"'
                )
    return lines


def _list(line: Line) -> list[Line]:
    where, text = line
    if grouped := _GROUPED.fullmatch(text):
        if grouped[1] not in ", \t" or grouped[1] + "0" in text:
            return [line]
        if grouped[1] == ",":
            raise ValueError(
                f"{where}: {text!r} could be one length or several; "
                f"write {text.replace(',', '')} or {text.replace(',', ' ')}"
            )
    words = [word.strip(',"') for word in re.split(r"[\s;]+", text)]
    if len(words) > 1:  # In "1,024 2,048" commas do not separate.
        return [item for word in words if word for item in _list((where, word))]
    words = [word.strip('"') for word in text.split(",") if word]
    if any(re.match(r"0\d", word) for word in words[1:]):
        raise ValueError(f"{where}: the commas in {text[:40]!r} are unclear; separate with spaces")
    return [(where, word) for word in words]


def _expand(items: list[Line]) -> list[int]:
    lengths: list[int] = []
    for where, text in items:
        copies, length = _number(where, text)
        if len(lengths) + copies > MAX_DOCUMENTS:
            raise ValueError(f"{where} passes the limit of {MAX_DOCUMENTS} documents; use fewer")
        lengths += [length] * copies
    if not 0 < sum(lengths) <= MAX_TOKENS:
        raise ValueError(f"the lengths add up to {sum(lengths)}; pass 1 to {MAX_TOKENS} tokens")
    return lengths


def _number(where: str, text: str) -> tuple[int, int]:
    """How many documents, and their length."""
    digits = text
    if grouped := _GROUPED.fullmatch(text):
        if re.fullmatch(r"\d+\.000", text):
            raise ValueError(
                f"{where}: {text!r} could be {text[:-4]} or {text.replace('.', '')}; write one"
            )
        digits = text.replace(grouped[1], "")
    if match := _NUMBER.fullmatch(re.sub(r",(0{1,2})$", r".\1", digits)):
        value = Decimal(match[2]) * _UNITS[match[3].lower()]
        if value == int(value):
            return int(match[1] or 1), int(value)
    raise ValueError(
        f"{where}: {text[:40]!r} is not a length; write a whole number of tokens, as 4096 or 4k"
    )
