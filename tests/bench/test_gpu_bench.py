import json
import subprocess
import sys
import time

import pytest
import torch

from bench.gpu import checks
from bench.gpu.__main__ import PARTS, main
from bench.harness import MeasurementError, Run

pytestmark = pytest.mark.slow

STEPS = [step for part in PARTS.values() for step in part]


def results_in(folder):
    (path,) = folder.glob("*.json")
    return json.loads(path.read_text()), path.with_suffix(".log").read_text()


def test_the_toy_run_goes_through_every_part_and_claims_nothing(tmp_path, capsys):
    pytest.importorskip("triton")

    assert main(["--toy", "--out", str(tmp_path / "out")]) == 0

    result, log = results_in(tmp_path / "out")
    assert result["card"] is None
    assert result["label"].startswith("NOT A GPU RESULT")
    assert capsys.readouterr().out.rstrip().endswith(result["label"])
    steps = result["suites"]
    assert list(steps) == STEPS
    assert "Self-test on cuda:0" in log
    assert [row["outcome"] for row in steps["tests"]["tables"][0]["rows"]] == ["skipped"]
    assert not any(step["targets"] for step in steps.values())
    assert all(steps[step]["tables"] for part in ("kernels", "pinned") for step in PARTS[part])
    for step in ("training_from_pinned_memory", "training_from_disk"):
        ours, *others = steps[step]["tables"][0]["rows"]
        assert [row["loss"] for row in others] == pytest.approx([ours["loss"]] * 3, rel=1e-5)
        assert min(ours["gpu hits"], ours["cpu hits"]) > 0
        assert bool(ours["disk hits"]) <= (step == "training_from_disk")


def test_when_time_is_up_every_step_is_still_accounted_for(tmp_path):
    assert main(["--toy", "--minutes", "0", "--out", str(tmp_path)]) == 1
    steps = results_in(tmp_path)[0]["suites"]
    assert list(steps) == STEPS
    for name in set(STEPS) - set(PARTS["sanitizer"]):
        assert "the time was up" in steps[name]["failures"][0]


def test_a_childs_output_is_in_the_log_while_it_runs(tmp_path):
    run = Run(log=tmp_path / "log")
    code = f"print('so far', flush=True); assert 'so far' in open({str(run.log)!r}).read()"
    run.say("earlier")
    assert run.execute([sys.executable, "-c", code]) == "so far\n"


def test_a_child_that_hangs_says_where(tmp_path, monkeypatch):
    def wait(child, seconds=None, wait=subprocess.Popen.wait):
        """The time is up as soon as the child hangs, however slow the machine is."""
        if seconds is None or seconds < 100:
            return wait(child)
        while "hanging" not in run.log.read_text():
            time.sleep(0.01)
        raise subprocess.TimeoutExpired("", seconds)

    monkeypatch.setattr(subprocess.Popen, "wait", wait)
    run = Run(deadline=time.monotonic() + 1000, log=tmp_path / "log")
    code = """if True:
        import resource, time
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def hang():
            print("hanging", flush=True)
            time.sleep(1000)
        hang()
    """
    with pytest.raises(MeasurementError, match=r"the time was up(.|\n)* in hang"):
        run.execute([sys.executable, "-c", code], {"PYTHONFAULTHANDLER": "1"})


def test_the_tests_go_on_after_a_crash_and_after_an_illegal_address(tmp_path, monkeypatch):
    (tmp_path / "test_card.py").write_text("""if True:
        import os, torch

        def test_fails(): assert 1 + 1 == 3
        def test_crashes(): os._exit(7)
        def test_poisons():
            def fail(): raise RuntimeError("an illegal memory access was encountered")
            torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fail
        def test_passes(): assert not torch.cuda.synchronize.__name__ == "fail"
    """)
    monkeypatch.setattr(checks, "_MOST_TEST_PROCESSES", 1)
    run = Run(log=tmp_path / "log")
    run.suite("tests", lambda run: checks.run_tests(run, (str(tmp_path), f"--rootdir={tmp_path}")))
    outcomes = [row["outcome"] for row in run.sections["tests"].tables[0].rows]
    assert outcomes == ["failed", "crashed or hung", "lost CUDA", "passed"]
    assert "assert (1 + 1) == 3" in run.log.read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a card")
def test_without_a_card_it_points_to_the_toy_run(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--out", str(tmp_path)])
    assert "no CUDA card; --toy" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.json"))
