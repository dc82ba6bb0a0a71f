"""The text files of datasets, whose columns need no guessing."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from featstore.datasets.tables import Array, Table

if TYPE_CHECKING:
    from featstore.datasets.sheets import Sheet


class CsvFile(Table):
    """A text file of numbers. The parser is imported only if the rows are read.

    The other arguments are those of `Sheet.numbers`.
    """

    def __init__(
        self, path: Path, dtype: DTypeLike | None = None, *, missing_is_nan: bool = False
    ) -> None:
        self.files, self._dtype, self._missing_is_nan = (path,), dtype, missing_is_nan
        self._sheet: Sheet | None = None

    def chunks(self) -> Iterator[Array]:
        from featstore.datasets.text import TextSheet

        self._sheet = sheet = TextSheet(self.files[0], header=False)
        return sheet.numbers(sheet.columns, self._dtype, self._missing_is_nan).chunks()

    def place(self, row: int) -> str:
        return self._sheet.place(row) if self._sheet else super().place(row)
