"""GraphBolt's features, graphs and datasets, made of featstore's."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import yaml
from torch import Tensor

from featstore import feature
from featstore.datasets import open_dataset
from featstore.sampling.foreign import read_dgl
from featstore.sampling.graph import Graph, from_fused
from featstore.sampling.subgraph import indptr_for_kernel
from featstore.storage.files import FileShard
from featstore.store import FeatureStore
from featstore_kernels.csc import expand_columns

Features = TypeVar("Features", feature.Feature, Mapping[Any, feature.Feature])


class Feature:
    """The base class of a user's own feature. A store needs only its `read`, and adds no cache."""

    def read(self, ids: Tensor | None = None) -> Tensor:
        """Returns rows of the feature. A subclass must define it.

        Args:
            ids: Row numbers. By default, every row.

        Returns:
            A tensor with a row for each id.

        Raises:
            NotImplementedError: If the subclass does not define it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read")

    def metadata(self) -> dict[str, Any]:
        """Describes the feature.

        Returns:
            An empty dict, unless a subclass returns more.
        """
        return {}


class TorchBasedFeature(feature.Feature):
    """An `fs.Feature` over a tensor, with GraphBolt's arguments.

    Args:
        torch_feature: The rows.
        metadata: What `metadata()` returns.

    Example:
        >>> import featstore.graphbolt as gb
        >>> gb.TorchBasedFeature(torch.tensor([[1, 2], [3, 4]])).read(torch.tensor([1]))
        tensor([[3, 4]])
    """

    def __init__(self, torch_feature: Tensor, metadata: Mapping[str, Any] | None = None) -> None:
        super().__init__(torch_feature, metadata=metadata)


class _AnyFeatureOfFiles(type):
    """Scripts ask `isinstance(feature, DiskBasedFeature)` before they set a dataset's budget."""

    def __instancecheck__(cls, instance: object) -> bool:
        if cls is DiskBasedFeature and type(instance) is feature.Feature:
            return any(isinstance(shard, FileShard) for shard in instance._cache.source.shards)
        return super().__instancecheck__(instance)


class DiskBasedFeature(feature.Feature, metaclass=_AnyFeatureOfFiles):
    """An `fs.Feature` over a file, with GraphBolt's arguments. It has an automatic cache.

    For `isinstance`, every `fs.Feature` of files is one, as are those of a dataset.

    Args:
        path: A `.npy` file.
        metadata: What `metadata()` returns.
        num_threads: Has no effect.

    Raises:
        FileNotFoundError: If the file does not exist.
        ValueError: If it is not a whole `.npy` file of rows.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        metadata: Mapping[str, Any] | None = None,
        num_threads: int | None = None,
    ) -> None:
        super().__init__(path, metadata=metadata)

    def read_into_memory(self) -> TorchBasedFeature:
        """Copies the whole table into host memory.

        Returns:
            A new feature with the same rows and metadata.
        """
        return TorchBasedFeature(self.read(device=torch.device("cpu")), self.metadata())


class OnDiskFeatureData:
    """Describes a feature's file, for `TorchBasedFeatureStore`.

    Args:
        domain: "node", "edge" or "graph".
        name: The feature's name.
        format: "numpy".
        path: A `.npy` file.
        type: The node or edge type, or None.
        in_memory: Whether to load the whole file.
        **extra_fields: The feature's metadata.
    """

    def __init__(
        self,
        *,
        domain: str,
        name: str,
        format: str,
        path: str | os.PathLike[str],
        type: str | None = None,
        in_memory: bool = True,
        **extra_fields: Any,
    ) -> None:
        self.domain, self.type, self.name, self.extra_fields = domain, type, name, extra_fields
        self.format, self.path, self.in_memory = format, path, in_memory


class TorchBasedFeatureStore(FeatureStore):
    """An `fs.FeatureStore` of some files.

    Args:
        feat_data: An `OnDiskFeatureData` for each.

    Raises:
        ValueError: If a format is not "numpy". Torch's files are pickles, which are never loaded.
    """

    def __init__(self, feat_data: Iterable[OnDiskFeatureData]) -> None:
        super().__init__()
        for file in feat_data:
            if file.format != "numpy":
                raise ValueError(f"{file.path} has the format {file.format!r}; use numpy.save")
            rows = DiskBasedFeature(file.path, file.extra_fields)
            key = file.domain, file.type, file.name
            if file.in_memory:
                with rows:
                    self[key] = rows.read_into_memory()
            else:
                self[key] = rows


def cpu_cached_feature(
    fallback_features: Features,
    max_cache_size_in_bytes: int,
    policy: str | None = None,
    pin_memory: bool = False,
) -> Features:
    """Sets the `cpu_cache` of a feature, or divides it among several by their sizes.

    Args:
        fallback_features: A feature, or a dict of them.
        max_cache_size_in_bytes: The budget of host memory.
        policy: Has no effect.
        pin_memory: Has no effect.

    Returns:
        `fallback_features` itself, where GraphBolt would return a wrapper.

    Raises:
        TypeError: If a feature is not an `fs.Feature`.
    """
    return _with_budget(fallback_features, "cpu_cache", max_cache_size_in_bytes)


def gpu_cached_feature(fallback_features: Features, max_cache_size_in_bytes: int) -> Features:
    """Sets the `gpu_cache` of a feature, or divides it among several by their sizes.

    Args:
        fallback_features: A feature, or a dict of them.
        max_cache_size_in_bytes: The budget of GPU memory.

    Returns:
        `fallback_features` itself, where GraphBolt would return a wrapper.

    Raises:
        TypeError: If a feature is not an `fs.Feature`.
    """
    return _with_budget(fallback_features, "gpu_cache", max_cache_size_in_bytes)


CPUCachedFeature, GPUCachedFeature = cpu_cached_feature, gpu_cached_feature


def _with_budget(features: Features, tier: str, budget: int) -> Features:
    sizes = {}
    for own in features.values() if isinstance(features, Mapping) else [features]:
        if not isinstance(own, feature.Feature):
            raise TypeError(f"only featstore's features can be cached, not {type(own).__name__}")
        sizes[own] = max(own.nbytes, 1)
    for own, size in sizes.items():
        own.resize(**{tier: int(budget) * size // sum(sizes.values())})
    return features


def fused_csc_sampling_graph(
    csc_indptr: Tensor,
    indices: Tensor,
    node_type_offset: Tensor | None = None,
    type_per_edge: Tensor | None = None,
    node_type_to_id: Mapping[str, int] | None = None,
    edge_type_to_id: Mapping[str, int] | None = None,
    node_attributes: Mapping[str, Tensor] | None = None,
    edge_attributes: Mapping[str, Tensor] | None = None,
) -> Graph:
    """Builds a graph from GraphBolt's form: one CSC, with the node types one after another.

    A graph with types needs all four arguments that describe them.

    Args:
        csc_indptr: Where each destination node's edges start in `indices`, and where the last end.
        indices: The source node of each edge.
        node_type_offset: The first node of each type, and then the number of nodes.
        type_per_edge: The number of each edge's type.
        node_type_to_id: The number of each node type.
        edge_type_to_id: The number of each edge type, which is written "src:rel:dst".
        node_attributes: Values such as times, with a row for each node.
        edge_attributes: Weights, masks and `ORIGINAL_EDGE_ID`, in the order of `indices`.

    Returns:
        An `fs.Graph`.

    Raises:
        ValueError: If the arrays are not a valid CSC, or the types are incomplete.
    """
    types = node_type_offset, type_per_edge, node_type_to_id, edge_type_to_id
    return from_fused(csc_indptr, indices, *types, node_attributes, edge_attributes)


def from_dglgraph(
    g: Any, is_homogeneous: bool = False, include_original_edge_id: bool = False
) -> Graph:
    """Builds a graph from a `DGLGraph`.

    Args:
        g: The DGL graph.
        is_homogeneous: Whether to leave out the names of its one node type and one edge type.
        include_original_edge_id: Has no effect, as edge ids are always those of `g`.

    Returns:
        An `fs.Graph`.

    Raises:
        ValueError: If `is_homogeneous` is set for a graph with several types.
    """
    return Graph(*read_dgl(g, typed=not is_homogeneous))


def expand_indptr(
    indptr: Tensor,
    dtype: torch.dtype | None = None,
    node_ids: Tensor | None = None,
    output_size: int | None = None,
) -> Tensor:
    """Finds the column of each edge of a CSC.

    Args:
        indptr: Where each column's edges start, and where the last end.
        dtype: The result's dtype. By default that of `node_ids`, or else of `indptr`.
        node_ids: A value for each column, to return in place of its number.
        output_size: The number of edges, which spares a GPU the wait for reading it.

    Returns:
        A tensor with an entry for each edge.

    Example:
        >>> import featstore.graphbolt as gb
        >>> gb.expand_indptr(torch.tensor([0, 2, 2, 3]))
        tensor([0, 0, 2])
    """
    if (plain := indptr_for_kernel(indptr, output_size)) is None:
        columns = torch.repeat_interleave(indptr.diff(), output_size=output_size)
    else:
        expanded = np.empty(plain[-1], np.int32 if plain.dtype == np.int32 else np.int64)
        expand_columns(plain, 0, expanded)
        columns = torch.from_numpy(expanded)
    return (columns if node_ids is None else node_ids[columns]).to(dtype=dtype)


class OnDiskDataset:
    """A dataset in GraphBolt's format, which `load` opens with `fs.open_dataset`.

    After `load` it has `graph`, `feature`, `tasks`, `all_nodes_set` and `dataset_name`. Nothing is
    written to the folder, and the graph is derived again whenever its files change.

    Args:
        path: The folder that holds `metadata.yaml`.
        include_original_edge_id: Whether to number edges by their row in the source even if they
            have no features.
        force_preprocess: Has no effect.
        auto_cast_to_optimal_dtype: Has no effect.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        include_original_edge_id: bool = False,
        force_preprocess: bool | None = None,
        auto_cast_to_optimal_dtype: bool = True,
    ) -> None:
        self._path, self._edge_ids = Path(path).expanduser(), include_original_edge_id

    @cached_property
    def yaml_data(self) -> Any:
        """The contents of `metadata.yaml`.

        Scripts may edit its `in_memory` keys. That has no effect, as budgets decide what is cached.

        Returns:
            The parsed file, which is the same object each time.
        """
        return self._read_yaml()

    def load(self, tasks: str | list[str] | None = None) -> OnDiskDataset:
        """Opens the graph, the features and the tasks.

        Args:
            tasks: The name of the task to keep, or a list of names. By default, all are kept.

        Returns:
            This dataset.

        Raises:
            FileNotFoundError: If the folder does not exist.
            DatasetError: If its files are wrong.
            ValueError: If it has no task of a given name.
            NotImplementedError: If anything but `in_memory` was edited in `yaml_data`.
        """
        if "yaml_data" in vars(self) and _settings(self.yaml_data) != _settings(self._read_yaml()):
            raise NotImplementedError("of yaml_data, only in_memory may change; edit the file")
        dataset = open_dataset(self._path, undirected=False, edge_ids=self._edge_ids)
        names = [task.metadata.get("name") for task in dataset.tasks]
        wanted = names if tasks is None else [tasks] if isinstance(tasks, str) else tasks
        if unknown := set(wanted) - set(names):
            raise ValueError(f"no task {unknown.pop()!r}; the dataset has {names}")
        self.tasks = [task for task in dataset.tasks if task.metadata.get("name") in wanted]
        self.dataset_name, self.all_nodes_set = dataset.dataset_name, dataset.all_nodes_set
        self.graph, self.feature = dataset.graph, dataset.feature
        # GraphBolt numbers types alphabetically, and a tensor of fanouts goes by those numbers.
        for typed in (self.graph.relations, self.graph.node_counts):
            _sort_in_place(typed)
        return self

    def _read_yaml(self) -> Any:
        fields = yaml.safe_load((self._path / "metadata.yaml").read_bytes())
        for entry in fields.get("feature_data") or ():
            entry.setdefault("type", None)  # Scripts look it up, and a file may leave it out.
        return fields


class BuiltinDataset(OnDiskDataset):
    """One of DGL's datasets, which must be unpacked already. Nothing is downloaded.

    Args:
        name: The dataset's name, such as "cora". Its folder is `NAME-seeds` or `NAME`.
        root: The folder that holds that one.

    Raises:
        FileNotFoundError: If neither folder exists.
    """

    def __init__(self, name: str, root: str | os.PathLike[str] = "datasets") -> None:
        folders = [Path(root, own).expanduser() for own in (f"{name}-seeds", name)]
        found = next((folder for folder in folders if folder.is_dir()), None)
        if found is None:
            raise FileNotFoundError(
                f"neither {folders[0]} nor {folders[1]} exists, and featstore downloads nothing: "
                "unpack the dataset there"
            )
        super().__init__(found)


def _sort_in_place(typed: dict[Any, Any]) -> None:
    for kind in sorted(typed):
        typed[kind] = typed.pop(kind)


def _settings(value: Any) -> Any:
    """Returns YAML data without its `in_memory` keys."""
    if isinstance(value, dict):
        return {key: _settings(item) for key, item in value.items() if key != "in_memory"}
    return list(map(_settings, value)) if isinstance(value, list) else value
