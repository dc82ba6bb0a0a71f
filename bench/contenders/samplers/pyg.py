"""One PyG script, on pyg-lib or on our loader."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

import torch
import torch_geometric
from torch_geometric.data import Data, HeteroData

from bench.contenders.samplers import FANOUTS, HALVES, Inputs


def loaders(is_peer: bool) -> Any:
    """The module that has `NeighborLoader` and `LinkNeighborLoader`."""
    if is_peer and not torch_geometric.typing.WITH_PYG_LIB:
        raise RuntimeError("PyG cannot import pyg-lib, so it would be measured below its best")
    return importlib.import_module("torch_geometric.loader" if is_peer else "featstore.interop.pyg")


def time_loader(
    given: Inputs, is_peer: bool, kind: Any, data: Any, fanouts: Any, **options: Any
) -> Any:
    """If there are features, the peer also gets to try gathering them in its workers."""

    def loader(in_workers: bool, workers: int) -> Any:
        return kind(
            data,
            fanouts,
            shuffle=True,
            is_sorted=True,
            num_workers=workers,
            persistent_workers=workers > 0,
            filter_per_worker=in_workers,
            **{"batch_size": given.batch_size, **options},
        )

    def time(in_workers: bool) -> Any:
        return given.time(partial(loader, in_workers), lambda b: b.node_stores[0].n_id, is_peer)

    timing = time(False)
    if is_peer and "x" in data:
        gathering = time(True)["settings"].items()
        timing["settings"] |= {f"{name} that also gather": own for name, own in gathering}
    return timing


def measure(scale: float, seconds: float, is_peer: bool) -> dict[str, Any]:
    module = loaders(is_peer)
    given = Inputs(scale, seconds)
    edges = torch.stack([given.sources, given.targets]).long()

    def graph(**attributes: Any) -> Data:
        return Data(edge_index=edges, num_nodes=given.num_nodes, **attributes)

    def time(data: Any, fanouts: Any = FANOUTS, kind: Any = None, **options: Any) -> Any:
        return time_loader(given, is_peer, kind or module.NeighborLoader, data, fanouts, **options)

    seeds = given.seeds.long()
    features = graph(x=given.data.tensor("features"), y=given.data.tensor("labels"))
    timings = {
        "disjoint": time(graph(), input_nodes=seeds, disjoint=True),
        "PyG-style loader": time(features, input_nodes=seeds),
    }
    if is_peer:
        typed = HeteroData(n={"num_nodes": given.num_nodes})
        for kind, ends in given.relations().items():
            typed[kind].edge_index = torch.stack(ends).long()
        timings["weights"] = time(graph(w=given.weights), input_nodes=seeds, weight_attr="w")
        timings["typed"] = time(typed, HALVES, input_nodes=("n", seeds))
        timings["links"] = time(  # It cannot exclude the links, so it does less than the others.
            graph(),
            kind=module.LinkNeighborLoader,
            edge_label_index=given.links.T.long(),
            neg_sampling="triplet",
            batch_size=given.links_per_batch,
        )
    return timings
