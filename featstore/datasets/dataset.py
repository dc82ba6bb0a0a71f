"""Opens a dataset's folder where it is, as a graph, a feature store and tasks."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from featstore.datasets import graphs
from featstore.datasets.array_files import ArrayFile, JoinedFiles, save_npy
from featstore.datasets.derived import DerivedCache
from featstore.datasets.formats import read_spec
from featstore.datasets.labels import DatasetStore
from featstore.datasets.lazy_array import Array, DatasetError, LazyArray
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.original_ids import OriginalIds
from featstore.datasets.spec import (
    SET_NAMES,
    DatasetSpec,
    FeatureSpec,
    Items,
    TaskSpec,
    TypeName,
    check_lengths,
    file_stem,
)
from featstore.distributed.graph import share_graph
from featstore.distributed.partition import Partition
from featstore.dtypes import scaled_shape
from featstore.feature import Feature
from featstore.runtime.limits import available_memory, local_ranks
from featstore.sampling.graph import Graph
from featstore.sampling.items import HeteroItemSet, ItemSet, join_types
from featstore.storage.files import RawFile
from featstore.store import FeatureStore

_GRAPH_SHARE = 0.4
"""A graph that would take more of a rank's free memory stays mapped, and the ranks share it."""


@dataclass(frozen=True)
class Task:
    """One learning task of a dataset.

    Args:
        metadata: What the dataset says about the task, such as `name` and `num_classes`.
        train_set: The training items, usually `seeds` and `labels`, or None if there are none.
        validation_set: The validation items, or None.
        test_set: The test items, or None.
    """

    metadata: dict[str, Any]
    train_set: ItemSet | HeteroItemSet | None
    validation_set: ItemSet | HeteroItemSet | None
    test_set: ItemSet | HeteroItemSet | None


@dataclass(frozen=True)
class Dataset:
    """A graph with its features and tasks, as `open_dataset` returns it.

    Args:
        dataset_name: The name in the dataset's metadata, or else that of its folder.
        graph: The topology, ready to sample.
        feature: The store of all node, edge and graph features.
        tasks: The learning tasks, in the dataset's order.
        all_nodes_set: Every node as a seed, for inference.
        id_maps: What `original_ids` and `node_numbers` look up, by node type.
    """

    dataset_name: str
    graph: Graph
    feature: FeatureStore
    tasks: list[Task]
    all_nodes_set: ItemSet | HeteroItemSet
    id_maps: Mapping[TypeName, OriginalIds] = field(default_factory=dict, repr=False)

    def original_ids(self, nodes: Any, node_type: str | None = None) -> Array:
        """Return the ids that nodes had in the files which the dataset was converted from.

        Args:
            nodes: Node numbers, of any shape.
            node_type: Their type, in a dataset with types.

        Returns:
            An array of that shape, of int64 or of strings.

        Raises:
            IndexError: If a number is not a node's.
            ValueError: If the dataset has no such type.
        """
        return self._id_map(node_type).ids_of(nodes)

    def node_numbers(
        self, ids: Any, node_type: str | None = None, default: int | None = None
    ) -> torch.Tensor:
        """Return the nodes that have these original ids. The first call builds a hash table.

        Args:
            ids: Whole numbers or strings, of any shape.
            node_type: Their type, in a dataset with types.
            default: What to give for an unknown id, such as -1, in place of an error.

        Returns:
            An int64 tensor of that shape.

        Raises:
            KeyError: If no node has one of the ids.
            TypeError: If the ids are numbers and the dataset's are names, or the reverse.
            ValueError: If the dataset has no such type.
        """
        return self._id_map(node_type).nodes_of(ids, default)

    def _id_map(self, node_type: TypeName) -> OriginalIds:
        if node_type not in self.id_maps:
            raise ValueError(f"node_type must be one of {list(self.id_maps)}, not {node_type!r}")
        return self.id_maps[node_type]


def open_dataset(
    path: str | os.PathLike[str],
    cpu_cache: int | str = "auto",
    gpu_cache: int | str = "auto",
    device: torch.device | str | None = None,
    undirected: bool | None = None,
    *,
    writable: bool = False,
    edge_ids: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    group: dist.ProcessGroup | None = None,
    partition: Partition | Mapping[Any, Partition] = None,
    read_group_size: int | None = None,
) -> Dataset:
    """Opens a GraphBolt OnDiskDataset, or a download of OGB or IGB, where it is.

    Args:
        path: The dataset's folder.
        cpu_cache: The features' budget of host memory: bytes, text such as "8GiB", or "auto".
        gpu_cache: Their budget of GPU memory, in the same form.
        device: Where the features' rows are returned, as for `FeatureStore`.
        undirected: True gives every edge a reverse, unless it has one. False keeps the edges as
            listed. None mirrors only the OGB datasets that list each undirected edge once.
        writable: Whether `update` may write to the features' files. Nothing else ever does.
        edge_ids: Whether to number edges by their row in the source even if they have no features.
        cache_dir: Where to keep derived files, such as the graph. The default is
            `$FEATSTORE_CACHE_DIR`, or else `~/.cache/featstore/datasets`.
        group: The ranks that open the dataset together. With a group the call is collective, the
            features are distributed, and each host holds the graph once.
        partition: Which rank owns which rows, as for `FeatureStore.distribute`.
        read_group_size: How many ranks divide one copy of the features, as for that method.

    Returns:
        The dataset's graph, feature store and tasks.

    Raises:
        FileNotFoundError: If `path` does not exist.
        DatasetError: If the folder is in no known format, or its files are wrong.
        ValueError: If `partition` or `read_group_size` is given without a group.
        OSError: If the derived files cannot be written.

    Example:
        >>> from pathlib import Path
        >>> Path("toy").mkdir()
        >>> np.save("toy/edges.npy", [[0, 1, 2], [1, 2, 3]])
        >>> np.save("toy/feat.npy", np.eye(4, dtype=np.float32))
        >>> _ = Path("toy/metadata.yaml").write_text(
        ...     "{graph: {nodes: [{num: 4}], edges: [{format: numpy, path: edges.npy}]},"
        ...     " feature_data: [{domain: node, name: feat, format: numpy, path: feat.npy}]}"
        ... )
        >>> dataset = fs.open_dataset("toy", undirected=True, cache_dir="derived")
        >>> dataset.graph.num_nodes, dataset.graph.num_edges
        (4, 6)
        >>> dataset.feature["feat"].read([2])
        tensor([[0., 0., 1., 0.]])
    """
    if group is None and not (partition is None and read_group_size is None):
        raise ValueError("partition and read_group_size need a group")
    folder = Path(path).expanduser().absolute()
    spec = read_spec(folder)
    if undirected:
        spec = graphs.with_reverse_relations(spec)
    opener = _Opener(spec, DerivedCache(folder, cache_dir), writable)
    # Unpacking a file keeps one core busy, so the features take another while the graph is built.
    with ThreadPoolExecutor(1, thread_name_prefix="featstore-convert") as pool:
        pending: Iterator[list[ArrayFile]] = map(opener.feature_files, spec.features)
        try:
            with suppress(RuntimeError):  # No pool starts once the main thread has ended.
                pending = pool.map(opener.feature_files, spec.features)
            graph = opener.graph(undirected, edge_ids, group)
            tasks = [opener.task(index, task) for index, task in enumerate(spec.tasks)]
            arrays = list(pending)
        finally:
            opener.cancelled.set()
    # Where the graph and the store have a feature of one name, the store's comes later and wins.
    opened = [(f, opener.feature(f, a)) for f, a in zip(spec.features, arrays, strict=True)]
    features = {(f.domain, f.type, f.name): feature for f, feature in opened}
    for domain, attributes in (("node", graph.node_attributes), ("edge", graph.edge_attributes)):
        own = [(f, feature) for f, feature in opened if f.domain == domain and f.in_graph]
        for name in dict.fromkeys(f.name for f, _ in own):
            attributes.add(name, {f.type: rows for f, rows in own if f.name == name})
    store = DatasetStore(features, cpu_cache=cpu_cache, gpu_cache=gpu_cache, device=device)
    store.node_counts = graph.node_counts
    store.task_sets = [(task.train_set, task.validation_set, task.test_set) for task in tasks]
    all_nodes = {name: ItemSet(count, names="seeds") for name, count in spec.num_nodes.items()}
    if group is not None:
        store.distribute(group, partition, read_group_size)
    ids = {n: OriginalIds(spec.id_files.get(n, ()), count) for n, count in spec.num_nodes.items()}
    return Dataset(spec.name, graph, store, tasks, join_types(all_nodes), ids)


class _WritableFeature(Feature):
    def append(self, rows: Any) -> torch.Tensor:
        raise ValueError(
            f"{self.name} has a row for each of its dataset's nodes or edges, so it cannot grow "
            "alone; use featstore convert --append"
        )


class _Opener:
    """Builds the parts of a `Dataset`, and keeps in the cache what has to be derived for them."""

    def __init__(self, spec: DatasetSpec, cache: DerivedCache, writable: bool) -> None:
        self._spec, self._cache, self._writable = spec, cache, writable
        self._edge_counts: dict[TypeName, int] = {}
        self.cancelled = threading.Event()
        """Setting this stops another thread that is saving a table."""

    def graph(
        self, undirected: bool | None, keep_ids: bool, group: dist.ProcessGroup | None
    ) -> Graph:
        spec, arrays = self._spec, {}
        for edge_type in spec.edges:
            recipe = graphs.csc_recipe(spec, edge_type, undirected, keep_ids, MemoryLimit())
            entry = self._cache.get(*recipe)
            arrays[edge_type], self._edge_counts[edge_type] = graphs.map_csc(entry)
        build = partial(self._build_graph, arrays)
        return build() if group is None else share_graph(build, group)

    def _build_graph(self, arrays: dict[Any, Any]) -> Graph:
        size = sum(array.nbytes for parts in arrays.values() for array in parts)
        if size <= _GRAPH_SHARE * available_memory() / local_ranks():
            # The graph copies a plain array onto huge pages, where sampling is faster.
            arrays = {name: [np.asarray(part) for part in parts] for name, parts in arrays.items()}
        counts: Any = self._spec.num_nodes
        return Graph.from_csc(arrays, num_nodes=counts)

    def feature_files(self, feature: FeatureSpec) -> list[ArrayFile]:
        """Returns files that a `Feature` can read: the dataset's own, or a converted copy."""
        table = feature.table
        parts = table.parts if isinstance(table, JoinedFiles) else [table]
        usable = [
            part
            for part in parts
            if isinstance(part, ArrayFile)
            and part.is_usable_in_place
            and (len(part.shape) > 1 or scaled_shape(part.dtype) is not None)
        ]
        if len(usable) == len(parts):
            return usable
        if self._writable and not feature.in_graph:
            raise DatasetError(
                f"{table}: is read through a converted copy, in which updates would be lost; "
                "run featstore convert on the dataset first"
            )
        return [self._save(feature.file_stem + "-in_graph" * feature.in_graph, feature.rows())]

    def feature(self, feature: FeatureSpec, arrays: list[ArrayFile]) -> Feature:
        self._spec.check_rows(feature, sum(array.shape[0] for array in arrays), self._edge_counts)
        source = [RawFile(a.path, a.dtype, a.shape[1:]) if a.is_raw else a.path for a in arrays]
        if self._writable and tuple(array.path for array in arrays) == feature.table.files:
            return _WritableFeature(source, writable=True, metadata=feature.metadata)
        return Feature(source, metadata=feature.metadata)

    def task(self, index: int, task: TaskSpec) -> Task:
        sets, labels = {}, []
        for set_name, by_type in task.sets.items():
            item_sets = {}
            for type_name, items in by_type.items():
                what = file_stem("task", index, set_name, type_name)
                arrays = self._items(what, items, type_name)
                names = [name for name, _ in items if name]
                labels += [a for (n, _), a in zip(items, arrays, strict=True) if n == "labels"]
                item_sets[type_name] = ItemSet(tuple(arrays), names or None)
            sets[set_name] = join_types(item_sets)
        return Task(task.complete_metadata(labels), *(sets.get(name) for name in SET_NAMES))

    def _items(self, what: str, items: Items, type_name: TypeName) -> list[Array]:
        def is_stored(table: LazyArray) -> bool:
            return isinstance(table, ArrayFile | JoinedFiles)

        files: Items = [
            (name, table if is_stored(table) else self._save(f"{what}-{i}", table))
            for i, (name, table) in enumerate(items)
        ]
        arrays = [table.read() for _, table in self._spec.checked_items(files, type_name)]
        check_lengths(items, list(map(len, arrays)))
        return arrays

    def _save(self, what: str, table: LazyArray) -> ArrayFile:
        """Returns the table as a .npy file in the cache."""

        def unless_cancelled(start: int, chunk: Array) -> Array:
            if self.cancelled.is_set():
                raise CancelledError
            return chunk

        def build(folder: Path, scratch: Path) -> None:
            save_npy(table.map(unless_cancelled), folder / "rows.npy")

        return ArrayFile(self._cache.get(what, table.files, build) / "rows.npy")
