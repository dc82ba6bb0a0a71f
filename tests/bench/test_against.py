"""`python -m bench.against` at toy size. Its figures mean nothing there."""

import json
import shutil
import subprocess

import psutil
import pytest

from bench import ROOT
from bench.against import __main__ as against
from bench.against.jobs import SUITES

pytestmark = pytest.mark.slow


@pytest.fixture
def commit(monkeypatch):
    """Makes the commit a copy of the checkout, in which `commit` is appended to the package."""
    appended = []

    def export(_, folder):
        for package in ("featstore", "kernels"):
            shutil.copytree(ROOT / package, folder / package, ignore=lambda *_: ["__pycache__"])
        with (folder / "featstore" / "__init__.py").open("a") as file:
            file.writelines(appended)

    monkeypatch.setattr(against, "export", export)
    return appended


def compare(tmp_path, *suites):
    children = set(psutil.Process().children())
    status = against.main(["any", *suites, "--scale", "0.002", "--out", str(tmp_path / "out")])
    assert set(psutil.Process().children()) <= children
    return status, json.loads((tmp_path / "out").read_text())["suites"]


def test_the_ratio_pairs_turns_so_that_shared_noise_cancels():
    pairs = [({"seconds": noise}, {"seconds": 1.1 * noise}) for noise in (1, 5, 2, 9, 1)]
    row = against.summarize("a case", pairs)
    assert (row["commit, ms"], row["checkout, ms"]) == pytest.approx((2000, 2200))
    assert (row["ratio"], row["middle half"]) == (pytest.approx(1.1), "1.100 to 1.100")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["no-such-commit"], "cannot export no-such-commit"), (["HEAD", "dsk"], "no suite named dsk")],
)
def test_a_wrong_argument_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        against.main(arguments)
    assert message in capsys.readouterr().err


def test_an_export_has_the_packages_and_no_benchmarks(tmp_path):
    if subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the repository's history")
    against.export("HEAD", tmp_path / "tree")
    assert {path.name for path in (tmp_path / "tree").iterdir()} == {"featstore", "kernels"}


def test_a_slower_commit_shows_on_its_own_side(commit, tmp_path):
    commit.append(
        "import time, featstore\n"
        "read = featstore.Feature.read\n"
        "featstore.Feature.read = lambda *args: time.sleep(0.005) or read(*args)\n"
    )
    status, suites = compare(tmp_path, "one-row")
    rows = suites["one-row"]["tables"][0]["rows"]
    assert (status, len(rows)) == (0, 3)
    assert all(row["commit, ms"] > 5 > row["checkout, ms"] and row["ratio"] < 1 for row in rows)


def test_a_side_that_fails_is_reported_with_its_output(commit, tmp_path):
    commit.append("raise RuntimeError('a broken commit')\n")
    status, suites = compare(tmp_path, "one-row")
    assert status == 1
    assert "a broken commit" in suites["one-row"]["failures"][0]


def test_every_suite_reports_its_targets(commit, tmp_path):
    pytest.importorskip("torch_geometric")
    status, suites = compare(tmp_path)
    assert (status, list(suites)) == (0, list(SUITES))
    assert all(section["targets"] for section in suites.values())
    assert suites["disk"]["tables"][1]["rows"][-1]["epoch"] == 20
