"""Edges that come as a matrix, in which either the rows or the columns are the edges."""

from __future__ import annotations

import re
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featstore.datasets.array_files import ArrayFile, edge_array
from featstore.datasets.lazy_array import DatasetError, LazyArray, MemoryArray
from featstore.datasets.tabular import cells
from featstore.datasets.tabular.options import Choices, ReadOptions
from featstore.datasets.tabular.text_blocks import read_blocks

MOST_UNNAMED = 8
"""A table of edges with more columns than this, and no names for them, may be a matrix."""
_CHOICES: Choices = {
    "if rows are edges": ["--edge-columns", 1, 2],
    "if columns are": ["--transposed"],
}


def edges_as_rows(array: ArrayFile, options: ReadOptions) -> LazyArray:
    """Returns an array with a row for each edge. By PyG's custom, 2 by E has them as columns."""
    if options.transposed:
        return array.transposed()
    if array.shape[0] == 2 and options.edge_columns is None and not array.is_raw:
        if array.shape == (2, 2) and (rows := array.read())[0, 1] != rows[1, 0]:
            raise options.unclear(f"{array}: is 2 by 2", _CHOICES, rows.astype(str).tolist())
        return edge_array(array, rows_are_edges=True)
    if array.shape[0] < array.shape[-1] > MOST_UNNAMED and options.edge_columns is None:
        raise DatasetError(f"{array}: edges need the shape (2, E) or (E, 2), not {array.shape}")
    return array


def two_lines_of_ids(path: Path, options: ReadOptions) -> LazyArray | None:
    """Returns the edges of a text file that is a line of sources above a line of destinations."""
    if options.header or (options.edge_columns and not options.transposed):
        return None
    lines: list[bytes] = []
    with closing(read_blocks(path, options)) as blocks:
        while len(lines) < 3 and (block := next(blocks, None)):
            found = re.finditer(rb"(?<![^\r\n])[ \t]*[^#%\s][^\r\n]*", block)
            lines += [line[0].strip() for line, _ in zip(found, range(3), strict=False)]
    ends = None
    with suppress(*cells.BAD_CELL):
        rows = pc.split_pattern_regex(pa.array(lines, pa.binary()).cast(pa.string()), r"[,;\s]+")
        if len(rows) == 2 and len(rows[0]) == len(rows[1]):
            ids = cells.convert(rows.flatten(), pa.int64(), (), None)
            ends = ids.to_numpy().reshape(2, -1)
    if ends is None and options.transposed:
        raise DatasetError(f"{path}: --transposed needs two equally long lines of whole numbers")
    if ends is None or (ends.shape[1] < 3 and not options.transposed):
        return None
    if ends.shape[1] <= MOST_UNNAMED and not options.transposed:
        cause = f"{path}: is 2 by {ends.shape[1]}"
        raise options.unclear(cause, _CHOICES, ends.astype(str).tolist())
    return MemoryArray(np.ascontiguousarray(ends.T), path)
