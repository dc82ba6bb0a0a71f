"""The stage that samples by time."""

from __future__ import annotations

from featstore.pipeline.stages import Job, SampleNeighbor
from featstore.runtime.devices import Gpu
from featstore.sampling.temporal import TemporalSampler, timed_nodes


class SampleInTime(SampleNeighbor):
    sampler: TemporalSampler

    def on(self, device: Gpu, loads_edge_ids: bool) -> SampleNeighbor:
        return self  # Only the CPU has kernels for it.

    def __call__(self, job: Job) -> None:
        batch = self.minibatch(job)
        given = batch.seeds, getattr(batch, "timestamp", None), batch.indexes
        nodes, times, batch.compacted_seeds = timed_nodes(self.graph, *given)
        batch.sampled_subgraphs = self.sampler.sample_at(nodes, times, job.key)
        batch.input_nodes = batch.sampled_subgraphs[0].original_row_node_ids
