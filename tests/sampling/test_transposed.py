"""Pairs are rows and an `edge_index` has two. The other way round is refused with advice."""

import numpy as np
import pytest
import torch

import featstore as fs
import featstore.graphbolt as gb

BUYS, BOUGHT = "user:buys:item", "item:bought:user"
COUNTS = {"user": 9, "item": 9, "tag": 9}


@pytest.fixture(params=[1, 3, 4, 7])
def pairs(request):
    return torch.stack([torch.arange(request.param), torch.arange(request.param) + 1], dim=1)


def ring():
    return fs.Graph.from_edges(np.arange(9), np.arange(1, 10) % 9)


def shop():
    return fs.Graph.from_edges({BUYS: ([0], [1]), BOUGHT: ([1], [0])}, num_nodes=COUNTS)


def sample(items, graph):
    (batch,) = fs.ItemSampler(items, 99).sample_neighbor(graph, [1])
    return batch


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
@pytest.mark.parametrize("sampler", [fs.ItemSampler, gb.ItemSampler])
def test_seed_pairs(pairs, form, sampler):
    with pytest.raises(ValueError, match="transpose"):
        sampler(fs.ItemSet(form(pairs.T), "seeds"), 4)
    assert len(sampler(fs.ItemSet(form(pairs), "seeds"), 1)) == len(pairs)


def test_seed_pairs_with_labels(pairs):
    with pytest.raises(ValueError, match="transpose"):
        fs.ItemSet((pairs.T, torch.ones(len(pairs))))


@pytest.mark.parametrize("kind", [BUYS, "user:likes:item"])
def test_typed_seed_pairs(pairs, kind):
    with pytest.raises(ValueError, match="transpose"):
        sample(fs.HeteroItemSet({kind: fs.ItemSet(pairs.T)}), shop())


def test_two_rows_of_more_nodes_are_sampled_where_that_is_clearly_meant():
    rows = torch.arange(6).view(2, 3)
    batch = sample(fs.ItemSet((rows, torch.arange(2)), ("seeds", "indexes")), ring())
    assert torch.equal(batch.input_nodes[batch.compacted_seeds], rows)
    batch = sample(fs.HeteroItemSet({"user:item:tag": fs.ItemSet(rows)}), shop())
    assert batch.input_nodes["tag"].tolist() == [2, 5]
    assert len(sample(fs.ItemSet(rows[:, :2]), ring()).seeds) == 2
    assert len(fs.ItemSampler(fs.ItemSet(rows, "tokens"), 1)) == 2


def test_a_last_batch_may_have_two_long_rows():
    pipe = fs.ItemSampler(fs.ItemSet(torch.arange(15).view(5, 3) % 9), 3)
    assert [len(batch.compacted_seeds) for batch in pipe.sample_neighbor(ring(), [1])] == [3, 2]


def test_edges_of_a_graph(pairs):
    with pytest.raises(ValueError, match=f"{BUYS} must have two rows.*transpose"):
        fs.Graph.from_edges({BUYS: pairs}, num_nodes=COUNTS)
    assert fs.Graph.from_edges({BUYS: pairs.T}, num_nodes=COUNTS).total_num_edges == len(pairs)
    for whole in (pairs, pairs.T):
        with pytest.raises(ValueError, match=r"\*pairs\.T"):
            fs.Graph.from_edges(whole, num_nodes=9)


def test_a_typed_graphs_columns_take_no_further_arrays():
    with pytest.raises(ValueError, match="from_edges"):
        fs.Graph.from_csc({"a:r:a": torch.tensor([[0, 2], [0, 0]] * 2)}, num_nodes={"a": 1})


def test_edges_to_reverse_or_exclude(pairs):
    plain = sample(fs.ItemSet(9), ring())
    typed = sample(fs.HeteroItemSet({"item": fs.ItemSet(9)}), shop())
    plain.seeds, typed.seeds = pairs.T, {BUYS: pairs.T}
    for call in [
        lambda: fs.add_reverse_edges(pairs.T),
        lambda: fs.add_reverse_edges({BUYS: pairs.T}, {BUYS: BOUGHT}),
        lambda: fs.add_reverse_edges({BOUGHT: pairs.T, BUYS: pairs}, {BUYS: BOUGHT}),
        lambda: fs.exclude_seed_edges(plain),
        lambda: fs.exclude_seed_edges(typed, True, {BUYS: BOUGHT}),
        lambda: plain.sampled_subgraphs[0].exclude_edges(pairs.T),
        lambda: typed.sampled_subgraphs[0].exclude_edges({BUYS: pairs.T}),
    ]:
        with pytest.raises(ValueError, match="transpose"):
            call()
    with pytest.raises(TypeError, match=r"tensor of shape \(n, 2\)"):
        fs.add_reverse_edges(tuple(pairs.T))


def test_pygs_edge_index(pairs):
    pyg = pytest.importorskip("torch_geometric.data")
    from featstore.interop.pyg import GraphStore, NeighborLoader

    typed = pyg.HeteroData()
    typed["user"].num_nodes = typed["item"].num_nodes = 9
    typed["user", "buys", "item"].edge_index = pairs
    for call in [
        lambda: fs.Graph.from_pyg(typed),
        lambda: NeighborLoader(pyg.Data(edge_index=pairs), [1]),
        lambda: GraphStore().put_edge_index(pairs, None, "coo", size=(9, 9)),
    ]:
        with pytest.raises(ValueError, match=r"edge_index.* must have two rows.*transpose"):
            call()
