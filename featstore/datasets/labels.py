"""A task's labels as a table with a row for each node, which is how PyG expects them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstore.ids import as_integers, checked_ids, index_dtype
from featstore.sampling.items import HeteroItemSet, ItemSet
from featstore.sampling.types import Kind, by_type
from featstore.store import FeatureStore


class NodeLabels:
    """Reads like a feature. A node with no label has -1, or NaN among floats."""

    def __init__(self, nodes: Tensor, labels: Tensor, num_nodes: int) -> None:
        labels = labels if labels.dtype.is_signed else labels.long()
        missing = torch.nan if labels.is_floating_point() else -1
        self._labels = torch.cat([labels.new_full((1, *labels.shape[1:]), missing), labels])
        self._rows = np.zeros(num_nodes, index_dtype(len(self._labels)))
        self._rows[nodes.numpy()] = np.arange(1, len(self._labels))

    def read(self, ids: Any = None) -> Tensor:
        rows: Any = self._rows
        if ids is not None:
            given = as_integers(ids, "ids")
            rows = rows[checked_ids(given, len(rows), "y", "rows")].reshape(given.shape)
        return self._labels[torch.from_numpy(rows).long()]

    def size(self) -> torch.Size:
        return self._labels.shape[1:]

    def count(self) -> int:
        return len(self._rows)


class DatasetStore(FeatureStore):
    """A dataset's features. It knows the tasks' sets, but their labels are not among its keys."""

    node_counts: Mapping[Kind, int]
    task_sets: Sequence[Sequence[ItemSet | HeteroItemSet | None]] = ()

    def node_labels(self) -> dict[Kind, NodeLabels]:
        """For each node type, the labels of the first task that has any for it."""
        labels: dict[Kind, NodeLabels] = {}
        for sets in self.task_sets:
            found: dict[Kind, list[dict[str, Tensor]]] = {}
            for own in filter(None, sets):
                typed = by_type(own if isinstance(own, ItemSet) else own.itemsets)
                for kind, items in typed.items():
                    if kind not in labels and _labels_nodes(items):
                        found.setdefault(kind, []).append(items.take(range(len(items))))
            for kind, parts in found.items():
                nodes, values = (
                    torch.cat([p[name] for p in parts]) for name in ("seeds", "labels")
                )
                labels[kind] = NodeLabels(nodes, values, self.node_counts[kind])
        return labels


def _labels_nodes(items: ItemSet) -> bool:
    has_both = {"seeds", "labels"} <= set(items.names)
    return has_both and len(items) > 0 and items.take(0)["seeds"].ndim == 0
