"""The page in headless Chromium, against two ranks that train in step."""

import os
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import featstore as fs
from featstore.monitor import MemoryMonitor
from tests.monitor.browser import CHROMIUM, open_page
from tests.monitor.doubles import eventually
from tests.support.ranks import start_ranks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]

NAME = '<img src="x" onerror="document.title = 1"><b>feat</b> &amp;'
NODES = 20_000


def oversleep(folder):
    while (folder / "sleep").exists():
        time.sleep(0.05)


def train(rank, folder):
    store = fs.FeatureStore({NAME: folder / "feat.npy"}, cpu_cache="2MiB")
    graph = fs.Graph.from_edges(*torch.randint(NODES, (2, 5 * NODES)), NODES)
    items = fs.ItemSampler(fs.ItemSet(torch.arange(NODES), names="seeds"), 64, shuffle=True)
    pipe = items.sample_neighbor(graph, [5, 5]).fetch_feature(store, node_feature_keys=[NAME])
    with MemoryMonitor(dist_aggregate_batch_interval=10) as monitor:
        url = monitor.serve(stall_seconds=2)
        if rank == 0:
            (folder / "draft").write_text(url)
            (folder / "draft").rename(folder / "url")
        while True:
            for _ in fs.DataLoader(pipe):
                if rank == 1:
                    oversleep(folder)
                done = torch.tensor(int((folder / "done").exists()))
                dist.all_reduce(done)
                monitor.step()
                if done:
                    return monitor.report()
                time.sleep(0.02)


def test_the_page_follows_a_run_through_stuck_ranks(tmp_path):
    np.save(tmp_path / "feat.npy", np.ones((NODES, 128), np.float32))
    with start_ranks(train, 2, tmp_path, timeout=120) as ranks:
        eventually((tmp_path / "url").exists)
        url = (tmp_path / "url").read_text()
        with open_page(url) as page:

            def expect(*statuses):
                eventually(lambda: page.texts("article .status") == list(statuses))
                assert page.texts("#connection") == ["live"]

            eventually(
                lambda: page.texts("#wait-chart .area") and page.texts("#hit-chart .area"), 90
            )
            expect("running", "running")
            for text, pid in zip(page.texts("article .title"), ranks.pids, strict=True):
                assert f"pid {pid}" in text
            assert len(page.texts("#host-chart .line")) >= 4
            assert page.texts("#features td:first-child") == [NAME]
            assert page.texts("img, #features b") == []

            (tmp_path / "sleep").touch()
            expect("waiting", "stalled")
            [alert] = page.texts(".alert")
            assert alert.startswith("Rank 1 has made no progress")
            assert "in oversleep. Rank 0 is waiting." in alert
            eventually(lambda: page.texts(".alert") != [alert])
            (tmp_path / "sleep").unlink()
            expect("running", "running")

            for rank, statuses in enumerate(
                [("unresponsive", "waiting"), ("waiting", "unresponsive")]
            ):
                os.kill(ranks.pids[rank], signal.SIGSTOP)
                expect(*statuses)
                os.kill(ranks.pids[rank], signal.SIGCONT)
                expect("running", "running")

            requests = [
                event["request"]["url"] for event in page.events("Network.requestWillBeSent")
            ]
            assert f"{url}page.js" in requests
            assert [other for other in requests if not other.startswith((url, "data:"))] == []
            assert page.events("Runtime.exceptionThrown") == page.events("Log.entryAdded") == []

            (tmp_path / "done").touch()
            assert "CPU tier" in ranks.results()[0]
            eventually(lambda: "has ended" in page.texts("#connection")[0])
            assert len(page.texts("article")) == 2
