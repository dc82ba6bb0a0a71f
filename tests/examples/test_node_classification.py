import dataclasses
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import featstore as fs
from featstore import cli
from tests.examples.customers import convert_customers
from tests.support.layers import assert_aggregated
from tests.support.reports import assert_fits_and_ends_with_a_report, table

pytest.importorskip("torch_geometric")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.setenv("FEATSTORE_CACHE_DIR", str(tmp_path / "derived"))
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("node_classification")


def printed_accuracy(output):
    return float(re.search(r"^test accuracy: (\d\.\d{3})$", output, re.MULTILINE)[1])


def test_it_learns_a_small_generated_graph_from_disk(example, tmp_path, capsys):
    folder = example.synthetic.write_dataset(tmp_path / "data", nodes=30_000, width=32, classes=4)

    options = ["--cpu-cache", "1MiB", "--epochs", "10", "--save", str(tmp_path / "model.pt")]
    example.main(["--dataset", str(folder), *options])

    output = capsys.readouterr().out
    assert printed_accuracy(output) > 0.8
    *_, whole_run = table(output, "Where the requested rows came from")
    assert sum(float(share.rstrip("%")) for share in whole_run[2:]) == pytest.approx(100, abs=0.2)
    assert_fits_and_ends_with_a_report(output)


@pytest.mark.slow
def test_int8_costs_at_most_half_a_point_of_accuracy(example, tmp_path, capsys):
    wide, narrow = example.synthetic.write_dataset(tmp_path / "wide"), tmp_path / "narrow"
    assert cli.main(["convert", str(wide), "--out", str(narrow), "--dtype", "int8"]) == 0

    def accuracy(folder, seed):
        dataset = fs.open_dataset(folder)
        (task,) = dataset.tasks
        # Ten epochs go as one, as the choice of the best would add more noise than int8 does.
        items = fs.ItemSet(
            tuple(part.repeat(10) for part in task.train_set[:]), ("seeds", "labels")
        )
        dataset.tasks[0] = dataclasses.replace(task, train_set=items)
        torch.manual_seed(seed)
        example.train(dataset, "cpu", epochs=1)
        return printed_accuracy(capsys.readouterr().out)

    before, after = (np.mean([accuracy(f, seed) for seed in range(3)]) for f in (wide, narrow))
    assert before > 0.8
    assert after >= before - 0.005


def test_the_fused_form_has_the_loss_and_gradients_of_the_plain_one(example, tmp_path):
    dataset = fs.open_dataset(example.synthetic.write_dataset(tmp_path / "data", 3000, 32, 4))
    model = example.GraphSAGE(32, 4).eval()

    def learned():
        torch.manual_seed(0)
        (batch,) = example.make_loader(dataset, dataset.tasks[0].train_set, "cpu")
        loss = torch.nn.functional.cross_entropy(model(batch), batch.labels)
        return bool(batch.aggregated_features), loss, torch.autograd.grad(loss, model.parameters())

    whole_numbers = (dataset.feature["feat"].read() * 3).to(torch.int8)
    dataset.feature["feat"].update(whole_numbers.half())
    is_fused, *fused = learned()
    dataset.feature["feat"].update(whole_numbers)  # The example cannot fuse these.
    is_also_fused, *plain = learned()
    assert (is_fused, is_also_fused) == (True, False)
    torch.testing.assert_close(fused, plain)


def test_cora_batches_at_2mib_equal_those_held_in_memory(example, real_data):
    cora = real_data / "cora-ondisk"
    cached = fs.open_dataset(cora, cpu_cache="2MiB")
    whole = torch.from_numpy(np.load(cora / "node-feat.npy"))
    in_memory = dataclasses.replace(cached, feature=fs.FeatureStore({"feat": whole}))

    def batches(dataset):
        torch.manual_seed(0)
        task = dataset.tasks[0]
        sets = task.train_set, task.validation_set, task.test_set
        loaders = [example.make_loader(dataset, items, "cpu", shuffle=True) for items in sets]
        return [batch for _ in range(2) for loader in loaders for batch in loader]

    def tensors(batch):
        layers = [layer.sampled_csc for layer in batch.sampled_subgraphs]
        edges = [part for csc in layers for part in (csc.indptr, csc.indices)]
        rows = batch.aggregated_features["feat"]
        return [batch.seeds, batch.labels, batch.input_nodes, *rows, *edges]

    for ours, expected in zip(batches(cached), batches(in_memory), strict=True):
        torch.testing.assert_close(tensors(ours), tensors(expected), rtol=0, atol=0)
        csc, rows = ours.sampled_subgraphs[0].sampled_csc, whole[ours.input_nodes]
        assert_aggregated(ours.aggregated_features["feat"], rows, csc.indptr, csc.indices)
    stats = cached.feature.stats()
    assert stats.cpu.memory_bytes <= 2 << 20
    assert stats.disk_bytes_read > whole.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_cora_accuracy(example, real_data, capsys, seed):
    cora = str(real_data / "cora-ondisk")
    example.main(["--dataset", cora, "--cpu-cache", "2MiB", "--seed", str(seed)])
    assert printed_accuracy(capsys.readouterr().out) >= 0.78


@pytest.mark.slow
def test_with_no_arguments_it_learns_and_leaves_no_data_behind(tmp_path):
    variables = {"TMPDIR": str(tmp_path), "FEATSTORE_CACHE_DIR": str(tmp_path / "derived")}
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / "node_classification.py"], env=os.environ | variables, text=True
    )
    assert printed_accuracy(output) > 0.8
    assert_fits_and_ends_with_a_report(output)
    assert not list(tmp_path.rglob("*.npy"))


def test_it_learns_a_small_table_beside_a_column_of_large_values(example, tmp_path, capsys):
    convert_customers(tmp_path, "--label-column", "segment")
    assert max(map(len, capsys.readouterr().out.split("\n\n")[-1].splitlines())) <= 100

    example.main(["--dataset", str(tmp_path / "data"), "--epochs", "5"])

    assert printed_accuracy(capsys.readouterr().out) > 0.8


def test_convert_and_the_script_both_say_how_to_name_missing_labels(example, tmp_path, capsys):
    convert_customers(tmp_path)
    assert "--label-column" in capsys.readouterr().out

    with pytest.raises(SystemExit, match="--label-column"):
        example.main(["--dataset", str(tmp_path / "data")])
