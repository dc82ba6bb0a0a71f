"""The suites run from end to end at toy size. Their figures mean nothing there."""

import json

import pytest
import torch

from bench import environments, peers, workloads
from bench.__main__ import main
from bench.contenders import ours
from bench.harness import Run
from bench.suites import gather, training

pytestmark = pytest.mark.slow

TOY = 0.002


def run_suite(name, tmp_path):
    out = tmp_path / "out.json"
    assert main([name, "--scale", str(TOY), "--peer-seconds", "0.01", "--out", str(out)]) == 0
    return json.loads(out.read_text())["suites"][name]


@pytest.mark.parametrize("fetch", [False, True])
def test_our_loader_is_timed_on_real_batches(fetch):
    (timing,) = ours.measure("papers-like", TOY, fetch, seconds=0)["settings"].values()
    assert timing["epoch_seconds"] > 0
    assert timing["rows_per_batch"] > 128


def test_our_model_computes_what_pygs_layer_does():
    pytest.importorskip("torch_geometric")
    from bench import model

    batch = next(iter(ours.sampling_pipe(workloads.load("papers-like", TOY))))
    layer, conv = batch.sampled_subgraphs[-1], model.SAGEConv(8, 4)
    x = torch.randn(len(layer.original_row_node_ids), 8)
    torch.testing.assert_close(model._apply(conv, layer, x), conv(*layer.to_pyg(x)))


def test_fused_and_unfused_training_reach_the_same_loss():
    pytest.importorskip("torch_geometric")
    fused, unfused = (training.time_ours(TOY, 0, fused) for fused in (True, False))
    assert fused["loss"] == pytest.approx(unfused["loss"], rel=1e-4)
    assert fused["settings"]["DataLoader"]["rows_per_batch"] > 128


@pytest.mark.parametrize("contender", [*gather.OURS, gather.FRESH, gather.REUSED, gather.COPY])
def test_each_gather_is_checked_and_timed(contender):
    medians = gather.time_cases(contender, [(512, 1), (512, 100), (4, 1000)], 1 << 20, seconds=0)
    assert len(medians) == 3
    assert min(medians) > 0


def test_a_gather_of_wrong_rows_is_not_timed(monkeypatch):
    monkeypatch.setattr(gather, "_our_read", lambda _, table: lambda ids: table[ids - 1])
    with pytest.raises(AssertionError, match="wrong rows"):
        gather.time_cases(gather.TENSOR, [(512, 10)], 1 << 20, seconds=0)


@pytest.mark.parametrize(
    "name", ["gather", "startup", "commands", "distributed", "embedding", "scaling"]
)
def test_a_suite_reports_tables_and_targets(name, tmp_path):
    section = run_suite(name, tmp_path)
    assert section["tables"][0]["rows"]
    assert section["targets"][0]["value"] > 0


@pytest.mark.parametrize("train", [False, True])
def test_the_peers_load_batches_of_about_our_size(train):
    if not all(environments.folder(name).exists() for name in environments.PACKAGES):
        pytest.skip("needs the peers' environments: python -m bench.environments NAME")
    (mine,) = ours.measure("papers-like", TOY, True, seconds=0)["settings"].values()

    timings = peers.time_peers(Run(TOY, peer_seconds=0), "papers-like", train=train)

    assert [timing.name for timing in timings] == list(peers.PEERS)
    for timing in timings:
        assert timing.rows_per_batch == pytest.approx(mine["rows_per_batch"], rel=0.25)


def test_an_append_and_a_whole_conversion_are_timed(tmp_path):
    from bench.suites import append

    append.write_days(str(tmp_path), "csv", 20_000)
    assert min(append.time_both(str(tmp_path), "csv")) > 0
