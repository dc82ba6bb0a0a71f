"""One rank's rows of an embedding and of its optimizer's state, in the fastest place they fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from featstore.cache.budget import Budget
from featstore.cache.prefetcher import Caches, prefetch
from featstore.cache.row_cache import RowCache
from featstore.distributed.communicator import Communicator
from featstore.distributed.group_source import GroupSource
from featstore.distributed.local_partition import LocalPartition
from featstore.distributed.partition import ReaderGroups
from featstore.dtypes import Ids
from featstore.embedding.initial_values import STATE, WEIGHT, Filler, Tables
from featstore.embedding.working_file import mapped_zeros
from featstore.embedding.write_back import WorkingShard, WriteBackCache
from featstore.runtime import pages
from featstore.runtime.devices import HOST, open_device
from featstore.runtime.shared_memory import SharedMemory
from featstore.stats import Stats, TierStats, without_hits
from featstore.storage.files import LARGEST_SECTOR
from featstore.storage.source import RowSource, SourceLike
from featstore_kernels.optimize import Coefficients, optimize
from featstore_kernels.optimize.grouping import group

T = TypeVar("T")
_BLOCK_BYTES = 8 << 20
_IN_PLACE_BYTES = 128 << 20


class RowBudgets(NamedTuple):
    """The bytes that the rows may take, and the folder for those that do not fit."""

    cpu: int
    gpu: int
    device: torch.device
    """Whose memory `gpu` is."""
    directory: Path


class OwnRows:
    """The tables `WEIGHT` and, if the optimizer has any, `STATE`, for the rows `span`.

    Their home is the GPU, host memory or a working file, and the kernel updates them there. A GPU
    that is not their home caches only weights, so the state never crosses the bus.
    """

    def __init__(
        self,
        span: range,
        width: int,
        moments: int,
        start: Filler,
        budgets: RowBudgets,
        shared: bool,
    ) -> None:
        self.span, self.width, self._budgets = span, width, budgets
        self.shapes = {WEIGHT: (width,), **({STATE: (moments, width)} if moments else {})}
        self.memory: SharedMemory | None = None
        self.on_disk: WriteBackCache | None = None
        self.device = open_device(budgets.device) if budgets.gpu else HOST
        self._row_bytes = 4 * width * (1 + moments)
        size = len(span) * self._row_bytes
        on_gpu = self.device.is_gpu and size <= budgets.gpu
        self.is_cached_by_gpu = self.device.is_gpu and not on_gpu

        if on_gpu or size <= budgets.cpu:
            held = TierStats(memory_bytes=size, budget_bytes=size)
            self._held = Stats(gpu=held) if on_gpu else Stats(cpu=held)
            self._tensors = {
                name: self._allocate((len(span), *shape), on_gpu, shared and name == WEIGHT)
                for name, shape in self.shapes.items()
            }
            weights: SourceLike = self._tensors[WEIGHT]
        else:
            self.on_disk = on_disk = WriteBackCache(
                budgets.directory,
                len(span),
                self.shapes,
                budgets.cpu,
                lambda name, rows, out: start(name, rows + span.start, out),
            )
            self._tensors = {
                name: torch.from_numpy(slots) for name, slots in on_disk.tables.items()
            }
            weights = WorkingShard(on_disk, WEIGHT)
        self._weights = RowSource(weights, writable=True)
        """Kernels write behind torch's back, so this source raises the weight's version."""
        self.cache = RowCache(self._weights, Budget(0, 0 if on_gpu else budgets.gpu), WEIGHT)
        if self.on_disk is None:
            self.fill(start)
        if self.is_cached_by_gpu:  # This claims the bytes, so later "auto" budgets allow for them.
            self.cache.open(self.device)

    def apply(self, rows: Ids, gradients: Tensor, coefficients: Coefficients) -> None:
        """One optimizer step. `rows` count from the start of `span`, and may repeat."""
        if not len(rows):
            return
        device = HOST if self.is_cached_by_gpu else self.device
        if gradients.is_cuda and not device.is_gpu:
            (card := open_device(gradients.device)).follow_caller()
            gradients = torch.from_numpy(card.to_host(gradients))
        distinct, starts, order = group(rows)
        shape = len(distinct), self.width
        for_gpu = HOST.empty(shape, torch.float32) if self.is_cached_by_gpu else None

        def update(piece: slice, places: Ids) -> None:
            indices = places, starts[piece.start : piece.stop + 1], order
            weights, state = self._tensors[WEIGHT], self._tensors.get(STATE)
            try:
                device.follow_caller()
                uploaded = map(device.upload, (*map(torch.from_numpy, indices), gradients))
                device.launch(optimize, weights, state, *uploaded, coefficients, device.backend)
            finally:
                device.lead_caller()
            if for_gpu is not None:
                torch.index_select(weights, 0, torch.from_numpy(places), out=for_gpu[piece])

        try:
            if self.on_disk is None:
                update(slice(0, len(distinct)), distinct)
            else:
                self.on_disk.visit(distinct, update, writes=True)
            if for_gpu is None:
                self._weights.announce_write()
            else:
                self.cache.write(distinct, for_gpu)
        except BaseException:
            self._outdate_copies()
            raise

    def blocks(self, among: range, size: int = _BLOCK_BYTES) -> Iterator[range]:
        """The rows `among`, in pieces that are small enough to hold."""
        step = self.in_sectors(size // self._row_bytes)
        return (range(first, min(first + step, among.stop)) for first in among[::step])

    def in_sectors(self, count: int) -> int:
        """Rounds `count` down to rows that fill whole sectors, unless that would leave none."""
        fewest = LARGEST_SECTOR // math.gcd(LARGEST_SECTOR, 4 * self.width)
        return count - count % fewest or max(count, 1)

    def get(self, block: range) -> Tables:
        """Returns the rows `block` of each table. They may be views, valid until the next step."""
        own = self._within(block)
        if self.on_disk is not None:
            return self.on_disk.get(np.arange(own.start, own.stop))
        return {name: home[own].cpu().numpy() for name, home in self._tensors.items()}

    def home(self, name: str) -> Tensor:
        """A table that is wholly in memory. A GPU's cache follows edits to it."""
        return self._tensors[name].detach()

    def fill(self, filler: Filler, only: str | None = None, stop: int | None = None) -> None:
        """Replaces this rank's rows before `stop`, of `only` one table or of all.

        `filler` is asked for runs of consecutive rows. With `only`, its tensor has their old
        values, so it may change just some columns.
        """
        in_place = self.on_disk is None and (self.is_cached_by_gpu or not self.device.is_gpu)
        names = [only] if only else list(self.shapes)
        span = self.span if stop is None else self.span[: max(stop - self.span.start, 0)]
        try:
            for block in self.blocks(span, _IN_PLACE_BYTES if in_place else _BLOCK_BYTES):
                rows, own = np.arange(block.start, block.stop), self._within(block)
                if in_place:
                    values = {name: home[own] for name, home in self._tensors.items()}
                elif only:
                    values = {name: torch.from_numpy(old) for name, old in self.get(block).items()}
                else:
                    shapes = {name: (len(block), *shape) for name, shape in self.shapes.items()}
                    values = {name: HOST.empty(shapes[name], torch.float32) for name in names}
                for name in names:
                    filler(name, rows, values[name])
                    if self.on_disk is None:
                        self._tensors[name][own].copy_(values[name])
                if self.on_disk is not None:
                    arrays = {name: tensor.numpy() for name, tensor in values.items()}
                    self.on_disk.set(rows - self.span.start, arrays)
        finally:
            self._outdate_copies()

    def copy_out(self, name: str) -> Tensor:
        """One table's rows in a mapped file, which takes no memory and ends with the tensor."""
        shape = len(self.span), *self.shapes[name]
        copy = mapped_zeros(self._budgets.directory, shape, np.dtype(np.float32))
        for block in self.blocks(self.span):
            copy[self._within(block)] = self.get(block)[name]
        with torch.inference_mode(False):  # Or it would have no version to tell of edits.
            return torch.from_numpy(copy)

    def copy_in(self, name: str, values: Tensor) -> None:
        """The reverse of `copy_out`."""
        first = self.span.start
        self.fill(lambda _, rows, out: out.copy_(values[rows[0] - first :][: len(rows)]), name)

    def stats(self) -> Stats:
        held = self.on_disk.stats() if self.on_disk else self._held
        return self.cache.stats() + held

    def close(self) -> None:
        self._tensors, self.memory, self._held = {}, None, Stats()
        self.cache.close()
        if self.on_disk is not None:
            self.on_disk.close()

    def _outdate_copies(self) -> None:
        """Any of the rows may have changed at their home."""
        self._weights.announce_write()
        if self.is_cached_by_gpu:
            self.cache.budget.resize(None, None)  # Empties the cache.

    def _within(self, block: range) -> slice:
        return slice(block.start - self.span.start, block.stop - self.span.start)

    def _allocate(self, shape: tuple[int, ...], on_gpu: bool, shared: bool) -> Tensor:
        if on_gpu:
            self.device.hand_over(home := self.device.empty(shape, torch.float32))
            # The caller's stream fills it, and the block's last owner may still be at work on ours.
            self.device.wait()
            return home
        if not shared:
            return torch.from_numpy(pages.zeros(shape, np.float32))
        self.memory = SharedMemory(4 * shape[0] * shape[1])
        return torch.from_numpy(self.memory.bytes.view(np.float32).reshape(shape))


class Reader:
    """How a rank reads an embedding: from its own rows alone, or from its reader group."""

    def __init__(self, rows: OwnRows, communicator: Communicator, groups: ReaderGroups) -> None:
        self._rows, self._communicator = rows, communicator
        self.cache = rows.cache
        self._group: GroupSource | None = None
        if groups.group_size > 1:
            own = LocalPartition(self.cache, range(len(rows.span)), rows.memory)
            self._group = GroupSource(communicator, groups, own, writable=False, reads_ahead=True)
            # Nothing is cached in front of the owners, as every step would make it stale.
            self.cache = RowCache(self._group, Budget(0, 0))

    def prefetch(self, batches: Iterable[T], ids: Callable[[T], Any], ahead: int) -> Iterator[T]:
        def caches_on(device: torch.device) -> Caches:
            return {WEIGHT: (self.cache, self._rows.device)}

        if self.cache.source.room_ahead or self._rows.is_cached_by_gpu:
            return prefetch(batches, ids, caches_on, ahead)
        return (batch for batch in batches)

    def stats(self) -> Stats:
        if self._group is None:
            return self._rows.stats()
        return self.cache.stats() + self._group.stats() + without_hits(self._rows.stats())

    def close(self) -> None:
        try:
            if self._group:
                self.cache.close()
                self._group.leave()
            else:
                self._communicator.leave()
        finally:
            self._rows.close()
