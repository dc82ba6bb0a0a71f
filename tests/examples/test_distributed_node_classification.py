import os
import re
import runpy
import subprocess
import sys

import pytest

from tests.examples.customers import convert_customers
from tests.monitor.job import saved_run
from tests.support.processes import ROOT

pytest.importorskip("torch_geometric")
SCRIPT = ROOT / "examples" / "distributed_node_classification.py"
TORCHRUN = (
    "-m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 "
    "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "options", "partition"),
    [
        ("", "--ranks 2 --shares 1 3 --learn-embeddings --cpu-cache 2MiB", "[15000, 45000]"),
        (TORCHRUN, "--read-group-size 1 --page --report run.html", "[60000]"),
    ],
    ids=["spawn", "torchrun"],
)
def test_it_learns_and_reports_every_rank(tmp_path, launcher, options, partition):
    write_dataset = runpy.run_path(SCRIPT.with_name("synthetic.py"))["write_dataset"]
    data = write_dataset(tmp_path / "data", nodes=60_000, width=32, classes=4)
    arguments = ["--dataset", data, "--device", "cpu", "--epochs", "12", *options.split()]
    variables = {"FEATSTORE_CACHE_DIR": str(tmp_path / "derived"), "GLOO_SOCKET_IFNAME": "lo"}

    output = subprocess.check_output(
        [sys.executable, *launcher.split(), SCRIPT, *arguments],
        env=os.environ | variables,
        cwd=tmp_path,
        text=True,
    )

    assert partition in output
    assert float(re.search(r"^test accuracy: (.*)$", output, re.MULTILINE)[1]) > 0.8
    assert "peak" in output
    assert output.count("live page: http://") == options.count("--page")
    if "--report" in options:
        statuses = [worker["status"] for worker in saved_run(tmp_path / "run.html")["workers"]]
        assert statuses == ["finished", "finished"]


@pytest.mark.slow
def test_it_learns_from_fewer_nodes_than_one_batch(tmp_path):
    data = convert_customers(tmp_path, "--label-column", "segment")
    variables = {"FEATSTORE_CACHE_DIR": str(tmp_path / "derived"), "GLOO_SOCKET_IFNAME": "lo"}

    output = subprocess.check_output(
        [sys.executable, SCRIPT, "--dataset", data, "--device", "cpu", "--epochs", "10"],
        env=os.environ | variables,
        text=True,
    )

    assert float(re.search(r"^test accuracy: (.*)$", output, re.MULTILINE)[1]) > 0.8
