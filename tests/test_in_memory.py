"""Reads and updates of a table whose rows are all in host memory."""

import numpy as np
import pytest
import torch

import featstore as fs
from featstore_kernels.gather import SegmentTable, can_assign
from tests.support.processes import run_python
from tests.support.tables import assert_same, random_ids, random_table
from tests.support.threads import together

ROWS = 5000
FEW_AND_MANY = pytest.mark.parametrize("count", [0, 1, 70, 1500, 20_000])


def opened(table):
    feature = fs.Feature(list(table.split([1, 0, 999, ROWS - 1000])))
    feature.read([0])
    return feature


@FEW_AND_MANY
@pytest.mark.parametrize(("row_shape", "dtype"), [((), torch.bool), ((3, 11), torch.float32)])
def test_reads_are_exact_and_counted(count, row_shape, dtype):
    table = random_table((ROWS, *row_shape), dtype)
    feature, ids = opened(table), random_ids(ROWS, (count, 2))
    for index in (ids, ids[:, 0], ids.int(), ids.t(), torch.tensor(7)):
        before = feature.stats().cpu.hits
        assert_same(feature.read(index), table[index.long()])
        assert feature.stats().cpu.hits - before == index.numel()


@pytest.mark.parametrize("count", [1, 20_000])
@pytest.mark.parametrize("bad", [-1, ROWS, -(2**63)])
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_a_bad_id_is_named(count, bad, dtype):
    feature, ids = opened(torch.zeros(ROWS, 4).half()), random_ids(ROWS, count)
    ids[-1] = bad
    with pytest.raises(IndexError, match=f"id {bad} at position {count - 1}"):
        feature.read(ids, dtype=dtype)


def test_widening_keeps_the_shape_of_the_ids_and_refuses_other_types():
    table, ids = torch.randn(ROWS, 5).half(), random_ids(ROWS, (4, 3))
    feature = opened(table)
    assert_same(feature.read(ids, dtype=torch.float32), table[ids].float())
    assert_same(feature.read(ids, dtype=torch.float16), table[ids])
    with pytest.raises(TypeError, match=r"not to torch\.float64"):
        feature.read(ids, dtype=torch.float64)


def test_a_read_sees_all_of_an_update_or_none_of_it():
    feature, ids = opened(torch.zeros(ROWS, 64)), torch.arange(ROWS)

    def read():
        for _ in range(200):
            rows = feature.read(ids)
            assert rows.min() == rows.max()

    together(read, lambda step: feature.update(torch.full((ROWS, 64), float(step)), ids))


def test_ids_may_be_zeros_that_have_no_memory():
    table, ids = torch.randn(ROWS, 4), torch._efficientzerotensor(3, dtype=torch.int64)
    assert_same(opened(table).read(ids), table[[0, 0, 0]])


@FEW_AND_MANY
@pytest.mark.parametrize("width", [1, 33])
@pytest.mark.parametrize("distinct", [3, ROWS])
def test_of_repeated_ids_the_last_wins(count, width, distinct):
    table, values = random_table((ROWS, width)), random_table((count, width), seed=1)
    ids, expected = random_ids(distinct, count) * (ROWS // distinct), table.clone()
    last = {row: position for position, row in enumerate(ids.tolist())}
    expected[list(last)] = values[list(last.values())]
    opened(table).update(values, ids)
    assert_same(table, expected)


@pytest.mark.parametrize("mapped", [False, True])
def test_values_may_be_the_table_itself(tmp_path, mapped):
    table = source = random_table((ROWS, 33))
    expected = table.flip(0)
    if mapped:
        np.save(path := tmp_path / "x.npy", table.numpy())
        source, table = np.load(path, "r+"), torch.from_numpy(np.load(path, "r+"))
    fs.Feature(source).update(table, np.arange(ROWS)[::-1])
    assert_same(table, expected)


@pytest.mark.parametrize("kind", ["tensor", "shards", "file"])
@pytest.mark.parametrize("ascending", [False, True])
def test_ids_may_be_the_table_itself(tmp_path, kind, ascending):
    ids = torch.arange(ROWS) if ascending else torch.arange(ROWS).flip(0)
    values = random_ids(ROWS, ROWS)
    source, expected = ids, ids.index_put([ids], values)
    if kind == "shards":
        source = list(ids.split(1000))
    elif kind == "file":
        np.save(source := tmp_path / "x.npy", ids.numpy())
        ids = np.load(source, "r+")
    feature = fs.Feature(source, writable=True)
    feature.read([0])
    feature.update(values, ids)
    assert_same(feature.read(), expected)


def test_only_memory_of_a_shard_counts_as_the_tables():
    memory = torch.arange(40)
    table, own = SegmentTable([memory[20:30], memory[5:10]], 8), torch.arange(2)
    shared = {*range(4, 10), *range(19, 30)}
    for start, part in enumerate(memory.unfold(0, 2, 1)):
        assert can_assign(table, own.numpy(), part) == (start not in shared)
        assert can_assign(table, part.numpy(), own) == (start not in shared)


@pytest.mark.parametrize("first", [0, 1])
def test_values_may_be_zeros_that_autograd_never_allocated(first):
    leaf, table = torch.ones(3, 4, requires_grad=True), torch.ones(ROWS, 4)
    (zeros,) = torch.autograd.grad(leaf.sgn().sum(), leaf)
    opened(table).update(zeros[first:], range(first, 3))
    assert table[:4, 0].tolist() == [first, 0, 0, 1]


def test_an_update_follows_a_tensor_that_has_moved():
    feature = opened(table := torch.zeros(ROWS, 4))
    table.share_memory_()
    feature.update(torch.ones(1, 4, requires_grad=True), [2000])
    assert table.sum() == feature.read(torch.arange(ROWS)).sum() == 4


def test_ctrl_c_at_any_moment_of_an_update_leaves_the_feature_unlocked():
    script = """
        import signal, torch, featstore as fs

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        feature, ids, value = fs.Feature(torch.zeros(4)), torch.tensor([1]), torch.ones(1)
        feature.update(value, ids)

        def update_for_ever(seconds):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while True:
                feature.update(value, ids)

        for step in range(3000):
            try:
                update_for_ever(1e-4 + step * 1e-8)
            except KeyboardInterrupt:
                assert not feature._cache.lock.turn.locked()
        print(feature.read().tolist())
    """
    assert run_python(script) == "[0.0, 1.0, 0.0, 0.0]\n"
