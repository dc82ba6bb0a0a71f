"""featstore, at its default settings."""

from __future__ import annotations

from typing import Any

import featstore as fs
from bench import workloads
from bench.contenders.timing import time_settings


def sampling_pipe(data: workloads.Workload, gpu_graph: str | None = None) -> Any:
    """The workload's pipeline up to and including `sample_neighbor`.

    With `gpu_graph`, which is "pinned" or "cuda", the GPU samples from a graph in that memory.
    """
    graph = fs.Graph.from_csc(data.tensor("indptr"), data.tensor("indices"))
    seeds = data.tensor("train_ids")
    items = fs.ItemSet((seeds, data.tensor("labels")[seeds]), names=("seeds", "labels"))
    sampler = fs.ItemSampler(items, batch_size=data.batch_size, shuffle=True, seed=0)
    if gpu_graph:
        sampler, graph = sampler.copy_to("cuda"), graph.to(gpu_graph)
    return sampler.sample_neighbor(graph, list(workloads.FANOUTS))


def measure(workload: str, scale: float, fetch: bool, seconds: float) -> dict[str, Any]:
    data = workloads.load(workload, scale)
    pipe = sampling_pipe(data)
    if fetch:
        store = fs.FeatureStore({"feat": data.tensor("features")})
        pipe = pipe.fetch_feature(store, node_feature_keys=["feat"])

    def count_rows(batch: Any) -> int:
        return len(batch.node_features["feat"] if fetch else batch.input_nodes)

    return time_settings({"default": lambda: fs.DataLoader(pipe)}, count_rows, data, seconds)
