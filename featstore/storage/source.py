"""A table as its owner stores it: consecutive shards of any kinds and sizes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from featstore.dtypes import Ids
from featstore.storage.arrays import FlatShard, shard_of_array, shard_of_tensor
from featstore.storage.files import FileShard, RawFile, open_file
from featstore.storage.reader import DiskReader
from featstore.storage.shard import MemoryShard, Shard, check_shape
from featstore_kernels.gather import SegmentTable

ShardLike = str | os.PathLike[str] | RawFile | Tensor | NDArray[Any] | Shard
SourceLike = ShardLike | Sequence[ShardLike]


class Source:
    def __init__(self, source: SourceLike, writable: bool) -> None:
        given = list(source) if isinstance(source, list | tuple) else [source]
        if not given:
            raise ValueError("a feature needs at least one shard")
        self.parts = [_with_absolute_path(part) for part in given]
        """What was given, in a form that another process can open."""
        shards = [_open(part, i, writable) for i, part in enumerate(self.parts)]
        first = shards[0]
        for shard in shards:
            if (shard.dtype, shard.row_shape) != (first.dtype, first.row_shape):
                raise ValueError(
                    f"shards must agree, but {first.name} has rows of {first.dtype} "
                    f"{tuple(first.row_shape)} and {shard.name} of {shard.dtype} "
                    f"{tuple(shard.row_shape)}"
                )
        self.dtype, self.row_shape, self.row_bytes = first.dtype, first.row_shape, first.row_bytes
        self.shards = [shard for shard in shards if shard.num_rows]
        self.num_rows = sum(shard.num_rows for shard in shards)
        check_shape(f"{len(shards)} shards", (self.num_rows, *self.row_shape), self.dtype)
        self.bounds: Ids = np.cumsum(
            [0, *(shard.num_rows for shard in self.shards)], dtype=np.int64
        )
        kept = (part for part, shard in zip(self.parts, shards, strict=True) if shard.num_rows)
        self._tensors = {
            i: (part.detach(), part.data_ptr())
            for i, part in enumerate(kept)
            if isinstance(part, Tensor)
        }
        self.flat = self._flat_table()
        """All the shards, if the CPU's kernels can write them in place."""

    @property
    def has_moved(self) -> bool:
        """`share_memory_`, which sending a tensor to a process calls, frees its old memory."""
        for tensor, address in self._tensors.values():  # noqa: SIM110 (this is on every read)
            if tensor.data_ptr() != address:
                return True
        return False

    def follow_tensors(self) -> None:
        for i, (tensor, _) in self._tensors.items():
            self.shards[i] = shard_of_tensor(tensor, self.shards[i].name)
            self._tensors[i] = tensor, tensor.data_ptr()
        self.flat = self._flat_table()

    def open_reader(
        self, staging_bytes: int, report: Callable[[int, int], None]
    ) -> DiskReader | None:
        files = [
            (int(start), shard)
            for start, shard in zip(self.bounds, self.shards, strict=False)
            if isinstance(shard, FileShard) and shard.size
        ]
        return DiskReader(files, staging_bytes, report) if files else None

    def fetch(self, rows: Ids, out: Tensor, positions: Ids, reader: DiskReader | None) -> None:
        """`out[positions] = table[rows]`, for sorted `rows` and `out` on the host."""
        parts = self._split(rows)
        in_memory = [part for part in parts if isinstance(part[0], MemoryShard)]
        if in_memory:
            in_files = np.ones(len(rows), np.bool_)
            for shard, start, span in in_memory:
                cast(MemoryShard, shard).fetch(rows[span] - start, out, positions[span])
                in_files[span] = False
            rows, positions = rows[in_files], positions[in_files]
        if reader is not None:
            reader.fetch(rows, out.data_ptr(), positions)
        for shard, _, _ in parts:
            shard.check_current()

    def read_at_hand(self, first: int, out: Tensor) -> int:
        """`Shard.read_at_hand`, for rows of any shards."""
        done, count = 0, len(out)
        for i in range(self.bounds.searchsorted(first, "right") - 1, len(self.shards)):
            shard, start = self.shards[i], int(self.bounds[i])
            if done == count or first + done < start:  # Or the shard before fell short.
                break
            rest = out[done : start + shard.num_rows - first]
            done += shard.read_at_hand(first + done - start, rest)
            shard.check_current()
        return done

    def check_writable(self, rows: Ids) -> None:
        for shard, _, _ in self._split(rows):
            if shard.refusal:
                raise PermissionError(f"cannot update {shard.name}: {shard.refusal}")

    def write(self, rows: Ids, values: Tensor) -> None:
        """Stores host `values` at the sorted, distinct `rows`."""
        for shard, start, span in self._split(rows):
            shard.write(rows[span] - start, values[span])

    def flush(self) -> None:
        _call_all(shard.flush for shard in self.shards)

    def close(self) -> None:
        shards, self.shards, self.parts, self._tensors = self.shards, [], [], {}
        self.flat = None
        _call_all(shard.close for shard in shards)

    def _split(self, rows: Ids) -> list[tuple[Shard, int, slice]]:
        """Each shard that holds some of the sorted `rows`, its first row, and which ones."""
        if len(self.shards) == 1 and len(rows):
            return [(self.shards[0], 0, slice(None))]
        cuts = rows.searchsorted(self.bounds)
        return [
            (self.shards[i], int(self.bounds[i]), slice(cuts[i], cuts[i + 1]))
            for i in np.flatnonzero(cuts[1:] > cuts[:-1])
        ]

    def _flat_table(self) -> SegmentTable | None:
        flat = [
            shard.segment
            for shard in self.shards
            # Values could share a mapped file's memory at another address.
            if type(shard) is FlatShard
            and not (shard.refusal or isinstance(shard.array, np.memmap))
        ]
        is_flat = len(flat) == len(self.shards) and self.row_bytes
        return SegmentTable(flat, self.row_bytes) if is_flat else None


def _call_all(calls: Iterable[Callable[[], None]]) -> None:
    """One file's failure must not keep the others' rows from the disk."""
    with contextlib.ExitStack() as stack:
        for call in reversed(list(calls)):
            stack.callback(call)


def _with_absolute_path(part: Any) -> Any:
    if isinstance(part, RawFile):
        return dataclasses.replace(part, path=_with_absolute_path(part.path))
    if isinstance(part, str | os.PathLike):
        return os.path.join(os.getcwd(), os.path.expanduser(part))
    return part


def _open(part: Any, index: int, writable: bool) -> Shard:
    if isinstance(part, Shard):
        return part
    if isinstance(part, str | RawFile):
        return open_file(part, writable)
    if isinstance(part, Tensor):
        return shard_of_tensor(part, f"shard {index}")
    if isinstance(part, np.ndarray):
        return shard_of_array(part, f"shard {index}")
    raise TypeError(
        f"shard {index} is of type {type(part).__name__}; "
        "expected a .npy path, an fs.RawFile, a tensor or an array"
    )
