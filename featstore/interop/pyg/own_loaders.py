"""Makes PyG's own `NodeLoader` and `LinkLoader` right for a `Data` that holds features.

They cut tensors down to a batch, and pass on anything else whole. They also tell their sampler
nothing of their data, which need not be the sampler's. So our sampler looks up the loader that is
calling it, and has that loader read the features' rows before it runs the user's transform.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import LinkLoader, NodeLoader

from featstore.feature import Feature
from featstore.interop.pyg.data import domain_of, set_node_counts
from featstore.interop.pyg.names import part_of
from featstore.sampling.adjacency import two_rows
from featstore.sampling.graph import Graph


def check_pairs(caller: FrameType) -> None:
    """A `LinkLoader` would take pairs of shape (n, 2) for two pairs."""
    loader: Any = caller.f_locals.get("self")
    if isinstance(loader, LinkLoader):
        pairs = loader.edge_label_index
        pairs = pairs[-1] if isinstance(pairs, tuple | list) else pairs  # It may follow a type.
        if isinstance(pairs, Tensor):
            two_rows(pairs, "edge_label_index")


def add_feature_rows(caller: FrameType, graph: Graph) -> None:
    """Acts if `caller` is a loader's `filter_fn`, about to build `data` from the sample `out`."""
    names = caller.f_locals
    if "data" in names:  # The loader asks again for each edge type, once it has built the batch.
        return
    loader: Any = names.get("self")
    if not isinstance(loader, NodeLoader | LinkLoader) or isinstance(loader.data, tuple):
        return
    if isinstance(loader.transform, _ReadRows):
        loader.transform = loader.transform.then
    data = loader.data
    features = {
        (part._key, name): value
        for part in (data.stores if isinstance(data, Data) else data.node_stores + data.edge_stores)
        for name, value in part._mapping.items()
        if isinstance(value, Feature)
    }
    if not features:
        return
    set_node_counts(data)
    takes_all_nodes = isinstance(loader, NodeLoader) and loader.input_nodes is None
    if takes_all_nodes and len(loader.dataset) != data.num_nodes:
        raise ValueError(
            f"PyG guessed {len(loader.dataset)} nodes, as it does not see an fs.Feature; set "
            f"data.num_nodes = {data.num_nodes} before building the loader"
        )
    ids = {key: _ids(names["out"], data, graph, *key) for key in features}
    loader.transform = _ReadRows(features, ids, loader.transform)


@dataclass
class _ReadRows:
    """A loader's transform for one batch. The keys are PyG's type and an attribute's name."""

    features: dict[tuple[Any, str], Feature]
    ids: dict[tuple[Any, str], Tensor | None]
    then: Callable[[Any], Any] | None

    def __call__(self, batch: Any) -> Any:
        for (kind, name), feature in self.features.items():
            part, ids = part_of(batch, kind), self.ids[kind, name]
            if name in part and part[name] is feature:  # The loader replaces some, as `edge_label`.
                part[name] = None if ids is None else feature.read(ids)
        return batch if self.then is None else self.then(batch)


def _ids(sample: Any, data: Any, graph: Graph, kind: Any, name: str) -> Any:
    """The rows that a batch needs. Typed edges have none once their reverses are added."""
    if kind is None:
        edges = data.edge_index.size(1) if "edge_index" in data else graph.total_num_edges
        is_of_nodes = domain_of(name, data[name], data.num_nodes or 0, edges) == "node"
        return sample.node if is_of_nodes else sample.edge
    typed = sample.edge if isinstance(kind, tuple) else sample.node
    return typed.get(kind, torch.empty(0, dtype=torch.int64))
