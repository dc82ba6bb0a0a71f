"""Samples are uniform and independent. Seeds are fixed, so these tests never flicker."""

import itertools
import math

import numpy as np
import pytest

import featstore as fs

DRAWS = 6000


def star(degree):
    """Node 0's edges come from every other node, and their ids are range(degree)."""
    return fs.Graph.from_edges(np.arange(1, degree + 1), np.zeros(degree, np.int64))


def draws_of_hub(graph, fanouts, replace=False, batches=1, seed=0):
    items = fs.ItemSet(np.zeros(DRAWS * batches, np.int64))
    return fs.ItemSampler(items, DRAWS, seed=seed).sample_neighbor(graph, fanouts, replace)


def assert_fits(counts, expected, variance=None):
    """A chi-squared test, to four standard deviations on either side."""
    statistic = ((counts - expected) ** 2 / (expected if variance is None else variance)).sum()
    freedom = counts.size - (variance is None)
    spread = 2 / (9 * freedom)  # The cube root is close to normal (Wilson and Hilferty).
    assert abs((statistic / freedom) ** (1 / 3) - (1 - spread)) < 4 * math.sqrt(spread)


def assert_uniform(values, size):
    assert_fits(np.bincount(values.ravel(), minlength=size), values.size / size)


def assert_independent(first, second, size):
    assert_uniform(first * size + second, size * size)


# A bit mask serves degrees up to 64, a scan fanouts up to 48, and a hash set the rest.
@pytest.mark.parametrize(
    ("degree", "fanout"),
    [(12, 3), (64, 1), (64, 32), (64, 63), (65, 2), (65, 48), (500, 10), (65, 49), (300, 100)],
)
def test_every_edge_and_pair_of_edges_is_as_likely_as_any_other(degree, fanout):
    (batch,) = draws_of_hub(star(degree), [fanout])
    taken = np.zeros((DRAWS, degree))
    taken[np.arange(DRAWS)[:, None], batch.edge_ids(0).view(DRAWS, fanout).numpy()] = 1
    assert (taken.sum(axis=1) == fanout).all()
    single = fanout / degree
    assert_fits(taken.sum(axis=0), DRAWS * single, DRAWS * single * (1 - single))
    # Edges that were taken together too often or too rarely would change this count's spread.
    in_first_half = taken[:, : degree // 2].sum(axis=1)
    half = degree // 2 / degree
    hypergeometric = fanout * half * (1 - half) * (degree - fanout) / (degree - 1)
    assert in_first_half.var() == pytest.approx(hypergeometric, rel=0.08)


def test_every_subset_is_as_likely_as_any_other():
    (batch,) = draws_of_hub(star(7), [3])
    masks = (1 << batch.edge_ids(0).view(DRAWS, 3).numpy()).sum(axis=1)
    subsets = sorted(sum(1 << i for i in edges) for edges in itertools.combinations(range(7), 3))
    assert sorted(set(masks)) == subsets
    assert_uniform(np.searchsorted(subsets, masks), len(subsets))


@pytest.mark.parametrize(("degree", "fanout"), [(3, 8), (5, 5), (20, 2)])
def test_with_replacement_each_pick_is_independent(degree, fanout):
    (batch,) = draws_of_hub(star(degree), [fanout], replace=True)
    picks = batch.edge_ids(0).view(DRAWS, fanout).numpy()
    assert_uniform(picks, degree)
    assert_independent(picks[:, 0], picks[:, -1], degree)
    assert_independent(picks[:-1, 1], picks[1:, 0], degree)  # Streams must not be shifted copies.


def test_nodes_layers_batches_epochs_and_seeds_are_independent():
    def picks(batch, layer=1):
        return batch.edge_ids(layer).numpy()

    pipe = draws_of_hub(star(8), [1, 1], batches=2)
    (first, second), (next_epoch, _) = pipe, pipe
    (other_seed,) = draws_of_hub(star(8), [1, 1], seed=1)
    assert_independent(picks(first)[::2], picks(first)[1::2], 8)
    samples = [picks(first, layer=0), *map(picks, (first, second, next_epoch, other_seed))]
    for pair in itertools.combinations(samples, 2):
        assert_independent(*pair, 8)


def typed_picks(degrees, fanout, replace):
    """Each draw's picks, numbered as if the relations' edges were laid end to end."""
    edges = {f"n:{i}:hub": (np.arange(d), np.zeros(d, np.int64)) for i, d in enumerate(degrees)}
    graph = fs.Graph.from_edges(edges, num_nodes={"n": max(degrees), "hub": 1})
    items = fs.HeteroItemSet({"hub": fs.ItemSet(np.zeros(DRAWS, np.int64))})
    (batch,) = fs.ItemSampler(items, DRAWS, seed=0).sample_neighbor(graph, [fanout], replace)
    return [batch.edge_ids(0)[kind].numpy() for kind in edges]


@pytest.mark.parametrize("replace", [False, True])
def test_a_total_fanout_is_uniform_over_the_edges_of_all_relations(replace):
    degrees = [3, 0, 30, 7]
    picks = typed_picks(degrees, 4, replace)
    counts = np.concatenate(
        [np.bincount(p, minlength=d) for p, d in zip(picks, degrees, strict=True)]
    )
    assert counts.sum() == 4 * DRAWS
    assert_fits(counts, DRAWS * 4 / 40)


def test_relations_with_their_own_fanouts_are_independent():
    assert_independent(*typed_picks([6, 6], [1, 1], replace=False), 6)
