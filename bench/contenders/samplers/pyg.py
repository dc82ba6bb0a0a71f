"""One PyG script, on pyg-lib or on our loader."""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch_geometric
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader

from bench.contenders.samplers import FANOUTS, HALVES, Inputs


def measure(scale: float, seconds: float, is_peer: bool) -> dict[str, Any]:
    if is_peer and not torch_geometric.typing.WITH_PYG_LIB:
        raise RuntimeError("PyG cannot import pyg-lib, so it would be measured below its best")
    module = "torch_geometric.loader" if is_peer else "featstore.interop.pyg"
    given = Inputs(scale, seconds)
    edges = torch.stack([given.sources, given.targets]).long()

    def graph(**attributes: Any) -> Data:
        return Data(edge_index=edges, num_nodes=given.num_nodes, **attributes)

    def time(data: Any, fanouts: Any = FANOUTS, kind: Any = None, **options: Any) -> Any:
        def loader(workers: int) -> Any:
            return (kind or importlib.import_module(module).NeighborLoader)(
                data,
                fanouts,
                shuffle=True,
                is_sorted=True,
                num_workers=workers,
                persistent_workers=workers > 0,
                **{"batch_size": given.batch_size, "filter_per_worker": False, **options},
            )

        return given.time(loader, lambda batch: batch.node_stores[0].n_id, is_peer)

    seeds = given.seeds.long()
    features = graph(x=given.data.tensor("features"), y=given.data.tensor("labels"))
    timings = {
        "disjoint": time(graph(), input_nodes=seeds, disjoint=True),
        "PyG-style loader": time(features, input_nodes=seeds),
    }
    if is_peer:
        gathering = time(features, input_nodes=seeds, filter_per_worker=True)["settings"]
        settings = timings["PyG-style loader"]["settings"]
        settings |= {f"{name} that also gather": own for name, own in gathering.items()}
        typed = HeteroData(n={"num_nodes": given.num_nodes})
        for kind, ends in given.relations().items():
            typed[kind].edge_index = torch.stack(ends).long()
        timings["weights"] = time(graph(w=given.weights), input_nodes=seeds, weight_attr="w")
        timings["typed"] = time(typed, HALVES, input_nodes=("n", seeds))
        timings["links"] = time(  # It cannot exclude the links, so it does less than the others.
            graph(),
            kind=LinkNeighborLoader,
            edge_label_index=given.links.T.long(),
            neg_sampling="triplet",
            batch_size=given.links_per_batch,
        )
    return timings
