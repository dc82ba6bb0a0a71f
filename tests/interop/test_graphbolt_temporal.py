"""Temporal batches with full fanouts, from DGL's GraphBolt and from `featstore.graphbolt`."""

import pytest
import torch

import featstore.graphbolt as ours
from tests.support import real_graphs

theirs = pytest.importorskip("dgl.graphbolt")
pytestmark = pytest.mark.dgl


def trees(batch):
    """For each layer, every edge with the seed that it was sampled for."""
    owners, layers = torch.arange(len(batch.seeds)), []
    for layer in batch.sampled_subgraphs[::-1]:
        csc = layer.sampled_csc
        inherited = owners.repeat_interleave(csc.indptr.diff())
        columns = inherited, layer.original_row_node_ids[csc.indices], layer.original_edge_ids
        layers.append(sorted(torch.stack(columns, 1).tolist()))
        owners = torch.cat([owners, inherited])
    return layers


@pytest.mark.parametrize("domains", [["node"], ["edge"], ["node", "edge"]])
def test_collegemsg(real_data, domains):
    (sources, targets), times = real_graphs.collegemsg(real_data)
    joined = times.new_full((1900,), times.max()).scatter_reduce(0, sources, times, "amin")
    order = targets.argsort()
    indptr = torch.searchsorted(targets[order], torch.arange(1901))
    found = []
    for gb in (ours, theirs):
        graph = gb.fused_csc_sampling_graph(
            indptr,
            sources[order],
            node_attributes={"t": joined},
            edge_attributes={"t": times[order], gb.ORIGINAL_EDGE_ID: order},
        )
        items = gb.ItemSet((targets[:8], times[:8]), names=("seeds", "timestamp"))
        names = {f"{domain}_timestamp_attr_name": "t" for domain in domains}
        (batch,) = gb.ItemSampler(items, 8).temporal_sample_neighbor(graph, [-1, -1], **names)
        found.append(trees(batch))
    assert found[0] == found[1]
    assert len(found[0][1]) > 1000
