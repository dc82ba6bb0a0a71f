"""One rank's rows of an embedding and of its optimizer's state, in the fastest place they fit."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore import registry
from featstore.device import CPU, HOST, open_device
from featstore.distributed.shared import SharedMemory
from featstore.dtypes import Ids
from featstore.feature import Feature
from featstore.ids import first_of_each
from featstore.memory import pages
from featstore.stats import Stats, TierStats
from featstore.store import FeatureStore
from featstore_kernels.optimize import Coefficients, optimize

WEIGHT, STATE = "weight", "state"
_BLOCK_BYTES = 4 << 20


class Room(NamedTuple):
    cpu: int
    gpu: int
    device: torch.device
    """Whose memory `gpu` is."""
    directory: Path


class OwnRows:
    """The tables `WEIGHT` and, if the optimizer has any, `STATE`, for the rows `span`.

    Their home is the GPU, host memory or files. The kernel updates a home in place if it is flat
    and nothing caches it. Otherwise rows are read through the tiers, updated and written through.
    """

    def __init__(self, span: range, width: int, moments: int, room: Room, shared: bool) -> None:
        self.span, self.width, self._moments, self._room = span, width, moments, room
        self.shapes = {WEIGHT: (width,), **({STATE: (moments, width)} if moments else {})}
        self.memory: SharedMemory | None = None
        self.device = open_device(room.device) if room.gpu else HOST
        size = 4 * len(span) * width * (1 + moments)
        on_gpu = self.device.is_gpu and size <= room.gpu
        self.on_disk = not on_gpu and size > room.cpu
        held = TierStats(memory_bytes=size, budget_bytes=size)
        self._held = Stats() if self.on_disk else Stats(gpu=held) if on_gpu else Stats(cpu=held)

        homes = {
            name: self._allocate((len(span), *shape), on_gpu, shared and name == WEIGHT)
            for name, shape in self.shapes.items()
            if not self.on_disk
        }
        self._in_place = homes if on_gpu or not self.device.is_gpu else {}
        self.store = FeatureStore(
            homes or {name: self._create_file(shape) for name, shape in self.shapes.items()},
            cpu_cache=room.cpu if self.on_disk else 0,
            gpu_cache=0 if on_gpu else room.gpu,
        )
        for name in self.shapes:
            registry.features.discard(self.store[name])  # Monitors see the embedding instead.

    def apply(self, rows: Ids, gradients: Tensor, coefficients: Coefficients) -> None:
        """One optimizer step. `rows` count from the start of `span`, and may repeat."""
        if not len(rows):
            return
        device = self.device
        order = np.argsort(rows, kind="stable")
        starts = np.append(np.flatnonzero(first_of_each(rows[order])), len(rows))
        distinct = rows[order[starts[:-1]]]
        tables = self._in_place or {name: self._read(name, distinct) for name in self.shapes}
        places = distinct if self._in_place else np.arange(len(distinct))
        weights = tables[WEIGHT]
        state = tables.get(STATE, weights.new_empty(len(weights), 0, self.width))
        try:
            device.follow_caller()
            inputs = [*map(torch.from_numpy, (places, starts, order)), gradients.contiguous()]
            uploaded = [device.upload(tensor) for tensor in inputs]
            device.launch(optimize, weights, state, *uploaded, coefficients, device.backend)
        finally:
            device.wait()
        if not self._in_place:
            for name, values in tables.items():
                self.store[name].update(values, distinct)

    def settle(self) -> None:
        """Claims the budgets now, so that later "auto" budgets allow for them."""
        for name in self.shapes:
            self._read(name, np.empty(0, np.int64))

    def warm(self, rows: Ids) -> None:
        for name in self.shapes:
            self._read(name, rows)

    def blocks(self, name: str, among: range | None = None) -> Iterator[range]:
        """This rank's part of the rows `among`, in pieces that are small enough to hold."""
        among = self.span if among is None else among
        start, stop = max(among.start, self.span.start), min(among.stop, self.span.stop)
        step = _BLOCK_BYTES // (4 * self.width * (self._moments if name == STATE else 1)) + 1
        return (range(first, min(first + step, stop)) for first in range(start, stop, step))

    def get(self, name: str, block: range) -> Tensor:
        own = self._within(block)
        return (self._in_place or self.store)[name][own].cpu()

    def set(self, name: str, block: range, values: Tensor) -> None:
        own = self._within(block)
        if self._in_place:
            self._in_place[name][own].copy_(values)
        else:
            self.store[name].update(values.float(), np.arange(own.start, own.stop))

    def copy(self, name: str, source: Feature, first: int = 0) -> None:
        """Takes this rank's rows from `source`, whose first row is row `first` of the table."""
        for block in self.blocks(name, range(first, first + len(source))):
            self.set(name, block, source[block.start - first : block.stop - first])

    def fill_state(self, value: float) -> None:
        for block in self.blocks(STATE) if self._moments else ():
            self.set(STATE, block, torch.full((len(block), *self.shapes[STATE]), value, device=CPU))

    def stats(self) -> Stats:
        return self.store.stats() + self._held

    def close(self) -> None:
        self._in_place, self.memory, self._held = {}, None, Stats()
        self.store.close()

    def _read(self, name: str, rows: Ids) -> Tensor:
        feature: Feature = self.store[name]
        return feature.read(rows, device=self._room.device if self.device.is_gpu else CPU)

    def _within(self, block: range) -> slice:
        return slice(block.start - self.span.start, block.stop - self.span.start)

    def _allocate(self, shape: tuple[int, ...], on_gpu: bool, shared: bool) -> Tensor:
        if on_gpu:
            self.device.hand_over(home := self.device.empty(shape, torch.float32))
            return home.zero_()
        if not shared:
            return torch.from_numpy(pages.zeros(shape, np.float32))
        self.memory = SharedMemory(4 * shape[0] * shape[1])
        return torch.from_numpy(self.memory.bytes.view(np.float32).reshape(shape))

    def _create_file(self, row_shape: tuple[int, ...]) -> Feature:
        """The file loses its name at once, so its space comes back however the process ends."""
        self._room.directory.mkdir(parents=True, exist_ok=True)
        path = self._room.directory / f"embedding-{secrets.token_hex(8)}.npy"
        feature = Feature.create(path, (len(self.span), *row_shape), torch.float32)
        os.unlink(path)
        return feature
