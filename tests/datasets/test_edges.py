from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from featstore.datasets import DatasetError
from featstore.datasets.array_files import ArrayFile, write_npy
from featstore.datasets.graphs import mark_unpaired_edges, marked_rows, write_csc
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.sort import sort_records

quick = settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@st.composite
def graphs(draw):
    nodes = draw(st.sampled_from([1, 2, 7, 513, 5000]))
    count, skew = draw(st.sampled_from([0, 1, 9, 800])), draw(st.sampled_from([1, 20]))
    rng = np.random.default_rng(draw(st.integers(0, 100)))
    return nodes, (nodes * rng.random((count, 2)) ** skew).astype(np.int32)


@quick
@given(graphs())
def test_csc_is_a_stable_sort_by_destination(tmp_path, piece_sizes, graph):
    nodes, edges = graph
    rows = np.column_stack([edges, np.arange(len(edges), dtype=np.int32)])
    write_csc(tmp_path, np.array_split(rows, 9), (nodes, nodes), tmp_path, MemoryLimit())
    order = np.argsort(edges[:, 1], kind="stable")
    indptr = np.searchsorted(edges[order, 1], np.arange(nodes + 1))
    assert np.array_equal(np.load(tmp_path / "indptr.npy"), indptr)
    assert np.array_equal(np.load(tmp_path / "indices.npy"), edges[order, 0])
    assert np.array_equal(np.load(tmp_path / "edge_ids.npy"), order)


@quick
@given(graphs())
def test_only_missing_reverses_are_added(tmp_path, piece_sizes, graph):
    write_npy(tmp_path / "e.npy", [graph[1]])
    edges = ArrayFile(tmp_path / "e.npy")
    found = np.concatenate(
        list(marked_rows(edges, mark_unpaired_edges(edges, tmp_path, MemoryLimit())))
    )
    forward, backward = (Counter(map(tuple, e.tolist())) for e in (graph[1], graph[1][:, ::-1]))
    assert Counter(map(tuple, found.tolist())) == forward - backward


def test_crowded_keys_are_sorted_in_small_blocks(tmp_path):
    limit = MemoryLimit()
    limit.run_bytes = 1 << 14
    keys = 2**20 + np.random.default_rng(0).integers(300, size=50_000)
    chunks = np.array_split(np.column_stack([keys, keys]), 100)
    blocks = [records for _, records in sort_records(chunks, range(2**21), tmp_path, limit)]
    assert np.array_equal(np.concatenate(blocks)[:, 0], np.sort(keys))
    assert max(block.nbytes for block in blocks) <= 2 * limit.run_bytes


def test_ids_past_32_bits(tmp_path):
    rows = np.array([[2**33, 1, 2**32], [5, 0, 2**32 + 1]])
    write_csc(tmp_path, [rows], (2**34, 2), tmp_path, MemoryLimit())
    assert np.load(tmp_path / "indices.npy").tolist() == [5, 2**33]
    assert np.load(tmp_path / "edge_ids.npy").tolist() == [2**32 + 1, 2**32]


def test_a_limit_too_small_to_start_is_refused():
    with pytest.raises(DatasetError, match=r"--memory-limit of at least \d+MiB"):
        MemoryLimit(10**6)
