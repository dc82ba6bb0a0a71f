"""One GraphBolt script, on DGL's GraphBolt or on ours."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

import torch

import featstore as fs
from bench.contenders.samplers import FANOUTS, HALVES, RELATIONS, Inputs


def measure(scale: float, seconds: float, is_peer: bool) -> dict[str, Any]:
    gb = importlib.import_module("dgl.graphbolt" if is_peer else "featstore.graphbolt")
    given = Inputs(scale, seconds)
    arrays = given.indptr.int(), given.sources
    graph = gb.fused_csc_sampling_graph(
        *arrays, edge_attributes={"w": given.weights, "mask": given.mask}
    )
    typed = gb.fused_csc_sampling_graph(
        *arrays,
        node_type_offset=torch.tensor([0, given.num_nodes], dtype=torch.int32),
        type_per_edge=given.in_second_relation.byte(),
        node_type_to_id={"n": 0},
        edge_type_to_id={":".join(kind): i for i, kind in enumerate(RELATIONS)},
    )
    seeds = gb.ItemSet(given.seeds.int(), names="seeds")

    def start(items: Any = seeds, batch_size: int = given.batch_size) -> Any:
        return gb.ItemSampler(items, batch_size, shuffle=True)

    def links() -> Any:
        pipe = start(gb.ItemSet(given.links, names="seeds"), given.links_per_batch)
        pipe = pipe.sample_uniform_negative(graph, 1).sample_neighbor(graph, FANOUTS)
        return pipe.transform(gb.exclude_seed_edges) if is_peer else pipe.exclude_seed_edges()

    def time(sample: Any, store: Any = None) -> dict[str, Any]:
        def loader(workers: int) -> Any:
            # GraphBolt hands its workers what precedes the fetch, so sampling alone needs one too.
            fetch = (gb.BasicFeatureStore({}), None) if store is None else (store, ["feat"])
            return gb.DataLoader(sample().fetch_feature(*fetch), num_workers=workers)

        return given.time(loader, lambda batch: batch.input_nodes, is_peer)

    def uniform(**options: Any) -> Any:
        return start().sample_neighbor(graph, FANOUTS, **options)

    cases = {
        "weights": partial(uniform, prob_name="w"),
        "mask": partial(uniform, prob_name="mask"),
        "LABOR": lambda: start().sample_layer_neighbor(graph, FANOUTS),
        "links": links,
        "typed": lambda: start(gb.HeteroItemSet({"n": seeds})).sample_neighbor(
            typed, [torch.tensor([k, k]) for k in HALVES]
        ),
    }
    timings = {name: time(sample) for name, sample in cases.items()}
    if is_peer:
        table, key = given.data.tensor("features"), ("node", None, "feat")
        timings["its store"] = time(
            uniform, gb.BasicFeatureStore({key: gb.TorchBasedFeature(table)})
        )
        timings["our store"] = time(uniform, fs.FeatureStore({key: given.data.path("features")}))
    return timings
