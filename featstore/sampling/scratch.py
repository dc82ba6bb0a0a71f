"""Numbers a batch's nodes, in memory that all samplers of a graph reuse from batch to batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from featstore.dtypes import Ids
from featstore.runtime import pages
from featstore.runtime.pages import BufferPool
from featstore.runtime.registry import Registry
from featstore.sampling.types import Kind
from featstore_kernels.intrinsics import Integers
from featstore_kernels.sample.numba_kernel import keep_known_sources, number_nodes, number_seeds

_IDLE_BUFFERS = 48
_INT64 = np.dtype(np.int64)
MOST_NODES_PER_BATCH = 2**31 - 1


class Numbering:
    """Numbers one type's nodes within a batch, in the order in which they first occur.

    A table has an entry for each node of the graph. Each batch's numbers start above the last
    batch's, so that the table seldom needs clearing.
    """

    def __init__(self, num_nodes: int, pool: BufferPool) -> None:
        self._numbers = pages.zeros(num_nodes, np.uint32)
        self.nodes: Ids = np.empty(0, np.int64)
        """The nodes so far, in order. Each `extend` makes a new array."""
        self._pool, self._base = pool, 1

    def start(self, seeds: Ids) -> None:
        self.nodes = seeds
        number_seeds(seeds, self._numbers, self._base)

    def extend(self, *parts: Ids) -> None:
        """Replaces the ids in `parts` by their numbers."""
        known = len(self.nodes)
        most = known + min(sum(map(len, parts)), len(self._numbers))
        if most > MOST_NODES_PER_BATCH:
            raise ValueError(f"a batch can have at most {MOST_NODES_PER_BATCH:,} nodes of a type")
        nodes = self._pool.empty((most + 1,), _INT64)
        nodes[:known] = self.nodes
        for ids in parts:
            known = number_nodes(ids, self._numbers, self._base, nodes, known)
        self.nodes = nodes[:known]

    def edges_from_known(self, indices: Integers, spans: Ids) -> tuple[Ids, Ids]:
        """The offsets and positions of those edges in `spans` whose sources are in `nodes`."""
        # Pages that are never written take no memory, so the pool is not asked for these.
        offsets, edges = np.empty(len(spans) + 1, np.int64), np.empty(spans[:, 1].sum(), np.int64)
        count = keep_known_sources(indices, spans, self._numbers, self._base, offsets, edges)
        return offsets, edges[:count]

    def finish(self) -> None:
        self._base += len(self.nodes)
        self.nodes = np.empty(0, np.int64)
        if self._base > MOST_NODES_PER_BATCH:
            self._numbers[:], self._base = 0, 1


class NumberingWithRepeats:
    """Gives every source a new number, even one that has occurred before."""

    def __init__(self, seeds: Ids) -> None:
        self.nodes = seeds

    def extend(self, *parts: Ids) -> None:
        known, self.nodes = len(self.nodes), np.concatenate([self.nodes, *parts])
        for ids in parts:
            ids[:] = np.arange(known, known + len(ids))
            known += len(ids)


AnyNumbering = Numbering | NumberingWithRepeats


class Scratch:
    """A graph's pool of buffers, and its numberings that no batch is using."""

    def __init__(self, node_counts: Mapping[Kind, int]) -> None:
        self._node_counts = node_counts
        self._pool = BufferPool(_IDLE_BUFFERS)
        self._idle: list[dict[Kind, Numbering]] = []
        self._made = 0
        self._on_gpu: Registry[Any] = Registry()
        self.most_gpu_bytes = 0

    @property
    def memory_bytes(self) -> int:
        return self._pool.memory_bytes + 4 * self._made * sum(self._node_counts.values())

    def count_on_gpu(self, samples: Any) -> None:
        """Counts the `scratch_bytes` of `samples` in `most_gpu_bytes` for as long as they live."""
        self._on_gpu.add(samples)
        now = sum(own.scratch_bytes for own in self._on_gpu.alive())
        self.most_gpu_bytes = max(self.most_gpu_bytes, now)

    def empty(self, *shape: int) -> Ids:
        return self._pool.empty(shape, _INT64)

    @contextlib.contextmanager
    def numberings(self) -> Iterator[dict[Kind, Numbering]]:
        """Lends a numbering for each node type to one batch. After an error they are dropped."""
        try:
            typed = self._idle.pop()
        except IndexError:
            typed = {kind: Numbering(n, self._pool) for kind, n in self._node_counts.items()}
            self._made += 1
        try:
            yield typed
        except BaseException:
            self._made -= 1
            raise
        for numbering in typed.values():
            numbering.finish()
        self._idle.append(typed)
