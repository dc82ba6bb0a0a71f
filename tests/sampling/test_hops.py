import numpy as np
import pytest

import featstore as fs
from featstore.sampling.hops import HopSampler
from featstore.sampling.neighbor import Picker


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("fanouts", [[1], [48], [3, 0, 2], [4, 3, 2], [1] * 9])
def test_each_hop_expands_the_nodes_that_the_last_one_found(fanouts, replace, with_ids):
    rng = np.random.default_rng(0)
    src, dst = rng.integers(500, size=4000), rng.zipf(1.3, 4000) % 500
    graph = fs.Graph.from_edges(src, dst, 500)
    if not with_ids:
        indptr, indices, order = graph.relations[None].arrays
        graph, src, dst = fs.Graph.from_csc(indptr, indices), src[order], dst[order]
    sampler, degrees = HopSampler(Picker(graph, replace), fanouts), np.bincount(dst, minlength=500)

    for key, seeds in enumerate([[1], [2, 499, 2], list(range(20))]):
        sample = sampler.sample(np.array(seeds), key)
        nodes, (ends, ids, counts) = sample.nodes[None], sample.edges()[None]
        assert np.array_equal(nodes[ends], [src[ids], dst[ids]])
        found = [node for node in dict.fromkeys(src[ids].tolist()) if node not in seeds]
        assert nodes.tolist() == seeds + found
        bounds = np.cumsum([0, *sample.counts[None]])
        for hop, targets in enumerate(np.split(ends[1], np.cumsum(counts)[:-1])):
            newest = np.arange(bounds[hop], bounds[hop + 1])
            own, fanout = degrees[nodes[newest]], fanouts[hop]
            picks = (own > 0) * fanout if replace else own.clip(max=fanout)
            assert np.array_equal(targets, newest.repeat(picks))
