"""The CUDA device: its page-locking against a model of the driver, and the rest on a card."""

import contextlib
import gc
from unittest import mock

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.runtime.devices import CudaDevice
from tests.support.processes import run_python
from tests.support.tables import assert_same, random_ids, random_table, stored

TABLE = random_table((5000, 100))
IDS = random_ids(5000, 3000)
INVALID_VALUE, ALREADY_REGISTERED = 1, 712


class Driver:
    """Refuses empty and overlapping ranges, and leaves the error for the next launch."""

    def __init__(self):
        self.ranges, self.error = {}, 0
        self.before_unregister = lambda: None

    def cudaHostRegister(self, start, size, flags):
        if any(low < start + size and start < high for low, high in self.ranges.items()):
            self.error = ALREADY_REGISTERED
        elif not size:
            self.error = INVALID_VALUE
        else:
            self.ranges[start] = start + size
            return 0
        return self.error

    def cudaHostUnregister(self, start):
        self.before_unregister()
        del self.ranges[start]
        return 0

    def covers(self, start, size=1):
        return any(low <= start and start + size <= high for low, high in self.ranges.items())

    def launch(self, *args, **options):
        error, self.error = self.error, 0
        if error:
            raise RuntimeError(f"CUDA error {error}")


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch, "ones", driver.launch)
    # As in ATen, which asks about the first byte of the storage, whatever the view.
    monkeypatch.setattr(
        torch.Tensor, "is_pinned", lambda self: driver.covers(self.untyped_storage().data_ptr())
    )
    gc.collect()
    driver.page_lock = CudaDevice(0).page_lock
    return driver


@pytest.fixture
def memory():
    return torch.zeros(1 << 14, dtype=torch.uint8)


def test_views_share_a_registration_until_the_last_is_gone(driver, memory):
    whole, part = driver.page_lock(memory), driver.page_lock(memory[100:200])
    assert driver.ranges == {memory.data_ptr(): memory.data_ptr() + memory.nbytes}
    del whole
    assert driver.covers(memory[100:].data_ptr(), 100)
    del part
    assert not driver.ranges


def test_zero_bytes_need_no_registration(driver, memory):
    assert driver.page_lock(memory[:0]) is not None
    assert (driver.ranges, driver.error) == ({}, 0)


def test_a_range_that_is_locked_only_in_part_is_refused(driver, memory):
    first = driver.page_lock(memory[:9000])
    assert first is not None
    assert driver.page_lock(memory[8000:]) is None
    assert driver.error == 0


def test_memory_that_the_user_pinned_stays_pinned(driver, memory):
    driver.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
    assert driver.page_lock(memory) is not None
    assert (len(driver.ranges), driver.error) == (1, 0)


@pytest.mark.parametrize("start", [0, 4096])
def test_memory_that_the_user_pinned_in_part_is_refused_cleanly(driver, memory, start):
    driver.cudaHostRegister(memory.data_ptr() + start, 4096, 0)
    assert driver.page_lock(memory) is None
    assert driver.error == 0


def test_a_registration_that_is_ending_is_not_relied_on(driver, memory):
    lock, meanwhile = driver.page_lock(memory), []
    driver.before_unregister = lambda: meanwhile.append(driver.page_lock(memory))
    del lock
    driver.before_unregister = lambda: None
    assert meanwhile == [None] or driver.covers(memory.data_ptr(), memory.nbytes)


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


@pytest.mark.gpu
class TestOnACard:
    @pytest.mark.parametrize("gpu_cache", [0, "100kB", "auto"])
    def test_rows_follow_the_ids(self, tmp_path, gpu_cache):
        feature = fs.Feature(stored(TABLE, tmp_path), "100kB", gpu_cache)
        for ids in (IDS, IDS.cuda(), IDS, IDS.cuda()[::2]):
            rows = feature.read(ids)
            assert rows.device == ids.device
            assert_same(rows, TABLE[ids.cpu()])

    def test_shards_on_the_card_and_in_pinned_memory(self, tmp_path):
        first, second, third, fourth = TABLE.chunk(4)
        shards = [first.cuda(), second.pin_memory(), stored(third, tmp_path), fourth.clone()]
        feature = fs.Feature(shards, "100kB", "100kB", writable=True)
        assert_same(feature.read(IDS), TABLE[IDS])
        assert_same(feature.read(IDS.cuda()), TABLE[IDS])
        feature.update(TABLE.flip(0).cuda(), torch.arange(5000).cuda())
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
            np.frombuffer(memoryview(part), np.float32) for part in (array[:3000], array[2000:])
        ]
        features = [fs.Feature(half, 0, 0, "cuda") for half in halves]
        for feature, half in zip(features, halves, strict=True):
            assert_same(feature.read([0, 299_999]), torch.from_numpy(half[[0, 299_999]]))
        assert torch.ones(3, device="cuda").sum() == 3

    def test_closing_unlocks_the_users_memory(self):
        source = TABLE.clone()
        with fs.Feature(source, 0, 0, "cuda") as feature:
            feature.read([0])
            assert source.is_pinned()
        assert not source.is_pinned()

    def test_a_store_starts_cuda_only_at_its_first_read(self):
        code = """
            import torch, featstore as fs
            store = fs.FeatureStore({"x": torch.ones(9)}, device="cuda")
            print(torch.cuda.is_initialized(), store["x"].read([0]).device)
        """
        assert run_python(code).strip() == "False cuda:0"
