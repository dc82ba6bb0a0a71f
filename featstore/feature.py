"""One table of rows, on disk or in memory, behind a CPU cache and a GPU cache."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from featstore.aggregation import (
    Aggregated,
    Edges,
    Reduction,
    check_reduction,
    check_widening,
    checked_edges,
)
from featstore.cache.budget import Account, Amount, Budget, parse_amount
from featstore.cache.table import Table
from featstore.cache.tiers import Tiers
from featstore.dtypes import Ids
from featstore.ids import as_integers, checked_ids
from featstore.pending import PendingRead
from featstore.runtime import registry
from featstore.runtime.cuda import open_device
from featstore.runtime.device import CPU, DeviceLike, ReadyGpuIds, checked_on_gpu
from featstore.runtime.tracing import check_has_memory, untraced
from featstore.stats import Stats
from featstore.storage import npy
from featstore.storage.source import RowSource, SourceLike

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from featstore.distributed.partition import Partition

Rows = TypeVar("Rows", Tensor, Aggregated)
_WORTH_A_THREAD = 2 << 20


class Feature:
    """A table whose `read(ids)` equals `table[ids]`, bit for bit. Threads may share it.

    Args:
        source: a `.npy` path, an `fs.RawFile`, a tensor, an array, or a list of these: consecutive
            shards of any sizes. Tensors and arrays are used in place.
        cpu_cache: bytes, text such as "8GiB", or "auto" for a safe share of what is free.
        gpu_cache: likewise, for when rows go to a GPU.
        device: where rows come back. By default the pipeline's `copy_to` device, and in a plain
            `read` the device of `ids`.
        writable: whether `update` may write to the source's files.
        group: a process group. Building the feature, `sync` and `close` are then collective.
        partition: the row count of each member of a reader group, or a function such as
            `fs.split_by_capacity`. By default rows are split evenly.
        read_group_size: so many consecutive ranks hold the table once. By default all of them.
    """

    def __new__(cls, *args: Any, group: ProcessGroup | None = None, **options: Any) -> Feature:
        return super().__new__(_distributed() if cls is Feature and group is not None else cls)

    def __init__(
        self,
        source: SourceLike,
        cpu_cache: Amount = "auto",
        gpu_cache: Amount = "auto",
        device: DeviceLike | None = None,
        writable: bool = False,
        metadata: Mapping[str, Any] | None = None,
        *,
        group: ProcessGroup | None = None,
        partition: Partition = None,
        read_group_size: int | None = None,
    ) -> None:
        if not (group is None and partition is None and read_group_size is None):
            raise ValueError(
                "partition and read_group_size need fs.Feature(..., group=dist.group.WORLD), "
                "after torch.distributed.init_process_group"
            )
        limit = parse_amount(cpu_cache, "cpu_cache"), parse_amount(gpu_cache, "gpu_cache")
        self.device = None if device is None else torch.device(device)
        self._table = Table(RowSource(source, writable))
        self._table.limit = limit
        self._budget = self._own_budget = Budget(*limit)
        self._writable = writable
        self._metadata = dict(metadata or {})
        on_disk = (shard.name for shard in self._table.source.shards if shard.on_disk)
        self.name = os.path.basename(next(on_disk, "the feature"))
        """For messages and monitors. A store sets it to the feature's key."""
        registry.features.add(self)

    @classmethod
    def create(
        cls, path: str | os.PathLike[str], shape: Sequence[int], dtype: torch.dtype, **options: Any
    ) -> Feature:
        """A new, writable table of zeros in a `.npy` file. An existing file is never replaced."""
        if options.get("group") is not None:
            return _distributed().create(path, shape, dtype, **options)
        npy.create(os.path.expanduser(path), shape, dtype)
        try:
            return cls(path, **{**options, "writable": True})
        except BaseException:
            os.unlink(os.path.expanduser(path))
            raise

    @untraced
    def read(
        self, ids: Any = None, *, device: DeviceLike | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """The rows `ids`, or all of them, as a new tensor of shape `ids.shape + size()`.

        Args:
            device: where they should go if the feature has no device of its own.
            dtype: `torch.float32` widens float16 or bfloat16 rows as they are gathered.
        """
        self._table.follow_source(ids)
        wanted = self.device or device
        is_usual = type(ids) is Tensor and (wanted is None or wanted == CPU)
        if is_usual and (rows := self._table.read_in_place(ids, dtype)) is not None:
            return rows
        read = self._table.read if dtype is None else partial(self._read_as, dtype)
        return self._serve(read, ids, device)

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
        """A layer's destination rows and their neighbours' mean or sum, without `read(ids)`.

        Destination `v` is `ids[v]`, and its neighbours are `ids[indices[indptr[v]:indptr[v + 1]]]`.
        Both results are float32, or float64 from such a table; `dtype` only checks that.
        """
        check_reduction(reduce)

        def aggregate(tiers: Tiers, flat: Ids | Tensor, shape: tuple[int, ...]) -> Aggregated:
            check_widening(self.name, self.dtype, dtype)
            if len(shape) != 1:
                raise ValueError(f"a layer's ids have one dimension, but these have shape {shape}")
            is_sound = isinstance(ids, ReadyGpuIds) and isinstance(flat, Tensor)
            edges = (
                Edges(indptr, indices) if is_sound else checked_edges(indptr, indices, len(flat))
            )
            return self._table.aggregate(tiers, flat, edges, mean=reduce == "mean")

        self._table.follow_source(ids)
        return self._serve(aggregate, ids, device)

    @untraced
    def read_async(self, ids: Any) -> Iterator[PendingRead]:
        """GraphBolt's staged read: yields once, an object whose `wait()` gives the rows."""
        device, own = open_device(self._device_for(ids)), as_integers(ids, "ids").copy()
        read = partial(self.read, own, device=device.torch_device)
        tiers = self._table.tiers
        is_quick = tiers and tiers.in_place and own.size * tiers.source.row_bytes < _WORTH_A_THREAD
        return _one_stage(PendingRead(read, lambda: self.version, device, not is_quick))

    def read_async_num_stages(self, ids_device: torch.device) -> int:
        return 1

    @untraced
    def update(self, value: Tensor, ids: Any = None) -> None:
        """Writes rows to the source and to every cached copy. Of repeated ids the last wins.

        Without `ids`, the feature becomes `value`, of any shape and dtype, and no file is touched.
        A feature that writes to a file refuses that with `ValueError`, as it would save no more.
        """
        table = self._table
        if ids is not None:
            table.lock.call_alone(self._write, value, ids)
            return
        with table.lock.alone():
            table.check_open()
            if self.writes_to_a_file:
                raise ValueError(
                    f"update(value) without ids would cut {self.name} from its file, and nothing "
                    "more would be saved. To write every row, pass ids=torch.arange(len(feature)); "
                    "to replace the table, make a new feature"
                )
            table.rebind(RowSource(value, writable=False))
        self._budget.release(table)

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
        """The shape of one row."""
        return self._table.source.row_shape

    def count(self) -> int:
        """The number of rows."""
        return self._table.source.num_rows

    __len__ = count

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), *self.size()))

    @property
    def dtype(self) -> torch.dtype:
        return self._table.source.dtype

    @property
    def version(self) -> int:
        """Goes up with every update, and every change of the source from outside."""
        self._table.follow_source()
        if self._table.source.is_trained:  # It may have changed, with no sign.
            self._table.version += 1
        return self._table.version

    @property
    def writes_to_a_file(self) -> bool:
        """For stores: whether updates are saved, so that replacing the feature would lose that."""
        return any(shard.writes_to_a_file for shard in self._table.source.shards)

    def metadata(self) -> dict[str, Any]:
        return self._metadata

    def stats(self) -> Stats:
        return self._table.stats()

    @property
    def miss_rate(self) -> float:
        """The share of requested rows that had to wait for the disk."""
        return self.stats().hit_rates["disk"]

    def to(self, device: DeviceLike, non_blocking: bool = False) -> Feature:
        """Has rows come back on a GPU. "cpu" and "pinned" undo that. The table does not move."""
        on_host = device == "pinned" or torch.device(device).type == "cpu"
        self.device = None if on_host else torch.device(device)
        return self

    def pin_memory_(self) -> Feature:
        """For GraphBolt's scripts. What a GPU reads is page-locked anyway."""
        return self

    def resize(self, cpu_cache: Amount | None = None, gpu_cache: Amount | None = None) -> None:
        """Changes the budgets that are given. The caches start afresh."""
        self._table.limit = self._own_budget.resize(cpu_cache, gpu_cache)
        self._budget.release(self._table)

    def sync(self) -> None:
        """With a group, shows every rank the others' updates. Without, there is nothing to do."""

    def flush(self) -> None:
        """Returns once all updates are on the disk."""
        with self._table.lock:
            self._table.source.flush()

    def close(self) -> None:
        """Flushes, and frees the caches and files. Rows that were returned stay valid."""
        with self._table.lock.alone():
            self._table.close()
        self._budget.release(self._table)

    def __enter__(self) -> Feature:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._table.check_open()
        budgets = ("auto" if limit is None else limit for limit in self._table.limit)
        arguments = self._table.source.parts, *budgets, self.device, self._writable, self._metadata
        return Feature, arguments, {"name": self.name}

    def __repr__(self) -> str:
        return f"Feature({self.name!r}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def account(self, device: torch.device) -> Account:
        """For stores and loaders: the cache behind this feature, when rows go to `device`."""
        return Account(self._table, self._budget, open_device(self.device or device))

    def leave(self, budget: Budget) -> None:
        """For stores: goes back to the feature's own budget, unless it has joined another."""
        if budget is self._budget:
            self.join(self._own_budget)

    def join(self, budget: Budget) -> None:
        """For stores: draws on `budget` from now on."""
        if budget is not self._budget:
            previous, self._budget = self._budget, budget
            previous.release(self._table)

    def reopened(self, cpu_cache: int, **options: Any) -> Feature:
        """For stores: a new feature on the same source, within `cpu_cache` and its own budgets."""
        self._table.check_open()
        own_cpu, own_gpu = self._table.limit
        cpu = cpu_cache if own_cpu is None else min(cpu_cache, own_cpu)
        gpu = "auto" if own_gpu is None else own_gpu
        parts = self._table.source.parts
        return Feature(parts, cpu, gpu, self.device, self._writable, self._metadata, **options)

    def _serve(
        self,
        read: Callable[[Tiers, Ids | Tensor, tuple[int, ...]], Rows],
        ids: Any,
        device: DeviceLike | None,
    ) -> Rows:
        """Calls `read` under the table's lock, with its tiers, the checked ids and their shape."""
        is_finished = isinstance(ids, ReadyGpuIds)
        ids = ids.ids if is_finished else ids
        wanted = self._device_for(ids) if device is None else self.device or torch.device(device)
        table = self._table
        while True:
            with table.lock:
                tiers = table.tiers
                if tiers is not None and (tiers.device.is_gpu or wanted.type == "cpu"):
                    flat = checked_on_gpu(ids, len(self), tiers.device, is_finished)
                    checked = self._checked(ids) if flat is None else (flat, tuple(ids.shape))
                    rows = read(tiers, *checked)
                    break
                if not is_finished:
                    self._checked(ids)  # Bad ids should not cost the building of a cache.
            self.account(wanted).open()
        if tiers.device.is_gpu and (other := open_device(wanted)) is not tiers.device:
            rows = rows.to(other.torch_device)
            other.follow_caller()
            other.wait()
        return rows

    def _write(self, value: Any, ids: Any) -> None:
        table, source = self._table, self._table.source
        table.check_open()
        given = as_integers(ids, "ids")
        flat = checked_ids(given, source.num_rows, self.name, "rows")
        value = value if isinstance(value, Tensor) else torch.as_tensor(value)
        check_has_memory(value, "the value")
        if value.dtype is not source.dtype:
            raise TypeError(f"{self.name} holds {source.dtype}, but the value is {value.dtype}")
        if value.shape != (expected := (*given.shape, *source.row_shape)):
            raise ValueError(
                f"these ids of {self.name} need a value of shape {expected}, "
                f"not {tuple(value.shape)}"
            )
        if not (value.is_cpu and value.is_contiguous()) or value.is_conj() or value.is_neg():
            value = value.cpu().resolve_conj().resolve_neg().contiguous()
        table.write(flat, value)

    def _checked(self, ids: Any) -> tuple[Ids, tuple[int, ...]]:
        asked = np.arange(len(self)) if ids is None else as_integers(ids, "ids")
        return checked_ids(asked, len(self), self.name, "rows"), asked.shape

    def _read_as(
        self, dtype: torch.dtype, tiers: Tiers, ids: Ids | Tensor, shape: tuple[int, ...]
    ) -> Tensor:
        if dtype == self.dtype:
            return self._table.read(tiers, ids, shape)
        check_widening(self.name, self.dtype, dtype)
        return self._table.read_widened(tiers, ids, shape)

    def _device_for(self, ids: Any) -> torch.device:
        return self.device or (ids.device if isinstance(ids, Tensor) else CPU)


def _one_stage(read: PendingRead) -> Iterator[PendingRead]:
    """A generator of its own, so that `read_async` takes its ids when it is called."""
    yield read


def _distributed() -> type[Feature]:
    from featstore.distributed.feature import DistributedFeature  # It is built out of features.

    return DistributedFeature
