import numpy as np
import pytest
import torch

import featstore as fs


def epoch(pipe):
    return [batch.seeds.tolist() for batch in pipe]


@pytest.mark.parametrize(
    "items",
    [
        5,
        torch.tensor(5),
        range(5),
        [0, 1, 2, 3, 4],
        torch.arange(5, dtype=torch.int32),
        np.arange(5, dtype=">i8"),
        np.arange(5, dtype=np.uint32),
        np.arange(5, dtype=np.uint64),
        np.arange(4, -1, -1)[::-1],
    ],
    ids=repr,
)
def test_every_form_of_column_gives_the_same_items(items):
    items = fs.ItemSet(items)
    assert (len(items), items.names) == (5, ("seeds",))
    assert epoch(fs.ItemSampler(items, 2)) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize(
    "index", [2, -1, slice(1, 4), slice(None, None, -2), slice(9, 9), [4, 0], [[1], [-2]]]
)
def test_indexing_is_numpys_but_always_copies(index):
    columns = np.arange(10, 15), torch.arange(10.0).view(2, 5).T, range(20, 5, -3)
    items = fs.ItemSet(columns)
    for _ in range(2):
        for got, column in zip(items[index], columns, strict=True):
            assert got.tolist() == np.asarray(column)[index].tolist()
            got.fill_(-1)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older ones may not index uint32 at all")
def test_unsigned_tensors_can_be_shuffled():
    items = fs.ItemSet(torch.arange(5).to(torch.uint32))
    (seeds,) = epoch(fs.ItemSampler(items, 5, shuffle=True))
    assert sorted(seeds) == [*range(5)]


def test_iterating_gives_each_item():
    assert [int(item) for item in fs.ItemSet(2500)] == [*range(2500)]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fs.ItemSet(-1), ValueError, "-1 items"),
        (lambda: fs.ItemSet(([1, 2], [1])), ValueError, "one length"),
        (lambda: fs.ItemSet(([1], [1]), names="seeds"), ValueError, "a name each"),
        (lambda: fs.ItemSet(([1], [1]), names=("a", "a")), ValueError, "a name each"),
        (lambda: fs.ItemSet(3)[3], IndexError, "3 items"),
        (lambda: fs.ItemSet(3)[torch.ones(3, dtype=torch.bool)], TypeError, "bool"),
        (lambda: fs.ItemSampler(torch.arange(3), 1), TypeError, "fs.ItemSet"),
        (lambda: fs.ItemSampler(fs.ItemSet(3), 0), ValueError, "batch_size"),
        (lambda: fs.ItemSampler(fs.ItemSet(3), 1).set_epoch(-1), ValueError, "epoch"),
        (
            lambda: fs.HeteroItemSet({"a": fs.ItemSet(1), "b": fs.ItemSet(1, "labels")}),
            ValueError,
            "same names",
        ),
    ],
)
def test_bad_items_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("count", "drop_last", "sizes"),
    [(7, False, [3, 3, 1]), (7, True, [3, 3]), (6, True, [3, 3]), (2, True, []), (0, False, [])],
)
@pytest.mark.parametrize("wrap", [lambda pipe: pipe, fs.DataLoader], ids=["pipe", "loader"])
def test_batch_sizes(wrap, count, drop_last, sizes):
    batches = wrap(fs.ItemSampler(fs.ItemSet(count), 3, shuffle=True, drop_last=drop_last))
    assert len(batches) == len(sizes)
    assert [len(seeds) for seeds in epoch(batches)] == sizes


def test_columns_stay_together_and_other_names_become_attributes():
    seeds = torch.arange(20)
    items = fs.ItemSet((seeds, seeds * 2, seeds / 2), names=("seeds", "labels", "weights"))
    for batch in fs.ItemSampler(items, 6, shuffle=True):
        assert torch.equal(batch.labels, batch.seeds * 2)
        assert torch.equal(batch.weights, batch.seeds / 2)


def test_sorted_labels_are_shuffled_across_the_whole_set_every_epoch():
    items = fs.ItemSet((np.arange(4000), np.arange(4000) // 1000))
    loader = fs.DataLoader(fs.ItemSampler(items, 200, shuffle=True, seed=0), num_workers=4)
    first, second = list(loader), list(loader)
    assert all(batch.labels.bincount(minlength=4).min() > 25 for batch in first + second)
    orders = [torch.cat([batch.seeds for batch in batches]).tolist() for batches in (first, second)]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == [*range(4000)]


def test_typed_items_come_in_dicts_and_once_each():
    sets = {"a": ([5, 6, 7], [50, 60, 70]), "none": ([], []), "b": ([1, 2], [10, 20])}
    items = fs.HeteroItemSet({kind: fs.ItemSet(columns) for kind, columns in sets.items()})
    expected = [("a", 5, 50), ("a", 6, 60), ("a", 7, 70), ("b", 1, 10), ("b", 2, 20)]
    assert [(k, *map(int, pair)) for item in items for k, pair in item.items()] == expected
    assert {kind: seeds.tolist() for kind, (seeds, _) in items[2:4].items()} == {"a": [7], "b": [1]}
    assert expected == sorted(
        (kind, int(seed), int(label))
        for batch in fs.ItemSampler(items, 2, shuffle=True)
        for kind in batch.seeds
        for seed, label in zip(batch.seeds[kind], batch.labels[kind], strict=True)
    )
