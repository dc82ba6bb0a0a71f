"""Delimited text of any size, compressed or not.

How a file is written is guessed from its first lines. Arrow then parses its blocks on threads.
"""

from __future__ import annotations

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from featstore.datasets.lazy_array import DatasetError
from featstore.datasets.tabular.tabular_file import (
    MISSING,
    SAMPLE_ROWS,
    Column,
    TabularFile,
    is_number,
    is_saved_index,
)

BLOCK_BYTES = 2 << 20
_LONGEST_LINE = 16 << 20
_MOST_THREADS = 4
_SPACES = " "
"""As a delimiter, this stands for any run of spaces and tabs."""
_COMMENT = r"(?:#(?![A-Z/0]+[!?]|N/A)|%|//)"
"""A spreadsheet's #N/A or #DIV/0! is a bad value, not a comment."""
_CAUTIOUS_COMMENT = rf"{_COMMENT}(?:[ \t#%]|$)"
"""The pattern of a comment where lines start with names, which may be hashtags."""
_HEADER_WORDS = {
    *("source", "src", "from", "head", "target", "dst", "dest", "destination", "to", "tail"),
    *("id", "node", "vertex", "name", "label", "labels", "class", "category"),
}
_DIGITS = re.compile(r"\d+")
_QUOTED = re.compile(r'"[^"]*"')
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d+)(e[-+]?\d+)?", re.I)


class TextFile(TabularFile):
    """A text file. `header` says whether its first line is one, where that is unclear."""

    def __init__(self, path: Path, header: bool | None = None) -> None:
        self.files = (path,)
        lines = _head(self._blocks()).splitlines()[: 2 * SAMPLE_ROWS]
        texts = [self._decode(line, number) for number, line in enumerate(lines, 1)]
        self._dialect = dialect = _guess_dialect(path, texts, header)
        self.columns = dialect.columns
        self._is_blank = re.compile(dialect.blank.encode()).match
        # Columns that were empty in the sample must stay so, or their values would be lost.
        unused = set(range(dialect.width)) - {column.index for column in self.columns}
        self._unused = dict.fromkeys(unused, pa.null())
        self._rows_in_block: dict[int, int] = {}

    def _blocks(self) -> Iterator[bytes]:
        """Yields the file's bytes in blocks of whole lines."""
        with pa.input_stream(str(self.path), compression="detect") as stream:
            try:
                rest = stream.read(3).removeprefix(b"\xef\xbb\xbf")
                while data := stream.read(BLOCK_BYTES):
                    end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
                    if end and len(data) == BLOCK_BYTES:
                        yield b"".join((rest, memoryview(data)[:end]))
                        rest = data[end:]
                    elif len(rest := rest + data) > _LONGEST_LINE:
                        raise DatasetError(f"{self.path}: has a line of over 16 MiB; is it text?")
            except OSError as error:
                raise DatasetError(f"{self.path}: cannot be read to its end ({error})") from None
        if rest:
            yield rest

    def _data_blocks(self) -> Iterator[bytes]:
        blocks = self._blocks()
        lines = _head(blocks)
        if skipped := self._dialect.first_line:
            lines = b"".join(lines.splitlines(keepends=True)[skipped:])
        yield lines
        yield from blocks

    def _batches(self, types: dict[int, pa.DataType]) -> Iterator[list[pa.Array]]:
        threads = min(pa.cpu_count(), _MOST_THREADS)
        blocks = enumerate(self._data_blocks() if types else ())
        pending: deque[Future[list[pa.Array]]] = deque()
        with ThreadPoolExecutor(threads, thread_name_prefix="featstore-parse") as pool:
            while True:
                for numbered in islice(blocks, 2 * threads - len(pending)):
                    pending.append(pool.submit(self._parse, *numbered, types))
                if not pending:
                    return
                yield pending.popleft().result()

    def _parse(self, index: int, block: bytes, types: dict[int, pa.DataType]) -> list[pa.Array]:
        """Parses a block straight to `types`, or else tidies it and perhaps reads it as text."""
        arrays = None
        as_text = dict.fromkeys(types, pa.string())
        # A comment line fails to parse only if the first column is read as numbers.
        rejects_comments = types.get(0, pa.string()) != pa.string()
        if rejects_comments or not any(mark in block for mark in (b"#", b"%", b"//")):
            arrays = self._read(block, types)
        if arrays is None or any(array.null_count for array in arrays):
            tidy = self._tidy(block)
            arrays = self._read(tidy, types) or self._read(tidy, as_text)
            if arrays is None:
                raise self._find_bad_line(index)
            if self._dialect.decimal_comma:
                arrays = [
                    array if array.type == kind else pc.replace_substring(array, ",", ".")
                    for array, kind in zip(arrays, types.values(), strict=True)
                ]
        self._rows_in_block[index] = len(arrays[0])
        return arrays

    def _read(self, block: bytes, types: dict[int, pa.DataType]) -> list[pa.Array] | None:
        """Returns the block's columns, or None if Arrow cannot parse it as it is."""
        if not block:
            return [pa.array([], kind) for kind in types.values()]
        names = [str(i) for i in range(self._dialect.width)]
        read = types | self._unused
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(block),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(block) + 1, column_names=names
                ),
                arrow_csv.ParseOptions(delimiter=self._dialect.delimiter),
                arrow_csv.ConvertOptions(
                    column_types={names[i]: kind for i, kind in read.items()},
                    include_columns=[names[i] for i in read],
                    null_values=["", " "],
                    decimal_point="," if self._dialect.decimal_comma else ".",
                ),
            )
        except pa.ArrowInvalid:
            return None
        # An unclosed quote swallows the lines after it.
        if b'"' in block and table.num_rows != sum(map(bool, block.splitlines())):
            return None
        return [_trimmed(column) for column in table.columns[: len(types)]]

    def _tidy(self, block: bytes) -> bytes:
        """Removes comments and blank lines, and makes runs of spaces one delimiter."""
        lines = [line for line in block.splitlines() if not self._is_blank(line)]
        if b"# " in block:
            lines = [line if b'"' in line else re.sub(rb"[ \t]+# .*", b"", line) for line in lines]
        if self._dialect.delimiter == _SPACES:
            lines = [b" ".join(line.split()) for line in lines]
        elif self._dialect.delimiter == "\t":
            lines = [line if b"\t" in line else b"\t".join(line.split()) for line in lines]
        return b"\n".join(lines)

    def _lines(self, index: int) -> Iterator[tuple[int, bytes]]:
        """Yields a block's lines of data with their numbers, which only an error needs."""
        blocks = self._data_blocks()
        before = sum(b.count(b"\n") or b.count(b"\r") for b in islice(blocks, index))
        numbered = enumerate(next(blocks).splitlines(), self._dialect.first_line + before + 1)
        return ((number, line) for number, line in numbered if not self._is_blank(line))

    def _find_bad_line(self, index: int) -> DatasetError:
        """Finds by bisection the line of a block that does not parse, and returns its error."""
        as_text = {column.index: pa.string() for column in self.columns}
        width = len(as_text)
        lines = list(self._lines(index))
        while len(lines) > 1:
            half = lines[: len(lines) // 2]
            block = self._tidy(b"\n".join(line for _, line in half))
            parses = self._read(block, as_text) is not None
            is_closed = half[-1][1].count(b'"') % 2 == 0
            lines = lines[len(half) :] if parses and is_closed else half
        number, line = lines[0]
        text = self._decode(line, number)
        cause = "a quote is not closed" if text.count('"') % 2 else f"expected {width} columns"
        return DatasetError(f"{self.path}, line {number}: {cause} in {text[:60]!r}")

    def _decode(self, line: bytes, number: int) -> str:
        try:
            if b"\0" not in line:
                return line.decode()
        except UnicodeDecodeError:
            pass
        raise DatasetError(f"{self.path}, line {number}: not UTF-8 text")

    def describe_row(self, row: int) -> str:
        index = 0
        while row >= self._rows_in_block.get(index, row + 1):
            row, index = row - self._rows_in_block[index], index + 1
        return f"{self.path}, line {next(islice(self._lines(index), row, None))[0]}"


def _head(blocks: Iterator[bytes]) -> bytes:
    """Returns the first block, and more if its lines are too few to guess the dialect from."""
    head = b""
    for block in blocks:
        head += block
        if head.count(b"\n") >= 100 or len(head) > 2 * _LONGEST_LINE:
            break
    return head


def _trimmed(column: pa.ChunkedArray) -> pa.Array:
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if array.type != pa.string():
        return array
    array = pc.utf8_trim(array, ' \t"\xa0')
    return pc.if_else(pc.equal(array, ""), None, array)


@dataclass(frozen=True)
class _Dialect:
    """How a text file is written."""

    delimiter: str
    blank: str
    """The pattern of a line that holds no data."""
    decimal_comma: bool
    first_line: int
    """The index of the first line of data."""
    width: int
    columns: list[Column]


def _guess_dialect(path: Path, lines: list[str], header: bool | None) -> _Dialect:
    """Guesses the dialect. `header` counts only where the lines leave that question open."""
    if lines and lines[0].startswith("%%MatrixMarket"):
        raise DatasetError(f"{path}, line 1: Matrix Market files are not read; save it as .npz")
    dialect, depends_on_header = _try_dialect(path, lines, _COMMENT, False)
    if dialect.columns and dialect.columns[0].is_text:
        return _try_dialect(path, lines, _CAUTIOUS_COMMENT, header)[0]
    if depends_on_header and header is not False:
        return _try_dialect(path, lines, _COMMENT, header)[0]
    return dialect


def _try_dialect(
    path: Path, lines: list[str], comment: str, header: bool | None
) -> tuple[_Dialect, bool]:
    """Returns the dialect, and whether another value of `header` could change it."""
    blank = rf'[ \t]*($|{comment}|"*[,;|][ \t,;|"]*$)'
    is_blank = re.compile(blank).match
    numbers = list(islice((i for i, line in enumerate(lines) if not is_blank(line)), SAMPLE_ROWS))
    if not numbers:
        return _Dialect(",", blank, False, len(lines), 0, []), False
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
    depends_on_header = False
    if not (numeric and start):
        verdict = (_is_pandas_header if numeric else _is_text_header)(rows[start:])
        depends_on_header = verdict is None or not numeric
        if header is not None and depends_on_header:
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
    return _Dialect(delimiter, blank, decimal_comma, first_line, width, columns), depends_on_header


def _delimiter(lines: list[str]) -> str:
    lines = [_QUOTED.sub("x", line).strip(" ") for line in lines[len(lines) // 2 :]]
    # Tabs and spaces mix in files of numbers.
    if any(" " in line for line in lines) and all(map(is_number, " ".join(lines).split())):
        return _SPACES
    for delimiter in "\t;,|":
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            return delimiter
    return _SPACES if 10 * sum(" " in line for line in lines) >= 9 * len(lines) else ","


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == _SPACES or (delimiter == "\t" and delimiter not in line):
        line = delimiter.join(line.split())
    fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return list(map(str.strip, fields))


def _has_decimal_commas(rows: list[list[str]]) -> bool:
    """Whether numbers are written as 1,5. A value such as 1,500 could as well be thousands."""
    found = (_DECIMAL_COMMA.fullmatch(value) for row in rows for value in row if "," in value)
    return any(match and len(match[1]) != 3 for match in found)


def _is_numeric(values: tuple[str, ...]) -> bool:
    return any(map(is_number, values)) and not Column(0, None, values).is_text


def _count_preamble(rows: list[list[str]], width: int, numeric: list[int]) -> int:
    """Counts the rows of title and header, as far as the columns of numbers can tell."""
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
    """Whether a later row has one of `values`, or a value that differs from one only in digits."""
    wanted = {_DIGITS.sub("0", value) for value in values if value}
    return bool(wanted) and any(_DIGITS.sub("0", v) in wanted for row in later for v in row)


def _is_pandas_header(rows: list[list[str]]) -> bool | None:
    """Whether the first row is pandas' header 0, 1, 2..., or None if that is unclear."""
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
    """Returns the names in a last comment line, where `numpy.savetxt` writes its header.

    If spaces are the delimiter it returns none, as any sentence would pass for a header.
    """
    if not lines or delimiter == _SPACES:
        return []
    names = _split(re.sub(rf"\s*{_COMMENT}+", "", lines[-1], count=1) or " ", delimiter)
    return names if all(re.fullmatch(r"[^\W\d][\w.-]*", name) for name in names) else []
