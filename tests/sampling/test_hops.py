import numpy as np
import pytest

import featstore as fs
from featstore.sampling import hops
from featstore.sampling.picks import Picker


def contents(sample):
    ends, ids, counts = sample.edges()[None]
    return sample.nodes[None].tolist(), sample.counts, ends.tolist(), ids.tolist(), counts


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("fanouts", [[1], [48], [3, 0, 2], [4, 3, 2], [1] * 9])
def test_a_small_sample_is_the_same_in_one_call_as_in_many(monkeypatch, fanouts, replace, with_ids):
    rng = np.random.default_rng(0)
    graph = fs.Graph.from_edges(rng.integers(500, size=4000), rng.zipf(1.3, 4000) % 500, 500)
    if not with_ids:
        graph = fs.Graph.from_csc(*graph.relations[None].arrays[:2])
    sampler = hops.HopSampler(Picker(graph, replace, None), fanouts, False)
    batches = [np.array([1]), np.array([2, 499, 2]), np.arange(20)]

    def sampled():
        return [contents(sampler.sample(seeds, key)) for key, seeds in enumerate(batches)]

    with monkeypatch.context() as patch:
        patch.delattr(hops.HopSampler, "_sample")
        at_once = sampled()
    monkeypatch.setattr(hops, "_MOST_AT_ONCE", 0)
    assert at_once == sampled()
