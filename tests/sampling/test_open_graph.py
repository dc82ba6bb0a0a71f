"""The graph's arrays, attributes and sampling methods, in GraphBolt's form."""

import pickle

import numpy as np
import pytest
import torch
import yaml

import featstore as fs
import featstore.graphbolt as gb

COUNTS = {"a": 5, "empty": 0, "b": 7}
RELATIONS = {"b:y:a": 20, "a:x:b": 15, "a:none:b": 0, "a:z:a": 9}


def typed_edges():
    rng = np.random.default_rng(0)
    return {
        kind: tuple(rng.integers(COUNTS[end], size=count) for end in kind.split(":")[::2])
        for kind, count in RELATIONS.items()
    }


def typed_graph():
    return fs.Graph.from_edges(typed_edges(), num_nodes=COUNTS)


def taken(graph, name):
    """The ids of the edges into type "a" that a mask lets through."""
    layer = graph.sample_neighbors({"a": torch.arange(5)}, -1, probs_name=name)
    return {kind: sorted(ids.tolist()) for kind, ids in layer.original_edge_ids.items() if len(ids)}


def test_a_typed_graph_lists_its_edges_by_destination_and_then_by_type():
    graph, first = typed_graph(), {"a": 0, "b": 5}
    expected = sorted(
        (first[kind[-1]] + target, number, edge, first[kind[0]] + source)
        for number, (kind, ends) in enumerate(typed_edges().items())
        for edge, (source, target) in enumerate(zip(*ends, strict=True))
    )
    ids = graph.edge_attributes[gb.ORIGINAL_EDGE_ID]
    shown = gb.expand_indptr(graph.csc_indptr), graph.type_per_edge, ids, graph.indices
    assert list(zip(*(column.tolist() for column in shown), strict=True)) == expected
    assert graph.node_type_offset.tolist() == [0, 5, 5, 12]


@pytest.mark.parametrize("mapped", [False, True])
def test_editing_the_arrays_reaches_neither_the_samplers_nor_the_file(tmp_path, mapped):
    np.save(tmp_path / "indices.npy", [9, 1, 2, 0])
    indices = np.load(tmp_path / "indices.npy", mmap_mode="r" if mapped else None)[1:]
    graph = fs.Graph.from_csc([0, 2, 3, 3], indices)
    assert (graph.csc_indptr.tolist(), graph.indices.tolist()) == ([0, 2, 3, 3], [1, 2, 0])
    assert graph.node_type_offset is graph.type_per_edge is graph.edge_attribute("w") is None
    assert not graph.edge_attributes
    graph.indices[:] = 1 << 30
    assert graph.in_subgraph([0, 1]).sampled_csc.indices.tolist() == [1, 2, 0]
    assert np.load(tmp_path / "indices.npy").tolist() == [9, 1, 2, 0]


def test_edge_attributes_go_by_position_and_follow_edits_to_either_form():
    graph, by_id = typed_graph(), torch.arange(20) < 2
    graph.add_edge_weights("mask", {"b:y:a": by_id, "a:z:a": torch.zeros(9, dtype=torch.bool)})
    ids, types = graph.edge_attributes[gb.ORIGINAL_EDGE_ID], graph.type_per_edge
    assert torch.equal(graph.edge_attributes["mask"], (types == 1) | ((types == 0) & (ids < 2)))
    by_id[5] = True
    assert ids[graph.edge_attribute("mask") & (types == 0)].sort()[0].tolist() == [0, 1, 5]
    graph.edge_attributes["mask"][(types == 3) & (ids == 4)] = True
    assert taken(graph, "mask") == {"b:y:a": [0, 1, 5], "a:z:a": [4]}
    graph.add_edge_attribute("mask", ids == 3, order="csc")
    for own in (graph, pickle.loads(pickle.dumps(graph))):
        assert taken(own, "mask") == {"b:y:a": [3], "a:z:a": [3]}


def test_attributes_can_be_replaced_and_bad_ones_are_refused():
    graph = typed_graph()
    graph.node_attributes = {"old": torch.zeros(12)}
    graph.node_attributes = {"time": {"b": 2**62 + torch.arange(7)}}
    graph.edge_attributes = {**graph.edge_attributes, "w": torch.ones(44)}
    graph = pickle.loads(pickle.dumps(graph))
    assert list(graph.node_attributes) == ["time"]
    assert list(graph.edge_attributes) == ["w", gb.ORIGINAL_EDGE_ID]
    assert graph.node_attribute("time").tolist() == [0] * 5 + [2**62 + i for i in range(7)]
    with pytest.raises(ValueError, match="time has 5 entries, for 12 nodes"):
        graph.add_node_attribute("time", torch.ones(5))
    with pytest.raises(ValueError, match="time has 5 entries, for 7 nodes"):
        graph.add_node_attribute("time", {"b": torch.ones(5)})
    with pytest.raises(ValueError, match="for the node type 'c'"):
        graph.add_node_attribute("time", {"c": torch.ones(5)})
    with pytest.raises(ValueError, match="edge ids cannot change"):
        graph.add_edge_attribute(gb.ORIGINAL_EDGE_ID, torch.arange(44))


@pytest.mark.parametrize("types", [[0, 0, 1, 0, 1], [1, 0, 1, 1, 0]])
def test_a_fused_graph_shows_the_arrays_that_it_was_given(types):
    given = {
        "csc_indptr": torch.tensor([0, 3, 5]),
        "indices": torch.tensor([1, 0, 1, 1, 0]),
        "node_type_offset": torch.tensor([0, 2]),
        "type_per_edge": torch.tensor(types),
    }
    names = {"node_type_to_id": {"a": 0}, "edge_type_to_id": {"a:x:a": 0, "a:y:a": 1}}
    values = {"node_attributes": {"t": torch.eye(2)}, "edge_attributes": {"t": torch.arange(5)}}
    graph = pickle.loads(pickle.dumps(gb.fused_csc_sampling_graph(**given, **names, **values)))
    for name, array in given.items():
        assert getattr(graph, name).tolist() == array.tolist()
    for name, attributes in values.items():
        assert torch.equal(getattr(graph, name)["t"], attributes["t"])


def test_a_datasets_graph_features_become_attributes(tmp_path):
    arrays = {"edges": [[0, 1, 2], [2, 0, 1]], "node": [7, 8, 9], "edge": 2**62 + np.arange(3)}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    files = {name: {"format": "numpy", "path": f"{name}.npy"} for name in arrays}
    features = [{"domain": domain, "name": "time", **files[domain]} for domain in ("node", "edge")]
    described = {"nodes": [{"num": 3}], "edges": [files["edges"]], "feature_data": features}
    (tmp_path / "metadata.yaml").write_text(yaml.safe_dump({"graph": described}))
    graph = fs.open_dataset(tmp_path, cache_dir=tmp_path / "derived").graph
    assert graph.node_attributes["time"].tolist() == [7, 8, 9]
    assert (graph.edge_attributes["time"] - 2**62).tolist() == graph.indices.tolist() == [1, 2, 0]


@pytest.mark.parametrize("method", ["sample_neighbors", "sample_layer_neighbors"])
def test_one_hop_keeps_the_graphs_ids_and_torchs_seed_repeats_it(method):
    graph, seeds = typed_graph(), {"a": torch.tensor([3, 0, 3])}

    def sample(seed):
        torch.manual_seed(seed)
        return getattr(graph, method)(seeds, torch.tensor([2, 2, 2, -1]))

    layer, whole = sample(0), graph.in_subgraph(seeds)
    for kind, (sources, targets) in typed_edges().items():
        csc, ids = layer.sampled_csc[kind], layer.original_edge_ids[kind].numpy()
        own = seeds["a"] if kind.endswith("a") else seeds["a"][:0]
        degrees = torch.from_numpy(np.bincount(targets, minlength=7))[own]
        assert torch.equal(whole.sampled_csc[kind].indptr.diff(), degrees)
        assert torch.equal(csc.indptr.diff(), degrees.clamp(max=2 if kind == "b:y:a" else 99))
        assert csc.indices.tolist() == sources[ids].tolist()
        assert own[gb.expand_indptr(csc.indptr)].tolist() == targets[ids].tolist()
    draws = [tuple(sample(seed).original_edge_ids["b:y:a"].tolist()) for seed in (0, 0, 1, 2, 3)]
    assert draws[0] == draws[1]
    assert len(set(draws)) > 1
    with pytest.raises(IndexError, match="5"):
        graph.in_subgraph({"a": [5]})
