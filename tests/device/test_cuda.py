"""The CUDA device: on the stand-in and on a card."""

from unittest import mock

import numpy as np
import pytest
import torch

import featstore as fs
from tests.support.processes import run_python
from tests.support.tables import assert_same, random_ids, random_table, stored

TABLE = random_table((500, 100))
IDS = random_ids(500, 300)


def test_devices_that_cannot_be_served(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=r'CUDA is not available.*device="cpu"'):
        fs.Feature(TABLE, device="cuda").read([0])
    with pytest.raises(ValueError, match="not to meta"):
        fs.Feature(TABLE, device="meta").read([0])


def test_the_cpu_may_have_an_index():
    feature = fs.Feature(TABLE, device="cpu:0")
    with mock.patch.object(feature._cache, "open", wraps=feature._cache.open) as opening:
        assert_same(feature.read([3]), TABLE[[3]])
    opening.assert_called_once()


@pytest.mark.parametrize("can_lock", [True, False])
@pytest.mark.parametrize("cache", [0, 300, "auto"])
def test_the_store_hands_rows_over_and_unlocks_all_that_it_locked(cuda, tmp_path, cache, can_lock):
    table = random_table((41, 16), torch.uint8)
    cuda.can_lock = lambda size: can_lock or size != table.nbytes  # It may refuse the user's.
    with fs.Feature([stored(table, tmp_path), table.clone()], cache, cache, "cuda") as feature:
        for _ in range(2):
            rows = feature.read()
            assert_same(rows, table.repeat(2, 1))
        assert cuda.is_kept_for(rows, torch.cuda.current_stream())
        assert feature.stats().pinned_bytes == cuda.locked_bytes
    assert cuda.locked_bytes == 0


def test_a_feature_moves_to_the_gpu_when_rows_are_first_wanted_there(gpu, tmp_path):
    feature = fs.Feature(stored(TABLE, tmp_path))
    assert feature.read([1]).is_cpu
    assert feature.read([1], device=gpu).is_cuda
    assert_same(feature.read([2]), TABLE[[2]])


@pytest.mark.usefixtures("gpu")
class TestOnACard:
    @pytest.mark.parametrize("gpu_cache", [0, "10kB", "auto"])
    def test_rows_follow_the_ids(self, tmp_path, gpu_cache):
        feature = fs.Feature(stored(TABLE, tmp_path), "10kB", gpu_cache)
        for ids in (IDS, IDS.cuda(), IDS, IDS.cuda()[::2]):
            rows = feature.read(ids)
            assert rows.device == ids.device
            assert_same(rows, TABLE[ids.cpu()])

    def test_shards_on_the_card_and_in_pinned_memory(self, tmp_path):
        first, second, third, fourth = TABLE.chunk(4)
        shards = [first.cuda(), second.pin_memory(), stored(third, tmp_path), fourth.clone()]
        feature = fs.Feature(shards, "10kB", "10kB", writable=True)
        assert_same(feature.read(IDS), TABLE[IDS])
        assert_same(feature.read(IDS.cuda()), TABLE[IDS])
        feature.update(TABLE.flip(0).cuda(), torch.arange(500).cuda())
        assert_same(feature.read(IDS.cuda()), TABLE.flip(0)[IDS])

    def test_a_read_waits_for_the_callers_writes_to_a_shard(self):
        source = torch.zeros(100, 4, device="cuda")
        feature = fs.Feature(source, device="cuda")
        feature.read([0])
        torch.cuda._sleep(200_000_000)
        source += 1
        assert feature.read([5]).sum() == 4

    def test_rows_are_not_recycled_under_the_callers_stream(self):
        feature = fs.Feature(TABLE, device="cuda")
        rows = feature.read(IDS)
        torch.cuda._sleep(200_000_000)
        copy = rows.clone()
        del rows
        feature.read(IDS.flip(0))
        assert_same(copy, TABLE[IDS])

    def test_a_read_does_not_wait_for_training(self, tmp_path):
        feature = fs.Feature(stored(TABLE, tmp_path), 0, 0, "cuda")
        feature.read(IDS)
        torch.cuda._sleep(2_000_000_000)
        feature.read(IDS)
        assert not torch.cuda.current_stream().query()

    def test_a_refused_lock_leaves_no_error_behind(self):
        array = TABLE.numpy().copy()
        halves = [
            np.frombuffer(memoryview(part), np.float32) for part in (array[:300], array[200:])
        ]
        features = [fs.Feature(half, 0, 0, "cuda") for half in halves]
        for feature, half in zip(features, halves, strict=True):
            assert_same(feature.read([0, 29_999]), torch.from_numpy(half[[0, 29_999]]))
        assert torch.ones(3, device="cuda").sum() == 3

    def test_closing_unlocks_the_users_memory(self):
        source = TABLE.clone()
        with fs.Feature(source, 0, 0, "cuda") as feature:
            feature.read([0])
            assert source.is_pinned()
        assert not source.is_pinned()


@pytest.mark.gpu
def test_a_store_starts_cuda_only_at_its_first_read(self):
    code = """
        import torch, featstore as fs
        store = fs.FeatureStore({"x": torch.ones(9)}, device="cuda")
        print(torch.cuda.is_initialized(), store["x"].read([0]).device)
    """
    assert run_python(code).strip() == "False cuda:0"
