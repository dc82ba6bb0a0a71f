"""Delimited text of any size, compressed or not. Arrow parses it, a block to a thread."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from featstore.datasets.dialect import SPACES, sniff
from featstore.datasets.sheets import SAMPLE_ROWS, Sheet
from featstore.datasets.tables import DatasetError

BLOCK_BYTES = 2 << 20
_LONGEST_LINE = 16 << 20
_MOST_THREADS = 4


class TextSheet(Sheet):
    def __init__(self, path: Path, header: bool | None = None) -> None:
        self.path = path
        lines = _head(self._blocks()).splitlines()[: 2 * SAMPLE_ROWS]
        texts = [self._decode(line, number) for number, line in enumerate(lines, 1)]
        self._dialect = dialect = sniff(path, texts, header)
        self.columns = dialect.columns
        self._is_blank = re.compile(dialect.blank.encode()).match
        # Columns that were empty in the sample must stay so, or their values would be lost.
        unused = set(range(dialect.width)) - {column.index for column in self.columns}
        self._unused = dict.fromkeys(unused, pa.null())
        self._rows_in_block: dict[int, int] = {}

    def _blocks(self) -> Iterator[bytes]:
        """Whole lines at a time."""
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
        """Clean blocks go straight to their types. Others are tidied, and read as text."""
        arrays = None
        as_text = dict.fromkeys(types, pa.string())
        # A comment in a column that is left out, or is text, would parse.
        checks_itself = types.get(0, pa.string()) != pa.string()
        if checks_itself or not any(mark in block for mark in (b"#", b"%", b"//")):
            arrays = self._read(block, types)
        if arrays is None or any(array.null_count for array in arrays):
            tidy = self._tidy(block)
            arrays = self._read(tidy, types) or self._read(tidy, as_text)
            if arrays is None:
                raise self._find_fault(index)
            if self._dialect.decimal_comma:
                arrays = [
                    array if array.type == kind else pc.replace_substring(array, ",", ".")
                    for array, kind in zip(arrays, types.values(), strict=True)
                ]
        self._rows_in_block[index] = len(arrays[0])
        return arrays

    def _read(self, block: bytes, types: dict[int, pa.DataType]) -> list[pa.Array] | None:
        if not block:
            return [pa.array([], kind) for kind in types.values()]
        names = [str(i) for i in range(self._dialect.width)]
        read = types | self._unused
        try:
            table = csv.read_csv(
                pa.py_buffer(block),
                csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
                csv.ParseOptions(delimiter=self._dialect.delimiter),
                csv.ConvertOptions(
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
        lines = [line for line in block.splitlines() if not self._is_blank(line)]
        if b"# " in block:
            lines = [line if b'"' in line else re.sub(rb"[ \t]+# .*", b"", line) for line in lines]
        if self._dialect.delimiter == SPACES:
            lines = [b" ".join(line.split()) for line in lines]
        elif self._dialect.delimiter == "\t":
            lines = [line if b"\t" in line else b"\t".join(line.split()) for line in lines]
        return b"\n".join(lines)

    def _lines(self, index: int) -> Iterator[tuple[int, bytes]]:
        """A block's lines of data, with their numbers. Counting lines waits for an error."""
        blocks = self._data_blocks()
        before = sum(b.count(b"\n") or b.count(b"\r") for b in islice(blocks, index))
        numbered = enumerate(next(blocks).splitlines(), self._dialect.first_line + before + 1)
        return ((number, line) for number, line in numbered if not self._is_blank(line))

    def _find_fault(self, index: int) -> DatasetError:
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

    def place(self, row: int) -> str:
        index = 0
        while row >= self._rows_in_block.get(index, row + 1):
            row, index = row - self._rows_in_block[index], index + 1
        return f"{self.path}, line {next(islice(self._lines(index), row, None))[0]}"


def _head(blocks: Iterator[bytes]) -> bytes:
    """The first block, and more where lines are so long that it holds too few to judge by."""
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
