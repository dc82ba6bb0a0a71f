"""Samplers, stages and minibatchers that users write."""

import pickle
import random

import pytest
import torch
from torch.utils.data import IterDataPipe, functional_datapipe

import featstore as fs
import featstore.graphbolt as gb
from tests.pipeline import world

BUYS = "user:buys:item"


def start(seeds=world.OUTSIDERS[:600], **options):
    return gb.ItemSampler(gb.ItemSet(seeds), 20, **{"shuffle": True, "seed": 0, **options})


class Hops(gb.SubgraphSampler):
    def __init__(self, datapipe, graph, fanouts):
        super().__init__(datapipe)
        self.graph, self.fanouts = graph, fanouts

    def sample_subgraphs(self, seeds, seeds_timestamp):
        layers = []
        for fanout in self.fanouts:
            hop = self.graph.sample_neighbors(seeds, fanout)
            nodes, edges, _ = gb.unique_and_compact_csc_formats(hop.sampled_csc, seeds)
            layers.insert(0, gb.SampledSubgraphImpl(edges, seeds, nodes, hop.original_edge_ids))
            seeds = nodes
        return seeds, layers


class Unrepeatable(gb.SubgraphSampler):
    """Gives other nodes at each call, and notes what it was given and what it gave."""

    def __init__(self, datapipe):
        super().__init__(datapipe)
        self.calls, self.random = [], random.Random(0)

    def sample_subgraphs(self, seeds, seeds_timestamp):
        nodes = torch.tensor(self.random.sample(range(world.NODES), 50))
        self.calls.append((seeds, seeds_timestamp, nodes))
        return nodes, []


def shop():
    edges = {BUYS: ([0, 1, 1, 2], [0, 0, 1, 1]), "item:sold:user": ([0, 1], [2, 0])}
    return fs.Graph.from_edges(edges, num_nodes={"user": 3, "item": 2})


@pytest.mark.parametrize("after_ours", [False, True])
def test_a_sampler_runs_once_and_in_order_and_its_rows_are_read_ahead(tmp_path, after_ours):
    store = world.make_store(tmp_path)
    sampler = Unrepeatable(start().sample_neighbor(world.graph(), [1]) if after_ours else start())
    with world.counting(store) as spent:
        batches = list(gb.DataLoader(sampler.fetch_feature(store, ["feat"])))
    assert world.check(batches) == len(sampler.calls) == 30
    for batch, plain, (seeds, _, nodes) in zip(batches, start(), sampler.calls, strict=True):
        assert torch.equal(seeds, plain.seeds)
        assert torch.equal(batch.input_nodes, nodes)
    assert spent.waited == 0 < spent.prefetched
    world.assert_at_rest(store)


def test_a_sampler_on_the_graphs_methods_repeats_and_resumes():
    def loader():
        return gb.DataLoader(Hops(start(), world.graph(), [2, 2]), 2)

    first, second = loader(), loader()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert list(map(world.contents, batches)) == list(map(world.contents, second))
    same_seeds = Hops(start(torch.zeros(60).long(), shuffle=False), world.graph(), [2])
    assert len({world.contents(batch)[-1] for batch in same_seeds}) == 3


def test_with_full_fanouts_it_equals_ours_for_nodes_and_typed_pairs():
    own = Hops(start(), world.graph(), [-1])
    ours = start().sample_in_subgraph(world.graph())
    assert list(map(world.contents, own)) == list(map(world.contents, ours))

    items = gb.HeteroItemSet({BUYS: gb.ItemSet(torch.tensor([[2, 1], [0, 1], [2, 0]]))})
    (own,) = Hops(gb.ItemSampler(items, 3), shop(), [-1, -1])
    (ours,) = gb.ItemSampler(items, 3).sample_neighbor(shop(), [-1, -1])
    for part in (
        lambda batch: batch.compacted_seeds,
        lambda batch: batch.sampled_subgraphs[0].to_pyg(batch.input_nodes)[:2],
    ):
        torch.testing.assert_close(part(own), part(ours))


def test_after_copy_to_it_gets_its_nodes_there_and_its_layers_follow(tmp_path, device):
    def pipe(place):
        sampler = Hops(
            start(world.OUTSIDERS[:80].reshape(-1, 2)).copy_to(place), world.graph(), [2]
        )
        return sampler.fetch_feature(store, ["feat"])

    store = world.make_store(tmp_path)
    for batch, plain in zip(gb.DataLoader(pipe(device)), pipe("cpu"), strict=True):
        assert world.contents(batch) == world.contents(plain)
        layer = batch.sampled_subgraphs[0]
        moved = batch.compacted_seeds, layer.sampled_csc.indices, batch.node_features["feat"]
        assert {tensor.device for tensor in moved} == {batch.seeds.device}


def test_pairs_and_their_negatives_bring_their_times():
    items = gb.ItemSet(([[1, 2], [1, 3]], [2**62, 7]), ("seeds", "timestamp"))
    sampler = Unrepeatable(gb.ItemSampler(items, 2).sample_uniform_negative(world.graph(), 2))
    ((batch,), ((nodes, times, _),)) = list(sampler), sampler.calls
    assert torch.equal(nodes[batch.compacted_seeds], batch.seeds)
    expected = [2**62, 7, 2**62, 2**62, 7, 7]
    assert times[batch.compacted_seeds].T.tolist() == [expected, expected]


def test_a_negative_sampler_is_called_for_each_type_before_the_neighbours():
    class LastItem(gb.NegativeSampler):
        def _sample_with_etype(self, seeds, etype=None):
            assert (etype, self.negative_ratio) == (BUYS, 1)
            pairs = torch.cat([seeds, torch.tensor([[seeds[0, 0], 1]])])
            return pairs, torch.tensor([1.0, 0.0]), torch.tensor([0, 0])

    items = gb.HeteroItemSet({BUYS: gb.ItemSet(torch.tensor([[0, 0]]))})
    (batch,) = gb.DataLoader(LastItem(gb.ItemSampler(items, 1), 1).sample_neighbor(shop(), [-1]))
    assert (batch.seeds[BUYS].tolist(), batch.labels[BUYS].tolist()) == ([[0, 0], [0, 1]], [1, 0])
    assert batch.input_nodes["user"].tolist() == [0, 1, 2]


def test_torchs_decorator_names_a_stage_and_layers_of_any_class_are_moved(monkeypatch):
    monkeypatch.setattr(IterDataPipe, "functions", dict(IterDataPipe.functions))

    class Matrix:
        def to(self, device):
            return f"on {device}"

    @functional_datapipe("sample_matrix")
    class Sampler(gb.SubgraphSampler):
        def sampling_stages(self, datapipe, shift):
            def sample(batch):
                batch.input_nodes, batch.sampled_subgraphs = batch._seed_nodes + shift, [Matrix()]
                return batch

            return datapipe.transform(sample)

    (batch,) = gb.DataLoader(start([4]).copy_to("cpu").sample_matrix(3))
    assert (batch.input_nodes.tolist(), batch.sampled_subgraphs) == ([7], ["on cpu"])
    with pytest.raises(AttributeError, match="shuffle"):
        start().shuffle()


def test_a_pipe_with_a_users_sampler_can_be_pickled():
    pipe = Hops(start([1]), fs.Graph.from_edges([0], [1]), [-1])
    (batch,) = pickle.loads(pickle.dumps(pipe))
    assert batch.input_nodes.tolist() == [1, 0]


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("columns", [1, 2])
def test_a_minibatcher_gets_the_items_as_indexing_gives_them(typed, columns):
    items, calls = gb.ItemSet((torch.arange(3), -torch.arange(3))[:columns]), []
    items = gb.HeteroItemSet({"user": items, "item": items}) if typed else items

    def minibatcher(batch, names):
        calls.append(batch)
        return gb.minibatcher_default(batch, names)

    own = [vars(batch) for batch in gb.DataLoader(gb.ItemSampler(items, 2, minibatcher))]
    torch.testing.assert_close(own, [vars(batch) for batch in gb.ItemSampler(items, 2)])
    torch.testing.assert_close(calls, [items[i : i + 2] for i in range(0, len(items), 2)])


def test_mistakes_are_named():
    with pytest.raises(NotImplementedError, match="must define sample_subgraphs"):
        list(gb.DataLoader(gb.SubgraphSampler(start())))
    with pytest.raises(NotImplementedError, match="must define _sample_with_etype"):
        list(gb.NegativeSampler(start(), 1))
    with pytest.raises(TypeError, match="not list"):
        gb.SubgraphSampler([])
    with pytest.raises(TypeError, match="minibatcher"):
        gb.ItemSampler(gb.ItemSet(2), 1, True)
    with pytest.raises(ValueError, match="1 columns, for 2 destinations"):
        gb.unique_and_compact_csc_formats(
            world.graph().in_subgraph([0]).sampled_csc, torch.tensor([0, 1])
        )
