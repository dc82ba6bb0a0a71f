"""How a text table is written, judged from its first lines."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from featstore.datasets.sheets import MISSING, SAMPLE_ROWS, Column, is_number, is_saved_index
from featstore.datasets.tables import DatasetError

SPACES = " "
"""As a delimiter, any run of spaces and tabs."""
_COMMENT = r"(?:#(?![A-Z/0]+[!?]|N/A)|%|//)"
"""A spreadsheet's #N/A or #DIV/0! is a bad value, not a comment."""
_CAUTIOUS_COMMENT = rf"{_COMMENT}(?:[ \t#%]|$)"
"""For files that start their lines with names, which may be hashtags."""
_HEADER_WORDS = {
    *("source", "src", "from", "head", "target", "dst", "dest", "destination", "to", "tail"),
    *("id", "node", "vertex", "name", "label", "labels", "class", "category"),
}
_DIGITS = re.compile(r"\d+")
_QUOTED = re.compile(r'"[^"]*"')
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d+)(e[-+]?\d+)?", re.I)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    blank: str
    """A pattern for lines that hold no data."""
    decimal_comma: bool
    first_line: int
    """The index of the first line of data."""
    width: int
    columns: list[Column]


def sniff(path: Path, lines: list[str], header: bool | None) -> Dialect:
    """`header` settles only what the lines leave open: whether a first line of text is data."""
    if lines and lines[0].startswith("%%MatrixMarket"):
        raise DatasetError(f"{path}, line 1: Matrix Market files are not read; save it as .npz")
    dialect, rests_on_header = _sniff(path, lines, _COMMENT, False)
    if dialect.columns and dialect.columns[0].is_text:
        return _sniff(path, lines, _CAUTIOUS_COMMENT, header)[0]
    if rests_on_header and header is not False:
        return _sniff(path, lines, _COMMENT, header)[0]
    return dialect


def _sniff(path: Path, lines: list[str], comment: str, header: bool | None) -> tuple[Dialect, bool]:
    """Also says whether another `header` could give another dialect."""
    blank = rf'[ \t]*($|{comment}|"*[,;|][ \t,;|"]*$)'
    is_blank = re.compile(blank).match
    numbers = list(islice((i for i, line in enumerate(lines) if not is_blank(line)), SAMPLE_ROWS))
    if not numbers:
        return Dialect(",", blank, False, len(lines), 0, []), False
    texts = [re.sub(r"\s+# .*", "", lines[i]) if "#" in lines[i] else lines[i] for i in numbers]
    delimiter = _delimiter(texts)
    try:
        rows = [_split(text, delimiter) for text in texts]
    except csv.Error as error:
        raise DatasetError(f"{path}: its first lines are not a table ({error})") from None
    decimal_comma = delimiter != "," and _has_decimal_commas(rows)
    if decimal_comma:
        rows = [
            [v.replace(",", ".") if _DECIMAL_COMMA.fullmatch(v) else v for v in r] for r in rows
        ]

    # Titles and headers come first, so the later rows say what data looks like.
    width = Counter(map(len, rows[len(rows) // 2 :])).most_common(1)[0][0]
    later = [row for row in rows[len(rows) // 2 :] if len(row) == width]
    numeric = [i for i, values in enumerate(zip(*later, strict=True)) if _is_numeric(values)]
    start = _count_preamble(rows, width, numeric)
    rests_on_header = False
    if not (numeric and start):
        verdict = (_is_pandas_header if numeric else _is_text_header)(rows[start:])
        rests_on_header = verdict is None or not numeric
        if header is not None and rests_on_header:
            verdict = header
        if verdict is None:
            raise DatasetError(
                f"{path}, line {numbers[start] + 1}: {texts[start][:40]!r} could be a header "
                "or data; say which with --header or --no-header"
            )
        start += verdict

    names: Sequence[str | None]
    names = rows[start - 1] if start else _commented_names(lines[: numbers[0]], delimiter)
    if len(names) != width or (width > 1 and not any(names[1:])):
        names = [None] * width
    body = [row for row in rows[start:] if len(row) == width]
    samples = list(zip(*body, strict=True)) or [()] * width
    names = [names[0], *(name or None for name in names[1:])]
    columns = [Column(i, "" if is_saved_index(n) else n, samples[i]) for i, n in enumerate(names)]
    columns = [column for column in columns if body and (column.name or any(column.sample))]
    first_line = numbers[start] if start < len(rows) else len(lines)
    return Dialect(delimiter, blank, decimal_comma, first_line, width, columns), rests_on_header


def _delimiter(lines: list[str]) -> str:
    lines = [_QUOTED.sub("x", line).strip(" ") for line in lines[len(lines) // 2 :]]
    # Tabs and spaces mix in files of numbers.
    if any(" " in line for line in lines) and all(map(is_number, " ".join(lines).split())):
        return SPACES
    for delimiter in "\t;,|":
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            return delimiter
    return SPACES if 10 * sum(" " in line for line in lines) >= 9 * len(lines) else ","


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == SPACES or (delimiter == "\t" and delimiter not in line):
        line = delimiter.join(line.split())
    fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return list(map(str.strip, fields))


def _has_decimal_commas(rows: list[list[str]]) -> bool:
    """Three digits after every comma could as well be thousands, so those stay text."""
    found = (_DECIMAL_COMMA.fullmatch(value) for row in rows for value in row if "," in value)
    return any(match and len(match[1]) != 3 for match in found)


def _is_numeric(values: tuple[str, ...]) -> bool:
    return any(map(is_number, values)) and not Column(0, None, values).is_text


def _count_preamble(rows: list[list[str]], width: int, numeric: list[int]) -> int:
    """How many rows are a title or a header, as far as numbers can tell."""
    missing = MISSING if width == 1 else MISSING[1:]  # A wide title is padded with empty cells.
    for count, row in enumerate(rows):
        if not numeric:
            is_title = width > 1 and not any(row[1:]) and count < len(rows) - 1
            if not (
                is_title and any(_names_columns(later) for later in rows[count + 1 : count + 4])
            ):
                return count
        elif len(row) != width:
            if is_number(row[0]) or (0 not in numeric and any(map(is_number, row))):
                return count
        elif (
            any(is_number(row[i]) for i in numeric)
            or all(row[i] in missing for i in numeric)
            or _is_flawed_data(rows, count, numeric)
        ):
            return count
    return len(rows)


def _is_flawed_data(rows: list[list[str]], count: int, numeric: list[int]) -> bool:
    """Whether a row with no numbers has ids like the later rows', and cannot be the header."""
    row, before = rows[count], rows[count - 1] if count else []
    follows_header = len(before) == len(row) and all(before[1:])
    ids = [value for i, value in enumerate(row) if i not in numeric]
    names_nothing = not any(row[i] for i in numeric)
    return (follows_header or names_nothing) and all(ids) and _recurs(ids, rows[count + 1 :])


def _recurs(values: list[str], later: list[list[str]]) -> bool:
    """Whether one comes again, or one that differs from it only in digits."""
    wanted = {_DIGITS.sub("0", value) for value in values if value}
    return bool(wanted) and any(_DIGITS.sub("0", v) in wanted for row in later for v in row)


def _is_pandas_header(rows: list[list[str]]) -> bool | None:
    """pandas names columns 0, 1, 2..., after an empty name for its index. None if unclear."""
    first, later = rows[0], [value for row in rows[1:20] for value in row]
    counted = first[1:] if first[0] == "" else first
    if not (later and counted) or counted != [str(i) for i in range(len(counted))]:
        return False
    if first[0] == "" or all("." in value for value in later):
        return True
    return None if len(first) > 3 else False


def _names_columns(row: list[str]) -> bool:
    return any(Column(0, name, ()).words & _HEADER_WORDS for name in row)


def _is_text_header(rows: list[list[str]]) -> bool | None:
    if _recurs(rows[0], rows[1:]):
        return False
    return _names_columns(rows[0]) or None


def _commented_names(lines: list[str], delimiter: str) -> list[str]:
    """`numpy.savetxt` writes its header as a comment. With spaces, prose would pass for one."""
    if not lines or delimiter == SPACES:
        return []
    names = _split(re.sub(rf"\s*{_COMMENT}+", "", lines[-1], count=1) or " ", delimiter)
    return names if all(re.fullmatch(r"[^\W\d][\w.-]*", name) for name in names) else []
