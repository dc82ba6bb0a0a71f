"""How rows become requests, and how a device's prices are corrected."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featstore.storage import reader
from featstore.storage.reader import Disk, DiskCost
from featstore_kernels.disk import FILE, REQUEST, merge_rows


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    rows=st.lists(st.integers(0, 99), min_size=1, max_size=9).map(sorted),
    row_bytes=st.sampled_from([4, 400, 512, 3000]),
    least=st.sampled_from([0, 2000, 9000]),
    added_part=st.sampled_from([0.1, 0.5, 1]),
)
def test_no_other_division_into_requests_costs_less(rows, row_bytes, least, added_part):
    count, overhead, starts = len(rows), int(added_part * least), 128 + np.array(rows) * row_bytes
    offsets, requests = np.empty(count, np.int64), np.empty(count, REQUEST)
    files, work = np.array([(0, 100, -1, 128, 512)], FILE), np.empty((2, count + 1), np.int64)
    limits = least, overhead, 1 << 20
    made = requests[
        : merge_rows(np.array(rows), files, row_bytes, *limits, offsets, requests, work)
    ]

    def cost(cuts):
        parts = np.split(starts, cuts)
        lengths = [-(-(part[-1] + row_bytes) // 512) * 512 - part[0] // 512 * 512 for part in parts]
        return sum(max(least, overhead + length) for length in lengths)

    divisions = (cuts for n in range(count) for cuts in itertools.combinations(range(1, count), n))
    assert np.maximum(least, overhead + made["length"]).sum() == min(map(cost, divisions))
    assert np.array_equal(np.repeat(made["offset"], made["stop"] - made["first"]) + offsets, starts)


def load(disk, real, lengths, monkeypatch, wanted_part=0.1):
    """Runs rounds of requests on a clock that only the pretended device moves."""
    clock = [disk._counted_until]
    monkeypatch.setattr(reader.time, "perf_counter", lambda: clock[0])

    def run():
        clock[0] += real.seconds(lengths)

    for _ in range(400):
        disk.run_timed(run, lengths, wanted_part * lengths.sum())


IDLE = DiskCost(5e-6, 1 / 10e9)


@pytest.mark.parametrize(
    ("real", "length", "change"),
    [
        (IDLE, 500_000, 1),
        (IDLE._replace(per_byte=1 / 4e9), 500_000, 0.4),
        (DiskCost(15e-6, 1e-10), 2000, 3),
    ],
    ids=["as measured", "less bandwidth", "fewer requests"],
)
def test_the_merge_distance_follows_the_device_under_load(monkeypatch, real, length, change):
    load(disk := Disk(IDLE), real, np.full(2000, length), monkeypatch)
    assert disk.cost.merge_distance == pytest.approx(change * IDLE.merge_distance, rel=0.1)


def test_time_spent_copying_rows_is_not_blamed_on_the_device(monkeypatch):
    load(disk := Disk(IDLE), DiskCost(), np.full(200, 500_000), monkeypatch, wanted_part=0.9)
    assert disk.cost == IDLE
