"""The stand-in for a GPU catches the mistakes it is there for, and the store makes none of them."""

import os

import pytest
import torch

import featstore as fs
from featstore_kernels.gather import SegmentTable, gather, scatter
from tests.support.tables import assert_same, random_table, stored

TABLE = random_table((40, 16), torch.uint8)


def queue_gather(strict, segment):
    out, table = strict.empty((1, 16), torch.uint8), SegmentTable([segment], 16, backend="triton")
    strict.launch(gather, table, strict.upload(torch.tensor([3])), out)
    return out


def test_work_is_done_only_after_a_wait(strict):
    out = queue_gather(strict, strict.upload(TABLE))
    assert len(out.unique()) == 1
    strict.wait()
    assert_same(out, TABLE[[3]])


def test_a_host_buffer_that_is_reused_early_gives_wrong_rows(strict):
    staging = TABLE.clone()
    _lock = strict.page_lock(staging)
    out = queue_gather(strict, staging)
    staging.zero_()
    strict.wait()
    assert not out.any()


@pytest.mark.parametrize("locked_rows", [0, 39, 40])
def test_host_memory_must_be_locked_when_the_kernel_runs(strict, locked_rows):
    locks = [strict.page_lock(TABLE[:locked_rows])]
    queue_gather(strict, TABLE)
    if locked_rows == len(TABLE):
        locks.clear()
    with pytest.raises(AssertionError, match="neither on the GPU nor locked"):
        strict.wait()


def test_queued_work_keeps_no_host_buffer_alive(strict):
    _lock = strict.page_lock(staging := TABLE.clone())
    queue_gather(strict, staging)
    del staging, _lock
    with pytest.raises(AssertionError, match="neither on the GPU nor locked"):
        strict.wait()


def test_the_cpus_kernel_may_not_touch_the_gpus_memory(strict):
    on_gpu = strict.empty((40, 16), torch.uint8)
    for segment, batch in [(on_gpu, TABLE.clone()), (TABLE, on_gpu)]:
        with pytest.raises(AssertionError, match="the CPU's kernel"):
            gather(SegmentTable([segment], 16), torch.arange(3), batch)


@pytest.mark.skipif("NUMBA_BOUNDSCHECK" in os.environ, reason="it races on purpose")
def test_programs_run_out_of_order(strict):
    target, winners = strict.empty((1, 2048), torch.uint8), set()
    values = strict.upload(torch.arange(16, dtype=torch.uint8)[:, None].repeat(1, 2048))
    same_row = strict.upload(torch.zeros(16, dtype=torch.int64))
    for _ in range(6):
        strict.launch(scatter, SegmentTable([target], 2048, backend="triton"), same_row, values)
        strict.wait()
        winners.add(int(target[0, 0]))
    assert len(winners) > 1


@pytest.mark.parametrize("can_lock", [True, False])
@pytest.mark.parametrize("cache", [0, 300, "auto"])
def test_the_store_hands_rows_over_and_unlocks_all_that_it_locked(
    strict, tmp_path, cache, can_lock
):
    strict.can_lock = can_lock
    with fs.Feature([stored(TABLE, tmp_path), TABLE.clone()], cache, cache, "cuda") as feature:
        for _ in range(2):
            rows = feature.read()
            assert_same(rows, TABLE.repeat(2, 1))
        assert strict.holds(rows)
        assert id(rows) in strict.handed_over
        assert feature.stats().pinned_bytes == strict.locked_bytes
    assert strict.locked_bytes == 0


def test_a_feature_moves_to_the_gpu_when_rows_are_first_wanted_there(strict, tmp_path):
    feature = fs.Feature(stored(TABLE, tmp_path))
    assert not strict.holds(feature.read([1]))
    assert strict.holds(feature.read([1], device="cuda"))
    assert_same(feature.read([2]), TABLE[[2]])
