"""Parquet files as sheets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from featstore.datasets.sheets import Column, Sheet, as_ticks, is_list, is_saved_index
from featstore.datasets.tables import CHUNK_BYTES, DatasetError, ahead


class ParquetSheet(Sheet):
    """A file, or a folder of parts in the order of the numbers in their names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._parts = _parts_in(path) if path.is_dir() else [path]
        if not self._parts:
            raise DatasetError(f"{path}: is a folder with no .parquet files")
        first = next(self._read(None, 100), None)
        if first is None:
            raise DatasetError(f"{path}: has no rows")
        self._names = first.schema.names
        self._rows = max(CHUNK_BYTES * len(first) // max(first.nbytes, 1), 1)
        self.columns = []
        for i, (name, values) in enumerate(zip(self._names, first.columns, strict=True)):
            lists = is_list(values.type)
            items = [] if lists else [v for v in as_ticks(values).to_pylist() if v is not None]
            text = any(isinstance(value, str) for value in items)
            name = "" if is_saved_index(name) else name
            self.columns.append(Column(i, name, list(map(str, items)), text, lists))
        self.columns.sort(key=lambda column: column.name != "")  # pandas puts its index last.

    def _read(self, names: list[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        from pyarrow.parquet import ParquetFile

        for part in self._parts:
            try:
                with ParquetFile(part, buffer_size=1 << 16, pre_buffer=False) as file:
                    if missing := set(names or ()) - set(file.schema_arrow.names):
                        raise DatasetError(f"{part}: lacks the column {min(missing)!r}")
                    yield from file.iter_batches(rows, columns=names)
            except (pa.ArrowException, OSError) as error:
                cause = str(error).splitlines()[0]
                raise DatasetError(f"{part}: not a whole Parquet file ({cause})") from None

    def _batches(self, types: dict[int, pa.DataType]) -> Iterator[list[pa.Array]]:
        names = [self._names[i] for i in types]
        for batch in ahead(self._read(names, self._rows)):
            yield [batch.column(name) for name in names]


def _parts_in(folder: Path) -> list[Path]:
    """Dask writes part.2 and part.10, which as text would sort the other way round."""
    return sorted(
        folder.glob("[!._]*.parquet"),
        key=lambda part: (re.sub(r"\d+", lambda digits: digits[0].zfill(40), part.name), part),
    )
