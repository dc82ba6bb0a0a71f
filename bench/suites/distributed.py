"""Four ranks on one host: what reader groups save, and mapped gathers beside `all_to_all`."""

from __future__ import annotations

import gc
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing

import featstore as fs
from bench import workloads
from bench.all_to_all import AllToAll
from bench.harness import Run

RANKS = 4
GROUP_SIZES = (1, 2, 4)
WORKLOAD, WORKLOAD_SCALE = "papers-like", 1 / 4
"""Every rank holds the whole table when it is for itself, so the full size would take 16 GB."""
BUDGETS = {"held whole": 1.01, "25% cached": 0.25}
"""A reader group's budgets together, as a share of the table."""
GATHERED_ROWS = 100_000
WARM_EPOCHS = 3


def main(run: Run) -> None:
    scale = run.scale * WORKLOAD_SCALE
    workloads.load(WORKLOAD, scale)
    results = run.measure(measure, scale=scale, rows=max(int(GATHERED_ROWS * run.scale), 100))

    for name, rows in results["epochs"].items():
        run.table(
            f"{RANKS} ranks on {WORKLOAD} at scale {scale:g}, {name}: the host's totals", rows
        )
        for row in rows[1:]:
            share = row["feature PSS, MB"] / rows[0]["feature PSS, MB"]
            label = f"{name}, G = {row['G']}"
            run.target(f"{label}: memory, times 1/G of G = 1's", share * row["G"], at_most=1.25)
            lost = rows[0]["hit rate, %"] - row["hit rate, %"]
            run.target(f"{label}: points of hit rate lost", lost, at_most=1)
            slowdown = row["epoch, s"] / rows[0]["epoch, s"]
            run.target(f"{label}: epoch, times G = 1's", slowdown, at_most=1.5)

    run.table("Milliseconds for all ranks to gather random 512-byte rows", results["gathers"])
    for row in results["gathers"]:
        ratio = row["all_to_all"] / row["featstore"]
        run.target(f"same-host gathers, G = {row['G']}, times all_to_all", ratio, at_least=3)


def measure(scale: float, rows: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank_main, (Path(folder), scale, rows), nprocs=RANKS, start_method="fork"
        )
        return json.loads(Path(folder, "results.json").read_text())


def join(rank: int, folder: Path, scale: float) -> tuple[workloads.Workload, fs.Graph]:
    """Meets the other ranks in `folder`. Returns the workload, and its graph, which they share."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max((os.cpu_count() or 1) // RANKS, 1))
    dist.init_process_group("gloo", (folder / "meet").as_uri(), rank=rank, world_size=RANKS)
    data = workloads.load(WORKLOAD, scale)
    graph = fs.share_graph(lambda: fs.Graph.from_csc(data.array("indptr"), data.array("indices")))
    return data, graph


def _rank_main(rank: int, folder: Path, scale: float, rows: int) -> None:
    data, graph = join(rank, folder, scale)
    results = {
        "epochs": {
            name: [_epoch(data, graph, size, share) for size in GROUP_SIZES]
            for name, share in BUDGETS.items()
        },
        "gathers": [_gathers(data, size, rows) for size in GROUP_SIZES[1:]],
    }
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


def open_group(
    data: workloads.Workload, graph: fs.Graph, size: int, share: float
) -> tuple[Any, Callable[[], float]]:
    """Returns a feature in reader groups of `size`, and a function that times an epoch on it."""
    path = data.path("features")
    budget = int(share * path.stat().st_size / size)
    feature: Any = fs.Feature(path, budget, group=dist.group.WORLD, read_group_size=size)
    seeds = data.tensor("train_ids")[: data.epoch_batches * data.batch_size]
    pipe = fs.DistributedItemSampler(fs.ItemSet(seeds), data.batch_size, shuffle=True, seed=0)
    pipe = pipe.sample_neighbor(graph, list(workloads.FANOUTS))
    loader = fs.DataLoader(pipe.fetch_feature(fs.FeatureStore({"feat": feature}), ["feat"]))

    def epoch() -> None:
        for _ in loader:
            pass

    return feature, partial(_timed, epoch)


def _epoch(data: workloads.Workload, graph: fs.Graph, size: int, share: float) -> dict[str, float]:
    """An epoch with full caches, and the disk traffic of the first beside it."""
    from featstore.runtime.pages import BufferPool

    feature, time_epoch = open_group(data, graph, size, share)

    def counts() -> np.ndarray[Any, Any]:
        own = feature.stats()
        owner = own if size == 1 else feature.share_stats()
        from_disk = owner.disk.hits + owner.prefetched_rows
        return _total(own.rows_requested, from_disk, own.disk_bytes_read, own.remote_bytes_read)

    time_epoch()
    first = counts()
    for _ in range(WARM_EPOCHS - 1):
        time_epoch()
    before = counts()
    seconds = time_epoch()
    requested, from_disk, disk_bytes, remote_bytes = counts() - before
    with_buffers = _host_memory()
    # Idle buffers, for batches and for requests, do not grow with the table.
    for pool in [pool for pool in gc.get_objects() if issubclass(type(pool), BufferPool)]:
        pool.clear()
    with_feature = _host_memory()
    feature.close()
    return {
        "G": size,
        "feature PSS, MB": (with_feature - _host_memory()) / 1e6,
        "buffers' PSS, MB": (with_buffers - with_feature) / 1e6,
        "hit rate, %": 100 * (1 - from_disk / requested),
        "disk MB, epoch 1": first[2] / 1e6,
        "disk MB, later": disk_bytes / 1e6,
        "sent MB": remote_bytes / 1e6,
        "epoch, s": seconds,
    }


def _gathers(data: workloads.Workload, size: int, rows: int) -> dict[str, float]:
    table, rank = data.array("features", mapped=True), dist.get_rank()
    group, _ = dist.new_subgroups(size)
    each = -(-len(table) // size)
    own = torch.from_numpy(np.array(table[rank % size * each :][:each]))
    exchange = partial(AllToAll(each, group).read, partial(own.index_select, 0))

    batches = torch.from_numpy(np.random.default_rng(rank).integers(len(table), size=(6, rows)))
    result: dict[str, float] = {"G": size, "rows per rank": rows}
    options: Any = {"group": dist.group.WORLD, "read_group_size": size}
    with fs.Feature(data.path("features"), table.nbytes, **options) as feature:
        if not torch.equal(feature.read(batches[0]), exchange(batches[0])):
            raise AssertionError("the two gathers returned different rows")
        for name, read in (("featstore", feature.read), ("all_to_all", exchange)):
            result[name] = 1e3 * statistics.median(_timed(partial(read, i)) for i in batches[1:])
    return result


def _timed(work: Callable[[], object]) -> float:
    """Until the slowest rank has finished."""
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def _host_memory() -> float:
    dist.barrier()
    return float(_total(psutil.Process().memory_full_info().pss)[0])


def _total(*values: float) -> np.ndarray[Any, Any]:
    dist.all_reduce(sums := torch.tensor(values, dtype=torch.float64))
    return sums.numpy()
