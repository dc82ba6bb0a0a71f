"""Works out from a text file's first lines how it is written, or asks the user."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from featstore.datasets.lazy_array import DatasetError
from featstore.datasets.tabular import column as names
from featstore.datasets.tabular.column import Column, is_number, is_value, sample_rows, words_of
from featstore.datasets.tabular.options import Choices, ReadOptions
from featstore.datasets.tabular.tabular_file import SHOWN_COLUMNS, SHOWN_ROWS
from featstore.datasets.tabular.text_blocks import QUOTED, count_lines, decode, records

MOST_COLUMNS = 100_000
SPACES = " "
"""As a delimiter, this stands for any run of spaces and tabs."""
_COMMENT = rb"(?:#(?![A-Z/0]+[!?]|N/A)|%|//)"
"""A spreadsheet's #N/A or #DIV/0! is a bad value, not a comment."""
_SPACED_COMMENT = _COMMENT + rb"(?:[\s#%]|$)"
"""The pattern of a comment where lines start with names, which may be hashtags."""
_MOST_TITLES = 20
_COLUMN_WORDS = {"name"}.union(
    *(names.SOURCE_WORDS, names.DESTINATION_WORDS, names.ID_WORDS, names.LABEL_WORDS),
    *(names.TIME_WORDS, names.EDGE_WORDS),
)
_NEVER_IDS = {"id", "src", "dst", "label", "labels"}
"""One of these words makes a line a header. The others, such as head, could name a node."""


@dataclass(frozen=True)
class Syntax:
    """How the lines of a file are split into cells."""

    delimiter: str
    comment: bytes
    skips_empty_rows: bool = True
    """Whether a line of delimiters alone is no row at all."""

    @cached_property
    def blank(self) -> re.Pattern[bytes]:
        """Matches a line that holds no data."""
        empty_row = rb'|"*[,;|][\s,;|"]*$' * self.skips_empty_rows
        return re.compile(rb"\s*(?:$|%s%s)" % (self.comment, empty_row))

    @property
    def separator(self) -> bytes:
        """The one byte between the cells of a tidy record."""
        return self.delimiter.encode() if len(self.delimiter.encode()) == 1 else b"\t"

    def tidy(self, record: bytes) -> bytes:
        """Returns a record as Arrow can parse it, with no comment or padding between its cells."""
        record = record.rstrip(b"\r\n")
        if b"# " in record:
            before = rb'[^"]*?' if self.delimiter == SPACES else rb"[-+.\deE,;|\s]*?"
            record = re.sub(rb"^(%s)(?<!\s)[ \t]+# .*" % before, rb"\1", record)
        is_spaced = self.delimiter == SPACES or (
            self.delimiter == "\t" and re.fullmatch(rb"[\d ]*", record)
        )
        if b'"' not in record:
            parts = record.split() if is_spaced else record.split(self.delimiter.encode())
            return self.separator.join(parts)
        gap = rb"[ \t]+" if is_spaced else re.escape(self.delimiter.encode()) + b" *"
        gaps = re.compile(rb"(%s)|%s" % (QUOTED, gap))
        return gaps.sub(lambda found: found[1] or self.separator, record.strip(b" "))

    def count_cells(self, tidy: bytes) -> int:
        return _without_quoted(tidy).count(self.separator) + 1

    def parse(
        self,
        text: bytes,
        width: int,
        types: Mapping[int, pa.DataType],
        missing: Sequence[str] = ("",),
        decimal_point: str = ".",
    ) -> list[pa.Array]:
        """Returns some columns of tidy records, or raises `ArrowInvalid`."""
        if not text:
            return [pa.array([], kind) for kind in types.values()]
        # On Python 3.10, each call of `read_csv` would search the whole heap for a cycle.
        reader = arrow_csv.open_csv(
            pa.py_buffer(text),
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=len(text) + 1,
                column_names=list(map(str, range(width))),
            ),
            arrow_csv.ParseOptions(
                delimiter=self.separator.decode(), newlines_in_values=b'"' in text
            ),
            arrow_csv.ConvertOptions(
                column_types={str(i): kind for i, kind in types.items()},
                include_columns=list(map(str, types)),
                null_values=[*missing, " "],
                decimal_point=decimal_point,
            ),
        )
        return [_trimmed(column) for column in reader.read_all().columns]

    def cells(self, tidy: Sequence[bytes], width: int) -> list[list[str]]:
        """Returns the columns of records that have one width, as text."""
        text = b"\n".join(
            record.replace(b'"', b"'") if has_open_quote(record) else record or b'""'
            for record in tidy
        )
        arrays = self.parse(text, width, dict.fromkeys(range(width), pa.string()))
        return [[cell or "" for cell in array.to_pylist()] for array in arrays]

    def row(self, tidy: bytes) -> list[str]:
        return [cell for (cell,) in self.cells([tidy], self.count_cells(tidy))]


def has_open_quote(record: bytes) -> bool:
    return re.search(rb'(?<![^,;|:\s])"[^"]*$', _without_quoted(record)) is not None


def _without_quoted(record: bytes) -> bytes:
    return re.sub(QUOTED, b"x", record) if b'"' in record else record


def _trimmed(column: pa.ChunkedArray) -> pa.Array:
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if array.type != pa.string():
        return array
    array = pc.utf8_trim(array, " \t\xa0")
    is_empty = pc.equal(pc.binary_length(array), pa.scalar(0, pa.int32()))
    return pc.if_else(is_empty, None, array) if pc.any(is_empty).as_py() else array


@dataclass(frozen=True)
class Layout:
    syntax: Syntax
    width: int
    columns: list[Column]
    first_line: int
    """The number of the first line of data, counted from 1."""
    header: bytes | None = None
    titles: Sequence[int] = ()
    """The numbers of the lines above the data that are neither comments nor the header."""
    shows_header: bool | None = None
    """What the evidence says of a header, whatever the user does. None if it is unclear."""


class _Line(NamedTuple):
    number: int
    text: bytes


def find_layout(path: Path, head: bytes, options: ReadOptions) -> Layout:
    """Returns the layout of a file that starts with `head`."""
    texts = records(head)[: 2 * sample_rows(1)]
    lines = list(map(_Line, accumulate(map(count_lines, texts), initial=1), texts))
    for line in lines:
        decode(line.text, f"{path}, line {line.number}", options)
    syntax = Syntax(",", _COMMENT)
    later = _later_half([line for line in lines if not syntax.blank.match(line.text)])
    numbered = sum(bool(re.match(rb'\s*"?[-+]?\.?\d', line.text)) for line in later)
    if options.string_ids or 2 * numbered <= len(later):
        syntax = Syntax(",", _SPACED_COMMENT)
    rows = [line for line in lines if not syntax.blank.match(line.text)]
    if not rows:
        return Layout(syntax, 0, [], count_lines(head) + 2)
    syntax = replace(syntax, delimiter=options.delimiter or _delimiter(path, rows, options))
    above = [line.text for line in lines if line.number < rows[0].number and line.text.strip()]
    return _Head(path, rows, syntax, options).layout(above[-1] if above else b"")


def _later_half(lines: list[_Line]) -> list[_Line]:
    """Titles and headers come first, so the later lines show what data looks like."""
    return lines[min(len(lines) // 2, _MOST_TITLES) :]


def _delimiter(path: Path, rows: list[_Line], options: ReadOptions) -> str:
    def bare(line: _Line) -> bytes:
        return re.sub(rb"(?<!\s)\s+# .*", b"", _without_quoted(line.text)).strip(b" \r\n")

    lines = list(map(bare, _later_half(rows)[:100]))
    spaced = sum(b" " in line for line in lines)
    tokens = b" ".join(lines).decode().split()
    if spaced and all(map(is_number, tokens)):  # Tabs and spaces mix in files of numbers.
        return SPACES
    counts = {d: Counter(line.count(d.encode()) for line in lines) for d in ("\t", *";,|", "::")}
    found = [d for d, seen in counts.items() if 2 * seen[0] < len(lines)]
    if "\t" in found:
        return "\t"
    if not found:
        return SPACES if 10 * spaced >= 9 * len(lines) else ","
    if spaced == len(lines) and all(re.fullmatch(r"[-+]?\d+([.,]\d+)*", t) for t in tokens):
        found.append(SPACES)
    # A delimiter is in the first line too, and in every line equally often.
    found = [d for d in found if d.encode() in bare(rows[0])] or found
    found = [d for d in found if len(counts.get(d, [0])) == 1] or found
    if found == [";", ","] and not any(re.search(rb"\D,|,\D", line) for line in lines):
        return ";"
    # One column of decimals, such as 3,05, differs from two columns only by such a zero.
    is_pairs = all(re.fullmatch(rb"-?(0|[1-9]\d*),\d+", line) for line in lines)
    is_named = re.search(rb"[^\d\s],|,[^\d\s]", bare(rows[0]))
    if is_pairs and not is_named and any(re.search(rb",0\d", line) for line in lines):
        found = [",", ";"]
    if len(found) > 1:
        choices = {f"if it is {d!r}": ["--delimiter", d] for d in found}
        shown = [[line.text.decode().rstrip()] for line in rows[:SHOWN_ROWS]]
        raise options.unclear(f"{path}: it is unclear what separates its columns", choices, shown)
    return found[0]


class _Head:
    """The first rows of a file, among which are any titles and the header."""

    def __init__(self, path: Path, lines: list[_Line], syntax: Syntax, options: ReadOptions):
        self._path, self._syntax, self._options = path, syntax, options
        self._rows: dict[int, list[str]] = {}
        self._columns_below: dict[int, list[Column]] = {}
        widest = max(_without_quoted(line.text).count(syntax.separator) for line in lines[:50])
        if widest >= MOST_COLUMNS and syntax.delimiter != SPACES:
            raise DatasetError(f"{path}: has more than {MOST_COLUMNS:,} columns")
        self._lines = lines = lines[: sample_rows(widest)]
        self._tidy = [syntax.tidy(line.text) for line in lines]
        self._widths = list(map(syntax.count_cells, self._tidy))
        if max(self._widths) > MOST_COLUMNS:
            raise DatasetError(f"{path}: has more than {MOST_COLUMNS:,} columns")
        later = len(lines) - len(_later_half(lines))
        self._width = Counter(self._widths[later:]).most_common(1)[0][0]
        self._numeric = [
            column.index
            for column in self._columns(later, [None] * self._width)
            if column.kind not in ("text", "empty")
        ]

    def layout(self, last_comment: bytes) -> Layout:
        first = self._count_titles()
        row, header = self._row(first), None
        names: Sequence[str | None] = [None] * self._width
        if self._is_header(first):
            names, header = self._header_names(first), self._lines[first].text.rstrip(b"\r\n")
        elif not first and self._options.header is None:
            names = self._commented_names(last_comment) or names
        start = first + (header is not None)
        columns = [c for c in self._columns(start, names) if c.name or any(c.sample)]
        columns = columns if start < len(self._lines) else []
        lines = self._lines
        line = lines[start].number if start < len(lines) else lines[-1].number + len(row) + 1
        titles = [title.number for title in lines[:first]]
        evidence = self._header_evidence(first)
        return Layout(self._syntax, self._width, columns, line, header, titles, evidence)

    def _columns(self, start: int, header: Sequence[str | None]) -> list[Column]:
        pairs = zip(self._tidy[start:], self._widths[start:], strict=True)
        # Files that were joined end to end repeat their header, which says nothing of the data.
        header_line = (
            self._tidy[start - 1] if start and _is_plain_header(self._row(start - 1)) else None
        )
        body = [tidy for tidy, width in pairs if width == self._width and tidy != header_line]
        samples, missing = self._syntax.cells(body, self._width), self._options.missing_words
        return [Column(i, header[i], sample, missing) for i, sample in enumerate(samples)]

    def _row(self, i: int) -> list[str]:
        if i not in self._rows:
            self._rows[i] = self._syntax.row(self._tidy[i])
        return self._rows[i]

    def _count_titles(self) -> int:
        """Counts the rows above the header or, without one, above the data."""
        count = min(_MOST_TITLES, len(self._lines) - 1)
        choices: Choices
        first = next((i for i in range(count) if not self._may_be_title(i)), count)
        if self._options.header is None:
            # A row of known names is the header, even below other full rows.
            for i in range(first + 1, count if not _names_columns(self._row(first)) else 0):
                if _names_columns(self._row(i)) and not self._recurring(i):
                    if self._numeric and not any(map(self._values_in, range(first, i + 1))):
                        return i
                    above = [line.number for line in self._lines[:i]]
                    choices = {"if it is": ["--skip-lines", *above], "if not": ["--no-header"]}
                    raise self._unclear(i, "may be the header, below other rows", choices)
        for i in range(first) if first and not self._is_header(first) else ():
            cells = list(filter(None, self._row(i)))
            if 0 not in self._numeric or (len(cells) > 1 and _names_columns(cells)):
                choices = {"to go without it": ["--skip-lines", self._lines[i].number]}
                raise self._unclear(i, f"does not have {self._width} columns", choices)
        return first

    def _may_be_title(self, i: int) -> bool:
        row = self._row(i)
        if is_number(row[0]) or self._width == 1 == len(row):
            return False
        if not any(row[1:]):
            return True
        # R names every column but the first, so a row that is one cell short may be a header.
        is_near = len(row) == self._width - 1 or not any(row[self._width :])
        if len(row) >= self._width - 1 and is_near:
            return False
        return 0 in self._numeric or not any(map(is_number, row))

    def _values_in(self, i: int) -> list[str]:
        """Returns the row's cells that look like the numbers below them."""
        row = self._row(i)
        return [row[j] for j in self._numeric if j < len(row) and is_value(row[j])]

    def _below(self, i: int) -> list[Column]:
        if i not in self._columns_below:
            self._columns_below[i] = self._columns(i + 1, [None] * self._width)
        return self._columns_below[i]

    def _recurring(self, i: int, by_shape: bool = False) -> list[str]:
        """Returns the row's names that a later row has too, perhaps with other digits."""

        def key(cell: str) -> str:
            return re.sub(r"\d+", "0", cell) if by_shape else cell

        later = self._below(i)
        seen = {key(v) for c in later if c.index not in self._numeric for v in set(c.sample)}
        cells = [cell for j, cell in enumerate(self._row(i)) if j not in self._numeric]
        return [cell for cell in cells if cell and key(cell) in seen]

    def _is_header(self, i: int) -> bool:
        said, evidence = self._options.header, self._header_evidence(i)
        if said is None and evidence is None:
            choices: Choices = {"if it is a header": ["--header"], "if it is data": ["--no-header"]}
            if self._is_one_short(i):
                skip = ["--skip-lines", self._lines[i].number]
                choices = {"if it names all but the first": ["--header"], "if not": skip}
                raise self._unclear(i, f"does not fill {self._width} columns", choices)
            raise self._unclear(i, "could be a header or data", choices)
        return bool(evidence) if said is None else said

    def _is_one_short(self, i: int) -> bool:
        """Whether a row lacks a cell for a column that has values."""
        is_short = len(self._row(i)) == self._width - 1
        return is_short and any(self._below(i)[-1].sample)

    def _header_evidence(self, i: int) -> bool | None:
        """Whether a row is a header, or None where the evidence is weak or conflicts."""
        row, missing = self._row(i), self._options.missing_words
        values = self._values_in(i)
        if len(row) < self._width and (values or self._is_one_short(i)):
            return False if any(map(is_number, row)) else None
        above_numbers = [row[j] for j in self._numeric if j < len(row)]
        words = [cell for cell in above_numbers if cell not in missing and not is_value(cell)]
        if values:
            return self._counts_columns(i, values, words)
        recurring = self._recurring(i)
        if words:
            # In "a,b,unknown" above "b,c,1.5", the word may as well be a bad value.
            is_known = any(words_of(word) & _COLUMN_WORDS for word in words)
            are_ids = len(recurring) == len(row) - len(above_numbers) > 0
            is_data = any(word in column.sample for column in self._below(i) for word in words)
            return None if (are_ids or is_data) and not is_known else True
        if _names_columns(row):
            if _are_twins(row) and recurring:
                return False
            return None if recurring or self._recurring(i, by_shape=True) else True
        if recurring or (not _are_twins(row) and self._recurring(i, by_shape=True)):
            return False
        return False if len(above_numbers) == len(row) else None

    def _counts_columns(self, i: int, values: list[str], words: list[str]) -> bool | None:
        """Whether a row with numbers is a header such as pandas' 0, 1, 2. None means unclear."""
        row = self._row(i)
        later = self._below(i)
        is_named = not self._recurring(i)
        if values != list(map(str, range(len(values)))) or not later[0].sample:
            may_be_header = (is_named and _names_columns(row)) or len(words) > len(values)
            return None if may_be_header else False
        is_named = is_named and any(words_of(cell) & _COLUMN_WORDS for cell in row)
        is_series = len(values) > 1  # A lone 0 counts nothing.
        has_fractions = [all("." in cell for cell in column.sample) for column in later]
        if row[0] == "" or (is_series and (is_named or (all(has_fractions) and not words))):
            return True
        pairs = zip(has_fractions, row, strict=False)
        is_unlike_data = any(is_real and cell in values for is_real, cell in pairs)
        # Edges often start with 0 1, or 0 1 2 with a weight. A longer count is rarely data.
        is_long = len(values) > 3
        return None if is_unlike_data or is_named or is_long or (words and is_series) else False

    def _header_names(self, i: int) -> list[str | None]:
        row = [""] * self._is_one_short(i) + self._row(i) + [""] * self._width
        first, *others = (names.column_name(name) if name else None for name in row[: self._width])
        return [first or "", *others]

    def _commented_names(self, comment: bytes) -> list[str]:
        """Returns the names in a last comment line, where `numpy.savetxt` writes its header."""
        tidy = self._syntax.tidy(re.sub(rb"^\s*%s+" % _COMMENT, b"", comment))
        if self._syntax.count_cells(tidy) != self._width:
            return []
        row = self._syntax.row(tidy)
        # Between spaces, any sentence would pass for a header.
        if self._syntax.delimiter == SPACES and not _names_columns(row):
            return []
        return row if all(re.fullmatch(r"[^\W\d][\w.-]*", name) for name in row) else []

    def _unclear(self, i: int, cause: str, choices: Choices) -> DatasetError:
        line = self._lines[i]
        place = f"{self._path}, line {line.number}: {line.text.decode().rstrip()[:40]!r}"
        shown = range(min(i + SHOWN_ROWS, len(self._lines)))
        rows = [self._row(j)[:SHOWN_COLUMNS] for j in shown]
        return self._options.unclear(f"{place} {cause}", choices, rows)


def _names_columns(row: list[str]) -> bool:
    """Whether a row has the names that columns usually have."""
    known = [words for cell in row if (words := words_of(cell) & _COLUMN_WORDS)]
    is_numbered = any(re.search(r"\d\d|[3-9]", cell) for cell in row if words_of(cell) & _NEVER_IDS)
    if any(words & _NEVER_IDS for words in known) and not is_numbered:
        return True
    return len(known) >= min(2, len(row)) and not any(re.search(r"\d\d|[3-9]", c) for c in row[:2])


def _is_plain_header(row: list[str]) -> bool:
    return _names_columns(row) and not re.search(r"\d", "".join(row))


def _are_twins(row: list[str]) -> bool:
    """Whether a row starts like gene1,gene2, which may name two columns or two nodes."""
    return re.match(r"(\D+)[01],\1[12],", ",".join([*row, ""])) is not None
