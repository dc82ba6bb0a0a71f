"""`fetch_feature` with `aggregate=` and `dtype=`."""

import pytest
import torch

import featstore as fs
from tests.pipeline import world
from tests.pipeline.world import COMMUNITY, NODES, OUTSIDERS, counting, rows, sampled
from tests.support.layers import assert_aggregated, random_numbers
from tests.support.tables import assert_same, stored


def check(batch, table=rows, reduce="mean"):
    csc = batch.sampled_subgraphs[0].sampled_csc
    expected = table(batch.input_nodes.cpu())
    assert_aggregated(batch.aggregated_features["feat"], expected, csc.indptr, csc.indices, reduce)


@pytest.mark.parametrize("reduce", ["mean", "sum"])
def test_batches_hold_the_aggregate_in_place_of_the_rows(store, run, reduce):
    batches = list(run(sampled(OUTSIDERS[:100]).fetch_feature(store, ["feat"], aggregate=reduce)))
    assert len(batches) == 10
    for batch in batches:
        check(batch, reduce=reduce)
        assert batch.node_features is None


def test_the_lookahead_reads_for_it(store):
    pipe = sampled(OUTSIDERS[:500]).fetch_feature(store, ["feat"], aggregate="mean")
    with counting(store) as spent:
        for batch in fs.DataLoader(pipe):
            check(batch)
    assert spent.waited < 0.05 * spent.cpu


def test_a_stale_batch_is_aggregated_again(store, device):
    table = rows(range(NODES))
    pipe = sampled(COMMUNITY[:6], 2).fetch_feature(store, ["feat"], aggregate="mean")
    for batch in fs.DataLoader(pipe.copy_to(device), lookahead=0):
        check(batch, table.__getitem__)
        table[COMMUNITY] += 1000
        store["feat"].update(table[COMMUNITY], COMMUNITY)


def test_a_narrow_table_comes_wide_in_both_forms(tmp_path, device):
    table = random_numbers((NODES, 16), torch.bfloat16)
    with fs.FeatureStore({"feat": stored(table, tmp_path)}, "100KiB", "2KiB") as store:
        pipe = sampled(COMMUNITY[:4], 2).fetch_feature(store, ["feat"], dtype=torch.float32)
        pipe = pipe.fetch_feature(store, ["feat"], dtype=torch.float32, aggregate="mean")
        for batch in fs.DataLoader(pipe.copy_to(device)):
            assert_same(batch.node_features["feat"], table[batch.input_nodes.cpu()].float())
            check(batch, table.__getitem__)
        world.assert_at_rest(store)


def test_edge_features_are_fetched_as_ever(store):
    store["edge", None, "id"] = torch.arange(world.graph().total_num_edges)
    batch = next(iter(sampled().fetch_feature(store, ["feat"], ["id"], aggregate="mean")))
    check(batch)
    assert torch.equal(batch.edge_features[0]["id"], batch.edge_ids(0))


def test_excluded_edges_stay_out_of_the_aggregate(store):
    layer = next(iter(sampled())).sampled_subgraphs[0]
    pairs = layer.original_row_node_ids[layer.sampled_csc.edge_index()].T[:20].contiguous()
    pipe = fs.ItemSampler(fs.ItemSet(pairs, names="seeds"), 20).sample_neighbor(world.graph(), [-1])
    (whole,) = pipe
    (batch,) = pipe.exclude_seed_edges().fetch_feature(store, ["feat"], aggregate="mean")
    check(batch)
    assert len(batch.edge_ids(0)) < len(whole.edge_ids(0))
    with pytest.raises(ValueError, match="exclude_seed_edges must come before"):
        pipe.fetch_feature(store, ["feat"], aggregate="mean").exclude_seed_edges()
    with pytest.raises(ValueError, match="exclude_seed_edges must come before"):
        list(pipe.fetch_feature(store, ["feat"], aggregate="mean").transform(fs.exclude_seed_edges))


def test_a_users_own_feature_is_converted_but_not_aggregated():
    class Own:
        def read(self, ids):
            return ids.half()

    store = fs.FeatureStore({"feat": Own()})
    batch = next(iter(sampled().fetch_feature(store, ["feat"], dtype=torch.float32)))
    assert_same(batch.node_features["feat"], batch.input_nodes.half().float())
    with pytest.raises(TypeError, match=r"'feat' is read by Own\.read"):
        next(iter(sampled().fetch_feature(store, ["feat"], aggregate="mean")))


def test_what_cannot_be_aggregated_is_refused(store):
    with pytest.raises(ValueError, match="not by 'max'"):
        sampled().fetch_feature(store, ["feat"], aggregate="max")
    with pytest.raises(ValueError, match="typed graphs"):
        sampled().fetch_feature(store, {"paper": ["feat"]}, aggregate="mean")
    with pytest.raises(ValueError, match="put sample_neighbor before it"):
        next(iter(world.sampler().fetch_feature(store, ["feat"], aggregate="mean")))
