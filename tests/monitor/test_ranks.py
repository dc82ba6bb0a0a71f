import mmap
import socket

import pytest
import torch
import torch.distributed as dist

from featstore.monitor import MemoryMonitor
from tests.support.ranks import run_ranks
from tests.support.reports import table

SPIKE_GB = 0.3


def spike_on_rank_one(rank, device):
    torch.zeros(1, device=device)
    monitor = MemoryMonitor(dist_aggregate_batch_interval=2)
    monitor.step()
    if rank == 1:
        torch.ones(int(SPIKE_GB * 1e9), dtype=torch.uint8, device=device)
    before = dist.group.WORLD._get_sequence_number_for_group()
    metrics = monitor.step()
    collectives = dist.group.WORLD._get_sequence_number_for_group() - before
    return metrics, collectives, monitor.report()


@pytest.mark.parametrize(
    ("device", "kind", "label"),
    [
        ("cpu", "host", "host (resident)"),
        pytest.param("cuda", "allocated", "CUDA allocated", marks=pytest.mark.gpu),
    ],
)
def test_every_rank_learns_which_rank_peaked(device, kind, label):
    metrics, collectives, reports = zip(*run_ranks(spike_on_rank_one, 3, device), strict=True)
    key = f"memory/peak_{kind}_mem"
    peaks = [own[key] for own in metrics]
    assert peaks[1] == pytest.approx(peaks[0] + SPIKE_GB, abs=0.03)
    for own in metrics:
        assert own[f"{key}_max"] == peaks[1]
        assert own[f"{key}_max_rank"] == 1
        assert own[f"{key}_min"] == min(peaks)
        assert own[f"{key}_sum"] == pytest.approx(sum(peaks))
        assert own[f"{key}_avg"] == pytest.approx(sum(peaks) / 3)
        assert own[f"memory/current_{kind}_mem_max"] < peaks[1] - 0.9 * SPIKE_GB
    assert collectives == (1, 1, 1)
    assert len(set(reports)) == 1
    [row] = [row for row in table(reports[0], "Memory") if row[0] == label]
    assert row[5:7] == ["1", "2"]  # The rank and the step.


def test_a_rank_keeps_its_number_after_the_group_is_destroyed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: True)
        patch.setattr(dist, "get_rank", lambda: 3)
        monitor = MemoryMonitor()
    assert [worker.rank for worker in monitor.workers()] == [3]


def map_one_file(rank, path):
    if rank == 2:
        socket.gethostname = lambda: "elsewhere"
    monitor = MemoryMonitor()
    monitor.aggregate()  # The first pages in the libraries that it uses.
    before = monitor.aggregate()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        if rank < 2:
            pages[:: mmap.PAGESIZE]
        dist.barrier()
        return {key: value - before[key] for key, value in monitor.aggregate().items()}


def test_a_hosts_total_counts_shared_memory_once_and_leaves_out_other_hosts(tmp_path):
    path = tmp_path / "shared"
    path.write_bytes(bytes(2 * 10**8))
    growth = run_ranks(map_one_file, 3, path)
    assert growth[0]["memory/current_host_mem_sum"] == pytest.approx(0.4, abs=0.05)
    totals = [own["memory/host_total_mem"] for own in growth]
    assert totals == pytest.approx([0.2, 0.2, 0.0], abs=0.05)
    assert growth[2]["memory/host_total_mem_max"] == totals[0]


def monitor_a_subgroup(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        return None
    monitor = MemoryMonitor(1, group)
    if rank == 2:
        torch.ones(10**8, dtype=torch.uint8)
    return monitor.step()["memory/peak_host_mem_max_rank"], [w.rank for w in monitor.workers()]


def test_a_subgroup_reports_global_ranks_and_needs_no_one_else():
    assert run_ranks(monitor_a_subgroup, 3) == [None, (2, [1, 2]), (2, [1, 2])]


def monitor_over_nccl(rank):
    torch.cuda.set_device(rank)
    block = torch.ones(10**8 * (rank + 1), dtype=torch.uint8, device="cuda")
    with MemoryMonitor(1) as monitor:
        monitor.serve()
        dist.all_reduce(block[:1])
        return monitor.step(), monitor.workers()


@pytest.mark.gpu
def test_a_group_with_only_nccl_aggregates_and_finds_its_cards():
    world_size = min(torch.cuda.device_count(), 2)
    for metrics, workers in run_ranks(monitor_over_nccl, world_size, backend="nccl"):
        assert metrics["memory/current_allocated_mem_max_rank"] == world_size - 1
        assert metrics["memory/current_allocated_mem_min"] == pytest.approx(0.1, abs=0.01)
        assert len({gpu.uuid for worker in workers for gpu in worker.gpus}) == world_size
