"""One rank's rows of an embedding and of its optimizer's state, in the fastest place they fit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.embedding.paging import PagedShard, Pager
from featstore.embedding.start import STATE, WEIGHT, Filler, Tables
from featstore.embedding.working_file import mapped_zeros
from featstore.feature import Feature
from featstore.runtime import pages, registry
from featstore.runtime.cuda import open_device
from featstore.runtime.device import HOST
from featstore.runtime.shared_memory import SharedMemory
from featstore.stats import Stats, TierStats
from featstore.storage.files import LARGEST_SECTOR
from featstore.storage.source import Source, SourceLike
from featstore.store import FeatureStore
from featstore_kernels.optimize import Coefficients, optimize
from featstore_kernels.optimize.grouping import group

_BLOCK_BYTES = 8 << 20
_IN_PLACE_BYTES = 128 << 20


class Room(NamedTuple):
    cpu: int
    gpu: int
    device: torch.device
    """Whose memory `gpu` is."""
    directory: Path


class OwnRows:
    """The tables `WEIGHT` and, if the optimizer has any, `STATE`, for the rows `span`.

    Their home is the GPU, host memory or a pager. The kernel updates them there, unless a GPU
    caches them. Then they are read through its cache, updated and written through.
    """

    def __init__(
        self, span: range, width: int, moments: int, start: Filler, room: Room, shared: bool
    ) -> None:
        self.span, self.width, self._room = span, width, room
        self.shapes = {WEIGHT: (width,), **({STATE: (moments, width)} if moments else {})}
        self.memory: SharedMemory | None = None
        self.pager: Pager | None = None
        self.device = open_device(room.device) if room.gpu else HOST
        self._row_bytes = 4 * width * (1 + moments)
        size = len(span) * self._row_bytes
        on_gpu = self.device.is_gpu and size <= room.gpu
        self.is_cached_by_gpu = self.device.is_gpu and not on_gpu

        if on_gpu or size <= room.cpu:
            held = TierStats(memory_bytes=size, budget_bytes=size)
            self._held = Stats(gpu=held) if on_gpu else Stats(cpu=held)
            self._homes = {
                name: self._allocate((len(span), *shape), on_gpu, shared and name == WEIGHT)
                for name, shape in self.shapes.items()
            }
            sources: dict[str, SourceLike] = {**self._homes}
        else:
            self.pager = pager = Pager(
                room.directory,
                len(span),
                self.shapes,
                room.cpu,
                lambda name, rows, out: start(name, rows + span.start, out),
            )
            self._homes = {name: torch.from_numpy(slots) for name, slots in pager.tables.items()}
            sources = {name: PagedShard(pager, name) for name in self.shapes}
        if not self.is_cached_by_gpu:
            sources.pop(STATE, None)
        self.store = FeatureStore(sources, cpu_cache=0, gpu_cache=0 if on_gpu else room.gpu)
        self._weights: Source = self.store[WEIGHT]._table.source
        """It is told of the kernels' writes, as a state dict's weight shares its version."""
        if self.pager is None:
            self.fill(start)
        for name in sources:
            registry.features.discard(self.store[name])  # Monitors see the embedding instead.
            if self.is_cached_by_gpu:  # Claimed now, so that later "auto" budgets allow for it.
                self._read(name, np.empty(0, np.int64))

    def apply(self, rows: Ids, gradients: Tensor, coefficients: Coefficients) -> None:
        """One optimizer step. `rows` count from the start of `span`, and may repeat."""
        if not len(rows):
            return
        device = self.device
        distinct, starts, order = group(rows)

        def update(tables: dict[str, Tensor], piece: slice, places: Ids) -> None:
            indices = places, starts[piece.start : piece.stop + 1], order
            try:
                device.follow_caller()
                uploaded = map(device.upload, (*map(torch.from_numpy, indices), gradients))
                tensors = tables[WEIGHT], tables.get(STATE), *uploaded
                device.launch(optimize, *tensors, coefficients, device.backend)
            finally:
                device.wait()

        everything = slice(0, len(distinct))
        if self.is_cached_by_gpu:
            copies = {name: self._read(name, distinct) for name in self.shapes}
            update(copies, everything, np.arange(len(distinct)))
            for name, values in copies.items():
                self.store[name].update(values, distinct)
        elif self.pager is None:
            update(self._homes, everything, distinct)
            self._weights.announce_write()
        else:
            self.pager.visit(distinct, partial(update, self._homes), writes=True)

    def blocks(self, among: range, size: int = _BLOCK_BYTES) -> Iterator[range]:
        """The rows `among`, in pieces that are small enough to hold."""
        step = self.in_sectors(size // self._row_bytes)
        return (range(first, min(first + step, among.stop)) for first in among[::step])

    def in_sectors(self, count: int) -> int:
        """About `count` rows that fill whole sectors, if there is such a number."""
        fewest = LARGEST_SECTOR // math.gcd(LARGEST_SECTOR, 4 * self.width)
        return count - count % fewest or max(count, 1)

    def get(self, block: range) -> Tables:
        """Arrays that hold until the next step."""
        own = self._within(block)
        if self.pager is not None:
            return self.pager.get(np.arange(own.start, own.stop))
        return {name: home[own].cpu().numpy() for name, home in self._homes.items()}

    def home(self, name: str) -> Tensor:
        """A table that is wholly in memory. A GPU's cache follows edits to it."""
        return self._homes[name].detach()

    def fill(self, filler: Filler, only: str | None = None) -> None:
        """Replaces this rank's rows, of `only` one table or of all.

        `filler` is asked for runs of consecutive rows. With `only`, its tensor has their old
        values, so it may change just some columns.
        """
        in_place = self.pager is None and (self.is_cached_by_gpu or not self.device.is_gpu)
        names = [only] if only else list(self.shapes)
        try:
            for block in self.blocks(self.span, _IN_PLACE_BYTES if in_place else _BLOCK_BYTES):
                rows, own = np.arange(block.start, block.stop), self._within(block)
                if in_place:
                    values = {name: home[own] for name, home in self._homes.items()}
                elif only:
                    values = {name: torch.from_numpy(old) for name, old in self.get(block).items()}
                else:
                    shapes = {name: (len(block), *shape) for name, shape in self.shapes.items()}
                    values = {name: HOST.empty(shapes[name], torch.float32) for name in names}
                for name in names:
                    filler(name, rows, values[name])
                    if self.pager is None:
                        self._homes[name][own].copy_(values[name])
                if self.pager is not None:
                    arrays = {name: tensor.numpy() for name, tensor in values.items()}
                    self.pager.set(rows - self.span.start, arrays)
        finally:
            self._weights.announce_write()
            if self.is_cached_by_gpu:
                self.store.resize()  # Empties the cache.

    def copy_out(self, name: str) -> Tensor:
        """One table's rows in a mapped file, which takes no memory and ends with the tensor."""
        shape = len(self.span), *self.shapes[name]
        copy = mapped_zeros(self._room.directory, shape, np.dtype(np.float32))
        for block in self.blocks(self.span):
            copy[self._within(block)] = self.get(block)[name]
        with torch.inference_mode(False):  # Or it would have no version to tell of edits.
            return torch.from_numpy(copy)

    def copy_in(self, name: str, values: Tensor) -> None:
        """The reverse of `copy_out`."""
        first = self.span.start
        self.fill(lambda _, rows, out: out.copy_(values[rows[0] - first :][: len(rows)]), name)

    def stats(self) -> Stats:
        return self.store.stats() + (self.pager.stats() if self.pager else self._held)

    def close(self) -> None:
        self._homes, self.memory, self._held = {}, None, Stats()
        self.store.close()
        if self.pager is not None:
            self.pager.close()

    def _read(self, name: str, rows: Ids) -> Tensor:
        feature: Feature = self.store[name]
        return feature.read(rows, device=self._room.device)

    def _within(self, block: range) -> slice:
        return slice(block.start - self.span.start, block.stop - self.span.start)

    def _allocate(self, shape: tuple[int, ...], on_gpu: bool, shared: bool) -> Tensor:
        if on_gpu:
            self.device.hand_over(home := self.device.empty(shape, torch.float32))
            return home
        if not shared:
            return torch.from_numpy(pages.zeros(shape, np.float32))
        self.memory = SharedMemory(4 * shape[0] * shape[1])
        return torch.from_numpy(self.memory.bytes.view(np.float32).reshape(shape))
