"""A child that is forked while the parent's threads are at work."""

import threading

import numpy as np
import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock

import featstore as fs
from featstore_kernels.compiling import inlined
from tests.pipeline import world
from tests.support.processes import run_child
from tests.support.tables import assert_same, random_table
from tests.support.threads import forks_beside_threads, together

pytestmark = forks_beside_threads


@pytest.mark.slow
def test_a_child_runs_the_loader_that_its_parent_is_running(store):
    loader = fs.DataLoader(world.fetched(store))

    def epoch(step=0):
        assert world.check(loader) == 40

    epoch()
    together(lambda: [run_child("fork", epoch) for _ in range(5)], epoch)


@pytest.mark.parametrize("through", ["loader", "prefetch"])
def test_a_child_cannot_go_on_with_its_parents_epoch(store, through):
    if through == "loader":
        batches = iter(fs.DataLoader(world.fetched(store)))
    else:
        batches = store.prefetch(torch.arange(world.NODES).split(100), lambda ids: ids, lookahead=2)
    next(batches)

    def go_on():
        with pytest.raises(RuntimeError, match="begun before this process was forked"):
            list(batches)

    run_child("fork", go_on)
    assert len(list(batches)) == (39 if through == "loader" else 199)


def test_a_child_reads_and_updates_after_the_parent_has_used_its_openmp_threads():
    table, threads = random_table((4000, 256), torch.int32), torch.get_num_threads()
    feature, ids = fs.Feature(table.clone()), np.arange(4000)[::-1]

    def reverse():
        feature.update(table, ids)
        assert_same(feature.read(ids), table)

    torch.set_num_threads(2)
    try:
        feature.read()
        run_child("fork", reverse)
        assert_same(feature.read(), table)
    finally:
        torch.set_num_threads(threads)


def test_a_child_compiles_though_a_thread_was_compiling_at_the_fork(store):
    compiling = threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            compiling.set()
            threading.Event().wait(0.2)

    threading.Thread(target=compile_slowly).start()
    compiling.wait()
    run_child("fork", inlined(lambda: 1))


def test_a_child_shares_no_page_that_the_disk_writes_to(store):
    store["feat"].read([1])
    staging = store["feat"]._cache.tiers.fetcher._reader.engine.staging

    def is_blank():
        assert not staging.any()

    run_child("fork", is_blank)
    assert staging.any()
