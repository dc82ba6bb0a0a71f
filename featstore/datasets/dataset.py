"""`open_dataset`: a graph, a feature store and tasks, out of a folder as it is."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from featstore.datasets import graphs
from featstore.datasets.arrays import ArrayFile, write_npy
from featstore.datasets.derived import DerivedCache
from featstore.datasets.formats import read_layout
from featstore.datasets.layout import (
    SET_NAMES,
    FeatureLayout,
    Items,
    Layout,
    TaskLayout,
    TypeName,
    check_lengths,
    label,
)
from featstore.datasets.limit import MemoryLimit
from featstore.datasets.tables import Array, Table, progress
from featstore.distributed.graph import share_graph
from featstore.distributed.partition import Partition
from featstore.feature import Feature
from featstore.runtime.limits import available_memory, local_ranks
from featstore.sampling.graph import Graph
from featstore.sampling.items import HeteroItemSet, ItemSet
from featstore.sampling.types import as_given
from featstore.storage.files import RawFile
from featstore.store import FeatureStore

_GRAPH_SHARE = 0.4
"""A graph that would take more of a rank's free memory stays mapped, and the ranks share it."""


@dataclass(frozen=True)
class Task:
    """A set that the dataset lacks is None."""

    metadata: dict[str, Any]
    train_set: ItemSet | HeteroItemSet | None
    validation_set: ItemSet | HeteroItemSet | None
    test_set: ItemSet | HeteroItemSet | None


@dataclass(frozen=True)
class Dataset:
    dataset_name: str
    graph: Graph
    feature: FeatureStore
    tasks: list[Task]
    all_nodes_set: ItemSet | HeteroItemSet


def open_dataset(
    path: str | os.PathLike[str],
    cpu_cache: int | str = "auto",
    gpu_cache: int | str = "auto",
    device: torch.device | str | None = None,
    undirected: bool | None = None,
    *,
    edge_ids: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    group: dist.ProcessGroup | None = None,
    partition: Partition | Mapping[Any, Partition] = None,
    read_group_size: int | None = None,
) -> Dataset:
    """Opens a GraphBolt OnDiskDataset, or a download of OGB or IGB. Nothing is written to it.

    Args:
        path: The dataset's folder.
        cpu_cache, gpu_cache, device: Those of the `FeatureStore`.
        undirected: True gives every edge a reverse, unless it has one. False keeps the edges as
            listed. None mirrors only the OGB datasets that list each undirected edge once.
        edge_ids: Number sampled edges by their row in the source even if they have no features.
        cache_dir: Where to keep what is derived, such as the graph. The default is
            `$FEATSTORE_CACHE_DIR`, or else `~/.cache/featstore/datasets`.
        group, partition, read_group_size: Those of `FeatureStore.distribute`. With a group the
            call is collective, and each host holds the graph once.
    """
    if group is None and not (partition is None and read_group_size is None):
        raise ValueError("partition and read_group_size need a group")
    folder = Path(path).expanduser().absolute()
    layout = read_layout(folder)
    if undirected:
        layout = graphs.with_reverse_relations(layout)
    opener = _Opener(layout, DerivedCache(folder, cache_dir))
    # Unpacking a file keeps one core busy, so the features take another while the graph is built.
    with ThreadPoolExecutor(1, thread_name_prefix="featstore-convert") as pool:
        coming: Iterator[ArrayFile] = map(opener.stored, layout.features)
        try:
            with suppress(RuntimeError):  # No pool starts once the main thread has ended.
                coming = pool.map(opener.stored, layout.features)
            graph = opener.graph(undirected, edge_ids, group)
            tasks = [opener.task(index, task) for index, task in enumerate(layout.tasks)]
            arrays = list(coming)
        finally:
            opener.is_over.set()
    # Where the graph and the store have a feature of one name, the store's comes later and wins.
    opened = [(f, opener.feature(f, a)) for f, a in zip(layout.features, arrays, strict=True)]
    features = {(f.domain, f.type, f.name): feature for f, feature in opened}
    weights = [(f, feature) for f, feature in opened if f.domain == "edge" and f.in_graph]
    for name in {f.name for f, _ in weights}:
        graph.add_edge_weights(name, {f.type: rows for f, rows in weights if f.name == name})
    store = FeatureStore(features, cpu_cache=cpu_cache, gpu_cache=gpu_cache, device=device)
    all_nodes = {name: ItemSet(count, names="seeds") for name, count in layout.num_nodes.items()}
    if group is not None:
        store.distribute(group, partition, read_group_size)
    return Dataset(layout.name, graph, store, tasks, _by_type(all_nodes))


class _Opener:
    def __init__(self, layout: Layout, cache: DerivedCache) -> None:
        self._layout, self._cache = layout, cache
        self._edge_counts: dict[TypeName, int] = {}
        self.is_over = threading.Event()
        """Stops a table that another thread is saving."""

    def graph(
        self, undirected: bool | None, keep_ids: bool, group: dist.ProcessGroup | None
    ) -> Graph:
        layout, arrays = self._layout, {}
        for edge_type in layout.edges:
            recipe = graphs.csc_recipe(layout, edge_type, undirected, keep_ids, MemoryLimit())
            entry = self._cache.get(*recipe)
            self._edge_counts[edge_type] = graphs.source_edge_count(entry)
            arrays[edge_type] = graphs.mapped_csc(entry)
        build = partial(self._build_graph, arrays)
        return build() if group is None else share_graph(build, group)

    def _build_graph(self, arrays: dict[Any, Any]) -> Graph:
        size = sum(array.nbytes for parts in arrays.values() for array in parts)
        if size <= _GRAPH_SHARE * available_memory() / local_ranks():
            # The graph copies a plain array onto huge pages, where sampling is faster.
            arrays = {name: [np.asarray(part) for part in parts] for name, parts in arrays.items()}
        counts: Any = self._layout.num_nodes
        return Graph.from_csc(arrays, num_nodes=counts)

    def stored(self, feature: FeatureLayout) -> ArrayFile:
        array = feature.table
        if isinstance(array, ArrayFile) and array.is_plain and len(array.shape) > 1:
            return array
        return self._saved(feature.label + "-in_graph" * feature.in_graph, feature.rows())

    def feature(self, feature: FeatureLayout, array: ArrayFile) -> Feature:
        self._layout.check_rows(feature, array.shape[0], self._edge_counts)
        source = RawFile(array.path, array.dtype, array.shape[1:]) if array.is_raw else array.path
        return Feature(source, metadata=feature.metadata)

    def task(self, index: int, task: TaskLayout) -> Task:
        sets, labels = {}, []
        for set_name, by_type in task.sets.items():
            item_sets = {}
            for type_name, items in by_type.items():
                arrays = self._items(label("task", index, set_name, type_name), items, type_name)
                names = [name for name, _ in items if name]
                labels += [a for (n, _), a in zip(items, arrays, strict=True) if n == "labels"]
                item_sets[type_name] = ItemSet(tuple(arrays), names or None)
            sets[set_name] = _by_type(item_sets)
        return Task(task.settled_metadata(labels), *(sets.get(name) for name in SET_NAMES))

    def _items(self, what: str, items: Items, type_name: TypeName) -> list[Array]:
        stored: Items = [
            (name, table if isinstance(table, ArrayFile) else self._saved(f"{what}-{i}", table))
            for i, (name, table) in enumerate(items)
        ]
        arrays = [table.read() for _, table in self._layout.checked(stored, type_name)]
        check_lengths(items, list(map(len, arrays)))
        return arrays

    def _saved(self, what: str, table: Table) -> ArrayFile:
        def unless_over(start: int, chunk: Array) -> Array:
            if self.is_over.is_set():
                raise CancelledError
            return chunk

        def build(folder: Path, scratch: Path) -> None:
            chunks = table.map(unless_over).chunks()
            write_npy(folder / "rows.npy", progress(chunks, f"reading {table.files[0].name}"))

        return ArrayFile(self._cache.get(what, table.files, build) / "rows.npy")


def _by_type(sets: dict[TypeName, ItemSet]) -> ItemSet | HeteroItemSet:
    given = as_given(sets)
    return HeteroItemSet(given) if isinstance(given, dict) else given
