"""PyG's interface: short epochs as in `loaders`, and the remote back end. PyG has pyg-lib."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

import featstore as fs
from bench.calls._cases import OURS, Contenders, Trial, case
from bench.calls._epochs import CORA, SEEDS, TYPED, WORKS, Inputs, Work, epochs
from bench.calls._topology import Topology

_WORKS = WORKS | {"bidirectional": Work(subgraph_type="bidirectional", batches=10)}


def _builders(trial: Trial, work: Work) -> Any:
    from torch_geometric.loader import NeighborLoader

    from featstore.interop import pyg

    inputs = Inputs(trial, work)
    return {OURS: inputs.pyg(pyg.NeighborLoader), "PyG": inputs.pyg(NeighborLoader)}.items()


def _neighbor_loaders(work: Work, trial: Trial) -> Contenders:
    return epochs({name: build() for name, build in _builders(trial, work)})


EPOCHS = [
    case(f"NeighborLoader, {name}", SEEDS, "seeds", "pyg")(partial(_neighbor_loaders, work))
    for name, work in _WORKS.items()
]


@case("NeighborLoader, built and run to its first batch", (2708, 200_000), "nodes", "pyg")
def first_batch(trial: Trial) -> Contenders:
    work = Work(nodes=trial.size, degree=4)
    builders = _builders(Trial(16, 1, trial.folder, trial.rng), work)
    return {name: partial(lambda build: next(iter(build())), build) for name, build in builders}


def _node_loaders(work: Work, remote: bool, trial: Trial) -> Contenders:
    from torch_geometric.loader import NodeLoader
    from torch_geometric.sampler import NeighborSampler

    from featstore.interop import pyg

    inputs = Inputs(trial, work)
    data = own = inputs.pyg_data()
    if remote:
        store = fs.FeatureStore({("node", kind, "x"): inputs.x for kind in inputs.kinds})
        own = pyg.FeatureStore(store), pyg.GraphStore(fs.Graph.from_pyg(data))
    loader, hops = partial(NodeLoader, **inputs.pyg_options()), list(work.fanouts)
    return epochs(
        {
            OURS: loader(own, pyg.NeighborSampler(own, hops)),
            "PyG": loader(data, NeighborSampler(data, hops)),
        }
    )


NODE_LOADERS = [
    case(f"PyG's NodeLoader, {name}", SEEDS, "seeds", "pyg")(partial(_node_loaders, work, remote))
    for name, work, remote in [
        ("our sampler", Work(), False),
        ("our sampler and stores, Cora-sized", CORA, True),
        ("our sampler and stores, 32 relations", TYPED, True),
    ]
]


@case("PyG's LinkLoader, our sampler", SEEDS, "pairs", "pyg")
def link_loaders(trial: Trial) -> Contenders:
    from torch_geometric.loader import LinkLoader
    from torch_geometric.sampler import NeighborSampler

    from featstore.interop import pyg

    data = Inputs(trial, Work()).pyg_data()
    pairs = data.edge_index[:, : 10 * trial.size]
    options = {"edge_label_index": pairs, "neg_sampling": "binary", "batch_size": trial.size}
    samplers = {OURS: pyg.NeighborSampler, "PyG": NeighborSampler}
    return epochs(
        {k: LinkLoader(data, own(data, [10, 5]), **options) for k, own in samplers.items()}
    )


@case("FeatureStore.get_tensor", (1, 1000, 100_000), "rows", "pyg")
def get_tensor(trial: Trial) -> Contenders:
    from torch_geometric.data import HeteroData

    from featstore.interop import pyg

    x = torch.from_numpy(trial.rng.random((trial.scaled(200_000), 100), "float32"))
    stores, ids = {OURS: pyg.FeatureStore(), "HeteroData": HeteroData()}, trial.fresh_ids(len(x))
    for store in stores.values():
        store.put_tensor(x, "a", "x", None)
    return {
        name: partial(lambda own: own.get_tensor("a", "x", next(ids)), store)
        for name, store in stores.items()
    }


def _stored_edges(layout: str, trial: Trial) -> Contenders:
    from torch_geometric.data import HeteroData

    from featstore.interop import pyg

    nodes, kind = trial.size // 10 + 1, ("a", "to", "a")
    (ends,) = Topology(trial, nodes, trial.size).edge_lists.values()

    def put_and_get(store_type: Any) -> object:
        store = store_type()
        store.put_edge_index(tuple(ends), kind, "coo", size=(nodes, nodes))
        return getattr(store, layout)()

    stores = {OURS: pyg.GraphStore, "HeteroData": HeteroData}
    return {name: partial(put_and_get, own) for name, own in stores.items()}


STORED_EDGES = [
    case(f"GraphStore.put_edge_index, then {layout}()", (100, 1_000_000), "edges", "pyg")(
        partial(_stored_edges, layout)
    )
    for layout in ("csc", "csr")
]
