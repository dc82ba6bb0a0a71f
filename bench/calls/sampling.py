"""Times, links, induced subgraphs and users' own samplers, on a graph with hubs.

As in `loaders`, the features are in RAM and the peers have no worker processes.
"""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import torch

import featstore.graphbolt as ours
from bench.calls._cases import OURS, Contenders, Trial, case
from bench.calls.loaders import FANOUTS, _epochs, _Inputs

BATCH_SIZES = (32, 512)
BATCHES = 4
END = 10**15


class _TimedInputs(_Inputs):
    """The edges' times are in no order."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.seeds = self.seeds[: BATCHES * trial.size]
        self.times = torch.from_numpy(trial.rng.integers(END, size=self.edges.size(1)))
        self.seed_times = torch.from_numpy(trial.rng.integers(END // 2, END, size=len(self.seeds)))

    @cached_property
    def _csc(self) -> tuple[torch.Tensor, torch.Tensor]:
        """An edge's ends and time are drawn independently, so they need no sorting."""
        degrees = torch.bincount(self.edges[1] + 1, minlength=self.nodes + 1)
        return degrees.cumsum(0), self.edges[0]

    def graphbolt_graph(self, gb: Any) -> Any:
        return gb.fused_csc_sampling_graph(*self._csc, edge_attributes={"time": self.times})

    def graphbolt_items(self, gb: Any, with_times: bool = False) -> Any:
        columns = {"seeds": self.seeds} | ({"timestamp": self.seed_times} if with_times else {})
        items = gb.ItemSet(tuple(columns.values()), names=tuple(columns))
        return gb.ItemSampler(items, self.batch_size, shuffle=True)

    def pyg_epochs(self, loader: str, **options: Any) -> Contenders:
        import torch_geometric.loader
        from torch_geometric.data import Data

        from featstore.interop import pyg

        data = Data(x=self.x, edge_index=self.edges, time=self.times)
        options |= {"batch_size": self.batch_size, "shuffle": True}
        modules = {OURS: pyg, "PyG": torch_geometric.loader}
        return _epochs(
            {n: getattr(m, loader)(data, FANOUTS, **options) for n, m in modules.items()}
        )


def _graphbolts() -> dict[str, Any]:
    import dgl.graphbolt as gb

    return {OURS: ours, "GraphBolt": gb}


@case("temporal_sample_neighbor", BATCH_SIZES, "seeds", "dgl")
def temporal_pipes(trial: Trial) -> Contenders:
    inputs = _TimedInputs(trial)

    def pipe(gb: Any) -> Any:
        items, graph = inputs.graphbolt_items(gb, with_times=True), inputs.graphbolt_graph(gb)
        return items.temporal_sample_neighbor(graph, FANOUTS, edge_timestamp_attr_name="time")

    return _epochs({name: pipe(gb) for name, gb in _graphbolts().items()})


@case("sample_layer_neighbor, with batch_dependency", BATCH_SIZES, "seeds", "dgl")
def dependent_batches(trial: Trial) -> Contenders:
    inputs = _TimedInputs(trial)

    def pipe(gb: Any) -> Any:
        items, graph = inputs.graphbolt_items(gb), inputs.graphbolt_graph(gb)
        return items.sample_layer_neighbor(graph, FANOUTS, batch_dependency=16)

    return _epochs({name: pipe(gb) for name, gb in _graphbolts().items()})


@case("Graph.sample_neighbors", (32, 50_000), "seeds", "dgl")
def one_hop(trial: Trial) -> Contenders:
    inputs, fanout = _TimedInputs(trial), torch.tensor([10])
    seeds = trial.fresh_ids(inputs.nodes)

    def sample(graph: Any) -> Any:
        return graph.sample_neighbors(next(seeds), fanout)

    return {n: partial(sample, inputs.graphbolt_graph(gb)) for n, gb in _graphbolts().items()}


@case("A user's SubgraphSampler", BATCH_SIZES, "seeds", "dgl")
def own_sampler(trial: Trial) -> Contenders:
    inputs = _TimedInputs(trial)

    def pipe(gb: Any) -> Any:
        graph = inputs.graphbolt_graph(gb)

        class Sampler(gb.SubgraphSampler):  # type: ignore[misc]
            def sample_subgraphs(self, seeds: Any, seeds_timestamp: Any) -> Any:
                layers: list[Any] = []
                for fanout in FANOUTS:
                    edges = graph.sample_neighbors(seeds, torch.tensor([fanout])).sampled_csc
                    nodes, edges, *_ = gb.unique_and_compact_csc_formats(edges, seeds)
                    layers.insert(0, gb.SampledSubgraphImpl(edges, seeds, nodes))
                    seeds = nodes
                return seeds, layers

        return Sampler(inputs.graphbolt_items(gb))

    return _epochs({name: pipe(gb) for name, gb in _graphbolts().items()})


@case("pyg.NeighborLoader, with times", BATCH_SIZES, "seeds", "pyg")
def temporal_nodes(trial: Trial) -> Contenders:
    inputs = _TimedInputs(trial)
    seeds = {"input_nodes": inputs.seeds, "input_time": inputs.seed_times}
    return inputs.pyg_epochs("NeighborLoader", time_attr="time", **seeds)


@case("pyg.LinkNeighborLoader", BATCH_SIZES, "pairs", "pyg")
def links(trial: Trial) -> Contenders:
    inputs = _TimedInputs(trial)
    pairs = inputs.edges[:, inputs.seeds]
    return inputs.pyg_epochs("LinkNeighborLoader", edge_label_index=pairs, neg_sampling="binary")


@case("pyg.LinkNeighborLoader, most recent", BATCH_SIZES, "pairs", "pyg")
def temporal_links(trial: Trial) -> Contenders:
    inputs = _TimedInputs(trial)
    return inputs.pyg_epochs(
        "LinkNeighborLoader",
        edge_label_index=inputs.edges[:, inputs.seeds],
        edge_label_time=inputs.seed_times,
        neg_sampling="binary",
        time_attr="time",
        temporal_strategy="last",
    )


@case("pyg.NeighborLoader, induced, beside PyG's subgraph", BATCH_SIZES, "seeds", "pyg")
def induced(trial: Trial) -> Contenders:
    """PyG's own induced subgraphs need torch-sparse. Without it, a user calls `subgraph`."""
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader

    from featstore.interop import pyg

    inputs = _TimedInputs(trial)
    data, edges = Data(x=inputs.x, edge_index=inputs.edges), inputs.edges
    options = {"input_nodes": inputs.seeds, "batch_size": trial.size}

    def induce(batch: Any) -> Any:
        from torch_geometric.utils import subgraph

        return subgraph(batch.n_id, edges, relabel_nodes=True, num_nodes=inputs.nodes)

    return _epochs(
        {
            OURS: pyg.NeighborLoader(data, FANOUTS, subgraph_type="induced", **options),
            "PyG": NeighborLoader(data, FANOUTS, transform=induce, **options),
        }
    )
