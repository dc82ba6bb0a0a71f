"""Files that declare their columns' types: Parquet, Arrow and JSON Lines."""

from __future__ import annotations

import re
from abc import abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json
import pyarrow.parquet as pq

from featstore.datasets import lazy_array
from featstore.datasets.lazy_array import DatasetError, ahead
from featstore.datasets.tabular import cells
from featstore.datasets.tabular.column import Column, column_name, sample_rows
from featstore.datasets.tabular.options import ReadOptions
from featstore.datasets.tabular.tabular_file import Read, TabularFile
from featstore.datasets.tabular.text_blocks import decode, read_blocks

# Arrow 17 and 18 can write past this buffer, which corrupts the heap (apache/arrow#43949). Without
# it, they hold a whole row group.
_PARQUET_BUFFER = 0 if pa.__version__.startswith(("17.", "18.")) else 1 << 16


class _TypedFile(TabularFile):
    format_name: str

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.files, self.options, self.columns = (path,), options, []
        self._names: list[str] = []
        first = next((batch for batch in self._checked_read(None) if len(batch)), None)
        if first is None:
            return
        self._names = first.schema.names
        if (repeated := Counter(self._names).most_common(1)[0])[1] > 1:
            raise DatasetError(f"{path}: has several columns named {repeated[0]!r}")
        self._rows = max(lazy_array.CHUNK_BYTES * len(first) // max(first.nbytes, 1), 1)
        first = first.slice(0, sample_rows(first.num_columns))
        self.columns = [
            Column(i, column_name(name), _as_text(values), options.missing_words, values.type)
            for i, (name, values) in enumerate(zip(self._names, first.columns, strict=True))
        ]
        self.columns.sort(key=lambda column: column.name != "")  # pandas puts its index last.

    @abstractmethod
    def _read(self, names: list[str] | None) -> Iterator[pa.RecordBatch]:
        """Yields batches with at least these columns. Without names, the first may be short."""

    def stored_batches(self, reads: Sequence[Read]) -> Iterator[list[pa.Array]]:
        names = [self._names[read.column.index] for read in reads]
        for batch in ahead(self._checked_read(list(dict.fromkeys(names)))):
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            yield [arrays[name] if name in arrays else pa.nulls(len(batch)) for name in names]

    def _checked_read(self, names: list[str] | None) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._read(names)
        except (pa.ArrowException, OSError) as error:
            cause = str(error).splitlines()[0]
            raise DatasetError(f"{self.path}: not a whole {self.format_name} ({cause})") from None


def _as_text(values: pa.Array) -> list[str]:
    """Returns a sample's cells as text. A list is described by its length."""
    if cells.is_list(values.type):
        lengths = pc.list_value_length(values).to_pylist()
        return ["" if length is None else f"[{length} values]" for length in lengths]
    with suppress(*cells.BAD_CELL):
        values = values.cast(pa.string())
    return ["" if value is None else str(value) for value in values.to_pylist()]


class ParquetFile(_TypedFile):
    format_name = "Parquet file"

    def _read(self, names: list[str] | None) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(self.path, buffer_size=_PARQUET_BUFFER, pre_buffer=False) as file:
            rows = self._rows if names else sample_rows(len(file.schema_arrow))
            yield from file.iter_batches(rows, columns=names)


class ArrowFile(_TypedFile):
    """Arrow's file format, also called Feather, or its stream format, which Hugging Face saves."""

    format_name = "Arrow file"

    def _read(self, names: list[str] | None) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self.path)) as file:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            if is_stream:
                yield from pa.ipc.open_stream(file)
            else:
                reader = pa.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))


class JsonLinesFile(_TypedFile):
    format_name = "JSON Lines file"

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._keys: set[str] = set()
        super().__init__(path, options)

    def notes(self) -> list[str]:
        late = sorted(self._keys - set(self._names))
        return [f"{self.path}: left out {key!r}, which its first rows lack" for key in late]

    def describe_row(self, row: int) -> str:
        return f"{self.path}, record {row + 1}"

    def _read(self, names: list[str] | None) -> Iterator[pa.RecordBatch]:
        first_line = 1
        for block in read_blocks(self.path, self.options):
            try:
                table = _parse_json(block)
            except pa.ArrowInvalid as error:
                raise self._find_bad_line(block, first_line, error) from None
            first_line += block.count(b"\n")
            self._keys.update(table.column_names)
            yield from table.to_batches()

    def _find_bad_line(self, block: bytes, first_line: int, error: Exception) -> DatasetError:
        lines = block.splitlines(keepends=True)

        def fails(count: int) -> bool:
            with suppress(pa.ArrowInvalid):
                return _parse_json(b"".join(lines[: count + 1])) is None
            return True

        at = min(bisect_left(range(len(lines)), True, key=fails), len(lines) - 1)
        place = f"{self.path}, line {first_line + at}"
        # Arrow counts rows from the start of a block, which would mislead.
        cause = re.sub(r"\.? in row \d+", "", str(error).splitlines()[0])
        choices = {"if the line is not data": ["--skip-lines", first_line + at]}
        shown = [[decode(lines[at], place, self.options).rstrip()]]
        return self.options.unclear(f"{place}: {cause}", choices, shown)


def _parse_json(text: bytes) -> pa.Table:
    if text.isspace():
        return pa.table({})
    settings = arrow_json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    table = arrow_json.read_json(pa.BufferReader(text), settings)
    table.validate(full=True)  # The parser does not check that text is UTF-8.
    return table
