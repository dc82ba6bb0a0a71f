"""Makes PyG's own `NodeLoader` and `LinkLoader` right for a `Data` that holds features.

They cut tensors down to a batch, and pass on anything else whole. They also tell their sampler
nothing of their data, which need not be the sampler's. So our sampler looks up the loader that is
calling it, and has that loader read the features' rows before it runs the user's transform.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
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

_installing = threading.Lock()


def check_pairs(caller: FrameType) -> None:
    """A `LinkLoader` would take pairs of shape (n, 2) for two pairs."""
    loader: Any = _past_overrides(caller, "sample_from_edges").f_locals.get("self")
    if isinstance(loader, LinkLoader):
        pairs = loader.edge_label_index
        pairs = pairs[-1] if isinstance(pairs, tuple | list) else pairs  # It may follow a type.
        if isinstance(pairs, Tensor):
            two_rows(pairs, "edge_label_index")


def add_feature_rows(caller: FrameType, graph: Graph) -> None:
    """Acts if `caller` is a loader's `filter_fn`, about to build `data` from the sample `out`."""
    names = _past_overrides(caller, "edge_permutation").f_locals
    if "data" in names:  # The loader asks again for each edge type, once it has built the batch.
        return
    loader: Any = names.get("self")
    if not isinstance(loader, NodeLoader | LinkLoader) or isinstance(loader.data, tuple):
        return
    data = loader.data
    features = {
        (part._key, name): value
        for part in (data.stores if isinstance(data, Data) else data.node_stores + data.edge_stores)
        for name, value in part._mapping.items()
        if isinstance(value, Feature)
    }
    if not (features or isinstance(loader.transform, _ReadRows)):
        return
    set_node_counts(data)
    takes_all_nodes = isinstance(loader, NodeLoader) and loader.input_nodes is None
    if takes_all_nodes and len(loader.dataset) != data.num_nodes:
        raise ValueError(
            f"PyG guessed {len(loader.dataset)} nodes, as it does not see an fs.Feature; set "
            f"data.num_nodes = {data.num_nodes} before building the loader"
        )
    with _installing:
        if not isinstance(reader := loader.transform, _ReadRows):
            reader = loader.transform = _ReadRows(reader)
    reader.wanted[threading.get_ident()] = {
        key: (feature, _ids(names["out"], data, graph, *key)) for key, feature in features.items()
    }


class _ReadRows:
    """A loader's transform, which reads the rows and then calls the user's.

    Attributes:
        wanted: for each thread's batch, a feature and its ids by PyG's type and attribute name.
    """

    def __init__(self, then: Callable[[Any], Any] | None) -> None:
        self.then = then
        self.wanted: dict[int, dict[tuple[Any, str], tuple[Feature, Tensor | None]]] = {}

    def __call__(self, batch: Any) -> Any:
        for (kind, name), (feature, ids) in self.wanted.pop(threading.get_ident(), {}).items():
            part = part_of(batch, kind)
            if name in part and part[name] is feature:  # The loader replaces some, as `edge_label`.
                part[name] = None if ids is None else feature.read(ids)
        return batch if self.then is None else self.then(batch)


def _past_overrides(caller: FrameType, method: str) -> FrameType:
    """A subclass of the sampler may stand between it and the loader."""
    while caller.f_back and caller.f_code.co_name == method:
        caller = caller.f_back
    return caller


def _ids(sample: Any, data: Any, graph: Graph, kind: Any, name: str) -> Any:
    """The rows that a batch needs. Typed edges have none once their reverses are added."""
    if kind is None:
        edges = data.edge_index.size(1) if "edge_index" in data else graph.total_num_edges
        is_of_nodes = domain_of(name, data[name], data.num_nodes or 0, edges) == "node"
        return sample.node if is_of_nodes else sample.edge
    typed = sample.edge if isinstance(kind, tuple) else sample.node
    return typed.get(kind, torch.empty(0, dtype=torch.int64))
