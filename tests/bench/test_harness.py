import json
import os
import sys
import time

import psutil
import pytest

from bench import environments, machine, peers, suites
from bench.__main__ import main
from bench.harness import MeasurementError, Run

pytestmark = pytest.mark.slow

GOOD_SUITE = """
def main(run):
    run.table("Speeds", [{"contender": "a", "GB/s": 12.345}, {"contender": "b", "rows": 10000}])
    run.target("reached", 6.0, at_least=5)
    run.target("too slow", 2.0, at_most=1.5)
"""


def test_suites_are_found_and_a_broken_one_fails_alone(tmp_path, monkeypatch, capsys):
    (tmp_path / "a_broken.py").write_text("import no_such_library")
    (tmp_path / "b_good.py").write_text(GOOD_SUITE)
    (tmp_path / "_helper.py").write_text("")
    monkeypatch.setattr(suites, "__path__", [str(tmp_path)])

    assert main(["--out", str(tmp_path / "out.json")]) == 1

    result = json.loads((tmp_path / "out.json").read_text())
    broken, good = result["suites"].values()
    assert "no_such_library" in broken["failures"][0]
    assert [target["met"] for target in good["targets"]] == [True, False]
    assert good["tables"][0]["rows"][0] == {"contender": "a", "GB/s": 12.345}
    assert result["hardware"]["cores"] >= 1
    assert "torch" in result["versions"]
    printed = capsys.readouterr().out
    assert "MISSED  too slow: 2.00 (at most 1.5)" in printed
    assert "1 of 2 targets met, 1 failures" in printed
    assert main(["b_good", "--out", str(tmp_path / "out.json")]) == 0


def test_an_unknown_suite_is_refused_by_name(capsys):
    with pytest.raises(SystemExit):
        main(["gater"])
    assert "no suite named gater" in capsys.readouterr().err


def test_each_measurement_has_a_fresh_process_unless_it_is_reused():
    run = Run()
    fresh = [run.measure("os:getpid") for _ in range(2)]
    assert len({*fresh, os.getpid()}) == 3
    assert run.measure("os:getpid", reuse=True) in fresh
    assert run.measure("os:getpid", reuse=True, env={"OTHER": "1"}) not in fresh
    assert run.measure("os:getenv", env={"COLOUR": "red"}, key="COLOUR") == "red"


def test_a_failed_measurement_shows_its_error():
    with pytest.raises(MeasurementError, match="JSONDecodeError"):
        Run().measure("json:loads", s="{")


def test_the_deadline_stops_a_child_and_starts_no_other():
    run = Run(deadline=time.monotonic() + 0.2)
    with pytest.raises(MeasurementError, match="stopped after"):
        run.execute([sys.executable, "-c", "import time; time.sleep(600)"])
    with pytest.raises(MeasurementError, match="not started"):
        run.measure("os:getpid")


def test_a_child_leaves_no_worker_behind():
    pid = int(Run().execute(["sh", "-c", "sleep 600 & echo $!"]))
    for _ in range(500):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.01)
    pytest.fail(f"process {pid} is still running")


def test_the_commit_is_unknown_without_git(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert machine.describe()["commit"] is None


def test_a_missing_environment_asks_for_micromamba(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(environments.MissingEnvironmentError, match="needs micromamba"):
        environments.interpreter("dgl")


def test_we_are_compared_with_the_best_setting_of_the_best_peer_or_not_at_all():
    def timing(name, *epochs):
        figures = [{"epoch_seconds": s, "rows_per_batch": 1, "batches_timed": 1} for s in epochs]
        settings = dict(zip(["0 workers", "2 workers"], figures, strict=True))
        return peers.Timing.best(name, False, {"settings": settings, "versions": {}})

    first, second, third = peers.PEERS
    timings = [timing(first, 5, 6), timing(second, 9, 3), timing(third, 4, 4)]
    best = peers.fastest(timings)
    assert (best.name, best.setting, best.epoch_seconds) == (second, "2 workers", 3)
    with pytest.raises(MeasurementError, match="no comparison without"):
        peers.fastest(timings[:2])
