import pytest

from bench import disk, workloads
from bench.suites import budgets, dependency, reads

pytestmark = pytest.mark.slow

SCALE = 0.01


@pytest.fixture(autouse=True)
def _own_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FEATSTORE_BENCH_DIR", str(tmp_path_factory.getbasetemp() / "disk-suites"))


@pytest.mark.parametrize("device", ["free", "SSD"])
def test_epochs_report_their_traffic(device):
    rows = disk.time_epochs("papers-like", SCALE, share=0.1, epochs=2, device=device)
    assert [row["epoch"] for row in rows] == [1, 2]
    assert all(row["requests"] > 0 and row["GB read"] > 0 for row in rows)


def test_a_curve_has_a_rate_per_budget():
    rates = budgets.time_curve(budgets.UNIFORM, SCALE, seconds=0.01)
    assert len(rates) == len(budgets.SHARES)
    assert min(rates) > 0


def test_reads_are_set_beside_the_disks_limits():
    path = str(workloads.load("papers-like", SCALE).path("features"))
    rows = reads.time_reads(path, "threads", SCALE)
    assert all(row["rows/s"] > 0 and row["disk GB/s"] > 0 for row in rows)


def test_each_dependency_is_set_beside_independent_batches():
    rows = dependency.count_bytes("papers-like", SCALE)
    assert [row["batch_dependency"] for row in rows] == [*dependency.DEPENDENCIES] * 2
    assert rows[0]["% saved, GB wanted"] == 0 < rows[0]["GB wanted"] <= rows[0]["GB read"]
