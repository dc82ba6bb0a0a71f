import importlib
from pathlib import Path

import numpy as np
import pytest
import torch

import featstore as fs
from tests.support.reports import assert_fits_and_ends_with_a_report

pytest.importorskip("torch_geometric")


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.setenv("FEATSTORE_CACHE_DIR", str(tmp_path / "derived"))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("layerwise_inference")


@pytest.fixture
def data(example, tmp_path):
    return example.synthetic.write_dataset(tmp_path / "data", nodes=12_000, width=32, classes=4)


def test_the_logits_on_disk_equal_full_graph_inference(example, data, tmp_path):
    model = example.GraphSAGE(32, 4)
    model.scale.copy_(torch.linspace(0.1, 1, 32))
    dataset = fs.open_dataset(data, cpu_cache="512KiB")
    example.infer(model, dataset, tmp_path / "logits.npy", "1MiB")

    x, edges = (torch.from_numpy(np.load(data / f"{name}.npy")) for name in ("feat", "edges"))
    hidden = model.convs[0](x * model.scale, edges).relu()
    written = torch.from_numpy(np.load(tmp_path / "logits.npy"))
    torch.testing.assert_close(written, model.convs[1](hidden, edges), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_it_trains_infers_and_keeps_the_files(example, data, tmp_path, capsys):
    output = tmp_path / "out"
    example.main(["--dataset", str(data), "--cpu-cache", "1MiB", "--output", str(output)])

    accuracy, report = capsys.readouterr().out.split("layer-wise test accuracy: ")[1].split("\n", 1)
    assert float(accuracy) > 0.7
    assert_fits_and_ends_with_a_report(report)
    assert np.load(output / "logits.npy").shape == (12_000, 4)
