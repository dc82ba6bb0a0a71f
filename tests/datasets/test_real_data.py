import numpy as np
import pytest
import torch

import featstore as fs
from featstore.datasets import open_dataset
from featstore.datasets.convert import Options, convert
from featstore.datasets.tabular.input_file import InputFile
from featstore.datasets.tabular.raw_files import FileOptions
from tests.datasets.files import convert_files, edges_of


def convert_cora(real_data, out):
    text = real_data / "cora-text"
    options = {"undirected": True}
    return convert_files(out, options, edges=text / "cora.cites", features=text / "cora.content")


def test_cora_ondisk(real_data):
    data = open_dataset(real_data / "cora-ondisk", undirected=True)
    assert (data.graph.num_nodes, data.graph.num_edges) == (2708, 10556)
    assert data.feature["feat"].shape == (2708, 1433)
    nodes, links = data.tasks
    assert nodes.metadata == {"name": "node_classification", "num_classes": 7}
    assert [len(nodes.train_set), len(nodes.validation_set), len(nodes.test_set)] == [
        140,
        500,
        1000,
    ]
    assert (links.validation_set, links.test_set.names) == (None, ("seeds", "labels", "indexes"))


def test_cora_text_is_the_same_graph(real_data, tmp_path):
    converted = convert_cora(real_data, tmp_path / "cora")
    assert (converted.num_nodes, len(converted.edges)) == (2708, 10556)
    assert (np.shape(converted.features["feat"]), converted.task["num_classes"]) == (
        (2708, 1433),
        7,
    )
    published = edges_of(open_dataset(real_data / "cora-ondisk").graph)
    ours, theirs = (sorted(np.bincount(np.ravel(edges))) for edges in (converted.edges, published))
    assert ours == theirs


def test_ogbl_ddi(real_data):
    graph = open_dataset(real_data / "ogbl-ddi").graph
    assert (graph.num_nodes, graph.num_edges) == (4267, 2 * 1_067_911)


def test_collegemsg(real_data, tmp_path):
    path = real_data / "collegemsg" / "CollegeMsg.txt"
    converted, rows = convert_files(tmp_path / "out", edges=path), np.loadtxt(path, np.int64)
    assert (converted.ids, len(converted.edges)) == (list(range(1, 1900)), 59_835)
    assert converted.edges == (rows[:, :2] - 1).tolist()
    assert converted.features["column3"] == rows[:, 2:].tolist()


def test_acm(real_data, tmp_path):
    acm = real_data / "acm"
    files = FileOptions(
        {
            "paper:by:author": InputFile(acm / "pa.txt"),
            "paper:on:subject": InputFile(acm / "ps.txt"),
        },
        features={"paper": InputFile(acm / "p_feat.npz")},
        labels={"paper": InputFile(acm / "labels.npy")},
    )
    convert(files, tmp_path / "acm", Options(undirected=True, dtype="float16"))
    data = open_dataset(tmp_path / "acm")
    assert data.graph.num_nodes == {"paper": 4019, "author": 7167, "subject": 60}
    assert sorted(data.graph.num_edges.values()) == [4019, 4019, 13407, 13407]
    assert data.tasks[0].metadata["num_classes"] == 3


@pytest.mark.slow
def test_cora_text_trains(real_data, tmp_path):
    from torch_geometric.nn import SAGEConv

    convert_cora(real_data, tmp_path / "cora")
    data = open_dataset(tmp_path / "cora", cpu_cache="2MiB")
    torch.manual_seed(0)
    convs = torch.nn.ModuleList([SAGEConv(1433, 64), SAGEConv(64, 7)])
    optimizer = torch.optim.Adam(convs.parameters(), lr=0.01, weight_decay=5e-4)

    def predictions(items, training):
        pipe = fs.ItemSampler(items, batch_size=256, shuffle=training)
        pipe = pipe.sample_neighbor(data.graph, [10, 10])
        for batch in pipe.fetch_feature(data.feature, node_feature_keys=["feat"]):
            x = batch.node_features["feat"]
            for conv, layer in zip(convs, batch.sampled_subgraphs, strict=True):
                x, edge_index, size = layer.to_pyg(torch.dropout(x.relu(), 0.5, training))
                x = conv(x, edge_index, size=size)
            yield x, batch.labels

    for _ in range(8):
        for scores, labels in predictions(data.tasks[0].train_set, training=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
    tested = predictions(data.tasks[0].test_set, training=False)
    assert (
        torch.cat([scores.argmax(1) == labels for scores, labels in tested]).float().mean() > 0.84
    )
