"""Whatever a transform does to a batch, no kernel gets an index that it cannot trust."""

import os
import pickle

import numpy as np
import pytest
import torch

import featstore as fs
from tests.pipeline import world
from tests.support import contracts

CLEAR_ERRORS = (IndexError, TypeError, ValueError)


def put(value):
    return lambda ids: ids.index_fill(0, ids.new_tensor([len(ids) // 2]), value)


BREAKS = {"negative": put(-1), "too large": put(2**40), "floats": torch.Tensor.double}
MAY_PASS = {
    "narrow": torch.Tensor.int,
    "strided": lambda ids: torch.stack([ids, ids], dim=-1)[..., 1],
    "reversed": lambda ids: ids.flip(0),
    "short": lambda ids: ids[:-3],
    "empty": lambda ids: ids[:0],
    "long": lambda ids: torch.cat([ids, ids]),
    "column": lambda ids: ids[:, None],
    "scalar": lambda ids: ids[0],
    "expanded": lambda ids: ids[-1:].expand_as(ids),
}
PAIRS = np.stack([world.COMMUNITY[:8], world.COMMUNITY[8:16]], axis=1)


def batch_itself(batch):
    return batch


def first_layer(batch):
    return batch.sampled_subgraphs[0]


def first_csc(batch):
    return first_layer(batch).sampled_csc


def sample(pipe, store):
    return pipe.sample_neighbor(world.graph(), [2])


def negatives(pipe, store):
    return sample(pipe.sample_uniform_negative(world.graph(), 1), store)


def fetch(pipe, store):
    return pipe.fetch_feature(store, ["feat"], ["number"])


def aggregate(pipe, store):
    return pipe.fetch_feature(store, ["feat"], aggregate="mean")


def exclude(pipe, store):
    return fetch(pipe.exclude_seed_edges(include_reverse_edges=True), store)


USES = [
    (batch_itself, "seeds", sample),
    (batch_itself, "input_nodes", fetch),
    (batch_itself, "input_nodes", aggregate),
    (first_layer, "original_edge_ids", fetch),
    (first_csc, "indptr", aggregate),
    (first_csc, "indices", aggregate),
    (first_csc, "indptr", exclude),
    (first_csc, "indices", exclude),
]


@pytest.fixture
def tampered(store, monkeypatch):
    contracts.enforce(monkeypatch)
    store["edge", None, "number"] = torch.arange(world.graph().num_edges)

    def run(holder, name, stage, change, device="cpu"):
        def tamper(batch):
            setattr(holder(batch), name, change(getattr(holder(batch), name)))
            return batch

        pipe = fs.ItemSampler(fs.ItemSet(PAIRS), 8).copy_to(device)
        pipe = pipe if stage in (sample, negatives) else sample(pipe, store)
        (batch,) = fs.DataLoader(stage(pipe.transform(tamper), store))
        return batch

    return run


@pytest.mark.parametrize(("holder", "name", "stage"), USES)
def test_a_bad_index_is_refused(tampered, holder, name, stage):
    for change in BREAKS.values():
        with pytest.raises(CLEAR_ERRORS):
            tampered(holder, name, stage, change)


@pytest.mark.slow
@pytest.mark.parametrize(("holder", "name", "stage"), USES)
def test_a_bad_index_is_refused_on_a_gpu(tampered, gpu, holder, name, stage):
    with pytest.raises((IndexError, ValueError), match=r"range|rise|source"):
        tampered(holder, name, stage, BREAKS["too large"], gpu)


@pytest.mark.slow
@pytest.mark.parametrize("change", MAY_PASS)
@pytest.mark.parametrize(
    ("holder", "name", "stage"),
    [
        *USES,
        (batch_itself, "seeds", negatives),
        (first_layer, "original_row_node_ids", exclude),
        (first_layer, "original_column_node_ids", exclude),
    ],
)
def test_odd_indices_give_their_own_rows_or_an_error(tampered, holder, name, stage, change):
    try:
        batch = tampered(holder, name, stage, MAY_PASS[change])
    except CLEAR_ERRORS:
        assert change not in ("narrow", "strided")
        return
    rows, csc = world.rows(batch.input_nodes.flatten()), first_csc(batch)
    if stage is aggregate:
        spans = csc.indices.flatten().split(csc.indptr.flatten().diff().tolist())
        means = [rows[span].sum(0) / max(len(span), 1) for span in spans]
        torch.testing.assert_close(batch.aggregated_features["feat"].neighbors, torch.stack(means))
    elif batch.node_features:
        assert torch.equal(batch.node_features["feat"].view_as(rows), rows)
        assert torch.equal(batch.edge_features[0]["number"], batch.edge_ids(0).long())
    else:
        assert set(batch.seeds.flatten().tolist()) <= set(batch.input_nodes.tolist())


def test_a_pickled_graph_refuses_a_file_that_has_changed_since(tmp_path):
    path = tmp_path / "indices.npy"
    np.save(path, np.array([1, 0]))
    pickled = pickle.dumps(fs.Graph.from_csc([0, 1, 2], np.load(path, mmap_mode="r")))
    np.save(path, np.array([1, 2**40]))
    os.utime(path, (1, 1))  # The clock may not have ticked.
    with pytest.raises(ValueError, match=r"indices\.npy has changed"):
        pickle.loads(pickled)
