"""Building a graph, and short epochs through each loader, with features in RAM.

The peers have no worker processes, which take several times as long over such epochs. The suite
`samplers` has the other kinds of sampling.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import featstore as fs
import featstore.graphbolt as ours
from bench.calls._cases import OURS, Contenders, Trial, case

NODES, DEGREE, WIDTH = 200_000, 12, 100
FANOUTS = [10, 10]
BATCH_SIZES = (32, 1024)
BATCHES = 20


def _skewed_edges(trial: Trial, nodes: int, edges: int) -> Tensor:
    """Return `[2, edges]` in no order, with hubs at both ends."""
    ranks = (nodes * trial.rng.random((2, edges), "float32") ** 2).astype(np.int64)
    return torch.from_numpy(trial.rng.permutation(nodes).take(ranks, mode="clip"))


class _Inputs:
    """The same graph, seeds and features for each library. A batch has `trial.size` seeds."""

    def __init__(self, trial: Trial) -> None:
        self.nodes, self.batch_size = trial.scaled(NODES), trial.size
        self.edges = _skewed_edges(trial, self.nodes, self.nodes * DEGREE)
        self.seeds = torch.from_numpy(trial.rng.permutation(self.nodes)[: BATCHES * trial.size])
        self.x = torch.from_numpy(trial.rng.random((self.nodes, WIDTH), "float32"))

    def graphbolt_pipe(self, gb: Any, store_from: Any = None, links: bool = False) -> Any:
        """One script serves GraphBolt and our copy of its interface. `gb` is either of them."""
        graph = gb.from_dglgraph(self._dgl_graph(), is_homogeneous=True)
        seeds = self.edges.T[self.seeds] if links else self.seeds
        items = gb.ItemSet(seeds if gb is ours else seeds.to(graph.indices.dtype), names="seeds")
        stores = store_from or gb
        store = stores.BasicFeatureStore({("node", None, "x"): stores.TorchBasedFeature(self.x)})

        pipe = gb.ItemSampler(items, self.batch_size, shuffle=True)
        pipe = pipe.sample_uniform_negative(graph, 1) if links else pipe
        pipe = pipe.sample_neighbor(graph, FANOUTS)
        pipe = pipe.transform(gb.exclude_seed_edges) if links else pipe
        return pipe.fetch_feature(store, ["x"])

    def dgl_loader(self, links: bool) -> Any:
        from dgl import dataloading

        graph = self._dgl_graph()
        graph.create_formats_()
        graph.ndata["x"] = self.x
        sampler = dataloading.NeighborSampler(FANOUTS, prefetch_node_feats=["x"])
        if links:
            negatives = dataloading.negative_sampler.Uniform(1)
            sampler = dataloading.as_edge_prediction_sampler(
                sampler, "self", negative_sampler=negatives
            )
        return dataloading.DataLoader(
            graph, self.seeds, sampler, batch_size=self.batch_size, shuffle=True
        )

    def _dgl_graph(self) -> Any:
        import dgl

        return dgl.graph(tuple(self.edges), num_nodes=self.nodes)


def _epochs(loaders: dict[str, Iterable[Any]]) -> Contenders:
    def epoch(batches: Iterable[Any]) -> None:
        for _ in batches:
            pass

    return {name: partial(epoch, loader) for name, loader in loaders.items()}


def _beside_dgl(trial: Trial, links: bool) -> Contenders:
    import dgl.graphbolt as gb

    inputs = _Inputs(trial)
    return _epochs(
        {
            OURS: ours.DataLoader(inputs.graphbolt_pipe(ours, links=links)),
            "GraphBolt": gb.DataLoader(inputs.graphbolt_pipe(gb, links=links)),
            "DGL": inputs.dgl_loader(links),
        }
    )


@case("Graph.from_edges", (10_000, 4_000_000), "edges", "dgl")
def from_edges(trial: Trial) -> Contenders:
    import dgl

    nodes = trial.size // DEGREE + 1
    src, dst = _skewed_edges(trial, nodes, trial.size)
    return {
        OURS: lambda: fs.Graph.from_edges(src, dst, nodes),
        "DGL": lambda: dgl.graph((src, dst), num_nodes=nodes).adj_tensors("csc"),
    }


@case("DataLoader, beside its pipe", BATCH_SIZES, "seeds")
def loader_beside_pipe(trial: Trial) -> Contenders:
    inputs = _Inputs(trial)
    pipe = fs.ItemSampler(fs.ItemSet(inputs.seeds), trial.size, shuffle=True)
    pipe = pipe.sample_neighbor(fs.Graph.from_edges(*inputs.edges, inputs.nodes), FANOUTS)
    pipe = pipe.fetch_feature(fs.FeatureStore({"x": inputs.x}), ["x"])
    return _epochs({OURS: fs.DataLoader(pipe), "the pipe": pipe})


@case("graphbolt.DataLoader, nodes", BATCH_SIZES, "seeds", "dgl")
def node_loaders(trial: Trial) -> Contenders:
    return _beside_dgl(trial, links=False)


@case("graphbolt.DataLoader, links", BATCH_SIZES, "pairs", "dgl")
def link_loaders(trial: Trial) -> Contenders:
    return _beside_dgl(trial, links=True)


@case("GraphBolt's pipe, with our store", BATCH_SIZES, "seeds", "dgl")
def store_in_graphbolt(trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    inputs = _Inputs(trial)
    return _epochs({OURS: inputs.graphbolt_pipe(gb, ours), "its store": inputs.graphbolt_pipe(gb)})


@case("pyg.NeighborLoader", BATCH_SIZES, "seeds", "pyg")
def neighbor_loaders(trial: Trial) -> Contenders:
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader

    from featstore.interop import pyg

    inputs = _Inputs(trial)
    data = Data(x=inputs.x, edge_index=inputs.edges)
    options = {"input_nodes": inputs.seeds, "batch_size": trial.size, "shuffle": True}
    kinds = {OURS: pyg.NeighborLoader, "PyG": NeighborLoader}
    return _epochs({name: kind(data, FANOUTS, **options) for name, kind in kinds.items()})


@case("PyG's NodeLoader, with our sampler and stores, 4 relations", BATCH_SIZES, "seeds", "pyg")
def remote_back_end(trial: Trial) -> Contenders:
    from torch_geometric.data import HeteroData
    from torch_geometric.loader import NodeLoader
    from torch_geometric.sampler import NeighborSampler

    from featstore.interop import pyg

    inputs, data = _Inputs(trial), HeteroData()
    data["a"].x = data["b"].x = inputs.x
    for (source, target), edges in zip(
        ("aa", "ab", "ba", "bb"), inputs.edges.chunk(4, dim=1), strict=True
    ):
        data[source, "to", target].edge_index = edges.contiguous()
    store = fs.FeatureStore({("node", kind, "x"): inputs.x for kind in data.node_types})
    remote = pyg.FeatureStore(store), pyg.GraphStore(fs.Graph.from_pyg(data))
    options = {"input_nodes": ("a", inputs.seeds), "batch_size": trial.size, "shuffle": True}
    return _epochs(
        {
            OURS: NodeLoader(remote, pyg.NeighborSampler(remote, FANOUTS), **options),
            "PyG": NodeLoader(data, NeighborSampler(data, FANOUTS), **options),
        }
    )
