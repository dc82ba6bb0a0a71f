"""Two ranks as if on two hosts: each has its own network and processes, joined by a veth pair.

All of it is made inside one throw-away namespace, so the machine's own network is never touched.
"""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import featstore as fs
from tests.support.groups import random_partition, shared_memory_in_use
from tests.support.processes import ROOT
from tests.support.tables import assert_same, random_ids, random_table, stored

ISOLATED = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
TWO_HOSTS = """
set -e
ip link add near type veth peer name far
unshare --net --pid --mount-proc --fork sh -ec '
    touch "$1/apart"
    until ip link set far up 2>/dev/null; do sleep 0.05; done
    ip address add 10.0.0.2/24 dev far
    GLOO_SOCKET_IFNAME=far "$0" -m tests.distributed.test_namespaces 1 "$1"' "$0" "$1" &
until [ -e "$1/apart" ]; do sleep 0.05; done
ip link set far netns $!
ip address add 10.0.0.1/24 dev near
ip link set near up
GLOO_SOCKET_IFNAME=near "$0" -m tests.distributed.test_namespaces 0 "$1"
wait $!
"""
ROWS = 20_000


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    table, world, received = random_table((ROWS, 128)), dist.group.WORLD, 0
    for seed, cpu_cache in enumerate(["auto", "1MiB", 0]):
        options = {"group": world, "partition": random_partition(ROWS, 2, seed), "writable": True}
        with fs.Feature(f"{folder}/table.npy", cpu_cache, **options) as feature:
            assert len(shared_memory_in_use()) <= 1
            ids = random_ids(ROWS, 30_000, rank)
            assert_same(feature.read(ids), table[ids])
            feature.sync()
            table = table.roll(1, 0)
            feature.update(table[rank::2], torch.arange(rank, ROWS, 2))
            feature.sync()
            assert_same(feature.read(), table)
            received += feature.stats().remote_bytes_read
    assert received > 0

    optimizer = fs.SparseSGD(lr=2)
    with fs.Embedding(4, 2, optimizer, std=0, group=world, partition=[1, 3]) as embedding:
        embedding([0, 2 + rank]).sum().backward()
        optimizer.step()
        assert embedding([0, 1, 2, 3])[:, 0].tolist() == [-2, 0, -1, -1]
    dist.destroy_process_group()
    print(f"rank {rank} matched")


@pytest.mark.slow
def test_ranks_in_two_network_namespaces_match_a_single_table(tmp_path):
    probe = [*ISOLATED, "ip", "link", "add", "near", "type", "veth", "peer", "name", "far"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("may not create network namespaces here")
    stored(random_table((ROWS, 128)), tmp_path).rename(tmp_path / "table.npy")
    done = subprocess.run(
        [*ISOLATED, "sh", "-c", TWO_HOSTS, sys.executable, tmp_path],
        env={**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("matched") == 2


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
