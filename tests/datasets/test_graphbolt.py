"""GraphBolt opens what `featstore convert` writes, and `convert` works in DGL's environment."""

import numpy as np
import pytest

from featstore.datasets.convert import convert
from tests.datasets.files import toy, write
from tests.support.processes import run_python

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


def test_parquet_pages_may_end_anywhere_in_the_readers_buffer(tmp_path):
    """DGL's environment has Arrow 17. The variables make its overflow of a buffer show."""
    pytest.importorskip("pyarrow")
    script = """
        import sys, numpy as np, pyarrow as pa, pyarrow.parquet as pq
        from featstore.cli import main

        folder, parts = sys.argv[1], [np.arange(count) for count in range(7000, 17_000, 500)]
        for number, ids in enumerate(parts):
            table = pa.table({"src": ids, "dst": ids[::-1]})
            pq.write_table(table, f"{folder}/{number}.parquet", compression="none")
        assert not main(["convert", "--edges", f"{folder}/*.parquet", "--out", f"{folder}/out"])
        assert np.array_equal(np.load(f"{folder}/out/edges.npy")[0], np.concatenate(parts))
    """
    run_python(script, tmp_path, ARROW_DEFAULT_MEMORY_POOL="system", MALLOC_PERTURB_="165")
