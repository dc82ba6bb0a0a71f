"""Short epochs of small batches, from `iter()` to the end, with features in RAM.

The peers have no worker processes, which take several times as long over such batches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import featstore as fs
import featstore.graphbolt as ours
from bench.calls._cases import OURS, Case, Contenders, Trial, case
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


CORA = Work(nodes=2708, degree=4, width=1433, batches=10)
WORKS = {
    "Cora-sized": CORA,
    "one batch": Work(batches=1),
    "three hops": Work(fanouts=(5, 10, 15), batches=10),
    "all neighbours": Work(fanouts=(-1,)),
    "with replacement": Work(replace=True),
    "edge features": Work(edge_width=16),
    "32 relations": Work(nodes=20_000, degree=2, fanouts=(2, 2), batches=5, relations=32),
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

    def graphbolt(self, gb: Any) -> Callable[[], Any]:
        """Builds pipes, by one script for GraphBolt and for us."""
        work, is_typed = self.work, self.topology.is_typed
        graph = gb.from_dglgraph(self.topology.dgl(), not is_typed, bool(work.edge_width))
        seeds = self.seeds.to(torch.int64 if gb is ours else graph.indices.dtype)
        items = gb.ItemSet(seeds, names="seeds")
        items = gb.ItemSetDict({"a": items}) if is_typed else items
        tables = {("node", kind, "x"): self.x for kind in self.kinds} | {
            ("edge", None, "w"): self.w
        }
        store = gb.BasicFeatureStore(
            {key: gb.TorchBasedFeature(table) for key, table in tables.items() if table.numel()}
        )
        fanouts = [torch.full((work.relations,), fanout) for fanout in work.fanouts]
        keys = {kind: ["x"] for kind in self.kinds} if is_typed else ["x"]
        return lambda: (
            gb.ItemSampler(items, self.batch_size, shuffle=True)
            .sample_neighbor(graph, fanouts, replace=work.replace)
            .fetch_feature(store, keys, ["w"] if work.edge_width else None)
        )

    def dgl(self) -> Callable[..., Any]:
        """Builds DGL's classic loaders. They gather a block's features when those are asked for."""
        import dgl

        work, graph = self.work, self.topology.dgl().formats("csc")
        for kind in graph.ntypes:
            graph.nodes[kind].data["x"] = self.x
        if work.edge_width:
            graph.edata["w"] = self.w
        is_typed = self.topology.is_typed
        sampler = dgl.dataloading.NeighborSampler(
            work.fanouts,
            replace=work.replace,
            prefetch_node_feats={kind: ["x"] for kind in graph.ntypes} if is_typed else ["x"],
            prefetch_edge_feats=["w"] if work.edge_width else None,
        )
        seeds = {"a": self.seeds} if is_typed else self.seeds
        return partial(
            dgl.dataloading.DataLoader,
            graph,
            seeds,
            sampler,
            batch_size=self.batch_size,
            shuffle=True,
        )

    def pyg_data(self) -> Any:
        data = self.topology.pyg()
        for part in data.node_stores:
            part.x = self.x
        if self.work.edge_width:
            data.edge_attr = self.w
        return data

    def pyg_options(self) -> dict[str, Any]:
        seeds = ("a", self.seeds) if self.topology.is_typed else self.seeds
        return {"input_nodes": seeds, "batch_size": self.batch_size, "shuffle": True}

    def pyg(self, loader: Any) -> Callable[..., Any]:
        hops = list(self.work.fanouts[::-1])
        return partial(
            loader, self.pyg_data(), hops, replace=self.work.replace, **self.pyg_options()
        )


def epoch(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def epochs(loaders: dict[str, Iterable[Any]]) -> Contenders:
    return {name: partial(epoch, loader) for name, loader in loaders.items()}


def beside_dgl(work: Work, trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    inputs = Inputs(trial, work)
    classic = inputs.dgl()
    return epochs(
        {
            OURS: ours.DataLoader(inputs.graphbolt(ours)()),
            "GraphBolt": gb.DataLoader(inputs.graphbolt(gb)()),
            "DGL": classic(),
        }
    )


def beside_pyg(work: Work, trial: Trial) -> Contenders:
    from torch_geometric.loader import NeighborLoader

    from featstore.interop import pyg

    inputs = Inputs(trial, work)
    theirs = inputs.pyg(NeighborLoader)
    return epochs(
        {
            OURS: inputs.pyg(pyg.NeighborLoader)(),
            "PyG": theirs(),
        }
    )


def _each_work(call: str, peer: str, prepare: Callable[[Work, Trial], Contenders]) -> list[Case]:
    return [
        case(f"{call}, {name}", SEEDS, "seeds", peer)(partial(prepare, work))
        for name, work in WORKS.items()
    ]


EPOCHS = _each_work("DataLoader", "dgl", beside_dgl) + _each_work(
    "NeighborLoader", "pyg", beside_pyg
)


@case("DataLoader, built and run to its first batch", (1, 256), "seeds", "dgl")
def first_batch_beside_dgl(trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    inputs = Inputs(trial, Work())
    own, theirs, classic = inputs.graphbolt(ours), inputs.graphbolt(gb), inputs.dgl()
    return {
        OURS: lambda: next(iter(ours.DataLoader(own()))),
        "GraphBolt": lambda: next(iter(gb.DataLoader(theirs()))),
        "DGL": lambda: next(iter(classic())),
    }


@case("NeighborLoader, Cora-sized, built and run to its first batch", (1, 256), "seeds", "pyg")
def first_batch_beside_pyg(trial: Trial) -> Contenders:
    from torch_geometric.loader import NeighborLoader

    from featstore.interop import pyg

    inputs = Inputs(trial, CORA)
    own, theirs = inputs.pyg(pyg.NeighborLoader), inputs.pyg(NeighborLoader)
    return {OURS: lambda: next(iter(own())), "PyG": lambda: next(iter(theirs()))}


def _pipe(trial: Trial, work: Work) -> Any:
    inputs = Inputs(trial, work)
    pipe = fs.ItemSampler(fs.ItemSet(inputs.seeds), trial.size, shuffle=True)
    pipe = pipe.sample_neighbor(fs.Graph.from_pyg(inputs.topology.pyg()), work.fanouts)
    return pipe.fetch_feature(fs.FeatureStore({"x": inputs.x}), ["x"])


@case("DataLoader, beside its pipe", (1, 16, 64, 256, 1024), "seeds", at_least=0.95)
def loader_beside_pipe(trial: Trial) -> Contenders:
    pipe = _pipe(trial, Work(batches=50))
    return epochs({OURS: fs.DataLoader(pipe), "the pipe": pipe})


@case("DataLoader, beside its pipe, with a model", (16, 256), "seeds", at_least=0.95)
def training_beside_pipe(trial: Trial) -> Contenders:
    pipe, model = _pipe(trial, Work(batches=50)), torch.nn.Linear(Work.width, 128)

    def train(batches: Iterable[fs.MiniBatch]) -> None:
        for batch in batches:
            model(batch.node_features["x"]).relu().sum().backward()

    return {OURS: partial(train, fs.DataLoader(pipe)), "the pipe": partial(train, pipe)}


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
        ("our sampler and stores", Work(), True),
        ("our sampler and stores, 32 relations", WORKS["32 relations"], True),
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
