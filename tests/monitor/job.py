"""A training job that a test steers through files, and ways to find its server and its report.

Run it with `torchrun -m tests.monitor.job FOLDER`, or call `train` on ranks of your own.
"""

import contextlib
import json
import os
import re
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import torch
import torch.distributed as dist

import featstore as fs
from tests.monitor.doubles import eventually
from tests.support.processes import ROOT

ENVIRONMENT = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}", "GLOO_SOCKET_IFNAME": "lo"}
MARKUP = '</script><!--<img src="x" onerror="document.title = 1"><b>feat</b> &amp; {{run}}'
NODES = 20_000


def obey(rank, folder):
    while (folder / f"sleep-{rank}").exists():
        time.sleep(0.05)
    if (folder / f"raise-{rank}").exists():
        raise ValueError(MARKUP)
    if (folder / f"leave-{rank}").exists():
        sys.exit()


def train(rank, folder):
    """Trains in step with the other ranks until the file "done" appears."""
    store = fs.FeatureStore({MARKUP: folder / "feat.npy"}, cpu_cache="2MiB")
    graph = fs.Graph.from_edges(*torch.randint(NODES, (2, 5 * NODES)), NODES)
    items = fs.ItemSampler(fs.ItemSet(torch.arange(NODES), names="seeds"), 64, shuffle=True)
    pipe = items.sample_neighbor(graph, [5, 5]).fetch_feature(store, node_feature_keys=[MARKUP])
    with fs.MemoryMonitor(dist_aggregate_batch_interval=10) as monitor:
        url = monitor.serve(stall_seconds=2, report=folder / "run.html")
        if rank == 0:
            publish(folder / "url", url)
        while True:
            for _ in fs.DataLoader(pipe):
                obey(rank, folder)
                done = torch.tensor(int((folder / "done").exists()))
                dist.all_reduce(done)
                monitor.step()
                if done:
                    return monitor.report()
                time.sleep(0.02)


def publish(path, text):
    Path(f"{path}.draft").write_text(text)
    os.rename(f"{path}.draft", path)


def published(path):
    eventually(path.exists)
    return path.read_text()


def saved_run(report):
    return json.loads(re.search('type="application/json">(.*?)</script>', report.read_text())[1])


def listening(process):
    connections = getattr(process, "net_connections", None) or process.connections
    return [c.laddr for c in connections() if c.status == psutil.CONN_LISTEN]


def server_of(url):
    address = "127.0.0.1", urlsplit(url).port
    sockets = psutil.net_connections("tcp4")
    [pid] = {c.pid for c in sockets if c.laddr == address and c.status == psutil.CONN_LISTEN}
    return psutil.Process(pid)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def stopping(server):
    """A server stays for a while after a crash, but not after its test."""
    try:
        yield server
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            server.kill()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(dist.get_rank(), Path(sys.argv[1]))
