"""What happens to an epoch when its feature changes under it."""

import itertools
import os

import numpy as np
import pytest
import torch

import featstore as fs
from tests.pipeline import world
from tests.pipeline.world import NODES, OUTSIDERS, TENTH, check, counting, fetched, rows
from tests.support.tables import break_rows_from


@pytest.fixture
def loader(store):
    return fs.DataLoader(fetched(store, OUTSIDERS[:1000]))


@pytest.fixture
def rest(loader):
    """The last 90 batches of an epoch that is under way."""
    batches = iter(loader)
    check(itertools.islice(batches, 10))
    yield batches
    batches.close()


@pytest.mark.parametrize("budget", [0, TENTH // 2, 3 * TENTH, 20 * TENTH])
def test_resize(store, loader, rest, budget):
    store.resize(budget)
    assert check(rest) == 90
    with counting(store) as spent:
        assert check(loader) == 100
    assert store.stats().cpu.memory_bytes <= budget
    assert (spent.waited == 0) == (budget > 0)


@pytest.mark.parametrize("writable", [False])
def test_rebinding_to_another_width_and_dtype(store, loader, rest, tmp_path):
    store.update("node", None, "feat", torch.arange(NODES))
    batches = [*rest, *loader]
    assert all(torch.equal(batch.node_features["feat"], batch.input_nodes) for batch in batches)
    assert len(batches) == 190
    assert torch.equal(torch.from_numpy(np.load(tmp_path / "feat.npy")), rows(range(NODES)))


@pytest.mark.parametrize("writable", [False])
def test_rebinding_to_too_few_rows_fails_the_very_next_batch(store, rest):
    store["feat"].update(torch.ones(5))
    with pytest.raises(IndexError, match="feat has 5 rows"):
        next(rest)


@pytest.mark.parametrize("close_the_old", [False, True])
def test_replacing(store, loader, rest, tmp_path, close_the_old):
    old = store["feat"]
    store["feat"] = world.write_table(tmp_path / "new.npy", 32)
    if close_the_old:
        old.close()
    batches = [*rest, *loader]
    assert all(torch.equal(b.node_features["feat"], rows(b.input_nodes, 32)) for b in batches)
    assert len(batches) == 190
    assert store["feat"].stats().cpu.budget_bytes == TENTH


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda store: store.close(), ValueError, "closed"),
        (lambda store: store.__delitem__("feat"), KeyError, "no feature"),
    ],
    ids=["close", "delete"],
)
def test_closing_or_deleting_ends_the_epoch_with_an_error(store, rest, change, error, message):
    change(store)
    with pytest.raises(error, match=message):
        check(rest)
    assert not world.background_threads()


def test_a_file_cut_short_is_named_and_leaves_no_wrong_row(store, loader, rest, tmp_path):
    path = tmp_path / "feat.npy"
    whole = path.read_bytes()
    os.truncate(path, len(whole) // 2)
    with pytest.raises(OSError, match=r"cut short.*feat\.npy"):
        check(rest)
    world.assert_at_rest(store)
    with path.open("r+b") as file:
        file.write(whole)
    assert torch.equal(store["feat"].read(), rows(range(NODES)))
    with counting(store) as spent:
        assert check(loader) == 100
    assert spent.waited == 0


def test_a_failed_read_ahead_is_raised_by_the_batch_that_needs_the_row(store, monkeypatch):
    break_rows_from(NODES // 2, monkeypatch)
    pipe = world.sampler([*range(300), NODES - 1], shuffle=False).fetch_feature(store, ["feat"])
    batches = iter(fs.DataLoader(pipe))
    assert len(list(itertools.islice(batches, 30))) == 30
    with pytest.raises(OSError, match="bad sector"):
        next(batches)
