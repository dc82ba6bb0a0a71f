"""DGL's and OGB's in-memory datasets, in GraphBolt's form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from featstore.datasets import Task
from featstore.graphbolt.data import TorchBasedFeature, from_dglgraph
from featstore.sampling.items import ItemSet, join_types
from featstore.sampling.types import Kind, by_type, etype_tuple_to_str
from featstore.store import FeatureStore

_MASKS, _OGB_SPLITS = ("train_mask", "val_mask", "test_mask"), ("train", "valid", "test")


class LegacyDataset:
    """A node classification dataset of one `DGLGraph`, whose node and edge data are its features.

    It has `graph`, `feature`, `tasks`, `all_nodes_set` and `dataset_name`.

    Args:
        legacy: One of OGB's datasets, or one of `dgl.data`'s whose nodes have a `label`, a
            `train_mask`, a `val_mask` and a `test_mask`.

    Raises:
        ValueError: If it has several graphs, or no labels and splits.
    """

    def __init__(self, legacy: Any) -> None:
        if len(legacy) != 1:
            raise ValueError(f"a LegacyDataset has one graph, but this has {len(legacy)}")
        graph, labels = legacy[0] if isinstance(legacy[0], tuple) else (legacy[0], None)
        is_typed = not graph.is_homogeneous
        nodes = {kind if is_typed else None: graph.nodes[kind].data for kind in graph.ntypes}
        edges = {
            etype_tuple_to_str(kind) if is_typed else None: graph.edges[kind].data
            for kind in graph.canonical_etypes
        }
        features = {
            (domain, kind, name): TorchBasedFeature(rows[:, None] if rows.ndim == 1 else rows)
            for domain, typed in (("node", nodes), ("edge", edges))
            for kind, data in typed.items()
            for name, rows in data.items()
        }
        self.dataset_name, self._feature = legacy.name, FeatureStore(features)
        self.graph = from_dglgraph(graph, is_homogeneous=not is_typed)
        counts = self.graph.node_counts
        self.all_nodes_set = join_types({kind: ItemSet(count) for kind, count in counts.items()})
        self.tasks = [_task(legacy, nodes, labels)]

    @property
    def feature(self) -> FeatureStore:
        """The store of all node and edge data."""
        return self._feature  # GraphBolt's own scripts assign to this name.


def _task(legacy: Any, nodes: Mapping[Kind, Any], ogb_labels: Any) -> Task:
    if hasattr(legacy, "get_idx_split") and ogb_labels is not None:
        labels = {
            k: own.squeeze(-1) if k is None else own for k, own in by_type(ogb_labels).items()
        }
        split = legacy.get_idx_split()
        seeds = [by_type(split[name]) for name in _OGB_SPLITS]
    else:
        labelled = {k: data for k, data in nodes.items() if {"label", *_MASKS} <= set(data)}
        if not labelled:
            raise ValueError(
                f"{legacy.name} has no nodes with a label and {', '.join(_MASKS)}; "
                "dgl.data.AsNodePredDataset can add the masks"
            )
        labels = {kind: data["label"] for kind, data in labelled.items()}
        seeds = [{k: data[mask].nonzero()[:, 0] for k, data in labelled.items()} for mask in _MASKS]
    sets = (
        join_types({kind: ItemSet((ids, labels[kind][ids])) for kind, ids in typed.items()})
        for typed in seeds
    )
    classes = getattr(legacy, "num_classes", None) or max(int(y.max()) + 1 for y in labels.values())
    return Task({"num_classes": classes, "name": "node_classification"}, *sets)
