"""LABOR's numbers last for `batch_dependency` batches."""

import numpy as np
import pytest
import torch

import featstore as fs
from tests.pipeline import world


def picked(dependency, sources, fanout, batches, weights=None, **options):
    """`[batches, sources]`: how often one node's batches pick each of its neighbours."""
    graph = fs.Graph.from_edges(np.arange(sources), np.zeros(sources, int))
    graph.add_edge_weights("w", torch.ones(sources) if weights is None else weights)
    pipe = fs.ItemSampler(fs.ItemSet(np.zeros(batches, int)), 1, seed=0).sample_layer_neighbor(
        graph, [fanout], prob_name="w", batch_dependency=dependency, **options
    )
    return np.stack([np.bincount(batch.edge_ids(0), minlength=sources) for batch in pipe])


@pytest.mark.parametrize("dependency", [1, 8])
def test_the_shared_picks_fall_evenly_to_chance_over_that_many_batches(dependency):
    picks, share = picked(dependency, 20_000, 2000, 24), 0.1
    for lag in (1, 4, 8, 12):
        shared = (picks[lag:] & picks[:-lag]).sum(axis=1) / 2000
        kept = max(1 - lag / dependency, 0)
        assert shared == pytest.approx(kept + (1 - kept) * share, abs=0.045)


def test_each_batch_is_still_a_fair_sample():
    weights = torch.tensor([1.0, 2.0, 5.0])
    assert picked(4, 5, 2, 2000).mean(axis=0) == pytest.approx(0.4, abs=0.06)
    means = picked(4, 3, 8, 1000, weights, replace=True).mean(axis=0)
    assert means == pytest.approx(weights.numpy(), abs=0.25)


@pytest.mark.parametrize("dependency", [0, -1])
def test_without_a_limit_the_picks_never_change(dependency):
    picks = picked(dependency, 100, 10, 5)
    assert (picks == picks[0]).all()


@pytest.mark.parametrize("with_transform", [False, True])
def test_it_is_read_ahead_and_resumes_in_a_later_epoch(tmp_path, with_transform):
    def pipe():
        start = world.sampler(world.OUTSIDERS[:200])
        start = start.transform(lambda batch: batch) if with_transform else start
        sampled = start.sample_layer_neighbor(world.graph(), world.FANOUTS, batch_dependency=7)
        return sampled.fetch_feature(store, ["feat"])

    store = world.make_store(tmp_path)
    loader, resumed = fs.DataLoader(pipe(), lookahead=16), pipe()
    with world.counting(store) as spent:
        world.check(loader)
    assert spent.waited == 0 < spent.prefetched
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert list(map(world.contents, batches)) == list(map(world.contents, resumed))
