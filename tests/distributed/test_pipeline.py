import numpy as np
import pytest
import torch
import torch.distributed as dist

import featstore as fs
from tests.support.groups import hosts_of, shared_memory_in_use
from tests.support.layers import assert_aggregated, random_layer, random_numbers
from tests.support.tables import assert_same, random_ids, random_table, stored

NODES = 20_000


def make_graph():
    return fs.Graph.from_edges(random_ids(NODES, 80_000, 1), random_ids(NODES, 80_000, 2), NODES)


def two_epochs(pipe):
    pipe = pipe.sample_neighbor(make_graph(), [2])
    return [[(b.seeds.tolist(), b.input_nodes.tolist()) for b in pipe] for _ in range(2)]


def deal(rank, items, options):
    torch.manual_seed(rank)
    sampler = fs.DistributedItemSampler(fs.ItemSet(items), 4, **options)
    epochs = two_epochs(sampler)
    assert len(sampler) == len(epochs[0])
    return epochs


def test_the_ranks_batches_together_are_those_of_one_sampler(four_ranks):
    options = {"shuffle": True, "seed": 3}
    dealt = four_ranks.run(deal, 43, options)
    for epoch, batches in enumerate(two_epochs(fs.ItemSampler(fs.ItemSet(43), 4, **options))):
        assert [own[epoch] for own in dealt] == [batches[rank::4] for rank in range(4)]


def test_with_no_seed_all_items_are_shuffled_across_all_ranks(four_ranks):
    dealt = four_ranks.run(deal, 400, {"shuffle": True})
    seeds = [[[s for batch, _ in own[epoch] for s in batch] for own in dealt] for epoch in (0, 1)]
    assert all(sorted(np.concatenate(epoch)) == list(range(400)) for epoch in seeds)
    assert set(seeds[0][0]) != set(seeds[1][0])
    assert all(min(own) < 100 and max(own) >= 300 for own in seeds[0])


@pytest.mark.parametrize(
    ("items", "options", "sizes"),
    [
        (27, {}, [[4, 4], [4, 4], [4, 3], [4]]),
        (27, {"drop_last": True}, [[4, 4], [4, 4], [4], [4]]),
        (27, {"drop_uneven_inputs": True}, [[4]] * 4),
        (30, {"drop_uneven_inputs": True}, [[4, 4], [4, 4], [4, 4], [4, 2]]),
        (30, {"drop_uneven_inputs": True, "drop_last": True}, [[4]] * 4),
        (5, {}, [[4], [1], [], []]),
    ],
)
def test_batch_sizes(four_ranks, items, options, sizes):
    dealt = four_ranks.run(deal, items, options)
    assert [[len(seeds) for seeds, _ in own[1]] for own in dealt] == sizes


def disagree(rank):
    with pytest.raises(ValueError, match="disagree about seed: rank 0 has 0 and rank 1 has 1"):
        fs.DistributedItemSampler(fs.ItemSet(9), 4, shuffle=True, seed=rank)
    with pytest.raises(ValueError, match="disagree about the number of items"):
        fs.DistributedItemSampler(fs.ItemSet(9 + rank), 4)


def test_samplers_that_would_overlap_are_refused(four_ranks):
    four_ranks.run(disagree)
    with pytest.raises(RuntimeError, match="init_process_group"):
        fs.DistributedItemSampler(fs.ItemSet(9), 4)


def train(rank, tables, paths, host_size, cpu_cache):
    store = fs.FeatureStore(paths, cpu_cache=cpu_cache)
    with hosts_of(host_size):
        store.distribute(dist.group.WORLD, {"wide": [9000, 0, 7000, 4000]})
    # Reading ahead needs room for over three batches, and the smallest local cache has 450 rows.
    pipe = fs.DistributedItemSampler(fs.ItemSet(2000), 8, shuffle=True, seed=0)
    loader = fs.DataLoader(
        pipe.sample_neighbor(make_graph(), [2, 2]).fetch_feature(store, [*paths])
    )
    for epoch in range(2):
        for step, batch in enumerate(loader):
            for name, table in tables.items():
                assert_same(batch.node_features[name], table[batch.input_nodes])
            if (rank, epoch, step) in [(1, 0, 2), (2, 1, 0)]:
                break
    with store:
        served = store["wide"].share_stats() + store["narrow"].share_stats()
        return store.stats(), served.disk.hits, store["wide"].partition, store["narrow"].partition


@pytest.mark.parametrize(("host_size", "cpu_cache"), [(4, 1 << 20), (1, 1 << 20), (1, 4 << 20)])
def test_a_loader_reads_ahead_from_owners_within_the_budget(
    four_ranks, tmp_path, host_size, cpu_cache
):
    tables = {"wide": random_table((NODES, 64)), "narrow": random_table((NODES, 48), seed=1)}
    paths = {name: stored(table, tmp_path) for name, table in tables.items()}
    for stats, waited, *partitions in four_ranks.run(train, tables, paths, host_size, cpu_cache):
        assert partitions == [[9000, 0, 7000, 4000], [5000] * 4]
        assert stats.cpu.memory_bytes <= cpu_cache
        assert stats.prefetched_rows > 0
        assert stats.prefetch_hits <= stats.cpu.hits
        if host_size == 1:
            assert stats.hit_rates["disk"] < 0.1
        else:  # In a pool it is the owners that read ahead.
            assert waited < stats.prefetched_rows


def aggregate(rank, table):
    with hosts_of(2):
        feature = fs.Feature(table, 30_000, group=dist.group.WORLD, partition=[900, 0, 100, 200])
    ids, layer = random_ids(len(table), 200, rank), random_layer(50, 200)
    with feature:
        for _ in range(2):
            assert_aggregated(feature.aggregate(ids, *layer), table[ids], *layer)


def test_other_ranks_rows_are_aggregated(four_ranks):
    four_ranks.run(aggregate, random_numbers((1200, 16), torch.float16))


def load_too_few(rank, table):
    with fs.FeatureStore({"x": fs.Feature(table, 30_000, group=dist.group.WORLD)}) as store:
        loader = fs.DataLoader(
            fs.DistributedItemSampler(fs.ItemSet(5), 4).fetch_feature(store, ["x"])
        )
        return [[len(batch.node_features["x"]) for batch in loader] for _ in range(2)]


def test_a_rank_with_no_batches_still_serves(four_ranks):
    sizes = four_ranks.run(load_too_few, random_table((4000, 16)))
    assert sizes == [[own] * 2 for own in ([4], [1], [], [])]


def distribute_in_two_orders(rank):
    store = fs.FeatureStore({name: torch.zeros(8, 2) for name in ("ab" if rank else "ba")})
    with pytest.raises(ValueError, match="disagree about the features"):
        store.distribute(dist.group.WORLD)


def test_ranks_never_serve_one_feature_for_another(four_ranks):
    four_ranks.run(distribute_in_two_orders)


def share(rank, host_size):
    built, before = [], shared_memory_in_use()
    with hosts_of(host_size):
        graph = fs.share_graph(lambda: built.append(rank) or make_graph())
    ours, theirs = graph.relations[None], make_graph().relations[None]
    for name in ("indptr", "indices", "edge_ids"):
        assert np.array_equal(getattr(ours, name), getattr(theirs, name))
        assert not getattr(ours, name).flags.owndata
    assert len(next(iter(fs.ItemSampler(fs.ItemSet(9), 9).sample_neighbor(graph, [2]))).seeds) == 9
    with pytest.raises(ZeroDivisionError):
        fs.share_graph(lambda: 1 / 0)
    return built, sorted(shared_memory_in_use() - before)


@pytest.mark.parametrize("host_size", [2, 4])
def test_a_host_builds_and_holds_the_graph_once(four_ranks, host_size):
    built, memories = zip(*four_ranks.run(share, host_size), strict=True)
    assert [rank for own in built for rank in own] == list(range(0, 4, host_size))
    for first in range(0, 4, host_size):
        assert set.intersection(*map(set, memories[first : first + host_size]))


def open_cora(rank, folder, cache):
    options = {"group": dist.group.WORLD, "partition": [708, 2000], "read_group_size": 2}
    dataset = fs.open_dataset(folder, cache_dir=cache, **options)
    with dataset.feature as store:
        assert_same(store["feat"].read(), torch.from_numpy(np.load(folder / "node-feat.npy")))
        return dataset.graph.num_edges, store.stats().cpu.memory_bytes // (4 * 1433)


def test_open_dataset_takes_a_group(four_ranks, real_data, tmp_path):
    results = four_ranks.run(open_cora, real_data / "cora-ondisk", tmp_path)
    assert results == [(10556, 708), (10556, 2000)] * 2
