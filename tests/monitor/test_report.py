"""The text of `report()` and `featstore top`."""

import re
import socket
import time
from dataclasses import replace

import pytest

from featstore.cli import main
from featstore.cli.top import fetch_workers
from featstore.monitor import FeatureUsage, Gauge, GpuStats, MemoryMonitor, Traffic
from featstore.monitor.memory import KINDS
from featstore.monitor.report import format_report
from featstore.monitor.traffic import rates_of
from tests.monitor.doubles import eventually
from tests.support.reports import assert_fits, table

NOON = time.mktime((2100, 1, 1, 12, 0, 0, 0, 0, -1))


@pytest.fixture
def worker():
    waits = {"sample": 0.2, "fetch": 0.6}
    recent = Traffic(2, 5, {"cpu": 3, "disk": 1}, 8 * 10**8, waits, 11, 3, read_ahead_hits=2)
    total = recent + Traffic(598, 55, {"gpu": 4})
    return replace(
        MemoryMonitor().workers()[0],
        steps=70,
        host_held_bytes=1500,
        host_capacity_bytes=25 * 10**9,
        memory=dict.fromkeys(KINDS, Gauge(1500, 2_340_000, 2_340_000, NOON, 42, NOON, 42)),
        recent_rates=rates_of(recent),
        total_rates=rates_of(total),
    )


def feature(label, size=0, rows=0, **shares):
    sizes = {"gpu": 0, "cpu": size}
    return FeatureUsage(label, sizes, sizes, {"cpu": rows}, 0, label, shares)


def test_each_figure_has_its_period_and_a_unit_that_suits_it(worker):
    report = format_report([worker])
    assert table(report, "Speed") == [
        ["0", "last 2 s", "2.5", "150%", "400 MB/s", "40%", "fetch 30%, sample 10%"],
        ["0", "whole run, 10 min", "0.1", "0%", "1.33 MB/s", "0%"],
    ]
    assert table(report, "Where") == [
        ["0", "last 2 s", "0.0%", "25.0%", "50.0%", "25.0%"],
        ["0", "whole run, 10 min", "50.0%", "12.5%", "25.0%", "12.5%"],
    ]
    assert ["pinned", "1.5 kB", "2.34 MB", "42", "12:00:00"] in table(report, "Memory")


def test_a_ranks_peak_is_the_whole_runs_after_a_reset(worker):
    gauge = Gauge(1500, 2000, 9000, NOON + 60, 69, NOON, 42)
    report = format_report([replace(worker, memory=dict.fromkeys(KINDS, gauge))])
    assert table(report, "Ranks")[0][-3:] == ["9 kB", "42", "12:00:00"]
    assert ["pinned", "1.5 kB", "2 kB", "69", "12:01:00", "9 kB"] in table(report, "Memory")


def test_a_feature_is_summed_over_the_ranks(worker):
    first = replace(worker, features=[feature("x", 400, 30, cpu=1, disk=0), feature("idle")])
    second = replace(worker, rank=1, features=[feature("x", 800, 10, cpu=0, disk=1)])
    assert table(format_report([first, second]), "Features") == [
        ["x", "0 B", "1.2 kB", "-", "75.0%", "-", "25.0%"],
        ["idle", "0 B", "0 B", "-", "-", "-", "-"],
    ]


@pytest.mark.parametrize(
    ("status", "error", "ending"),
    [
        ("finished", None, "finished"),
        ("failed", "KeyError: 3\nmore", "failed at train.py:7 in f with KeyError: 3"),
        ("lost", None, "was lost (killed or cut off)"),
        ("terminated", None, "was stopped after another rank's crash"),
        ("unresponsive", None, "has stopped reporting"),
    ],
)
def test_a_dead_rank_has_its_ending_and_peaks_but_no_rate_or_size(worker, status, error, ending):
    memory = dict.fromkeys(KINDS, Gauge(9 * 10**9, 10**10, 10**10, NOON, 69, NOON, 69))
    dead = replace(worker, rank=1, status=status, error=error, heard_time=NOON + 1, memory=memory)
    dead = replace(dead, location="train.py:7 in f")
    report = format_report([worker, dead])
    note = f"Rank 1 {ending}. It was last heard at 12:00:01, after step 70."
    assert " ".join(report.split()).endswith(note)
    assert table(report, "Ranks")[1][3:] == [status, "70", "-", "10 GB", "69", "12:00:00"]
    assert {row[0] for title in ("Speed", "Where") for row in table(report, title)} == {"0"}
    assert "9 GB" not in report
    assert not re.search("Speed|9 GB", format_report([dead]))


def test_a_stuck_or_compiling_rank_gets_a_line(worker):
    stuck = replace(worker, status="stalled", idle_seconds=12, location="train.py:7 in f")
    busy = replace(stuck, rank=1, status="compiling", compiling="Numba")
    assert format_report([stuck, busy]).splitlines()[-2:] == [
        "Rank 0 is stalled at train.py:7 in f, with no progress for 12 s.",
        "Rank 1 is compiling kernels with Numba.",
    ]


def test_a_large_job_with_long_names_fits_100_columns_and_loses_no_text(worker):
    stages = {f"a_stage_with_a_long_name_{number}": 0.1 for number in range(9)}
    rates = rates_of(Traffic(1, 10**6, {"gpu": 1}, 10**11, stages, cpu_seconds=256))
    card = GpuStats(f"GPU-{'0' * 36}", "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition")
    large = replace(
        worker,
        rank=1023,
        pid=4194303,
        host="Z" * 253 + "\x1b[2J\n",
        steps=10**9,
        memory=dict.fromkeys(KINDS, Gauge(1_230_000, 1_230_000, 1_240_000, 1e9, 10**9)),
        gpus=[replace(card, memory_total_bytes=141 * 10**9)] * 8,
        features=[feature(f"{'Q' * 99}{number}", 10**9, 1, gpu=1) for number in range(30)],
        recent_rates=rates,
    )
    failed = replace(large, rank=7, status="failed", error="word " * 400)
    report = format_report([large, failed])
    assert_fits(report)
    assert all(line.isprintable() for line in report.splitlines())
    assert (report.count("Z"), report.count("word")) == (3 * 253, 400)
    assert all(f"{stage}10%" in "".join(report.split()) for stage in stages)
    assert "and 20 more" in report


def test_top_takes_an_address_in_any_form(capsys):
    with MemoryMonitor() as monitor:
        url = monitor.serve()
        port = re.search(r":(\d+)", url)[1]
        eventually(lambda: fetch_workers(url))
        for address in (url, f"localhost:{port}", f"127.0.0.1:{port}/", port):
            assert main(["top", address]) == 0
            assert table(capsys.readouterr().out, "Ranks")[0][0] == "0"


def test_top_says_in_one_line_that_there_is_no_page(capsys):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        port = unserved.getsockname()[1]
        assert main(["top", str(port)]) == 1
    assert capsys.readouterr().err == (
        f"featstore top: no live page at http://127.0.0.1:{port}: "
        "has the job ended, or not called serve()?\n"
    )


@pytest.mark.parametrize("address", ["", "0", "70000", "localhost:port", "file:///report.html"])
def test_top_names_a_bad_address(address, capsys):
    assert main(["top", address]) == 1
    assert f"HOST:PORT or a port from 1 to 65535, not {address!r}" in capsys.readouterr().err
