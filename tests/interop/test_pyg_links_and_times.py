"""Our `LinkNeighborLoader`, and PyG's arguments for temporal sampling."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import featstore as fs
from tests.pipeline import world

pytest.importorskip("torch_geometric")
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling

from featstore.interop.pyg import FeatureStore, GraphStore, LinkNeighborLoader, NeighborLoader

NOW = 1_700_000_000_000_000_000
RATES, RATED = ("user", "rates", "item"), ("item", "rev_rates", "user")


def ratings(seed=0, timed="edge"):
    rng, data = np.random.default_rng(seed), HeteroData()
    ends = torch.from_numpy(rng.integers([[20], [12]], size=(2, 150)))
    data["user"].x, data["item"].x = world.rows(range(20)), fs.Feature(-world.rows(range(12)))
    data[RATES].edge_index, data[RATED].edge_index = ends, ends.flip(0)
    data[RATES].stars = fs.Feature(torch.arange(150))
    for part in data.edge_stores if timed == "edge" else data.node_stores:
        count = 150 if timed == "edge" else len(part.x)
        part.time = NOW + torch.from_numpy(rng.permutation(count) % 12)
    return data


@pytest.mark.parametrize("seed", range(16))
def test_each_link_sees_all_it_may_up_to_its_time_and_nothing_later(seed):
    timed, strategy = ("edge", "node")[seed % 2], ("uniform", "last")[seed // 2 % 2]
    window, mode = (None, 5)[seed // 4 % 2], ("binary", "triplet")[seed // 8]
    data, times = ratings(seed, timed), NOW + torch.arange(150) % 13
    options = {"temporal_strategy": strategy, "time_window": window, "time_attr": "time"}
    loader = LinkNeighborLoader(
        data, [3, 2], RATES, None, times, neg_sampling=(mode, 2), batch_size=6, seed=seed, **options
    )
    batch = loader(torch.arange(6) * 7)
    link_times = times[batch[RATES].input_id]
    for kind in (RATES, RATED):
        sources, targets, edges = batch[kind[0]], batch[kind[2]], batch[kind]
        rows, columns = edges.edge_index
        ends = data[kind].edge_index
        assert torch.equal(
            torch.stack([sources.n_id[rows], targets.n_id[columns]]), ends[:, edges.e_id]
        )
        assert torch.equal(sources.batch[rows], targets.batch[columns])
        all_times = data[kind].time if timed == "edge" else data[kind[0]].time[ends[0]]
        fanouts = np.repeat([3, 2, 0], targets.num_sampled_nodes)
        for i, (node, now) in enumerate(zip(targets.n_id, link_times[targets.batch], strict=True)):
            visible = (ends[1] == node) & (all_times <= now) & (all_times > now - (window or NOW))
            picked = edges.e_id[columns == i]
            assert visible[picked].all()
            assert len(picked.unique()) == len(picked) == min(fanouts[i], visible.sum())
            if strategy == "last":
                newest = all_times[visible].topk(len(picked)).values
                assert torch.equal(all_times[picked].sort(descending=True).values, newest)
    if timed == "node":
        items, negatives = batch["item"], slice(6, 18)
        assert (items.time[negatives] <= link_times[items.batch[negatives]]).all()
    assert torch.equal(batch["item"].x, -world.rows(batch["item"].n_id))
    assert torch.equal(batch[RATES].stars, batch[RATES].e_id)


def test_earlier_neighbours_are_equally_likely():
    edges = torch.tensor([[1, 2, 3, 4, 5], [0] * 5])
    data = Data(edge_index=edges, num_nodes=6, time=torch.tensor([5, 9, 5, 0, 6, 2]))
    seeds = torch.zeros(3000).long()
    (batch,) = NeighborLoader(data, [2], seeds, time_attr="time", batch_size=3000, seed=0)
    counts = batch.n_id[3000:].bincount()
    assert counts.nonzero().flatten().tolist() == [2, 3, 5]
    assert chisquare(counts[[2, 3, 5]]).pvalue > 1e-3


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("weights", [None, torch.tensor([1.0, 2, 0, 4, 3])])
def test_negatives_follow_their_weights_among_the_nodes_that_exist(weights, is_timed):
    data = Data(
        edge_index=torch.zeros(2, 6000).long(), time=torch.tensor([3, 7, 0, 1, 2]), num_nodes=5
    )
    negatives = NegativeSampling("triplet", 1, weights, weights) if _has_two_weights() else None
    negatives = negatives or NegativeSampling("triplet", 1, weights)
    options = {"time_attr": "time", "edge_label_time": torch.full((6000,), 3)} if is_timed else {}
    (batch,) = LinkNeighborLoader(
        data, [0], neg_sampling=negatives, batch_size=6000, seed=0, **options
    )
    chances = (torch.ones(5) if weights is None else weights) * ((data.time <= 3) | (not is_timed))
    counts, drawn = batch.n_id[batch.dst_neg_index].bincount(minlength=5), chances > 0
    assert not counts[~drawn].any()
    assert chisquare(counts[drawn], chances[drawn].double() / chances.sum() * 6000).pvalue > 1e-3


def _has_two_weights():
    return hasattr(NegativeSampling("binary"), "dst_weight")


def test_labels_are_raised_above_the_negatives_zero():
    data = ratings()
    links, labels = (
        EdgeIndex(data[RATES].edge_index[:, :4].contiguous()),
        torch.tensor([0, 2, 1, 0]),
    )
    data[RATES].edge_label = fs.Feature(torch.arange(150))
    options = {"neg_sampling_ratio": 0.5, "batch_size": 4}
    (batch,) = LinkNeighborLoader(data, [2], (("user", "item"), links), labels, **options)
    users, items = batch[RATES].edge_label_index[:, :4]
    assert [batch["user"].n_id[users].tolist(), batch["item"].n_id[items].tolist()] == [
        own[:4].tolist() for own in data[RATES].edge_index
    ]
    assert batch[RATES].edge_label.tolist() == [1, 3, 2, 1, 0, 0]


@pytest.mark.parametrize("is_timed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_links_with_negatives_are_read_ahead_repeat_and_resume(tmp_path, is_timed):
    graph, seeds = world.graph(), torch.from_numpy(world.COMMUNITY)
    times = torch.arange(graph.total_num_edges) * 7 % 100
    options = {"neg_sampling": "binary", "batch_size": 5, "shuffle": True, "seed": 1}
    if is_timed:
        options |= {"time_attr": "t", "edge_label_time": 50 + seeds % 50}
    with world.make_store(tmp_path) as store:
        store["edge", None, "t"] = times
        stores, links = (
            (FeatureStore(store), GraphStore(graph)),
            torch.stack([seeds, seeds.flip(0)]),
        )
        loader, nodes = LinkNeighborLoader(stores, [3, 2], links, **options), []
        for batch in loader:
            assert torch.equal(batch.x, world.rows(batch.n_id))
            assert torch.equal(batch.t, times[batch.e_id])
            nodes.append(batch.n_id.tolist())
            if len(nodes) == 3:
                state = loader.state_dict()
        assert store.stats().prefetched_rows > 0 == store.stats().disk.hits
        torch.manual_seed(5)
        other = LinkNeighborLoader(stores, [3, 2], links, num_workers=1, lookahead=0, **options)
        other.load_state_dict(state)
        assert [batch.n_id.tolist() for batch in other] == nodes[3:]


def test_a_gpu_gets_the_same_links(gpu):
    options = {"edge_label_time": torch.full((150,), NOW + 6), "time_attr": "time", "seed": 0}
    found = [
        LinkNeighborLoader(ratings(), [2], RATES, batch_size=150, device=device, **options)
        for device in (gpu, None)
    ]
    (ours,), (expected,) = found
    torch.testing.assert_close(ours.cpu().to_dict(), expected.to_dict())


def test_by_default_the_links_are_the_edges_even_of_a_graph_store():
    edges = torch.tensor([[2, 0, 1], [1, 2, 0]])
    stores = FeatureStore(), GraphStore(fs.Graph.from_edges(*edges))
    for data in (stores, Data(edge_index=edges, num_nodes=3)):
        (batch,) = LinkNeighborLoader(data, [1], batch_size=3)
        assert torch.equal(batch.n_id[batch.edge_label_index], edges)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"time_attr": "time"}, ValueError, "needs an edge_label_time"),
        ({"edge_label_time": torch.arange(150)}, ValueError, "needs a time_attr"),
        ({"time_window": 3}, ValueError, "needs a time_attr"),
        ({"time_attr": "date"}, ValueError, "'date', which is neither"),
        (
            {"time_attr": "time", "edge_label_time": torch.arange(9)},
            ValueError,
            "9 entries, for 150",
        ),
        ({"time_attr": "time", "edge_label_time": torch.ones(150)}, TypeError, "must be integers"),
        ({"time_attr": "time", "subgraph_type": "induced"}, ValueError, "induced"),
        ({"edge_label": torch.ones(9)}, ValueError, "edge_label has 9"),
        ({"edge_label_index": (RATES, torch.ones(9, 2).long())}, ValueError, "transpose"),
        ({"edge_label_index": (RATES, torch.tensor([[0], [12]]))}, IndexError, "item has 12"),
    ],
)
def test_bad_links_are_named(options, error, message):
    with pytest.raises(error, match=message):
        list(LinkNeighborLoader(ratings(), [1], **{"edge_label_index": RATES, **options}))


def test_seeds_need_times_of_their_own_unless_their_nodes_have_some():
    with pytest.raises(ValueError, match="give input_time"):
        list(NeighborLoader(ratings(), [1], "user", time_attr="time"))
    times = NOW + torch.arange(20)
    (batch,) = NeighborLoader(ratings(), [1], "user", times, time_attr="time", batch_size=20)
    assert torch.equal(batch["user"].seed_time, times)
