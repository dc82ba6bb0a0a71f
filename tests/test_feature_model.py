"""Any sequence of operations on any feature gives what it gives on a plain tensor."""

import itertools

import pytest
import torch

import featstore as fs
from tests.support.tables import (
    FILE_KINDS,
    MEMORY_KINDS,
    assert_same,
    random_ids,
    random_table,
    stored,
)

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")
stateful = pytest.importorskip("hypothesis.stateful")

dtypes = st.sampled_from(
    [torch.float32, torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.complex64]
)
row_shapes = st.sampled_from([(4,), (), (1,), (3,), (33,), (100,), (2, 5), (130,), (0,)])
shard_kinds = st.sampled_from(FILE_KINDS + MEMORY_KINDS)
shard_lists = st.lists(
    st.tuples(st.sampled_from([40, 0, 1, 7, 150]), shard_kinds), min_size=1, max_size=4
)
shares = st.sampled_from([0.3, 0, 0.05, 0.7, 2])
seeds = st.integers(0, 1000)
counts = st.sampled_from([12, 0, 1, 3, 60])


class FeatureAgainstTensor(stateful.RuleBasedStateMachine):
    def __init__(self, device, folder):
        super().__init__()
        self.device, self.folder = device, folder
        self.returned, self.requested, self.recent = [], 0, torch.empty(0, dtype=torch.int64)

    @stateful.initialize(shards=shard_lists, row=row_shapes, dtype=dtypes, cpu=shares, gpu=shares)
    def open(self, shards, row, dtype, cpu, gpu):
        sizes, kinds = zip(*shards, strict=True)
        self.table = random_table((sum(sizes), *row), dtype)
        parts = self.table.split(sizes)
        self.source = list(map(stored, parts, itertools.repeat(self.folder), kinds))
        self.budgets = self.bytes_for(cpu, gpu)
        self.feature = fs.Feature(self.source, *self.budgets, self.device, writable=True)
        self.other = fs.Feature(self.source, 0, 0, writable=True)
        self.last_kind = kinds[-1]
        self.has_files = any(size and kind in FILE_KINDS for size, kind in shards)

    @stateful.rule(count=counts, seed=seeds)
    def read(self, count, seed):
        self.recent = self.some_ids(count, seed)
        self.read_again()

    @stateful.rule()
    def read_again(self):
        rows, expected = self.feature.read(self.recent), self.table[self.recent]
        assert_same(rows, expected)
        self.returned.append((rows, expected))
        self.requested += len(rows) if rows.numel() else 0

    @stateful.rule(count=counts, seed=seeds)
    def update(self, count, seed):
        self.write(self.feature, count, seed)

    @stateful.precondition(lambda self: self.last_kind == "npy")
    @stateful.rule(count=counts, seed=seeds)
    def append(self, count, seed):
        rows, first = (
            random_table((count, *self.table.shape[1:]), self.table.dtype, seed),
            len(self.table),
        )
        ids = self.feature.append(rows)
        assert ids.tolist() == list(range(first, first + count))
        self.table, self.recent = torch.cat([self.table, rows]), torch.cat([ids, self.recent])
        self.other = fs.Feature(self.source, 0, 0, writable=True)
        self.has_files = self.has_files or count > 0
        self.read_again()

    @stateful.rule(count=counts, seed=seeds)
    def read_ahead(self, count, seed):
        store = fs.FeatureStore({"x": self.feature}, *self.budgets)
        batches = [self.some_ids(count, seed + i) for i in range(4)]
        for self.recent in store.prefetch(batches, lambda ids: ids):
            self.update(2, seed)
        self.store = store

    @stateful.precondition(lambda self: len(self.returned) > 8)
    @stateful.rule(count=counts, row=row_shapes, dtype=dtypes, kind=st.sampled_from(MEMORY_KINDS))
    def rebind(self, count, row, dtype, kind):
        table = random_table((count, *row), dtype, seed=count)
        source = stored(table, self.folder, kind)
        if self.has_files:
            with pytest.raises(ValueError, match=r"would cut .* from its file"):
                self.feature.update(source)
        else:
            self.table, self.source, self.recent = table, source, self.recent[:0]
            self.feature.update(source)
            self.last_kind = kind
            self.other = fs.Feature(source, 0, 0)

    @stateful.rule(count=counts, seed=seeds)
    def update_through_another_feature(self, count, seed):
        self.write(self.other, count, seed)

    @stateful.rule(cpu=shares, gpu=shares)
    def resize(self, cpu, gpu):
        self.budgets = self.bytes_for(cpu, gpu)
        self.feature.resize(*self.budgets)

    @stateful.invariant()
    def the_books_balance(self):
        stats = self.feature.stats()
        assert stats.rows_requested == self.requested
        assert stats.cpu.memory_bytes <= self.budgets[0]
        assert stats.gpu.memory_bytes <= self.budgets[1]

    def teardown(self):
        if hasattr(self, "feature"):
            self.feature.close()
            assert_same(fs.Feature(self.source).read(), self.table)
        for rows, expected in self.returned:
            assert_same(rows, expected)

    def write(self, feature, count, seed):
        ids = self.some_ids(count, seed)
        values = random_table((len(ids), *self.table.shape[1:]), self.table.dtype, seed + 1)
        feature.update(values, ids)
        for row, value in zip(ids.tolist(), values, strict=True):
            self.table[row] = value
        self.read_again()

    def some_ids(self, count, seed):
        """Half are those read last, which are likely to be cached."""
        fresh = random_ids(len(self.table), count if len(self.table) else 0, seed)
        return torch.cat([self.recent[: count // 2], fresh])[:count]

    def bytes_for(self, *shares):
        return [int(share * self.table.nbytes) for share in shares]


@pytest.mark.parametrize("effort", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_a_feature_is_a_tensor(device, tmp_path, effort):
    settings = hypothesis.settings(
        max_examples=effort * (60 if device == "cpu" else 15),
        stateful_step_count=15,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(
        lambda: FeatureAgainstTensor(device, tmp_path), settings=settings
    )
