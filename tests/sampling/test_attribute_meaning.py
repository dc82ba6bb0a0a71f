"""Times and weights reach the edges and the seeds that the user meant them for."""

import pickle

import numpy as np
import pytest
import torch

import featstore as fs
import featstore.graphbolt as gb

T = torch.tensor


def unsorted():
    return fs.Graph.from_edges([1, 2, 3], [4, 0, 0])


def seen(graph, time, **options):
    """The neighbours that node 0 has at a time."""
    items = fs.ItemSet(([0], [time]), ("seeds", "timestamp"))
    is_typed = graph.node_type_to_id is not None
    pipe = fs.ItemSampler(fs.HeteroItemSet({"a": items}) if is_typed else items, 1)
    (batch,) = pipe.temporal_sample_neighbor(graph, [5], edge_timestamp_attr_name="t", **options)
    return sorted((batch.input_nodes["a"] if is_typed else batch.input_nodes)[1:].tolist())


def test_a_graph_that_sorted_its_edges_asks_for_the_order_of_their_values():
    times = T([10, 20, 99])
    grown = fs.Graph.from_edges([1], [4]).extended([2, 3], [0, 0])
    for graph in (unsorted(), pickle.loads(pickle.dumps(unsorted())), grown):
        with pytest.raises(ValueError, match='order="id"'):
            graph.add_edge_attribute("t", times)
        with pytest.raises(ValueError, match='order="id"'):
            graph.edge_attributes = {"t": times}
        graph.add_edge_attribute("t", times, order="id")
        assert seen(graph, 30) == [2]
        graph.add_edge_attribute("t", times, order="csc")
        assert seen(graph, 30) == [2, 3]
    with pytest.raises(ValueError, match="not 'coo'"):
        grown.add_edge_attribute("t", times, order="coo")


def test_a_graph_that_came_as_columns_takes_values_by_position():
    graph = fs.Graph.from_csc([0, 2, 2, 2], [1, 2], [1, 0])
    graph.add_edge_attribute("t", T([10, 99]))
    assert seen(graph, 30) == [1]


@pytest.mark.parametrize("count", [2, 4])
def test_times_and_weights_by_id_need_one_entry_for_each_edge(count):
    graph = unsorted().add_edge_weights("t", torch.ones(count, dtype=torch.int64))
    with pytest.raises((ValueError, IndexError), match=f"{count} entries"):
        seen(graph, 30)
    with pytest.raises((ValueError, IndexError), match=f"{count} entries"):
        graph.sample_neighbors([0], 1, probs_name="t")


def test_a_relation_without_times_does_not_acquire_the_filler():
    graph = fs.Graph.from_edges({"a:r:a": ([1], [0]), "a:s:a": ([2], [0])}, num_nodes={"a": 3})
    graph.add_edge_attribute("t", {"a:r:a": T([95])})
    graph.edge_attributes = {**graph.edge_attributes, "m": torch.ones(2)}
    assert seen(graph, 100, time_window=10) == [1, 2]
    graph.edge_attributes["t"][0] = 50
    assert seen(graph, 100, time_window=10) == [2]
    graph.add_edge_attribute("t", graph.edge_attributes["t"].clone(), order="csc")
    assert seen(graph, 100, time_window=10) == [2]
    graph.edge_attributes["t"][1] = 50
    assert seen(graph, 100, time_window=10) == []


@pytest.mark.parametrize("through", ["given", "shown"])
def test_a_new_pipe_notices_writes_through_numpy(through):
    graph, times, mask = unsorted(), np.array([20, 20, 20]), np.ones(3, bool)
    graph.add_edge_attribute("t", torch.from_numpy(times), order="id")
    graph.add_edge_weights("m", torch.from_numpy(mask))
    if through == "shown":
        times, mask = (graph.edge_attributes[name].numpy() for name in "tm")

    def unmasked():
        (batch,) = fs.ItemSampler(fs.ItemSet(1), 1).sample_neighbor(graph, [5], prob_name="m")
        return batch.input_nodes[1:].tolist()

    assert seen(graph, 30) == unmasked() == [2, 3]
    times += 100
    mask[:] = False
    assert seen(graph, 30) == unmasked() == []


class Tiled(gb.NegativeSampler):
    def _sample_with_etype(self, seeds, etype=None):
        rows = torch.arange(3 * len(seeds))
        return seeds.repeat(3, 1), (rows < len(seeds)).float(), rows % len(seeds)


class KeepsTimes(gb.SubgraphSampler):
    def sample_subgraphs(self, seeds, seeds_timestamp):
        return seeds, [seeds_timestamp]


def test_a_users_negatives_have_the_time_of_their_own_pair():
    graph = fs.Graph.from_edges([4, 5], [0, 2])
    graph.add_edge_attribute("t", T([50, 50]))
    items = gb.ItemSet((T([[0, 1], [2, 3]]), T([10, 100])), ("seeds", "timestamp"))
    pipe = Tiled(gb.ItemSampler(items, 2), 2)
    (batch,) = pipe.temporal_sample_neighbor(graph, [5], edge_timestamp_attr_name="t")
    degrees = batch.sampled_subgraphs[0].sampled_csc.indptr.diff()
    assert degrees[batch.compacted_seeds[:, 0]].tolist() == [0, 1] * 3
    (batch,) = KeepsTimes(pipe)
    assert batch.sampled_subgraphs[0][batch.compacted_seeds].tolist() == [[10, 10], [100, 100]] * 3

    def forget(batch):
        batch.indexes = None
        return batch

    with pytest.raises(ValueError, match="need `indexes`"):
        list(KeepsTimes(pipe.transform(forget)))
