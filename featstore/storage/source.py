"""A table as its owner stores it, in shards of any kinds and sizes, and the way to its rows."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import itertools
import os
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from featstore.dtypes import Ids
from featstore.ids import as_integers, sort_together
from featstore.runtime.devices import HOST, Device, PinnedRows
from featstore.stats import Counters
from featstore.storage import packed
from featstore.storage.arrays import FlatShard, as_bytes, shard_of_array, shard_of_tensor
from featstore.storage.files import FileShard, RawFile, open_file
from featstore.storage.packed import PackedCopy, PackedRows
from featstore.storage.reader import DiskReader
from featstore.storage.shard import Shard, check_shape
from featstore.storage.shared_pass import Delivery, SharedPass
from featstore.storage.watches import CountingWatch, TensorWatch, Watch, changed_under_ranks
from featstore_kernels.gather import SegmentTable, scatter

ShardLike = str | os.PathLike[str] | RawFile | Tensor | NDArray[Any] | Shard
SourceLike = ShardLike | Sequence[ShardLike]
STAGING_FLOOR = 1 << 20
LOADING_STAGING = 8 << 20
# A read that takes this part of a pass over the file saves over a sixth if two others join it.
_LEAST_SHARED_PART = 1 / 8
_LOADING_ROWS = 1 << 18
_FEW_SHARDS = 8


class RowSource:
    """Fetches and writes the sorted rows of a table, whichever shards they lie in."""

    def __init__(self, source: SourceLike, writable: bool) -> None:
        given = list(source) if isinstance(source, list | tuple) else [source]
        if not given:
            raise ValueError("a feature needs at least one shard")
        self.parts: list[Any] = [_with_absolute_path(part) for part in given]
        """What was given, in a form that another process can open."""
        shards = [_open(part, f"shard {i}", writable) for i, part in enumerate(self.parts)]
        first = shards[0]
        for shard in shards:
            if shard.row_type != first.row_type:
                raise ValueError(
                    f"shards must agree, but {first.name} has rows of {first.row_type.describe()} "
                    f"and {shard.name} of {shard.row_type.describe()}"
                )
        self.row_type = first.row_type
        self.dtype, self.row_shape, self.row_bytes = first.dtype, first.row_shape, first.row_bytes
        self.shards = [shard for shard in shards if shard.num_rows]
        total = sum(shard.num_rows for shard in shards)
        check_shape(f"{len(shards)} shards", (total, *self.row_shape), self.dtype)
        self._count_rows()
        self._parts_with_rows = [p for p, s in zip(self.parts, shards, strict=True) if s.num_rows]
        self._writable = writable
        self._guards_of_shares: list[object] | None = None
        self.packed: PackedCopy | None = None
        self._may_be_packed = True
        self._index_shards()

    @property
    def has_moved(self) -> bool:
        """Whether a tensor has given up the memory that its shard points to."""
        return any(watch.has_moved for watch in self._counting_watches)

    def has_changed(self, ids: Any = None) -> bool:
        """Whether someone else has changed it. The unchecked `ids` may narrow the question."""
        watches = self._watches
        if len(watches) > _FEW_SHARDS and isinstance(ids, Tensor) and ids.is_cpu:
            watches = self._watches_for(ids)
        for watch in watches:  # noqa: SIM110 (this is on every read)
            if watch.has_changed():
                return True
        return False

    def catch_up(self) -> None:
        """Accepts all changes. Raises if a shard is no longer a table of its shape and dtype."""
        try:
            for i, shard in enumerate(self.shards):
                if shard.watch and shard.watch.has_changed():
                    if self._guards_of_shares is not None:
                        raise changed_under_ranks(shard.name)
                    if isinstance(shard, FileShard):
                        self._discard_packed()
                    if not shard.watch.catch_up():
                        self.shards[i] = self._reopened(i)
                        shard.close()
        finally:
            self._index_shards()

    def guard(self, copied: Iterable[bool]) -> list[object]:
        """`Watch.guard` for the shards that are marked."""
        marked = itertools.compress(self.shards, copied)
        return [shard.watch.guard() for shard in marked if shard.watch]

    def can_sign(self) -> bool:
        return all(watch.can_sign() for watch in self._watches)

    def join_group(self, signature: int, accepted: Container[int]) -> None:
        """`Watch.join_group`. From now on a change from outside raises, as ranks hold copies."""
        for watch in self._watches:
            watch.join_group(signature, accepted)
        if accepted:  # Other ranks will write, unnoticed.
            self._may_be_packed = False
            self._discard_packed()
        self._guards_of_shares = self.guard(itertools.repeat(True))

    def announce_write(self) -> None:
        """Tells the memory's other users of our own write, which to this source is no change."""
        for watch in self._counting_watches:
            watch.announce_write()
        for watch in self._counting_watches:  # Only now, as views of the same memory share a count.
            watch.catch_up()

    @property
    def files(self) -> list[tuple[int, FileShard]]:
        """The shards that the disk reader reads, each with its first row."""
        pairs = zip(self.bounds.tolist(), self.shards, strict=False)
        return [(row, shard) for row, shard in pairs if isinstance(shard, FileShard) and shard.size]

    def find_packed(self) -> None:
        """Looks for a packed copy of the files as they are now, and removes any older ones."""
        self.packed = None
        if not (self._may_be_packed and self.files) or self.has_changed():
            return
        for folder in reversed(packed.folders(self.files, self.num_rows)):
            packed.remove_outdated(folder)
            if os.path.isdir(folder):
                self.packed = PackedCopy(folder, self.num_rows, self.row_bytes)

    def open_reader(
        self, staging_bytes: int, report: Callable[[int, int], None], copy: PackedRows | None = None
    ) -> DiskReader | None:
        return DiskReader(files, staging_bytes, report, copy) if (files := self.files) else None

    def fetch(self, rows: Ids, out: Tensor, positions: Ids, reader: DiskReader | None) -> int:
        """`out[positions] = table[rows]` on the host. Returns how many rows waited for a disk."""
        parts, in_files, waited = self._split(rows), np.ones(len(rows), np.bool_), 0
        for shard, start, span in parts:
            if not isinstance(shard, FileShard):
                waited += shard.fetch(rows[span] - start, out, positions[span])
                in_files[span] = False
        if reader is not None:
            if not in_files.all():
                rows, positions = rows[in_files], positions[in_files]
            reader.fetch(rows, out.data_ptr(), positions)
            waited += len(rows)
        for shard, _, _ in parts:
            shard.check_layout()
        return waited

    def check_layout(self, rows: Ids) -> None:
        """`Shard.check_layout`, for the shards of these sorted rows."""
        for shard, _, _ in self._split(rows):
            shard.check_layout()

    def count_on_disk(self, rows: Ids) -> int:
        return sum(len(rows[span]) for shard, _, span in self._split(rows) if shard.on_disk)

    def hold(self, rows: Ids) -> contextlib.ExitStack:
        """`Shard.hold`, for rows of any shards. They are held until the result is closed."""
        with contextlib.ExitStack() as held:
            for shard, start, span in self._split(rows):
                held.enter_context(shard.hold(rows[span] - start))
            return held.pop_all()

    def read_from_page_cache(self, first: int, out: Tensor) -> int:
        """`Shard.read_from_page_cache`, for rows of any shards."""
        done, count = 0, len(out)
        for i in range(self.bounds.searchsorted(first, "right") - 1, len(self.shards)):
            shard, start = self.shards[i], int(self.bounds[i])
            if done == count or first + done < start:  # All is read, or the last shard fell short.
                break
            rest = out[done : start + shard.num_rows - first]
            done += shard.read_from_page_cache(first + done - start, rest)
            shard.check_layout()
        return done

    def check_writable(self, rows: Ids) -> None:
        for shard, _, _ in self._split(rows):
            if shard.read_only_reason:
                raise PermissionError(f"cannot update {shard.name}: {shard.read_only_reason}")

    def write(self, rows: Ids, values: Tensor) -> None:
        """Stores host `values` at the sorted, distinct `rows`."""
        for shard, start, span in self._split(rows):
            if isinstance(shard, FileShard):
                self._discard_packed()
            shard.write(rows[span] - start, values[span])

    def last_file(self) -> FileShard:
        """The file that an append would grow. It is among `shards` only if it has rows."""
        part, name = self.parts[-1], f"shard {len(self.parts) - 1}"
        has_rows = self.shards and self._parts_with_rows[-1] is part
        last = self.shards[-1] if has_rows else _open(part, name, self._writable)
        if not (isinstance(last, FileShard) and last.is_npy):
            raise TypeError(
                f"cannot append to {last.name}: only a .npy file can grow, in row-major order and "
                "this machine's byte order; for a new one, use Feature.create"
            )
        if last.read_only_reason:
            raise PermissionError(f"cannot append to {last.name}: {last.read_only_reason}")
        if not has_rows and (last.num_rows or last.row_type != self.row_type):
            raise OSError(errno.ESTALE, "The file has changed; make a new feature", last.name)
        return last

    def commit(self, last: FileShard, count: int) -> None:
        """Takes in the rows that were staged in `last_file`."""
        check_shape(last.name, (self.num_rows + count, *self.row_shape), self.dtype)
        self._discard_packed()
        try:
            last.commit(count)
        finally:
            if last.num_rows and last not in self.shards:
                self.shards.append(last)
                self._parts_with_rows.append(self.parts[-1])
            self._count_rows()
            self._index_shards()

    def flush(self) -> None:
        _call_all(shard.flush for shard in self.shards)

    def close(self) -> None:
        shards, self.shards, self.parts, self._parts_with_rows = self.shards, [], [], []
        self._guards_of_shares = None
        self._index_shards()
        _call_all(shard.close for shard in shards)

    def _discard_packed(self) -> None:
        if self.packed:
            self.packed.discard()
        self.packed = None

    def _split(self, rows: Ids) -> list[tuple[Shard, int, slice]]:
        """Each shard that holds some of the sorted `rows`, its first row, and which ones."""
        if len(self.shards) == 1 and len(rows):
            return [(self.shards[0], 0, slice(None))]
        cuts = rows.searchsorted(self.bounds)
        return [
            (self.shards[i], int(self.bounds[i]), slice(cuts[i], cuts[i + 1]))
            for i in np.flatnonzero(cuts[1:] > cuts[:-1])
        ]

    def _count_rows(self) -> None:
        self.bounds: Ids = np.cumsum([0, *(s.num_rows for s in self.shards)], dtype=np.int64)
        self.num_rows = int(self.bounds[-1])

    def _index_shards(self) -> None:
        self._watches = [shard.watch for shard in self.shards if shard.watch]
        self.room_ahead = sum(shard.room_ahead for shard in self.shards)
        self._counting_watches = [w for w in self._watches if isinstance(w, CountingWatch)]
        self.is_trained = any(isinstance(w, TensorWatch) and w.is_trained for w in self._watches)
        flat = [
            shard.segment
            for shard in self.shards
            # Not a memmap: `can_assign` cannot see that the values are another map of its file.
            if type(shard) is FlatShard and not shard.read_only_reason and shard.memmap is None
        ]
        is_flat = len(flat) == len(self.shards) and self.row_bytes
        self.flat = SegmentTable(flat, self.row_bytes) if is_flat else None
        """All the shards, if the CPU's kernels can write them in place."""

    def _watches_for(self, ids: Tensor) -> list[Watch]:
        """Asking a file takes a system call, so a few ids among many files ask only theirs."""
        shards = self.shards
        if ids.numel() >= len(shards):
            return self._watches
        numbers = self.bounds.searchsorted(as_integers(ids, "ids").ravel(), "right") - 1
        return [w for i in set(numbers.tolist()) if 0 <= i < len(shards) and (w := shards[i].watch)]

    def _reopened(self, i: int) -> Shard:
        old, part = self.shards[i], self._parts_with_rows[i]
        try:
            new = _open(part, old.name, self._writable)
            was, now = (s.row_type.describe(s.num_rows) for s in (old, new))
            if now != was:
                raise ValueError(f"it was {was}, and is {now}")
        except (TypeError, ValueError) as error:
            if isinstance(part, Tensor):
                raise ValueError(f"{old.name} has changed: {error}; make a new feature") from None
            cause = (
                f"The file was saved anew, appended to or cut short ({error}); make a new feature"
            )
            raise OSError(errno.ESTALE, cause, old.name) from None
        return new


class Fetcher:
    """Brings a source's rows to a device. Rows for a GPU pass through a page-locked buffer.

    Its methods take sorted rows, and return how many of them waited for a disk.
    """

    def __init__(
        self,
        source: RowSource,
        device: Device,
        staging_bytes: int,
        counters: Counters,
        packed: PackedRows | None = None,
    ) -> None:
        self._source, self._device, self.packed = source, device, packed
        staging_bytes = max(staging_bytes, STAGING_FLOOR) // (2 if device.is_gpu else 1)
        staged_rows = max(staging_bytes // source.row_bytes, 1) if device.is_gpu else 0
        self._staging = PinnedRows(staged_rows, source.row_bytes, device)
        self._staging_in_use = threading.Lock()
        self._reader = source.open_reader(staging_bytes, counters.count_requests, packed)
        self._pass = SharedPass(source.num_rows, source.row_bytes)
        self._is_plain = all(
            isinstance(s, FileShard) or (s.segment is not None and not s.on_gpu)
            for s in source.shards
        )
        """Whether all the rows that the host must fetch are the disk reader's."""
        self.pinned_bytes = self.memory_bytes = self._staging.tensor.nbytes
        if self._reader is not None:
            self.memory_bytes += len(self._reader.engine.staging)

    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> int:
        """`out[positions] = source[rows]`, for `out` on the device."""
        delivery = Delivery(rows, as_bytes(out, self._source.row_bytes), positions)
        if not self._is_worth_sharing(rows):
            return self._deliver([delivery])
        self._pass.fetch(delivery, self._deliver)
        return self._source.count_on_disk(rows)

    def to_host(self, rows: Ids, out: Tensor, positions: Ids) -> int:
        return self._source.fetch(rows, out, positions, self._reader)

    def to_table(self, rows: Ids, table: SegmentTable, locations: Ids) -> int:
        """`table[locations] = source[rows]` on a GPU, a buffer's worth at a time."""
        staging, waited = self._staging.tensor, 0
        for start in range(0, len(rows), len(staging)):
            part = slice(start, start + len(staging))
            with self._staging_in_use:
                waited += self.to_host(rows[part], staging, np.arange(len(rows[part])))
                self._device.move_rows(scatter, table, locations[part], staging)
        return waited

    def _is_worth_sharing(self, rows: Ids) -> bool:
        """Whether these rows are so many that requests for them would merge with other reads'."""
        source, reader = self._source, self._reader
        if reader is None or not self._is_plain:
            return False
        cost = len(rows) * (source.row_bytes + reader.cost.merge_distance)
        is_spread = 2 * (rows[-1] - rows[0]) >= source.num_rows
        return bool(is_spread and cost >= _LEAST_SHARED_PART * source.num_rows * source.row_bytes)

    def _deliver(self, deliveries: Sequence[Delivery]) -> int:
        """Reads a row once, however many of the deliveries want it."""
        source, device, row_bytes = self._source, self._device, self._source.row_bytes
        if device.is_gpu:
            outs = [delivery.out for delivery in deliveries]
            firsts = itertools.accumulate(map(len, outs), initial=0)
            locations = [first + d.positions for first, d in zip(firsts, deliveries, strict=False)]
            rows, merged = _merged(deliveries, locations)
            return self.to_table(rows, device.segment_table(outs, row_bytes), merged)
        if len(deliveries) == 1 or self._reader is None:
            return sum(self.to_host(*delivery) for delivery in deliveries)
        addresses = [out.data_ptr() + positions * row_bytes for _, out, positions in deliveries]
        rows, merged = _merged(deliveries, addresses)
        self._reader.fetch(rows, 0, merged, 1)
        source.check_layout(rows)
        return len(rows)


def _merged(deliveries: Sequence[Delivery], targets: list[Ids]) -> tuple[Ids, Ids]:
    """The rows of all deliveries in one sorted list, and the target of each."""
    rows = np.concatenate([delivery.rows for delivery in deliveries])
    rows, order = sort_together(rows, np.arange(len(rows)))
    return rows, np.concatenate(targets)[order]


def load_rows(
    source: RowSource,
    parts: Mapping[int, Tensor],
    counters: Counters,
    device: Device = HOST,
    staging_bytes: int = LOADING_STAGING,
) -> None:
    """For each `first: out` in `parts`, fills `out`, on `device`, with the rows from `first` on."""
    staging_bytes = min(staging_bytes, LOADING_STAGING)
    fetcher = functools.cache(lambda: Fetcher(source, device, staging_bytes, counters))
    for first, out in parts.items() if source.row_bytes else ():
        done = 0 if device.is_gpu else source.read_from_page_cache(first, out)
        counters.count_requests(min(done, 1), done * source.row_bytes)
        for start in range(done, len(out), _LOADING_ROWS):
            positions = np.arange(start, min(start + _LOADING_ROWS, len(out)))
            fetcher().fetch(positions + first, out, positions)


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


def _open(part: Any, name: str, writable: bool) -> Shard:
    if isinstance(part, Shard):
        return part
    if isinstance(part, str | RawFile):
        return open_file(part, writable)
    if isinstance(part, Tensor):
        return shard_of_tensor(part, name)
    if isinstance(part, np.ndarray):
        return shard_of_array(part, name)
    raise TypeError(
        f"{name} is of type {type(part).__name__}; "
        "expected a .npy path, an fs.RawFile, a tensor or an array"
    )
