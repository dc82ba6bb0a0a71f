"""What the suites on disk share: the device's limits, a slower device, and timed epochs."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from bench import workloads

THROTTLES = {"SSD": (1.5e9, 158e3), "cloud": (1e9, 16e3)}
"""Bytes and requests per second, by the name of a slower device. Any other name is the real one."""


def measure_limits(path: str, seconds: float = 0.5) -> dict[str, float]:
    """The best rates of direct reads with a full queue and no rows to copy."""
    from featstore.storage.files import FileShard, open_file
    from featstore.storage.reader import Engine
    from featstore_kernels.disk import REQUEST

    shard, engine = open_file(path, writable=False), Engine(16 << 20, 1)
    assert isinstance(shard, FileShard)
    rng, nothing = np.random.default_rng(0), np.empty(0, np.int64)

    def rate(length: int, draw_offsets: Callable[[], Any]) -> float:
        durations, done = [], 0
        while sum(durations[1:]) < seconds:
            offsets = draw_offsets()  # New ones each time, as a device may cache the old.
            requests = np.zeros(len(offsets), REQUEST)
            requests["fd"], requests["offset"] = shard.fd, offsets
            requests["length"] = requests["needed"] = length
            start = time.perf_counter()
            engine.run(requests, nothing, nothing)
            durations.append(time.perf_counter() - start)
            done += len(requests) * (len(durations) > 1)  # The first round warms up.
        return done / sum(durations[1:])

    def scattered() -> Any:
        return np.sort(rng.integers(shard.size // sector, size=10_000)) * sector

    def consecutive() -> Any:
        count = min(blocks := shard.size // block, 512)
        return (rng.integers(blocks - count + 1) + np.arange(count)) * block

    sector, block = max(shard.sector, 512), min(1 << 20, shard.size // 4096 * 4096)
    return {
        "requests_per_second": rate(sector, scattered),
        "bytes_per_second": block * rate(block, consecutive),
    }


def cold_memmap_rate(path: str, seconds: float) -> float:
    """Random rows per second from `np.memmap`, starting with none in the page cache."""
    workloads.drop_page_cache(Path(path))
    table, rng = np.load(path, mmap_mode="r"), np.random.default_rng(0)
    start, rows = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        rows += len(table[rng.integers(len(table), size=64)])
    return rows / elapsed


@contextlib.contextmanager
def throttled(device: str) -> Iterator[None]:
    """Makes each request take the longer of its two shares of one device's time."""
    from featstore.storage.reader import Engine

    if device not in THROTTLES:
        yield
        return
    bytes_per_second, requests_per_second = THROTTLES[device]
    run, lock, busy_until = Engine.run, threading.Lock(), 0.0

    def run_slowly(engine: Engine, requests: Any, *rest: Any) -> Any:
        nonlocal busy_until
        cost = np.maximum(requests["length"] / bytes_per_second, 1 / requests_per_second).sum()
        with lock:
            end = busy_until = max(busy_until, time.perf_counter()) + cost
        result = run(engine, requests, *rest)
        time.sleep(max(end - time.perf_counter(), 0))
        return result

    with mock.patch.object(Engine, "run", run_slowly):
        yield


def resident_bytes(field: str = "VmRSS") -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def one_epoch_pipe(data: workloads.Workload, with_labels: bool = False) -> Any:
    """A pipe whose own epoch is the workload's, so that timings include the boundaries."""
    sampler = one_epoch_items(data, with_labels)
    return sampler.sample_neighbor(graph_of(data), list(workloads.FANOUTS))


def graph_of(data: workloads.Workload) -> Any:
    import featstore as fs

    return fs.Graph.from_csc(data.tensor("indptr"), data.tensor("indices"))


def one_epoch_items(data: workloads.Workload, with_labels: bool = False) -> Any:
    import featstore as fs

    shuffled = np.random.default_rng(0).permutation(data.array("train_ids"))
    seeds = torch.from_numpy(shuffled[: data.batch_size * data.epoch_batches])
    items = fs.ItemSet(seeds)
    if with_labels:
        items = fs.ItemSet((seeds, data.tensor("labels")[seeds]), names=("seeds", "labels"))
    return fs.ItemSampler(items, data.batch_size, shuffle=True, seed=0)


def time_epochs(
    workload: str,
    scale: float,
    share: float,
    epochs: int,
    device: str = "free",
    path: str = "",
    tree: str = "",
) -> list[dict[str, Any]]:
    """The first rows of `run_epochs`. In a new process, `tree` can give another commit's source."""
    if tree:
        assert "featstore" not in sys.modules
        sys.path[:0] = [tree, f"{tree}/kernels"]
    with throttled(device), contextlib.closing(run_epochs(workload, scale, share, path)) as rows:
        return list(itertools.islice(rows, epochs))


def time_merge_distances(
    workload: str, scale: float, share: float, device: str
) -> list[dict[str, Any]]:
    """An epoch with the automatic choice of requests, and with fixed distances around its own."""
    from featstore.storage.reader import DiskCost, DiskReader, _measured

    with throttled(device), contextlib.closing(run_epochs(workload, scale, share)) as epochs:
        next(epochs)
        rows = [{"merge distance": "automatic", **next(epochs)}]
        cost = next((disk.cost for disk in _measured.values()), DiskCost())
        for part in (1 / 8, 1 / 4, 1 / 2, 1, 2):
            fixed = DiskCost(part * cost.per_request, cost.per_byte, added_part=1)
            with mock.patch.object(DiskReader, "cost", fixed):
                rows.append({"merge distance": fixed.merge_distance, **next(epochs)})
        return [*rows, {"merge distance": "automatic", **next(epochs)}]


def write_narrowed(source: str, path: str, dtype: str) -> None:
    from featstore.datasets.array_files import ArrayFile, write_npy
    from featstore.datasets.narrowing import Narrowed

    write_npy(Path(path), Narrowed(ArrayFile(Path(source)), dtype).chunks())


def time_packing(workload: str, scale: float, path: str, device: str) -> dict[str, float]:
    """Packs the table at `path`. Only its reads are throttled."""
    import featstore as fs

    pipe = one_epoch_pipe(workloads.load(workload, scale))
    workloads.drop_page_cache(Path(path))
    Path("/proc/self/clear_refs").write_text("5")
    baseline, start = resident_bytes(), time.perf_counter()
    with throttled(device), fs.FeatureStore({"feat": path}, cpu_cache=0) as store:
        (copy,) = fs.pack(pipe.fetch_feature(store, ["feat"]))
    seconds, peak = time.perf_counter() - start, resident_bytes("VmHWM") - baseline
    workloads.drop_page_cache(copy)
    return {"seconds": seconds, "GB written": copy.stat().st_size / 1e9, "peak MB": peak / 1e6}


def run_epochs(
    workload: str, scale: float, share: float, path: str = ""
) -> Generator[dict[str, Any], None, None]:
    """Yields the figures of each epoch from a cold start.

    The budget is `share` of the table as float32, whatever it is stored as.
    """
    import featstore as fs

    data = workloads.load(workload, scale)
    table, pipe = Path(path or data.path("features")), one_epoch_pipe(data)
    num_rows, width = len(np.load(table, mmap_mode="r")), _stored_rows(table, [0]).size
    _load_kernels(pipe, num_rows, table.parent)
    workloads.drop_page_cache(table)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    baseline = resident_bytes() - fs.DataLoader(pipe).stats().scratch_bytes

    budget = int(share * num_rows * width * 4)
    start, before = time.perf_counter(), fs.Stats()
    with fs.FeatureStore({"feat": table}, cpu_cache=budget) as store:
        loader = fs.DataLoader(pipe.fetch_feature(store, ["feat"]))
        for epoch in itertools.count(1):
            for batch in loader:
                ids, rows = batch.input_nodes[-2:].clone(), batch.node_features["feat"][-2:].clone()
            del batch
            seconds, after = time.perf_counter() - start, store.stats()
            # A mapping that stayed open would add the pages that it touches to resident memory.
            if not np.array_equal(_stored_rows(table, ids.numpy()), rows.numpy()):
                raise AssertionError("the loader returned wrong rows")
            extras = after.output_bytes + after.staging_floor_bytes + loader.stats().scratch_bytes
            yield {
                "epoch": epoch,
                "seconds": seconds,
                "GB read": (after.disk_bytes_read - before.disk_bytes_read) / 1e9,
                "requests": after.disk_requests - before.disk_requests,
                "rows read ahead": after.prefetched_rows - before.prefetched_rows,
                "rows waited for": after.disk.hits - before.disk.hits,
                "resident MB": (resident_bytes() - baseline) / 1e6,
                "peak MB": (resident_bytes("VmHWM") - baseline) / 1e6,
                "budget + extras, MB": (budget + extras) / 1e6,
            }
            start, before = time.perf_counter(), after


def _stored_rows(table: Path, ids: Any) -> Any:
    rows = np.load(table, mmap_mode="r")[ids]
    return rows["int8"] * rows["scale"][:, None] if rows.dtype.names else rows


def _load_kernels(pipe: Any, num_rows: int, folder: Path) -> None:
    """Runs the same code on a scrap of a table, so that no timing includes compiling."""
    import featstore as fs

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        fs.Feature.create(path := Path(scratch, "scrap.npy"), (num_rows, 1), torch.uint8).close()
        store = fs.FeatureStore({"feat": path}, cpu_cache=num_rows * 9 // 10)
        next(iter(fs.DataLoader(pipe.fetch_feature(store, ["feat"]), lookahead=1)))
    pipe.set_epoch(0)
