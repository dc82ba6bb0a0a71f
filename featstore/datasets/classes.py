"""Labels as users write them, turned into what a loss function takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featstore.datasets.limit import MemoryLimit
from featstore.datasets.roles import Selection
from featstore.datasets.sheets import MISSING
from featstore.datasets.tables import Array, DatasetError


@dataclass(frozen=True)
class Labels:
    values: Array
    """A row for each row of the file."""
    known: Array
    metadata: dict[str, Any]


def read_labels(selection: Selection, regression: bool, limit: MemoryLimit) -> Labels:
    sheet, columns = selection.sheet, selection.values
    if len(columns) == 1 and columns[0].is_text and not regression:
        return _named(selection)
    chunks, size = [], 0
    table = sheet.numbers(columns, np.float64, missing_is_nan=True)
    for start, chunk in table.numbered():
        is_huge = np.abs(chunk) > np.finfo(np.float32).max
        table.require(~is_huge, start, chunk, "the label is {}, which is too large")
        size += chunk.nbytes + 8 * len(chunk)
        limit.check(3 * size, f"{sheet.path}: splitting its labels")
        chunks.append(chunk)
    values = np.concatenate(chunks)
    del chunks
    known = ~np.isnan(values).all(axis=1)
    if not known.any():
        raise DatasetError(f"{sheet.path}: holds no labels")
    values = values[:, 0] if values.shape[1] == 1 else values
    present = values[known]
    if regression or not (present == np.floor(present)).all():
        return Labels(values.astype(np.float32), known, {"name": "node_regression"})
    classes = np.unique(present).astype(np.int64)
    whole = np.nan_to_num(values).astype(np.int64)
    if whole.ndim == 2:
        return Labels(whole, known, _classification(whole.shape[1]))
    if classes[0] == -1 and classes.tolist() not in ([-1], [-1, 1]):
        known, classes = known & (whole != -1), classes[1:]
    if classes[0] >= 0 and classes[-1] < 2 * len(classes) + 100:
        return Labels(whole, known, _classification(int(classes[-1]) + 1))
    # Codes such as years would make a classifier with thousands of unused outputs.
    return Labels(np.searchsorted(classes, whole), known, _classification(classes.tolist()))


def _named(selection: Selection) -> Labels:
    batches = selection.sheet.batches(selection.values, pa.string(), complete=False)
    coded = pa.chunked_array([values.dictionary_encode() for _, (values,) in batches])
    coded = coded.unify_dictionaries().combine_chunks()
    names = sorted(set(coded.dictionary.to_pylist()) - {*MISSING, "nan", "NaN"})
    classes = pc.index_in(coded.dictionary, pa.array(names, pa.string())).take(coded.indices)
    values = classes.fill_null(-1).to_numpy().astype(np.int64)
    return Labels(values, values >= 0, _classification(names))


def _classification(classes: int | list[Any]) -> dict[str, Any]:
    if isinstance(classes, int):
        return {"name": "node_classification", "num_classes": classes}
    return {**_classification(len(classes)), "class_names": classes}
