"""The ids that a dataset's nodes had in the files that it was converted from.

Arrow is slow to import, so it is imported only once an id is wanted.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from featstore.datasets.derived import entry_name
from featstore.datasets.lazy_array import Array, DatasetError
from featstore.datasets.memory_limit import MemoryLimit
from featstore.ids import as_integers, checked_ids

if TYPE_CHECKING:
    import pyarrow as pa

    from featstore.datasets.tabular.id_map import IdMap


def read_ids(files: Sequence[Path]) -> pa.Array:
    """Returns the id of each node, from at least one file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = []
    for path in files:
        with pq.ParquetFile(path) as file:
            columns += file.read().column("id").chunks
    return pa.concat_arrays(columns)


def write_ids(ids: pa.Array, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"id": ids}), path, use_dictionary=False)


def index_of(ids: pa.Array, limit: MemoryLimit) -> IdMap:
    """Returns a hash table that gives each of the distinct `ids` its position."""
    import pyarrow as pa

    from featstore.datasets.tabular.id_map import IdMap

    index = IdMap(pa.int64() if ids.type == pa.int64() else pa.string(), limit)
    index.rows(ids, add=True)
    return index


class OriginalIds:
    """Maps the nodes of one type to their ids and back. With no files, an id is its node."""

    def __init__(self, files: Sequence[Path], count: int) -> None:
        self._files, self._count = files, count
        self._stamp = entry_name(Path("/"), "ids", files)
        self._lock = threading.RLock()
        self._ids: pa.Array | None = None
        self._index: IdMap | None = None

    def ids_of(self, nodes: Any) -> Array:
        given = as_integers(nodes, "nodes")
        rows = checked_ids(given, self._count, "the dataset", "nodes")
        ids = self._all().take(rows).to_numpy(zero_copy_only=False) if self._files else rows
        return np.array(ids).reshape(given.shape)

    def nodes_of(self, ids: Any, default: int | None) -> Tensor:
        import pyarrow as pa

        if self._files and self._all().type != pa.int64():
            given = np.asarray(ids, object)
            if not all(isinstance(name, str) for name in given.flat):
                raise TypeError("this dataset's ids are names, so give them as strings")
            wanted = pa.array(given.ravel(), pa.large_string())
        else:
            wanted = pa.array((given := as_integers(ids, "ids")).ravel()).cast(pa.int64())
        nodes = self._lookup().rows(wanted) if self._files else wanted.to_numpy().copy()
        if (is_unknown := (nodes < 0) | (nodes >= self._count)).any():
            if default is None:
                raise KeyError(f"no node has the id {wanted[int(is_unknown.argmax())].as_py()!r}")
            nodes[is_unknown] = default
        return torch.from_numpy(nodes.reshape(given.shape))

    def __reduce__(self) -> tuple[Any, ...]:
        return OriginalIds, (self._files, self._count), {"_stamp": self._stamp}

    def _all(self) -> pa.Array:
        with self._lock:
            if self._ids is None:
                ids = read_ids(self._files)
                if entry_name(Path("/"), "ids", self._files) != self._stamp:
                    raise DatasetError(f"{self._files[0]}: has changed; open the dataset again")
                self._ids = ids
            return self._ids

    def _lookup(self) -> IdMap:
        with self._lock:
            self._index = self._index or index_of(self._all(), MemoryLimit())
            return self._index
