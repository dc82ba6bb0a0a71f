"""One table of rows, on disk or in memory, behind a CPU cache and a GPU cache."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from featstore.aggregation import Aggregated, Edges, Reduction, check_reduction
from featstore.cache.budget import Amount, Budget
from featstore.cache.gpu_index import ReadyGpuIds
from featstore.cache.row_cache import RowCache
from featstore.distributed.communicator import connecting
from featstore.distributed.group_cache import GroupCache
from featstore.distributed.partition import Partition
from featstore.ids import as_integers
from featstore.runtime import registry
from featstore.runtime.devices import CPU, Device, DeviceLike, open_device
from featstore.runtime.tracing import untraced
from featstore.stats import Stats
from featstore.storage import npy
from featstore.storage.source import RowSource, SourceLike

_MOST_READ_THREADS = 8


class Feature:
    """A table whose `read(ids)` equals `table[ids]`, bit for bit. Threads may share it.

    Args:
        source: A `.npy` or `.safetensors[:NAME]` path, an `fs.RawFile`, a tensor, an array, or a
            list of these as consecutive shards of any sizes. Tensors and arrays are used in place.
        cpu_cache: Bytes, text such as "8GiB", or "auto" for a safe part of the free memory.
        gpu_cache: The same, for when rows go to a GPU.
        device: Where rows come back. By default it is the pipeline's `copy_to` device, and in a
            plain `read` the device of `ids`.
        writable: Whether `update` and `append` may write to the source's files.
        metadata: Anything to keep with the feature, for `metadata()` to return.
        group: A process group to spread the table over. Every rank must then build the feature,
            and call `sync` and `close`.
        partition: The row count of each member of a reader group, or a function such as
            `fs.split_by_capacity`. By default the rows are split evenly.
        read_group_size: How many consecutive ranks hold the table once. By default, all of them.

    Raises:
        OSError: If a file cannot be opened.
        TypeError: If the source is not one of those kinds, or does not hold numbers.
        ValueError: If a file is damaged, the shards differ in dtype or row shape, a budget is not
            a size, or the ranks disagree.

    Example:
        >>> np.save("feat.npy", np.arange(8, dtype=np.float32).reshape(4, 2))
        >>> with fs.Feature("feat.npy", cpu_cache="1MiB") as feat:
        ...     feat.read([3, 0])
        tensor([[6., 7.],
                [0., 1.]])
    """

    def __init__(
        self,
        source: SourceLike,
        cpu_cache: Amount = "auto",
        gpu_cache: Amount = "auto",
        device: DeviceLike | None = None,
        writable: bool = False,
        metadata: Mapping[str, Any] | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        partition: Partition = None,
        read_group_size: int | None = None,
    ) -> None:
        def open_table() -> RowCache:
            self.device = None if device is None else torch.device(device)
            self._writable, self._metadata = writable, dict(metadata or {})
            budget, rows = Budget(cpu_cache, gpu_cache), RowSource(source, writable)
            files = (os.path.basename(shard.name) for shard in rows.shards if shard.on_disk)
            return RowCache(rows, budget, next(files, "the feature"))

        self._cache: RowCache
        if group is not None:
            self._cache = GroupCache(open_table, writable, group, partition, read_group_size)
        elif partition is None and read_group_size is None:
            self._cache = open_table()
        else:
            raise ValueError(
                "partition and read_group_size need fs.Feature(..., group=dist.group.WORLD), "
                "after torch.distributed.init_process_group"
            )
        registry.features.add(self)

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        overwrite: bool = False,
        **options: Any,
    ) -> Feature:
        """Make a writable table of zeros in a new `.npy` file, and reserve its disk space.

        Args:
            path: The file. With a `group`, the first rank creates it, and all must reach it.
            shape: The number of rows, and then the shape of a row.
            dtype: Any torch dtype.
            overwrite: Whether to replace a file that exists, once the new one is complete.
            **options: As for `Feature`.

        Returns:
            The feature on that file.

        Raises:
            FileExistsError: If the file exists, and `overwrite` is not set.
            OSError: If the disk has no room for it.

        Example:
            >>> fs.Feature.create("out.npy", (100, 16), torch.float16)
            Feature('out.npy', shape=(100, 16), dtype=torch.float16)
        """
        path = os.path.expanduser(path)
        with contextlib.ExitStack() as stack:

            def create() -> None:
                stack.enter_context(npy.creating(path, shape, dtype, overwrite))

            with connecting(options.get("group")) as ranks:
                ranks.agree("create", lambda: {"the shape": tuple(shape), "the dtype": dtype})
                ranks.together("create", lambda: None if ranks.rank else create())
            ranks.leave()
            return cls(path, **{**options, "writable": True})

    @untraced
    def read(
        self, ids: Any = None, *, device: DeviceLike | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Return the rows `ids` as a new tensor.

        Args:
            ids: Row numbers of any shape, as a tensor, an array or a list. By default, every row.
            device: Where the rows go, if the feature has no device of its own.
            dtype: float32, float16 or bfloat16, to convert floats as they are gathered.

        Returns:
            A tensor of shape `ids.shape + self.size()`.

        Raises:
            IndexError: If an id is negative, or not below `count()`.
            TypeError: If the ids are not integers, or the rows cannot be converted to `dtype`.
            OSError: If the disk fails, or the file no longer has its shape and dtype.

        Example:
            >>> fs.Feature(torch.tensor([[1, 2], [3, 4]])).read([1])
            tensor([[3, 4]])
        """
        return self._cache.read(ids, self._device_for(ids, device), dtype)

    @untraced
    def aggregate(
        self,
        ids: Any,
        indptr: Any,
        indices: Any,
        reduce: Reduction = "mean",
        *,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> Aggregated:
        """Average or sum each destination's neighbours, without making `read(ids)` first.

        Args:
            ids: A layer's source nodes. Its destinations are the first `len(indptr) - 1` of them.
            indptr: Destination `v` has the edges from `indptr[v]` up to `indptr[v + 1]`.
            indices: Each edge's source, as a position in `ids`.
            reduce: "mean" or "sum".
            device: Where the results go, if the feature has no device of its own.
            dtype: float16 or bfloat16, to round the results once they are summed.

        Returns:
            The destinations' own rows and their neighbours' mean or sum. By default both are
            float32, or float64 from such a table.

        Raises:
            IndexError: If an id or an index is out of range.
            TypeError: If the table does not hold floats.
            ValueError: If `indptr` does not rise from 0 to `len(indices)`.

        Example:
            >>> feat = fs.Feature(torch.tensor([[1.0], [2.0], [4.0]]))
            >>> feat.aggregate([0, 1, 2], indptr=[0, 2], indices=[1, 2])
            Aggregated(own=tensor([[1.]]), neighbors=tensor([[3.]]))
        """
        check_reduction(reduce)
        edges, wanted = Edges(indptr, indices), self._device_for(ids, device)
        return self._cache.aggregate(ids, edges, reduce == "mean", wanted, dtype)

    @untraced
    def read_async(self, ids: Any) -> Iterator[PendingRead]:
        """Start a read in the background, as GraphBolt's fetcher asks for it.

        Args:
            ids: As for `read`. They are copied at once.

        Returns:
            An iterator with one item, whose `wait()` gives the rows.
        """
        device = open_device(self._device_for(ids))
        read = PendingRead(self, as_integers(ids, "ids").copy(), device)
        return (stage for stage in [read])

    def read_async_num_stages(self, ids_device: torch.device) -> int:
        """Tell GraphBolt how often `read_async` yields.

        Args:
            ids_device: The device of the ids, which makes no difference.

        Returns:
            Always 1.
        """
        return 1

    @untraced
    def update(self, value: Tensor, ids: Any = None) -> None:
        """Write rows to the source and to every cached copy.

        With a group, the other ranks see them after `sync`.

        Args:
            value: Rows of the feature's dtype, of shape `ids.shape + self.size()`.
            ids: Row numbers. Of repeated ones, the last wins. Without them the feature becomes
                `value`, of any shape and dtype, and no file is touched.

        Raises:
            IndexError: If an id is out of range.
            PermissionError: If the source is a file that was opened without `writable=True`, or
                that holds int8 with scales.
            TypeError: If `value` has another dtype.
            ValueError: If `value` has the wrong shape, or if `ids` are left out for a feature that
                has a group or writes to a file.

        Example:
            >>> feat = fs.Feature(torch.zeros(3))
            >>> feat.update(torch.tensor([5.0]), [1])
            >>> feat.read()
            tensor([0., 5., 0.])
        """
        if ids is None:
            self._cache.replace(value)
        else:
            self._cache.write(ids, value)

    @untraced
    def append(self, rows: Any) -> Tensor:
        """Add rows at the end of the source's last file. Reads go on, and caches stay warm.

        A kill leaves the old table or the new. A packed copy is removed, and other features on the
        file must be made again.

        Args:
            rows: Rows of the feature's dtype, of shape `(n, *self.size())`.

        Returns:
            The ids of the new rows.

        Raises:
            PermissionError: Without `writable=True`, or if the file holds int8 with scales.
            TypeError: If the last shard is not a `.npy` file, or `rows` have another dtype.
            ValueError: If `rows` have the wrong shape, or the feature has a group.
            OSError: If the disk is full. The table is then as it was.

        Example:
            >>> feat = fs.Feature.create("log.npy", (3, 2), torch.float32)
            >>> feat.append(torch.ones(2, 2))
            tensor([3, 4])
        """
        first = self._cache.append(rows)
        return torch.arange(first, first + len(rows))

    @untraced
    def __getitem__(self, index: Any) -> Tensor:
        """`read`, which here also takes a slice or a mask, and further indices within a row."""
        if isinstance(index, tuple):
            rows = self[index[0]]
            return rows[(slice(None),) * (rows.dim() - len(self.size())) + index[1:]]
        if isinstance(index, slice):
            return self.read(torch.from_numpy(np.arange(*index.indices(len(self)))))
        if getattr(index, "dtype", None) in (torch.bool, np.bool_):
            if tuple(index.shape) != (len(self),):
                raise IndexError(f"a mask for {self.name} needs shape ({len(self)},)")
            index = torch.as_tensor(index).nonzero().squeeze(1)
        return self.read(index)

    def size(self) -> torch.Size:
        """Return the shape of one row."""
        return self._cache.source.row_type.shape

    def count(self) -> int:
        """Return the number of rows."""
        return self._cache.source.num_rows

    __len__ = count

    @property
    def shape(self) -> torch.Size:
        """The number of rows, and then the shape of a row."""
        return torch.Size((len(self), *self.size()))

    @property
    def dtype(self) -> torch.dtype:
        """The type of the values. For int8 with scales it is float32, as they are read."""
        return self._cache.source.row_type.dtype

    @property
    def nbytes(self) -> int:
        """The size of all the rows as they are stored and cached."""
        return len(self) * self._cache.source.row_bytes

    @property
    def name(self) -> str:
        """What errors and monitors call the feature. A store sets it to the feature's key."""
        return self._cache.name

    @name.setter
    def name(self, name: str) -> None:
        self._cache.name = name

    @property
    def version(self) -> int:
        """A number that goes up with every update, and every change of the source from outside."""
        self._cache.follow_source()
        if self._cache.source.is_trained:  # An optimizer may have changed it, with no sign.
            self._cache.version += 1
        return self._cache.version

    @property
    def partition(self) -> list[int]:
        """The row count of each member of a reader group. Without a group there is one member."""
        cache = self._cache
        return (
            list(cache.group_source.groups.counts) if isinstance(cache, GroupCache) else [len(self)]
        )

    def metadata(self) -> dict[str, Any]:
        """Return the `metadata` that the feature was given."""
        return self._metadata

    def stats(self) -> Stats:
        """Return the hits, disk traffic and memory so far. With a group, they are this rank's."""
        return self._cache.stats()

    def share_stats(self) -> Stats:
        """Return what this rank's share has served when asked, for its whole reader group."""
        cache = self._cache
        return cache.share.stats() if isinstance(cache, GroupCache) else cache.stats()

    @property
    def miss_rate(self) -> float:
        """The part of the requested rows that had to wait for the disk."""
        return self.stats().hit_rates["disk"]

    def to(self, device: DeviceLike, non_blocking: bool = False) -> Feature:
        """Have rows come back on a GPU. The table itself does not move.

        Args:
            device: A CUDA device. "cpu" and "pinned" restore the default.
            non_blocking: Ignored, as nothing is copied.

        Returns:
            This feature.
        """
        on_host = device == "pinned" or torch.device(device).type == "cpu"
        self.device = None if on_host else torch.device(device)
        return self

    def pin_memory_(self) -> Feature:
        """Return this feature, for GraphBolt's scripts. What a GPU reads is page-locked anyway."""
        return self

    def resize(self, cpu_cache: Amount | None = None, gpu_cache: Amount | None = None) -> None:
        """Change the budgets. The caches start afresh.

        Args:
            cpu_cache: As for `Feature`. By default it stays as it is.
            gpu_cache: Likewise.

        Raises:
            ValueError: If a budget is not a size, or is less than this rank's share has taken.
        """
        self._cache.resize(cpu_cache, gpu_cache)

    def sync(self) -> None:
        """With a group, show every rank the others' updates. Every rank must call it.

        Raises:
            RankLostError: If another rank has died, or does not come within the group's timeout.
        """
        if isinstance(self._cache, GroupCache):
            self._cache.sync()

    def flush(self) -> None:
        """Wait until all updates are on the disk.

        Raises:
            OSError: If the disk has failed to take any of them.
        """
        self._cache.flush()

    def close(self) -> None:
        """Flush, and free the caches and files. Rows that were returned stay valid.

        With a group, this rank goes on serving its share until all have called it.

        Raises:
            OSError: As for `flush`.
        """
        self._cache.close()

    def __enter__(self) -> Feature:
        return self

    def __exit__(self, *exception: object) -> None:
        if exception[0] is not None and isinstance(self._cache, GroupCache):
            self._cache.group_source.communicator.sever()  # The others may never come to close it.
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        cache = self._cache
        if isinstance(cache, GroupCache):
            raise TypeError(
                f"{self.name} belongs to a process group; build it on each rank instead"
            )
        cache.check_open()
        options = *cache.own_budget.amounts, self.device, self._writable, self._metadata
        return Feature, (cache.source.parts, *options), (None, {"name": self.name})

    def __repr__(self) -> str:
        return f"Feature({self.name!r}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def _device_for(self, ids: Any, asked: DeviceLike | None = None) -> torch.device:
        if self.device:
            return self.device
        if asked is not None:
            return torch.device(asked)
        ids = ids.ids if isinstance(ids, ReadyGpuIds) else ids
        return ids.device if isinstance(ids, Tensor) and not ids.is_cpu else CPU


class PendingRead:
    """A read that runs beside its caller."""

    def __init__(self, feature: Feature, ids: Any, device: Device) -> None:
        self._feature, self._device, self._version = feature, device, feature.version
        self._read = functools.partial(feature.read, ids, device=device.torch_device)
        self._rows = _read_threads(os.getpid(), device).submit(self._read)

    def wait(self) -> Tensor:
        """Return the rows as they are now, even if the feature has been updated meanwhile."""
        rows = self._rows.result()
        if self._feature.version != self._version:
            return self._read()
        self._device.hand_over(rows)
        return rows


@functools.cache
def _read_threads(pid: int, device: Device) -> ThreadPoolExecutor:
    """Keyed on the pid because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_READ_THREADS, "featstore-read", device.adopt_thread)
