"""GraphBolt opens what `featstore convert` writes. Nothing here needs pyarrow, which DGL lacks."""

import numpy as np
import pytest

from featstore.datasets.convert import convert
from tests.datasets.files import toy, write

pytestmark = pytest.mark.dgl


@pytest.mark.parametrize("typed", [False, True])
def test_graphbolt_opens_a_converted_dataset(tmp_path, typed):
    gb, graph = pytest.importorskip("dgl.graphbolt"), toy()
    source, paper = tmp_path / "igb", "paper" if typed else None
    write(source / "paper__cites__paper/edge_index.npy", graph.edges)
    write(source / "paper/node_feat.npy", graph.features)
    write(source / "paper/node_label_19.npy", graph.labels)
    if typed:
        write(source / "paper__topic__fos/edge_index.npy", np.array([[7, 0], [1, 1], [2, 1]]))
        write(source / "fos/node_feat.npy", graph.features[:2])
    convert(source, tmp_path / "out")

    data = gb.OnDiskDataset(str(tmp_path / "out")).load()
    first = data.graph.total_num_nodes - graph.nodes
    degrees = np.diff(data.graph.csc_indptr)[first:]
    pairs = np.column_stack(
        [data.graph.indices[-degrees.sum() :] - first, np.repeat(range(graph.nodes), degrees)]
    )
    assert sorted(pairs.tolist()) == sorted(graph.edges.tolist())
    assert np.array_equal(data.feature.read("node", paper, "feat"), graph.features)
    train = data.tasks[0].train_set[:]
    assert (train["paper"] if typed else train)[1].tolist() == graph.labels[:36].tolist()
