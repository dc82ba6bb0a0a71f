import errno
import os
import threading
from unittest import mock

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.cache.slots import ClockCache
from featstore.embedding import working_file
from featstore.storage import files
from tests.support.tables import break_rows_from, random_ids
from tests.support.training import rows_of


def counting(rows=3000, width=5, cpu_cache=0, **options):
    """Each value is minus the number of steps that had its row."""
    return fs.Embedding(rows, width, fs.SparseSGD(lr=1), std=0, cpu_cache=cpu_cache, **options)


def step(embedding, ids):
    embedding(ids).sum().backward()
    embedding.optimizer.step()


def assert_counts(embedding, batches):
    counts = torch.bincount(torch.cat(list(batches)), minlength=embedding.num_embeddings)
    assert torch.equal(rows_of(embedding), -counts[:, None].float().expand(-1, 5))


@pytest.mark.parametrize(
    ("rows", "width", "cpu_cache"),
    [(1, 1, 0), (17, 3000, 0), (2000, 1, 0), (3000, 33, 0), (20_000, 16, "2MiB"), (40_000, 2, 0)],
    ids=["one row", "wide", "narrow", "odd", "a budget", "an index on disk"],
)
def test_rows_on_disk_equal_those_in_memory_after_many_rewrites(rows, width, cpu_cache):
    pair = [
        fs.Embedding(rows, width, fs.SparseAdam(0.1), seed=3, cpu_cache=budget)
        for budget in (cpu_cache, "auto")
    ]
    for power, fractions in enumerate(np.random.default_rng(rows).random((8, rows // 2 + 1))):
        for embedding in pair:
            embedding((rows * fractions ** (power % 3 + 1)).astype(int)).sin().sum().backward()
            embedding.optimizer.step()
    assert torch.equal(*map(rows_of, pair))
    stats = pair[0].stats()
    assert stats.cpu.memory_bytes <= stats.cpu.budget_bytes
    assert stats.staging_floor_bytes < (1 if cpu_cache else 2 << 20)


@pytest.mark.parametrize("lack", ["direct transfers", "spare space"])
def test_it_makes_do_without(monkeypatch, lack):
    if lack == "direct transfers":
        monkeypatch.setattr(files, "_open_direct", lambda path: None)
    else:
        monkeypatch.setattr(working_file, "_AMPLE_SPARE", working_file._LEAST_SPARE)
    with counting() as embedding:
        for ids in (batches := random_ids(3000, (10, 1500))):
            step(embedding, ids)
        assert_counts(embedding, batches)


def test_cached_rows_and_new_ones_cost_no_disk_traffic(monkeypatch):
    with fs.Embedding(100_000, 32, fs.SparseAdam(), cpu_cache="4MiB") as embedding:
        monkeypatch.delattr(os, "pwritev")
        for ids in random_ids(4000, (5, 3000)):
            step(embedding, ids * 25)
        assert embedding.stats().disk_requests == 0
        assert embedding.stats().hit_rates["cpu"] > 0.6


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (os, "pwritev", OSError(errno.ENOSPC, "No space left on device")),
        (os, "preadv", OSError(errno.EIO, "Input/output error")),
        (os, "pwritev", KeyboardInterrupt()),
        (working_file.DiskReader, "fetch", KeyboardInterrupt()),
    ],
)
def test_a_failed_transfer_is_raised_and_loses_no_update(monkeypatch, owner, name, error):
    def fail(*args):
        raise error

    with counting() as embedding:
        batches = list(random_ids(3000, (100, 100)))
        for ids in batches[:80]:
            step(embedding, ids)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fail)
            for _ in range(2):
                with pytest.raises(type(error)) as raised:
                    rows_of(embedding)
        assert not isinstance(error, OSError) or "embedding-" in raised.value.filename
        for ids in batches[80:]:
            step(embedding, ids)
        assert_counts(embedding, batches)
        assert embedding._rows.on_disk._clock.leased == 0


def test_interrupts_as_slots_are_taken_lose_no_update_and_no_slot():
    def interrupted(*args, **options):
        reserve(*args, **options)
        raise KeyboardInterrupt

    reserve = ClockCache.reserve
    with counting() as embedding:
        step(embedding, ids := torch.arange(3000))
        pager = embedding._rows.on_disk
        holding = pager.hold(held := np.arange(2900, 3000))
        holding.__enter__()
        for _ in range(3):
            with (
                mock.patch.object(ClockCache, "reserve", interrupted),
                pytest.raises(KeyboardInterrupt),
            ):
                embedding(ids[:150])
            assert_counts(embedding, [ids])
            assert pager._clock.leased == len(held)


def test_a_disk_that_drops_writes_is_found_out(monkeypatch):
    with counting() as embedding:
        monkeypatch.setattr(os, "pwritev", lambda fd, buffers, offset: len(buffers[0]))
        step(embedding, torch.arange(3000))
        with pytest.raises(OSError, match="other rows than it took"):
            rows_of(embedding)


def test_threads_read_while_one_trains_and_prefetches():
    def read(seed):
        for ids in random_ids(3000, (15, 300), seed):
            with torch.no_grad():
                wrong.extend((embedding(3000 + ids) != table[3000 + ids]).nonzero())

    table, wrong = torch.cat([torch.zeros(3000, 5), torch.rand(3000, 5)]), []
    with counting(6000) as embedding:
        embedding.assign(table)
        threads = [threading.Thread(target=read, args=(seed,)) for seed in range(3)]
        for thread in threads:
            thread.start()
        batches = random_ids(3000, (40, 100))
        for ids in embedding.prefetch(batches, lambda ids: ids):
            step(embedding, ids)
        for thread in threads:
            thread.join()
        table[:3000] -= torch.bincount(batches.view(-1), minlength=3000)[:, None]
        assert torch.equal(rows_of(embedding), table)
        assert not wrong


def test_a_prefetch_that_is_left_early_or_overfull_gives_its_slots_back():
    with counting() as embedding:
        batches = [[1], torch.arange(3000), [-1, 3000], [2], [3]]
        for number, _ in enumerate(embedding.prefetch(batches, lambda ids: ids)):
            assert_counts(embedding, [torch.arange(0)])
            if number == 2:
                break
        assert embedding._rows.on_disk._clock.leased == 0


def test_a_forked_child_cannot_touch_its_parents_file():
    with counting() as embedding:
        if (child := os.fork()) == 0:
            try:
                embedding([0])
            except RuntimeError as error:
                os._exit("forked process" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def test_assign_reaches_a_gpus_cache(gpu):
    with counting(500, device=gpu, gpu_cache=4000) as embedding:
        step(embedding, ids := torch.arange(30))
        embedding.assign(table := torch.rand(500, 5))
        assert torch.equal(embedding(ids).cpu(), table[ids])


def test_a_prefetch_outlives_a_failed_read_and_the_embedding(monkeypatch):
    batches = random_ids(3000, (60, 20))
    with counting() as embedding:
        step(embedding, torch.arange(3000))
        ready = embedding.prefetch(batches, lambda ids: ids, lookahead=2)
        with monkeypatch.context() as patch:
            break_rows_from(0, patch)
            next(ready)
        before = embedding.stats().prefetched_rows
        for _ in range(30):
            next(ready)
        assert embedding.stats().prefetched_rows > before + 200
    assert len(list(ready)) == 29
