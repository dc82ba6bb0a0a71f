"""A small graph with features on disk, and checks that the pipeline's tests share."""

import functools
from contextlib import contextmanager

import numpy as np
import torch

import featstore as fs
from featstore.runtime.threads import thread_groups

NODES, WIDTH, FANOUTS = 20_000, 64, [3, 3]
ROW_BYTES = 4 * WIDTH
TENTH = NODES * ROW_BYTES // 10

_ids = np.random.default_rng(0).permutation(NODES)
COMMUNITY, HUBS, OUTSIDERS = np.split(_ids, [400, 2400])
"""Training stays mostly in COMMUNITY. HUBS have the most edges, but it seldom reaches them."""


@functools.cache
def graph():
    rng = np.random.default_rng(1)
    dst = np.concatenate([np.repeat(_ids, 6), np.repeat(HUBS, 30)])
    src = rng.integers(NODES, size=len(dst))
    src = np.where(
        np.isin(dst, OUTSIDERS) & (rng.random(len(dst)) < 0.5), rng.choice(HUBS, len(dst)), src
    )
    stays = np.isin(dst, COMMUNITY) & (rng.random(len(dst)) < 0.9)
    return fs.Graph.from_edges(np.where(stays, rng.choice(COMMUNITY, len(dst)), src), dst, NODES)


def rows(ids, width=WIDTH):
    """What the table holds. No two elements are equal."""
    return (torch.as_tensor(ids).cpu()[:, None] * width + torch.arange(width)).float()


def write_table(path, width=WIDTH):
    np.save(path, rows(torch.arange(NODES), width).numpy())
    return path


def make_store(folder, cpu_cache=TENTH, **options):
    return fs.FeatureStore({"feat": write_table(folder / "feat.npy")}, cpu_cache, **options)


def sampler(seeds=COMMUNITY, batch_size=10, shuffle=True, seed=0):
    items = fs.ItemSet((seeds, np.asarray(seeds) % 7))
    return fs.ItemSampler(items, batch_size, shuffle=shuffle, seed=seed)


def sampled(*args, **options):
    return sampler(*args, **options).sample_neighbor(graph(), FANOUTS)


def fetched(store, *args, keys=("feat",), **options):
    return sampled(*args, **options).fetch_feature(store, keys)


def contents(batch):
    """Everything in a batch, in a form that `==` compares."""
    tensors = [batch.seeds, batch.labels, batch.input_nodes, *(batch.node_features or {}).values()]
    for layer in batch.sampled_subgraphs or ():
        tensors += [layer.sampled_csc.indptr, layer.sampled_csc.indices, layer.original_edge_ids]
    return [None if tensor is None else tensor.cpu().numpy().tobytes() for tensor in tensors]


def check(batches):
    """Runs through the batches, checks their rows, and returns how many there were."""
    count = 0
    for batch in batches:
        assert torch.equal(batch.node_features["feat"].cpu(), rows(batch.input_nodes))
        count += 1
    return count


class Spent:
    """What a store's or feature's counters gained within `counting`."""

    gpu = cpu = waited = prefetched = requests = 0


@contextmanager
def counting(store):
    def totals():
        stats = store.stats()
        hits = [tier.hits for tier in stats.tiers.values()]
        return np.array([*hits, stats.prefetched_rows, stats.disk_requests])

    spent, before = Spent(), totals()
    yield spent
    spent.gpu, spent.cpu, spent.waited, spent.prefetched, spent.requests = totals() - before


def share_cached(feature, ids):
    with counting(feature) as spent:
        feature.read(ids)
    return 1 - spent.waited / len(ids)


def background_threads():
    """The threads that are at work for a loader or a prefetcher."""
    return [thread for group in thread_groups().alive() for thread in group.running.copy()]


def assert_at_rest(store):
    assert not background_threads()
    for key in store:
        tiers = store[key]._cache.tiers
        if tiers and tiers.slot_index:
            assert not tiers.slot_index.clock._entries["leases"].any()
            assert not tiers.slot_index.clock.leased
            assert not tiers.slot_index.prefetchers
