"""Our store and graph as PyG's remote back end, for its own `NodeLoader` and `LinkLoader`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import data as pyg

from featstore import store as ours
from featstore.datasets.labels import DatasetStore
from featstore.feature import Feature
from featstore.ids import first_outside, index_dtype
from featstore.interop.pyg.data import our_type, pyg_edge_type, pyg_type
from featstore.sampling.adjacency import Adjacency, two_rows
from featstore.sampling.graph import Graph
from featstore.sampling.sorting import copied, sort_by_column, taken
from featstore.sampling.subgraph import CSCFormatBase
from featstore.sampling.types import Kind, endpoints
from featstore_kernels.csc import expand_columns

_UNSET = pyg.TensorAttr().index
_PYG_NAMES = {"feat": "x", "label": "y", "labels": "y"}


class _Attr(pyg.TensorAttr):
    def is_set(self, key: str) -> bool:
        return getattr(self, key) is not _UNSET  # PyG's `!=` fails on an array.


class FeatureStore(pyg.FeatureStore):
    """An `fs.FeatureStore` behind PyG's `FeatureStore` interface.

    A `group_name` is a node type, an edge type, or None for the nodes of an untyped graph. With
    `index=None`, `put_tensor` takes a whole table: a tensor, a path or an `fs.Feature`.

    Where the store lacks PyG's usual names, the nodes' `feat` is also `x`, and their `label` or
    `labels` is also `y`. Failing that, a dataset's store takes `y` from its first task that labels
    nodes. The nodes outside that task's sets have -1, or NaN among floats. Rows that are written
    to `x` go to `feat`, and likewise for `y`. To put a whole table adds a feature of that name.

    Args:
        store: The features, which stay available as `store`. By default, a new empty store.
    """

    def __init__(self, store: ours.FeatureStore | None = None) -> None:
        super().__init__(_Attr)
        self.store = ours.FeatureStore() if store is None else store
        self._labels = store.node_labels() if isinstance(store, DatasetStore) else {}

    def get_all_tensor_attrs(self) -> list[Any]:
        """Lists the features, except for an untyped graph's edge features.

        Returns:
            A new `TensorAttr` for each.
        """
        # Loaders write into these, so they are new each time. PyG would index an untyped graph's
        # edge features by node.
        return [
            _Attr(pyg_type(key), key.name)
            for key in self._features()
            if key.domain == "node" or key.type is not None
        ]

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """Writes rows of a feature, and keeps those that `index` leaves out, which PyG would drop.

        With `index=None`, a feature that writes to a file gets all its rows written. Any other
        is replaced.

        Args:
            tensor: The new rows.
            *args: A `TensorAttr`, or its `group_name`, `attr_name` and `index`.
            **kwargs: The same fields by name.

        Returns:
            True.

        Raises:
            ValueError: If all rows of a file are written, and `tensor` does not have its shape.
            KeyError: If only some rows are given of a feature that the store does not have.
        """
        attr = self._tensor_attr_cls.cast(*args, **kwargs)
        if not attr.is_fully_specified() or attr.index is not None:
            return bool(self.put_tensor(tensor, *args, **kwargs))
        key = self._stored_key(_key(attr))
        feature = self._features().get(key)
        if isinstance(feature, Feature) and feature._cache.writes_to_a_file:
            if not isinstance(tensor, Tensor | np.ndarray) or tensor.shape != feature.shape:
                raise ValueError(
                    f"{feature.name} writes to a file, so its update needs a tensor of shape "
                    f"{tuple(feature.shape)}; to replace it and leave the file, use put_tensor"
                )
            self.store.update(*key, torch.as_tensor(tensor), torch.arange(len(feature)))
        else:
            self.store[key] = tensor
        return True

    def _put_tensor(self, tensor: Any, attr: Any) -> bool:
        key = _key(attr) if attr.index is None else self._stored_key(_key(attr))
        if attr.index is not None and key in self.store:
            self.store.update(*key, tensor, _ids(attr.index, self.store.count(*key)))
        elif attr.index is not None and key in self._features():
            raise KeyError(f"{key.name} is a task's labels; put your own table with index=None")
        elif attr.index is None or np.array_equal(
            _ids(attr.index, len(tensor)), np.arange(len(tensor))
        ):
            self.store[key] = tensor
        else:
            raise KeyError(f"no feature {tuple(key)} to write rows to; put it with index=None")
        return True

    def _aliases(self) -> dict[ours.FeatureKey, ours.FeatureKey]:
        """The store's key for each of PyG's names that it lacks."""
        aliases: dict[ours.FeatureKey, ours.FeatureKey] = {}
        for key in self.store:
            if key.domain == "node" and key.name in _PYG_NAMES:
                aliases.setdefault(key._replace(name=_PYG_NAMES[key.name]), key)
        return {alias: key for alias, key in aliases.items() if alias not in self.store}

    def _stored_key(self, key: ours.FeatureKey) -> ours.FeatureKey:
        return self._aliases().get(key, key)

    def _features(self) -> dict[ours.FeatureKey, Any]:
        """The store's features, and those that also go by PyG's names."""
        features = {key: self.store[key] for key in self.store}
        features |= {alias: features[key] for alias, key in self._aliases().items()}
        for kind, labels in self._labels.items():
            features.setdefault(ours.FeatureKey("node", kind, "y"), labels)
        return features

    def _feature(self, key: ours.FeatureKey) -> Any:
        features = {} if key in self.store else self._features()
        return features[key] if key in features else self.store[key]

    def _get_tensor(self, attr: Any) -> Any:
        feature = self._feature(_key(attr))
        return feature.read(None if attr.index is None else _ids(attr.index, feature.count()))

    def _multi_get_tensor(self, attrs: list[Any]) -> list[Any]:
        """Reads a feature that has two names only once."""
        reads = [(id(self._feature(_key(attr))), id(attr.index)) for attr in attrs]
        distinct = dict(zip(reads, attrs, strict=True))
        rows = {read: self._get_tensor(attr) for read, attr in distinct.items()}
        return [rows[read] for read in reads]

    def _remove_tensor(self, attr: Any) -> bool:
        if found := _key(attr) in self.store:
            del self.store[_key(attr)]
        return found

    def _get_tensor_size(self, attr: Any) -> tuple[int, ...] | None:
        if (feature := self._features().get(_key(attr))) is None:
            return None
        count = feature.count()
        rows = (count,) if attr.index is None else _ids(attr.index, count).shape
        return *rows, *feature.size()


class GraphStore(pyg.GraphStore):
    """An `fs.Graph` behind PyG's `GraphStore` interface.

    Edges can be put and got in any layout. In COO, they come back in the order of their ids.

    Args:
        graph: The graph, which stays available as `graph`. By default, an empty one.
    """

    def __init__(self, graph: Graph | None = None) -> None:
        super().__init__()
        self.graph = Graph({}, {}) if graph is None else graph

    def get_all_edge_attrs(self) -> list[Any]:
        """Lists the edge types.

        Returns:
            An `EdgeAttr` for each, with the layout COO and its size.
        """
        return [
            pyg.EdgeAttr(pyg_edge_type(kind), "coo", size=self._size(kind))
            for kind in self.graph.relations
        ]

    def _put_edge_index(self, edge_index: Any, edge_attr: Any) -> bool:
        kind, layout = our_type(edge_attr.edge_type), edge_attr.layout.value
        if edge_attr.size is None:
            raise ValueError("put_edge_index needs size=(sources, destinations)")
        counts = dict(self.graph.node_counts)
        for end, count in zip(endpoints(kind), edge_attr.size, strict=True):
            if counts.setdefault(end, count) != count:
                raise ValueError(
                    f"size gives {end or 'the graph'} {count} nodes, not {counts[end]}"
                )
        sources, targets = map(torch.as_tensor, two_rows(edge_index, "edge_index"))
        if layout == "csc":
            edges = Adjacency.from_csc(targets, sources, None, *self._size(kind, counts))
        else:
            if layout == "csr":
                targets, sources = CSCFormatBase(sources, targets).edge_index()
            edges = Adjacency.from_edges(sources, targets, *self._size(kind, counts), False)
        self.graph = Graph({**self.graph.relations, kind: edges}, counts, is_listed=True)
        return True

    def _get_edge_index(self, edge_attr: Any) -> tuple[Tensor, Tensor] | None:
        if our_type(edge_attr.edge_type) not in self.graph.relations:
            return None
        return self._edge_to_layout(edge_attr, edge_attr.layout)[:2]

    def _edge_to_layout(
        self, attr: Any, layout: Any, store: bool = False
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the edges, and each one's position in COO. PyG would sort to COO and back."""
        self.graph.check_files()
        kind = our_type(attr.edge_type)
        edges, (sources, targets) = self.graph.relations[kind], self._size(kind)
        places = _places_by_id(edges)
        if layout.value == "csc":
            return _tensor(edges.indices), _tensor(edges.indptr), _tensor(places)
        expand_columns(edges.indptr, 0, columns := np.empty(len(places), index_dtype(targets)))
        if layout.value == "csr":
            indptr, indices, order = sort_by_column(columns, edges.indices, targets, sources, False)
            return _tensor(indptr), _tensor(indices), _tensor(taken(places, order))
        order = np.empty_like(places)
        order[places] = np.arange(len(places), dtype=places.dtype)
        return _tensor(taken(edges.indices, order)), _tensor(taken(columns, order)), None

    def _remove_edge_index(self, edge_attr: Any) -> bool:
        rest = dict(self.graph.relations)
        if found := rest.pop(our_type(edge_attr.edge_type), None) is not None:
            counts = {end: self.graph.node_counts[end] for kind in rest for end in endpoints(kind)}
            self.graph = Graph(rest, counts, is_listed=True)
        return found

    def _size(self, kind: Kind, counts: dict[Kind, int] | None = None) -> tuple[int, int]:
        source, target = ((counts or self.graph.node_counts)[end] for end in endpoints(kind))
        return source, target


def _key(attr: Any) -> ours.FeatureKey:
    domain = "edge" if isinstance(attr.group_name, tuple) else "node"
    return ours.FeatureKey(domain, our_type(attr.group_name), attr.attr_name)


def _ids(index: Any, count: int) -> Tensor:
    if isinstance(index, slice):
        return _tensor(np.arange(*index.indices(count)))
    ids = torch.as_tensor(index)
    if ids.dtype == torch.bool and ids.shape != (count,):
        raise IndexError(f"a mask needs shape ({count},), not {tuple(ids.shape)}")
    return ids.nonzero().squeeze(1) if ids.dtype == torch.bool else ids


def _places_by_id(edges: Adjacency) -> Any:
    """Returns each edge's position in the order of the ids, which may have gaps and repeats."""
    ids, count = edges.edge_ids, len(edges.indices)
    if ids is None:
        return np.arange(count)
    if first_outside(ids, count) < 0:
        seen = np.zeros(count, bool)
        seen[ids] = True
        if seen.all():
            return np.asarray(ids)
    places = np.empty(count, np.int64)
    places[ids.argsort(kind="stable")] = np.arange(count)
    return places


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(copied(array, np.int64))
