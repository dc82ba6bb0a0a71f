"""One job of sampling and fetching, as each library's loader would be given it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import featstore.graphbolt as ours
from bench.calls._cases import Contenders, Trial
from bench.calls._topology import NODE_TYPES, Topology

SEEDS = (1, 16, 256)


@dataclass(frozen=True)
class Work:
    nodes: int = 200_000
    degree: int = 12
    width: int = 100
    fanouts: Sequence[int] = (10, 10)
    batches: int = 20
    replace: bool = False
    edge_width: int = 0
    relations: int = 1
    prob_name: str | None = None
    """Either "weight" or "mask"."""
    labor: bool = False
    links: bool = False
    """Pairs as seeds, each with a negative, and excluded from the layers."""
    disjoint: bool = False
    """PyG's, and GraphBolt's `deduplicate=False`."""
    subgraph_type: str = "directional"


CORA = Work(nodes=2708, degree=4, width=1433, batches=10)
TYPED = Work(nodes=20_000, degree=2, fanouts=(2, 2), batches=5, relations=32)
WORKS = {
    "Cora-sized": CORA,
    "one batch": Work(batches=1),
    "three hops": Work(fanouts=(5, 10, 15), batches=10),
    "all neighbours": Work(fanouts=(-1,)),
    "with replacement": Work(replace=True),
    "edge features": Work(edge_width=16),
    "weights": Work(prob_name="weight", batches=10),
    "repeated nodes": Work(disjoint=True, batches=10),
    "32 relations": TYPED,
}


class Inputs:
    """The same graph, seeds and features for each library. A batch has `trial.size` seeds."""

    def __init__(self, trial: Trial, work: Work) -> None:
        nodes, self.work, self.batch_size = trial.scaled(work.nodes), work, trial.size
        self.topology = Topology(trial, nodes, nodes * work.degree, work.relations)
        self.kinds = NODE_TYPES if self.topology.is_typed else (None,)
        self.seeds = torch.from_numpy(trial.rng.permutation(nodes)[: work.batches * trial.size])
        self.x = torch.from_numpy(trial.rng.random((nodes, work.width), "float32"))
        self.w = torch.ones(self.topology.edges, work.edge_width)
        self.prob = torch.from_numpy(trial.rng.random(self.topology.edges, "float32"))
        if work.prob_name == "mask":
            self.prob = self.prob < 0.5

    def graphbolt(self, gb: Any, store_by: Any = None) -> Callable[[], Any]:
        """Builds pipes, by one script for GraphBolt and for us."""
        work, is_typed, given = self.work, self.topology.is_typed, self._dgl_graph()
        graph = gb.from_dglgraph(given, not is_typed, bool(work.edge_width or work.prob_name))
        if work.prob_name and gb is not ours:
            order = graph.edge_attributes[gb.ORIGINAL_EDGE_ID]
            graph.edge_attributes = {work.prob_name: self.prob[order]}
        seeds = torch.stack(given.edges(), 1)[self.seeds] if work.links else self.seeds
        items = gb.ItemSet(seeds if gb is ours else seeds.to(graph.indices.dtype), names="seeds")
        items = gb.ItemSetDict({"a": items}) if is_typed else items
        store = self._store(store_by or gb)
        fanouts = [torch.full((work.relations,), fanout) for fanout in work.fanouts]
        keys = {kind: ["x"] for kind in self.kinds} if is_typed else ["x"]

        def build() -> Any:
            pipe = gb.ItemSampler(items, self.batch_size, shuffle=True)
            pipe = pipe.sample_uniform_negative(graph, 1) if work.links else pipe
            sample = pipe.sample_layer_neighbor if work.labor else pipe.sample_neighbor
            pipe = sample(graph, fanouts, work.replace, work.prob_name, not work.disjoint)
            pipe = pipe.transform(gb.exclude_seed_edges) if work.links else pipe
            return pipe.fetch_feature(store, keys, ["w"] if work.edge_width else None)

        return build

    def dgl(self) -> Callable[..., Any]:
        """Builds DGL's classic loaders. They gather a block's features when those are asked for."""
        from dgl import dataloading

        work, graph = self.work, self._dgl_graph()
        graph.create_formats_()
        for kind in graph.ntypes:
            graph.nodes[kind].data["x"] = self.x
        if work.edge_width:
            graph.edata["w"] = self.w
        is_typed = self.topology.is_typed
        options: dict[str, Any] = {
            "prefetch_node_feats": {kind: ["x"] for kind in graph.ntypes} if is_typed else ["x"],
            "prefetch_edge_feats": ["w"] if work.edge_width else None,
            "mask" if work.prob_name == "mask" else "prob": work.prob_name,
        }
        if work.labor:
            sampler = dataloading.LaborSampler(work.fanouts, **options)
        else:
            sampler = dataloading.NeighborSampler(work.fanouts, replace=work.replace, **options)
        if work.links:
            negatives = dataloading.negative_sampler.Uniform(1)
            sampler = dataloading.as_edge_prediction_sampler(
                sampler, "self", negative_sampler=negatives
            )
        seeds = {"a": self.seeds} if is_typed else self.seeds
        return partial(
            dataloading.DataLoader, graph, seeds, sampler, batch_size=self.batch_size, shuffle=True
        )

    def pyg_data(self) -> Any:
        data = self.topology.pyg()
        for part in data.node_stores:
            part.x = self.x
        if self.work.edge_width:
            data.edge_attr = self.w
        if self.work.prob_name:
            data[self.work.prob_name] = self.prob
        return data

    def pyg_options(self) -> dict[str, Any]:
        seeds = ("a", self.seeds) if self.topology.is_typed else self.seeds
        return {"input_nodes": seeds, "batch_size": self.batch_size, "shuffle": True}

    def pyg(self, loader: Any) -> Callable[..., Any]:
        work = self.work
        return partial(
            loader,
            self.pyg_data(),
            list(work.fanouts[::-1]),
            replace=work.replace,
            subgraph_type=work.subgraph_type,
            disjoint=work.disjoint,
            weight_attr=work.prob_name,
            **self.pyg_options(),
        )

    def _dgl_graph(self) -> Any:
        graph = self.topology.dgl()
        if self.work.prob_name:
            graph.edata[self.work.prob_name] = self.prob
        return graph

    def _store(self, gb: Any) -> Any:
        tables: dict[Any, torch.Tensor] = {("node", kind, "x"): self.x for kind in self.kinds}
        if self.work.edge_width:
            tables["edge", None, "w"] = self.w
        return gb.BasicFeatureStore({k: gb.TorchBasedFeature(rows) for k, rows in tables.items()})


def epochs(loaders: dict[str, Iterable[Any]]) -> Contenders:
    def epoch(batches: Iterable[Any]) -> None:
        for _ in batches:
            pass

    return {name: partial(epoch, loader) for name, loader in loaders.items()}
