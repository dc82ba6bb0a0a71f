"""The stages of `NeighborLoader`. They pass a `MiniBatch` along, and end with PyG's `Data`."""

from __future__ import annotations

from typing import Any

import torch

from featstore.interop.pyg.names import part_of, pyg_edge_type
from featstore.interop.pyg.sampler import NeighborSampler
from featstore.pipeline.stages import Job, Sampling, Stage
from featstore.sampling.hops import HopSampler
from featstore.sampling.subgraph import as_tensors
from featstore.sampling.types import Kind


class SampleHops(Sampling):
    name = "sample_neighbor"

    def __init__(self, sampler: HopSampler, input_type: Kind) -> None:
        self.graph, self._sampler, self._input_type = sampler.graph, sampler, input_type

    def __call__(self, job: Job) -> None:
        batch = job.batch
        seeds = batch.seeds if self._input_type is None else {self._input_type: batch.seeds}
        batch.hops = self._sampler.sample(seeds, job.key)
        batch.sampled_subgraphs, batch.input_nodes = batch.hops.layers, as_tensors(batch.hops.nodes)


class Assemble(Stage):
    """Has PyG's own loader build the batch, but for the features."""

    name = "assemble"

    def __init__(self, sampler: NeighborSampler, loader: Any) -> None:
        self._sampler, self._loader = sampler, loader
        # PyG adds a cache to a store at its first use, which breaks another thread's copy of it.
        for part in loader.data.node_stores:
            part.node_attrs()
        for part in loader.data.edge_stores:
            part.edge_attrs()

    def __call__(self, job: Job) -> None:
        output, edge_indices = self._sampler.output(job.batch.hops)
        output.metadata = job.batch.input_id, None
        if self._sampler.is_bidirectional:
            job.batch.data = self._loader.filter_fn(self._sampler.finish(output))
            return
        # PyG would copy `row` and `col` into fresh memory, so it is given empty ones.
        empty = torch.empty(0, dtype=torch.int64)
        output.row = output.col = (
            empty if None in edge_indices else dict.fromkeys(output.row, empty)
        )
        data = job.batch.data = self._loader.filter_fn(output)
        for kind, edge_index in edge_indices.items():
            part = part_of(data, kind)
            part.edge_index = edge_index.to(part.edge_index.device)


def with_features(batch: Any, device: torch.device | None) -> Any:
    data, layers = batch.data, batch.edge_features or [{}]
    for key, rows in (batch.node_features or {}).items():
        kind, name = key if isinstance(key, tuple) else (None, key)
        part_of(data, kind)[name] = rows
    for key in layers[0]:
        kind, name = key if isinstance(key, tuple) else (None, key)
        part_of(data, pyg_edge_type(kind))[name] = torch.cat([layer[key] for layer in layers])
    return data if device is None else data.to(device)
