import importlib

import pytest

from bench import ROOT
from tests.support.reports import assert_fits_and_ends_with_a_report


@pytest.mark.parametrize(
    ("name", "options", "needs", "least"),
    [
        ("heterogeneous", [], "torch_geometric", 0.8),
        pytest.param("link_prediction", [], "torch_geometric", 0.65, marks=pytest.mark.slow),
        ("pyg_script", [], "torch_geometric", 0.7),
        ("graphbolt_script", [], "featstore", 0.7),
        pytest.param("graphbolt_script", ["--dgl"], "dgl", 0.7, marks=pytest.mark.dgl),
    ],
)
def test_the_example_learns(name, options, needs, least, monkeypatch, capsys):
    pytest.importorskip(needs)
    monkeypatch.syspath_prepend(ROOT / "examples")
    importlib.import_module(name).main(["--nodes", "16000", *options])
    score, report = capsys.readouterr().out.split("\n", 1)
    assert float(score.split()[-1]) > least
    assert_fits_and_ends_with_a_report(report)


@pytest.mark.slow
def test_the_temporal_example_learns_from_disk(real_data, monkeypatch, capsys):
    pytest.importorskip("torch_geometric")
    monkeypatch.syspath_prepend(ROOT / "examples")
    path = real_data / "collegemsg" / "CollegeMsg.txt"
    importlib.import_module("temporal_link_prediction").main([str(path), "--epochs", "1"])
    score, report = capsys.readouterr().out.splitlines()
    assert float(score.split()[-1]) > 0.85
    assert float(report.split()[3]) > 1
