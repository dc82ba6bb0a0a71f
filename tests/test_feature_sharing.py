"""One feature, many threads and processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import featstore as fs
from tests.support.processes import run_child, run_python
from tests.support.tables import assert_same, random_ids, random_table, stored
from tests.support.threads import forks_beside_threads, together

TABLE = random_table((4000, 256))


def check_reads(feature, rounds=10, count=3000):
    for seed in range(rounds):
        ids = random_ids(len(TABLE), count, seed)
        rows = feature.read(ids).numpy()
        assert rows.tobytes() == TABLE.numpy()[ids.numpy()].tobytes()


@pytest.mark.parametrize("disturbance", ["none", "resize", "prefetch"])
@pytest.mark.parametrize("cache", [3000, "auto"])
def test_readers_see_each_update_whole_and_at_once(tmp_path, device, cache, disturbance):
    def table_at(version):
        return (torch.arange(80, dtype=torch.int32) + 1000 * version)[:, None].repeat(1, 16)

    shards = [stored(table_at(0)[:70], tmp_path), table_at(0)[70:]]
    store = fs.FeatureStore({"x": shards}, cache, 1000, device, writable=True)
    feature, finished = store["x"], [0]

    def write():
        for version in range(1, 60 if device == "cpu" else 4):
            feature.update(table_at(version), range(80))
            finished[0] = version
            read(version)

    def read(step):
        ids, oldest = random_ids(80, 12, step), finished[0]
        rows = feature.read(ids).cpu()
        version = int(rows[0, 0]) // 1000
        assert version >= oldest
        assert_same(rows, table_at(version)[ids])

    def prefetch(step):
        steps = range(step, step + 3)
        for each in store.prefetch(steps, lambda each: random_ids(80, 12, each)):
            read(each)

    third = {
        "none": read,
        "resize": lambda step: store.resize(500 * (step % 9)),
        "prefetch": prefetch,
    }
    together(write, read, read, third[disturbance])


def test_threads_lose_no_count_and_no_row(tmp_path):
    feature = fs.Feature(stored(TABLE, tmp_path), "1MiB")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check_reads, [feature] * 4))
    assert feature.stats().rows_requested == 4 * 10 * 3000


def test_reads_during_rebinding_see_one_table_or_the_other():
    tables = [torch.zeros(50, 3), torch.ones(70, 9, dtype=torch.int8)]
    feature = fs.Feature(tables[0])

    def read(step):
        rows = feature.read()
        assert_same(rows, tables[rows.dtype == torch.int8])

    together(lambda: [feature.update(tables[i % 2]) for i in range(300)], read, read)


def test_closing_waits_for_readers(tmp_path):
    feature = fs.Feature(stored(TABLE, tmp_path), "1MiB")
    with ThreadPoolExecutor(3) as threads:
        readers = [threads.submit(check_reads, feature, 1000) for _ in range(3)]
        check_reads(feature, 2)
        feature.close()
    assert {str(reader.exception()) for reader in readers} == {"the feature is closed"}


@forks_beside_threads
@pytest.mark.parametrize("cache", [0, "1MiB", "auto"])
def test_a_child_forked_in_the_middle_of_reads(tmp_path, cache):
    feature = fs.Feature(stored(TABLE, tmp_path), cache)
    check_reads(feature, 1)
    together(
        lambda: [run_child("fork", check_reads, feature, 3) for _ in range(2)],
        lambda step: check_reads(feature, 1),
    )


def test_a_store_goes_to_a_spawned_child_and_still_works_here(tmp_path):
    feature = fs.Feature([stored(TABLE[:3000], tmp_path), TABLE[3000:].clone()], "1MiB")
    check_reads(feature, 1)
    run_child("spawn", check_reads, feature, meanwhile=lambda: check_reads(feature))


def test_a_thread_may_outlive_the_main_one():
    code = """
        import threading, torch, featstore as fs
        torch.set_num_threads(2)
        feature = fs.Feature(torch.ones(10_000, 256))
        feature.read()

        def train():
            threading.main_thread().join()
            print(int(feature.read().sum()))

        threading.Thread(target=train).start()
    """
    assert run_python(code).strip() == "2560000"
