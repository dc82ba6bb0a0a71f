"""What release 0.2.0 (commit a042298) wrote opens whole. tests/stored/write.py wrote the files."""

import hashlib
import os
import subprocess
from pathlib import Path

import pytest
import torch

import featstore as fs
from tests.stored import write
from tests.stored.write import EDGES, LABELS, NODES, ROWS

ARCHIVE = Path(write.__file__).with_name("a042298.tar.gz")


@pytest.fixture
def expected(tmp_path):
    """Unpacks the files into `tmp_path`, and returns what the release itself made of them."""
    subprocess.run(["tar", "-xzf", ARCHIVE, "--no-same-owner"], cwd=tmp_path, check=True)
    recorded = torch.load(tmp_path / "expected.pt", weights_only=True)
    for name, time in recorded["times"].items():
        os.utime(tmp_path / name, ns=(time, time))
    return recorded


def assert_whole(dataset, sets):
    assert torch.equal(dataset.feature["feat"].read(), ROWS)
    everything = fs.ItemSampler(dataset.all_nodes_set, NODES).sample_neighbor(dataset.graph, [-1])
    (batch,) = everything
    edges = batch.input_nodes[batch.sampled_subgraphs[0].sampled_csc.edge_index()]
    assert sorted(edges.T.tolist()) == sorted(EDGES.tolist())
    (task,) = dataset.tasks
    for items, ids in zip((task.train_set, task.validation_set, task.test_set), sets, strict=True):
        seeds, labels = items[:]
        assert (seeds.tolist(), labels.tolist()) == (ids, LABELS[ids].tolist())
    assert task.metadata["num_classes"] == 3


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_converted_dataset_opens_with_the_graph_that_it_came_with(expected, tmp_path):
    before = files_in(tmp_path)
    dataset = fs.open_dataset(tmp_path / "converted", cache_dir=tmp_path / "cache")
    assert_whole(dataset, expected["sets"])
    assert files_in(tmp_path) == before


@pytest.mark.usefixtures("expected")
def test_derived_files_are_used_and_not_built_again(tmp_path):
    source, cache = (tmp_path / "text").resolve(), tmp_path / "cache"
    # The release named a dataset's folder of derived files in this way.
    digest = hashlib.blake2b(repr(str(source)).encode(), digest_size=8).hexdigest()
    cache.mkdir()
    (tmp_path / "derived").rename(cache / f"text-{digest}")
    before = files_in(tmp_path)
    dataset = fs.open_dataset(source, cache_dir=cache)
    assert_whole(dataset, [ids.tolist() for ids in torch.arange(NODES).chunk(3)])
    assert files_in(tmp_path) == before


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize("cpu_cache", ["auto", 0])
@pytest.mark.parametrize("name", write.DTYPES)
def test_a_created_feature_reads_and_takes_updates(tmp_path, name, cpu_cache):
    path, rows = tmp_path / f"{name}.npy", ROWS.to(write.DTYPES[name], copy=True)
    first_row = rows[:1].clone()
    rows[0] = 0  # The release never wrote it.
    with fs.Feature(path, cpu_cache, writable=True) as feature:
        torch.testing.assert_close(feature.read(), rows, rtol=0, atol=0)
        feature.update(first_row, torch.tensor([0]))
    assert torch.equal(fs.Feature(path).read(), ROWS.to(rows.dtype))


@pytest.mark.parametrize("rule", write.OPTIMIZERS)
def test_training_goes_on_from_a_checkpoint_and_its_state_dicts(expected, tmp_path, rule):
    saved, model = expected["checkpoints"][rule], write.Model(rule, seed=2)
    with model.table as table:
        extra = table.load(tmp_path / rule)
        model.load_state_dict(extra["model"])
        model.dense.load_state_dict(extra["dense"])
        table.optimizer.load_state_dict(extra["sparse"])
        assert (table.steps, table.optimizer.param_groups[0]["lr"]) == (2, 0.05)
        assert torch.equal(table(torch.arange(NODES)), saved["rows"])
        torch.testing.assert_close(model.step(), saved["rows after another step"])
    assert torch.equal(fs.Feature(fs.checkpoint_files(tmp_path / rule)).read(), saved["rows"])


def resume(kind, state):
    loader = write.make_loader(kind, seed=0)
    loader.load_state_dict(state)
    return [write.as_lists(loader) for _ in range(2)]


@pytest.mark.parametrize("kind", write.LOADERS)
def test_a_loader_resumes_with_the_same_batches(expected, kind):
    within_an_epoch, between_epochs = expected["loaders"][kind]
    for state, epochs in (within_an_epoch, between_epochs):
        assert resume(kind, state) == epochs


def resume_on_rank(rank, state):
    return resume("distributed", state)


def test_every_rank_resumes_from_the_first_ranks_state(expected, four_ranks):
    states, epochs = zip(*expected["ranks"], strict=True)
    assert list(four_ranks.run(resume_on_rank, states[0])) == list(epochs)
