import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import featstore as fs
import featstore.graphbolt as gb
from featstore.sampling import sorting


@pytest.fixture(autouse=True)
def short_lists_count_as_long(monkeypatch):
    monkeypatch.setattr(sorting, "_CACHED", 50)
    monkeypatch.setattr(sorting, "_EDGES_PER_BUCKET", 20)
    monkeypatch.setattr(sorting, "_EDGES_PER_CHUNK", 17)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


@pytest.mark.parametrize("undirected", [False, True])
@pytest.mark.parametrize(
    ("nodes", "edges"), [(1, 300), (5, 999), (64, 500), (257, 51), (999, 0), (200_001, 30)]
)
def test_edges_are_sorted_by_column_and_otherwise_keep_their_order(nodes, edges, undirected):
    src, dst = np.random.default_rng(edges).integers(nodes, size=(2, edges))
    dst[::3] = nodes - 1
    listed = []
    for i, (u, v) in enumerate(zip(src.tolist(), dst.tolist(), strict=True)):
        listed += [(v, u, i), (u, v, i)] if undirected and u != v else [(v, u, i)]
    columns, rows, ids = np.array(sorted(listed, key=lambda edge: edge[0])).reshape(-1, 3).T
    built = fs.Graph.from_edges(src, dst, nodes, undirected).relations[None]
    assert np.array_equal(built.indptr, columns.searchsorted(np.arange(nodes + 1)))
    assert (built.indices.tolist(), built.edge_ids.tolist()) == (rows.tolist(), ids.tolist())


def test_copies_in_parts_are_whole():
    values = np.random.default_rng(0).permutation(1001)
    assert np.array_equal(sorting.copied(values[::-1], np.int32), values[::-1])
    assert np.array_equal(sorting.taken(values, values), values[values])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("degrees", [[], [0, 0], [3, 0, 40, 16, 17, 1, 0], [15], [1] * 40])
def test_columns_expand_as_in_torch(degrees, dtype):
    indptr = torch.tensor([0, *degrees]).cumsum(0).to(dtype)
    expected = torch.repeat_interleave(indptr.diff())
    torch.testing.assert_close(gb.expand_indptr(indptr), expected)
    pairs = fs.CSCFormatBase(indptr, -expected).edge_index()
    torch.testing.assert_close(pairs, torch.stack([-expected, expected]).long())


def test_edge_index_works_under_torchs_transforms_and_tracers():
    def edges(indptr):
        return fs.CSCFormatBase(indptr, torch.tensor([2, 2, 0])).edge_index()

    indptr = torch.tensor([0, 1, 3])
    assert torch.func.grad(lambda x: x[edges(indptr)].sum())(torch.ones(3)).tolist() == [2, 2, 2]
    assert make_fx(edges)(indptr)(torch.tensor([0, 3, 3]))[1].tolist() == [0, 0, 0]


def test_columns_may_be_too_many_for_the_type_of_indptr():
    assert gb.expand_indptr(torch.tensor([0] * 300 + [1], dtype=torch.uint8)).tolist() == [299]


@pytest.mark.parametrize("indptr", [[0, 9, 2], [0, 1, 9], [0, 1, 1], [-9, 0, 2]])
def test_an_unsound_indptr_never_reaches_the_kernel(indptr):
    with pytest.raises(ValueError, match="indptr"):
        fs.CSCFormatBase(torch.tensor(indptr), torch.tensor([0, 1])).edge_index()
    with pytest.raises(ValueError, match="indptr"):
        gb.expand_indptr(torch.tensor(indptr), output_size=2)
