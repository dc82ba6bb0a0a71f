"""Output buffers are pooled, yet a returned tensor is the caller's."""

import pickle

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.runtime import pages
from tests.support.processes import run_python
from tests.support.tables import assert_same, random_ids, random_table, stored

TABLE = random_table((1000, 1024), torch.int32)
IDS = random_ids(1000, 500)


@pytest.mark.parametrize(
    ("keep", "restore"),
    [
        (lambda rows: rows, lambda rows: rows),
        (lambda rows: rows.T, lambda view: view.T),
        (lambda rows: rows.numpy(), torch.from_numpy),
        (torch.utils.dlpack.to_dlpack, torch.utils.dlpack.from_dlpack),
        (
            lambda rows: rows.untyped_storage(),
            lambda storage: torch.empty(0, dtype=torch.int32).set_(storage).view(500, 1024),
        ),
        (lambda rows: rows.share_memory_(), lambda rows: rows),
        (pickle.dumps, pickle.loads),
    ],
    ids=["tensor", "view", "array", "dlpack", "storage", "shared", "pickle"],
)
def test_any_reference_keeps_the_rows(keep, restore):
    with fs.Feature(TABLE) as feature:
        kept = keep(feature.read(IDS))
        for seed in range(1, 10):
            feature.read(random_ids(1000, 500, seed))
    del feature
    assert_same(restore(kept), TABLE[IDS])


def test_rows_saved_for_backward_are_kept():
    table, weight = torch.rand(1000, 1024), torch.ones(500, 1024, requires_grad=True)
    feature = fs.Feature(table)
    loss = (feature.read(IDS) * weight).sum()
    feature.read(IDS.flip(0))
    loss.backward()
    assert_same(weight.grad, table[IDS])


@pytest.mark.parametrize("kind", ["tensor", "npy"])
@pytest.mark.parametrize("cache", [20_000, "auto"])
def test_writing_to_the_rows_changes_no_table(tmp_path, device, kind, cache):
    feature = fs.Feature(stored(TABLE[:30], tmp_path, kind), cache, cache, device)
    for _ in range(2):
        feature.read().zero_()
    assert_same(feature.read(), TABLE[:30])


def test_a_dead_buffer_is_used_again():
    feature = fs.Feature(TABLE)
    assert len({feature.read(IDS[:count]).data_ptr() for count in (450, 500, 400, 480)}) == 1
    assert feature.stats().output_bytes < 2 * TABLE[IDS].nbytes


def test_idle_buffers_are_bounded_and_freed_on_close():
    feature = fs.Feature(TABLE)
    held = [feature.read(IDS) for _ in range(50)]
    assert feature.stats().output_bytes >= 50 * held[0].nbytes
    held.clear()
    assert feature.stats().output_bytes <= 10 * TABLE[IDS].nbytes
    feature.close()
    assert feature.stats().output_bytes == 0


@pytest.mark.parametrize("size", [0, 1, 4097, pages.HUGE_PAGE + 1])
def test_pages_are_zero_aligned_and_exact(size):
    array = pages.zeros(size, np.int16)
    assert array.shape == (size,)
    assert not array.any()
    assert array.ctypes.data % 4096 == 0 or not size


@pytest.mark.slow
@pytest.mark.parametrize("width", [4, 512])
def test_resident_memory_keeps_within_the_budget(tmp_path, width):
    code = """
        import re, sys, torch, featstore as fs

        def resident():
            return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

        def epoch(feature):
            for _ in range(reads):
                feature.read(torch.randint(len(feature) // 4, (20_000,)))
            return resident()

        source, reads = fs.RawFile(sys.argv[1], torch.uint8, int(sys.argv[2])), 10
        with fs.Feature(source, "1MiB") as warm_up:
            epoch(warm_up)
        before, feature, reads = resident(), fs.Feature(source, "32MiB"), 60
        sizes = [epoch(feature) - before for _ in range(4)]
        print(sizes[1], sizes[-1], feature.stats().output_bytes)
    """
    with open(tmp_path / "table", "wb") as file:
        file.truncate(1 << 29)
    early, late, outputs = map(int, run_python(code, tmp_path / "table", width).split())
    scratch = 6 << 20
    assert 16 << 20 < late <= (32 << 20) + outputs + scratch
    assert late <= early + scratch
