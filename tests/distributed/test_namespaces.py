"""Two ranks as if on two hosts, which share no memory."""

import sys

import pytest
import torch
import torch.distributed as dist

import featstore as fs
from tests.support.groups import random_partition, shared_memory_in_use
from tests.support.hosts import run_on_two_hosts
from tests.support.tables import assert_same, random_ids, random_table, stored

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
    stored(random_table((ROWS, 128)), tmp_path).rename(tmp_path / "table.npy")
    assert run_on_two_hosts("tests.distributed.test_namespaces", tmp_path).count("matched") == 2


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
