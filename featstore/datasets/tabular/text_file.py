"""Delimited text of any size, whose blocks Arrow parses on threads."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featstore.datasets.lazy_array import Array, DatasetError
from featstore.datasets.tabular.column import Column
from featstore.datasets.tabular.options import Choices, ReadOptions
from featstore.datasets.tabular.tabular_file import Read, TabularFile
from featstore.datasets.tabular.text_blocks import (
    LONGEST_LINE,
    count_lines,
    decode,
    read_blocks,
    records,
)
from featstore.datasets.tabular.text_layout import SPACES, find_layout, has_open_quote
from featstore_kernels.compiling import kernel

_MOST_THREADS = 4
_TOTAL = re.compile(rb'(?i)[\s,;|"]*(grand |sub)?(totals?|sum)\b *:?"?\s*[,;|\t ]')
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_PLAIN = {pa.int64(): re.compile(r"-?\d+"), pa.float64(): re.compile(r"[-+.,\deE]+|nan")}


class TextFile(TabularFile):
    """A file of delimited text, compressed or not."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.files, self.options = (path,), options
        with closing(read_blocks(path, options)) as blocks:
            head = _head(blocks)
        self.first_line = head[:200].partition(b"\n")[0].decode(errors="replace")
        self._layout = layout = find_layout(path, head, options)
        self.columns, self._syntax = layout.columns, layout.syntax
        self.has_header, self.shows_header = layout.header is not None, layout.shows_header
        # Columns that were empty in the sample must stay so, or their values would be lost.
        unused = set(range(layout.width)) - {column.index for column in self.columns}
        self._unused = dict.fromkeys(unused, pa.null())
        self._rows_in_block: dict[int, int] = {}
        self._comments_in_block: dict[int, int] = {}

    @property
    def may_be_one_column(self) -> bool:
        """Whether the lines look like 3,25."""
        is_pair = [column.kind for column in self.columns] == ["whole", "whole"]
        return is_pair and self._syntax.delimiter == "," and not self.has_header

    def keep_empty_rows(self) -> None:
        """Makes a line of delimiters a row, as it must be where a row's place is its id."""
        self._syntax = replace(self._syntax, skips_empty_rows=False)

    def notes(self) -> list[str]:
        skipped = sorted({*self._layout.titles, *self.options.skip_lines})
        notes = [f"{self.path}: skipped line {', '.join(map(str, skipped))}"] * bool(skipped)
        if comments := sum(self._comments_in_block.values()):
            notes.append(f"{self.path}: skipped {comments:,} comments or empty rows among the data")
        return notes

    def skipping(self, row: int) -> Choices:
        return {"if the line is not data": ["--skip-lines", self._line_of(row)]}

    def describe_row(self, row: int) -> str:
        return f"{self.path}, line {self._line_of(row)}"

    def stored_batches(self, reads: Sequence[Read]) -> Iterator[list[pa.Array]]:
        types = {read.column.index: self._parsed_type(read) for read in reads}
        threads = min(pa.cpu_count(), _MOST_THREADS)
        blocks = enumerate(self._data_blocks() if reads else ())
        pending: deque[Future[list[pa.Array]]] = deque()
        with ThreadPoolExecutor(threads, thread_name_prefix="featstore-parse") as pool:
            while True:
                for index, (block, is_last) in islice(blocks, 2 * threads - len(pending)):
                    pending.append(pool.submit(self._parse, index, block, is_last, reads, types))
                if not pending:
                    return
                yield pending.popleft().result()

    def with_commas_settled(self, column: Column) -> Column:
        # Where semicolons are the custom, 1.200 is usually twelve hundred.
        points = [value for value in column.values if "." in value]
        is_grouped = points and all(map(_GROUPED.fullmatch, points))
        if is_grouped and self._syntax.delimiter == ";" and not self.options.comma:
            choices = {
                "if it groups thousands": ["--comma", "decimal"],
                "if it is a decimal point": ["--comma", "thousands"],
            }
            cause = f"the point of {points[0]!r} in {column} can be read in several ways"
            raise self.unclear(cause, choices)
        return super().with_commas_settled(column)

    def _comma_meanings(self, column: Column) -> list[str]:
        meanings = super()._comma_meanings(column)
        # Spreadsheets separate columns with semicolons because their numbers have commas.
        if self._syntax.delimiter == ";" and "decimal" in meanings and "thousands" not in meanings:
            return ["decimal"]
        return meanings

    def _parsed_type(self, read: Read) -> pa.DataType:
        """Returns the type to parse a column as, which is text unless Arrow knows its numbers."""
        kind = pa.float64() if read.type == pa.float32() else read.type
        is_plain = kind in _PLAIN and all(map(_PLAIN[kind].fullmatch, read.column.values[:20]))
        return kind if is_plain and read.column.comma in (None, "decimal") else pa.string()

    def _data_blocks(self) -> Iterator[tuple[bytes, bool]]:
        """Yields the blocks from the first line of data on, and whether each is the last."""
        blocks = read_blocks(self.path, self.options)
        block, start = _head(blocks), 0
        for end in islice(re.finditer(rb"\r\n|\r|\n|\Z", block), self._layout.first_line - 1):
            start = end.end()
        block = block[start:]
        for following in blocks:
            yield block, False
            block = following
        # Spreadsheets pad a table's end with empty rows.
        filled = len(block.rstrip(b",;| \t\r\n"))
        yield block[:filled] + re.split(rb"[\r\n]", block[filled:], maxsplit=1)[0], True

    def _parse(
        self,
        index: int,
        block: bytes,
        is_last: bool,
        reads: Sequence[Read],
        types: dict[int, pa.DataType],
    ) -> list[pa.Array]:
        """Parses a block straight to `types`, or else tidies it and perhaps reads it as text."""
        self._check_for_other_rows(index, block, is_last)
        ids = [read for read in reads if read.is_id and read.type == pa.int64()]
        ids = ids if self.options.advises else []
        if ids and (
            re.match(rb"0[\dx]", block) or _has_leading_zeros(np.frombuffer(block, np.uint8))
        ):
            types = types | {read.column.index: pa.string() for read in ids}
        point = "," if any(read.column.comma == "decimal" for read in reads) else "."
        arrays = self._read(block, types, point) if self._is_tidy(block, types) else None
        if arrays is None or all(array.null_count for array in arrays):
            lines = records(block)
            tidy = [self._syntax.tidy(line) for line in lines if not self._syntax.blank.match(line)]
            self._comments_in_block[index] = sum(not line.isspace() for line in lines) - len(tidy)
            text, as_text = b"\n".join(tidy), dict.fromkeys(types, pa.string())
            arrays = self._read(text, types, point, len(tidy))
            arrays = arrays or self._read(text, as_text, point, len(tidy))
            if arrays is None:
                raise self._find_bad_line(index)
        self._rows_in_block[index] = len(arrays[0])
        by_index = dict(zip(types, arrays, strict=False))
        for read in ids:
            self._check_for_zeros(index, by_index[read.column.index])
        return [by_index[read.column.index] for read in reads]

    def _is_tidy(self, block: bytes, types: dict[int, pa.DataType]) -> bool:
        """Whether Arrow will either parse the block rightly as it is, or fail."""
        delimiter = self._syntax.delimiter
        if self._syntax.separator.decode() != delimiter:
            return False
        if b'"' in block and delimiter != SPACES and b' "' in block:
            return False
        if delimiter == SPACES and b"\t" in block:
            return False
        # A comment line fails to parse only if the first column is read as numbers.
        if types.get(0, pa.string()) != pa.string():
            return True
        return not any(mark in block for mark in (b"#", b"%", b"//"))

    def _read(
        self, text: bytes, types: dict[int, pa.DataType], point: str, rows: int | None = None
    ) -> list[pa.Array] | None:
        """Returns the columns, or None if Arrow cannot parse the text as it is."""
        with suppress(pa.ArrowInvalid):
            width, missing = self._layout.width, self.options.missing_words
            arrays = self._syntax.parse(text, width, types | self._unused, missing, point)
            if rows is None and b'"' in text:
                rows = sum(map(bool, text.splitlines()))
            # An unclosed quote swallows the lines after it.
            if rows in (None, len(arrays[0])):
                return arrays[: len(types)]
        return None

    def _check_for_other_rows(self, index: int, block: bytes, is_last: bool) -> None:
        """Stops at a second header or a row of totals, which would pass for rows of names."""
        header = self._layout.header
        if header and self.shows_header and header.strip(b'"')[:1] in block and header in block:
            for number, line in self._lines(index):
                if line.rstrip(b"\r\n") == header:
                    raise self._bad_line(number, line, "repeats the header")
        last = block[max(block.rfind(b"\n"), block.rfind(b"\r")) + 1 :]
        if is_last and _TOTAL.match(last) and not self.options.no_footer:
            *_, (number, line) = self._lines(index)
            choices = {"if it is data": ["--no-footer"]}
            raise self._bad_line(number, line, "looks like a row of totals", choices)

    def _check_for_zeros(self, index: int, ids: pa.Array) -> None:
        """Stops at an id such as 007, which as a number would be another id."""
        if ids.type == pa.string():
            at = pc.index(pc.match_substring_regex(ids, "^0[0-9xX]"), True).as_py()
            if at >= 0:
                number, line = next(islice(self._lines(index), at, None))
                choices = {"if ids are names": ["--string-ids"]}
                raise self._bad_line(number, line, "has an id with a leading zero", choices)

    def _lines(self, index: int) -> Iterator[tuple[int, bytes]]:
        """Yields a block's records of data with their line numbers, which only an error needs."""
        blocks = (block for block, _ in self._data_blocks())
        first = self._layout.first_line + sum(map(count_lines, islice(blocks, index)))
        lines = records(next(blocks))
        numbered = zip(accumulate(map(count_lines, lines), initial=first), lines, strict=False)
        return ((number, line) for number, line in numbered if not self._syntax.blank.match(line))

    def _line_of(self, row: int) -> int:
        index = 0
        while row >= self._rows_in_block.get(index, row + 1):
            row, index = row - self._rows_in_block[index], index + 1
        return next(islice(self._lines(index), row, None))[0]

    def _find_bad_line(self, index: int) -> DatasetError:
        """Finds by bisection the line of a block that does not parse, and returns its error."""
        as_text = {column.index: pa.string() for column in self.columns}
        lines = list(self._lines(index))
        while len(lines) > 1:
            half = lines[: len(lines) // 2]
            text = b"\n".join(self._syntax.tidy(line) for _, line in half)
            parses = self._read(text, as_text, ".", len(half)) is not None
            lines = lines[len(half) :] if parses and not has_open_quote(half[-1][1]) else half
        number, line = lines[0]
        if has_open_quote(line):
            return self._bad_line(number, line, "a quote is not closed in")
        return self._bad_line(number, line, f"expected {len(as_text)} columns in")

    def _bad_line(
        self, number: int, line: bytes, cause: str, choices: Choices | None = None
    ) -> DatasetError:
        place = f"{self.path}, line {number}"
        text = repr(decode(line, place, self.options).rstrip()[:60])
        cause = f"{cause} {text}" if cause.endswith(" in") else f"{text} {cause}"
        choices = {"if the line is not data": ["--skip-lines", number], **(choices or {})}
        return self.options.unclear(f"{place}: {cause}", choices, self.first_rows())


def _head(blocks: Iterator[bytes]) -> bytes:
    """Returns the first block, and more if its lines are too few to judge the file by."""
    head = b""
    for block in blocks:
        head += block
        if head.count(b"\n") >= 100 or len(head) > LONGEST_LINE:
            break
    return head


@kernel
def _has_leading_zeros(text: Array) -> bool:
    """Whether a cell after the first may start with 0 and a digit, or with hexadecimal's 0x."""
    found = False
    for i in range(len(text) - 2):  # With no branch, the loop is vectorised.
        before, after = text[i], text[i + 2]
        starts = (
            (before <= ord(","))
            | (before == ord(";"))
            | (before == ord("|"))
            | (before == ord(":"))
        )
        goes_on = ((after >= ord("0")) & (after <= ord("9"))) | (after == ord("x"))
        found |= starts & (text[i + 1] == ord("0")) & goes_on
    return found
