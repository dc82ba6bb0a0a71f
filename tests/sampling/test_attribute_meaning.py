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


@pytest.mark.parametrize("method", ["sample_neighbors", "sample_layer_neighbors"])
@pytest.mark.parametrize("through", ["given", "shown"])
@pytest.mark.parametrize("is_typed", [False, True])
def test_one_hop_notices_writes_through_numpy(method, through, is_typed, monkeypatch):
    edges, given, seeds = ([1, 2, 3], [4, 0, 0]), torch.ones(3), [0]
    graph = fs.Graph.from_edges(*edges).add_edge_weights("w", given)
    if is_typed:
        graph = fs.Graph.from_edges({"a:s:a": ([4], [0]), "a:r:a": edges}, num_nodes={"a": 5})
        graph, seeds = graph.add_edge_weights("w", {"a:r:a": given}), {"a": seeds}
    weights = (given if through == "given" else graph.edge_attributes["w"]).numpy()
    sources = np.array(edges[0]) if through == "given" else graph.indices.numpy()

    def picked():
        csc = getattr(graph, method)(seeds, T([1] * (1 + is_typed)), probs_name="w").sampled_csc
        return (csc["a:r:a"] if is_typed else csc).indices.tolist()

    # The last weight is so small that it is rounded up.
    for two, three, expected in [(0, 1, [3]), (1, 0, [2]), (1, 1e-20, [2]), (1e-40, 1, [3])]:
        weights[sources == 2], weights[sources == 3] = two, three
        assert picked() == expected
        with monkeypatch.context() as patch:  # With no write, a hop must not read every weight.
            patch.setattr("featstore.sampling.attributes.checksum_of", None)
            assert picked() == expected
    weights[sources == 2] = -1
    with pytest.raises(ValueError, match="not negative"):
        picked()


@pytest.mark.parametrize("copy", ["pickled", "extended"])
def test_a_copy_of_a_graph_has_the_writes_through_numpy(copy):
    graph = unsorted()
    graph.add_edge_attribute("t", T([20, 20, 20]), order="id")
    graph.edge_attributes["t"].numpy()[0] = 99
    if copy == "pickled":
        graph = pickle.loads(pickle.dumps(graph))
    else:
        graph = graph.extended([2], [1], edge_attributes={"t": T([5])})
    assert seen(graph, 30) == [3]


def partly_timed():
    """The edges from 1 and 2 have times, and those from 3 and 4 have none."""
    edges = {"a:r:a": ([1, 2], [0, 0]), "a:s:a": ([3, 4], [0, 0])}
    graph = fs.Graph.from_edges(edges, num_nodes={"a": 5})
    graph.add_edge_attribute("t", {"a:r:a": T([10, 45])})
    return graph


@pytest.mark.parametrize("way", ["in place", "numpy", "replaced", "renamed", "twice", "edited"])
def test_a_filler_that_may_have_been_computed_with_is_refused_as_a_time(way):
    graph = partly_timed()
    attributes = graph.edge_attributes
    if way == "in place":
        attributes["t"] *= 2
    elif way == "numpy":
        attributes["t"].numpy()[:] *= 2
    elif way == "replaced":
        graph.add_edge_attribute("t", (attributes["t"] * 2.0).long(), order="csc")
    elif way == "renamed":
        graph.add_edge_attribute("u", attributes["t"] * 2, order="csc")
        del attributes["t"]
        attributes["t"] = attributes["u"]
    elif way == "edited":
        times = attributes["t"]
        times[0] = 99
        times += 5
    else:
        attributes["t"] += 20
        attributes["t"] += 25
    more = {"a:r:a": ([1], [2]), "a:s:a": ([1], [2])}
    times = dict.fromkeys(attributes.names, dict.fromkeys(more, T([7])))
    for own in (
        pickle.loads(pickle.dumps(graph)),
        graph.extended(more, edge_attributes=times),
        graph,
    ):
        with pytest.raises(ValueError, match=r"unclear whether \['a:s:a'\] have times in 't'"):
            seen(own, 95)
    graph.add_edge_attribute("t", {"a:r:a": T([20, 90])})
    assert seen(graph, 95, time_window=10) == [2, 3, 4]


def test_a_relation_can_still_be_given_one_time_for_all_its_edges():
    graph = partly_timed()
    graph.edge_attributes["t"] += 5
    graph.edge_attributes["t"][2:] = 7
    assert seen(graph, 7) == []
    graph = partly_timed()
    assert graph.edge_attributes["t"].tolist() == [10, 45, 1, 1]
    graph.add_edge_attribute("t", T([100, 450, 50, 50]), order="csc")
    with pytest.raises(ValueError, match="dict by type"):
        seen(graph, 7)
    graph.add_edge_attribute("t", {"a:r:a": T([100, 450]), "a:s:a": T([50, 50])})
    assert seen(graph, 7) == []
    assert seen(graph, 60) == [3, 4]


def test_arithmetic_reaches_the_weights_of_a_relation_without_any():
    graph = partly_timed()
    graph.edge_attributes["t"] -= 1
    hop = graph.sample_neighbors({"a": [0]}, -1, probs_name="t").sampled_csc
    assert {kind: own.indices.tolist() for kind, own in hop.items()} == {
        "a:r:a": [1, 2],
        "a:s:a": [],
    }


def test_a_shifted_filler_is_refused_as_the_time_of_a_node_type():
    edges = {"a:r:a": ([1], [0]), "b:s:a": ([0], [0])}
    graph = fs.Graph.from_edges(edges, num_nodes={"a": 2, "b": 1})
    graph.add_node_attribute("t", {"a": T([10, 20])})
    graph.node_attributes["t"] += 100
    pipe = fs.ItemSampler(
        fs.HeteroItemSet({"a": fs.ItemSet(([0], [50]), ("seeds", "timestamp"))}), 1
    )
    with pytest.raises(ValueError, match=r"unclear whether \['b'\] have times"):
        list(pipe.temporal_sample_neighbor(graph, [5], node_timestamp_attr_name="t"))
