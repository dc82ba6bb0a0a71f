"""Learns which rows a pipeline is likely to read, and writes the packed copies of its features."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

from featstore.cache.placement import FrequencyCounter
from featstore.cache.row_cache import RowCache
from featstore.datasets.lazy_array import progress
from featstore.dtypes import Ids
from featstore.ids import ShardMask
from featstore.pipeline.loader import DataLoader
from featstore.pipeline.pipe import Pipe
from featstore.pipeline.stages import Job, Schedule, wanted_ids
from featstore.runtime import pages
from featstore.runtime.devices import HOST
from featstore.runtime.threads import ThreadGroup, Workers
from featstore.storage import packed
from featstore.storage.atomic import drafting
from featstore.storage.files import FileShard
from featstore.storage.packed import LEFT_OUT, ZONES, Zones
from featstore.storage.source import LOADING_STAGING, Fetcher, RowSource
from featstore.store import FeatureKey
from featstore_kernels.threads import limit_threads

_USES_PER_ROW = 80  # Sampling stops once a row has been counted so often, on average.
_MOST_BATCHES = 8192
_FIRST_EPOCH = 1 << 20  # Training will not see these samples, so none of its epochs is favoured.
# A zone has the rows that were counted at least so often, and less often than the next zone's.
_LEAST_COUNTS = 0, 1, 2, 3, 4, 6, 8, 12, 17, 24, 34, 48, 68, 100, 160, 255
_LEAST_DISPERSION = 2  # The counts' variance over their mean. Luck alone gives 1.
_COARSEST_FILE_TIME = 2  # In seconds.
_CHUNK_BYTES, _MOST_CHUNK_ROWS = 32 << 20, 1 << 20


def pack(pipe: Pipe | DataLoader) -> list[Path]:
    """Write a copy of each feature on disk, in the order that makes this pipeline read least.

    Features find their copy by themselves, now and in later runs. Ids, rows and batches stay as
    they were, for any pipeline. A copy is removed when its feature changes, and is safe to delete.

    Args:
        pipe: The training pipeline, with its `fetch_feature`, or a loader of it.

    Returns:
        The files that were written. Each is in a folder beside the feature's first file, or in
        featstore's cache folder if that place is read-only. A feature whose rows are all read about
        equally often gets a warning and no copy.

    Raises:
        ValueError: If it has no batches, or fetches no feature from a row-major file.
        OSError: If a feature changes meanwhile, or the disk has no room.

    Example:
        >>> np.save("feat.npy", np.ones((4, 8), np.float32))
        >>> graph = fs.Graph.from_edges([0, 1, 2], [1, 2, 3])
        >>> pipe = fs.ItemSampler(fs.ItemSet(4), batch_size=2).sample_neighbor(graph, [5])
        >>> len(fs.pack(pipe.fetch_feature(fs.FeatureStore({"feat": "feat.npy"}), ["feat"])))
        1
    """
    pipe = pipe.datapipe if isinstance(pipe, DataLoader) else pipe
    if not isinstance(pipe, Pipe):
        raise TypeError(f"expected a pipe or an fs.DataLoader, not {type(pipe).__name__}")
    written = []
    for cache, zones in choose_zones(pipe).items():
        if zones is None:
            reason = "its rows are all read about equally often, so no order is better than another"
            warnings.warn(f"{cache.name} is not packed: {reason}", stacklevel=2)
        else:
            written.append(_write(cache, zones))
    return written


def choose_zones(pipe: Pipe) -> dict[RowCache, Zones | None]:
    """Samples many batches, and divides each table's rows by how often those read them."""
    schedule = Schedule(pipe.stages)
    caches = {key: cache.table_cache for key, (cache, _) in schedule.caches().items()}
    for cache in caches.values():
        cache.check_open()
    caches = {key: cache for key, cache in caches.items() if cache.source.files}
    if not caches:
        raise ValueError("nothing to pack: the pipe fetches no feature from a row-major file")
    if not len(pipe.epochs):
        raise ValueError("nothing to pack for: the pipe has no batches")
    counters = {cache: FrequencyCounter(_in_files(cache.source)) for cache in caches.values()}
    uses_left = _USES_PER_ROW * sum(cache.source.num_rows for cache in counters)

    def sample(job: Job) -> dict[FeatureKey, Ids]:
        limit_threads(1)
        schedule.device.adopt_thread()
        batch = job.run(schedule.samplers).batch
        return {key: wanted_ids(batch, key) for key in caches}

    first, cores = _FIRST_EPOCH * len(pipe.epochs), torch.get_num_threads()
    jobs = schedule.in_order(schedule.head, pipe.epochs.jobs(range(first, first + _MOST_BATCHES)))
    with ThreadGroup(Workers()) as threads:
        batches = threads.map("sampler", sample, jobs, cores, 2 * cores)
        for batch in progress(batches, "sampling", uses_left, lambda b: sum(map(len, b.values()))):
            for key, ids in batch.items():
                counters[caches[key]].add(ids)
                uses_left -= len(ids)
            if uses_left <= 0:
                break
    return {cache: _zones(counter.counts, cache.source) for cache, counter in counters.items()}


def _in_files(source: RowSource) -> ShardMask:
    return ShardMask(source.bounds, np.array([isinstance(s, FileShard) for s in source.shards]))


def _zones(counts: Zones, source: RowSource) -> Zones | None:
    """Returns None if the counts differ by little more than luck explains."""
    parts = [
        part
        for first, shard in source.files
        for part in _chunks(range(first, first + shard.num_rows), _MOST_CHUNK_ROWS)
    ]
    rows_by_count = sum(np.bincount(counts[part], minlength=256) for part in parts)
    mean = np.average(np.arange(256), weights=rows_by_count)
    if np.average((np.arange(256) - mean) ** 2, weights=rows_by_count) <= _LEAST_DISPERSION * mean:
        return None
    by_count = np.searchsorted(_LEAST_COUNTS, np.arange(256), "right").astype(np.uint8)
    # Rows that were never counted are read at times too. They are worth copying only if they would
    # then lie much closer together than they do in the source.
    if 2 * np.count_nonzero(counts) < sum(shard.num_rows for _, shard in source.files):
        by_count[0] = LEFT_OUT
    zones = np.full_like(counts, LEFT_OUT)
    for part in parts:
        zones[part] = by_count[counts[part]]
    return zones


def _write(cache: RowCache, zones: Zones) -> Path:
    cache.follow_source()
    with cache.lock:
        cache.check_open()
        source = cache.source
        _make_changes_show(source)
        beside, *others = packed.folders(source.files, source.num_rows)
        can_write = os.access(
            beside.parent if beside.parent.exists() else beside.parents[1], os.W_OK
        )
        folder = beside if can_write or not others else others[0]
        packed.remove_outdated(folder)
        for left in folder.parent.glob(f".{folder.stem}.*.partial"):  # From a run that was killed.
            with drafting(left.with_name(left.stem[1:])):
                pass
        with drafting(folder) as draft:
            with (draft.folder / packed.FILE_NAME).open("wb") as file:
                file.writelines([zones.data, packed.checksum(zones)])
                file.truncate(packed.data_offset(len(zones)))
                for offset, rows in _pieces(cache, zones):
                    file.seek(offset)
                    file.write(rows.data)
            if source.has_changed():
                raise OSError(f"{cache.name} changed while it was being packed; pack it again")
            draft.publish()
    cache.reopen()
    return folder / packed.FILE_NAME


def _make_changes_show(source: RowSource) -> None:
    """Makes sure that any later write moves a file's times, as only those can outdate the copy."""
    source.guard(_in_files(source).chosen)
    in_memory = _memory_devices()
    for _, shard in source.files:
        status = os.fstat(shard.fd)
        if status.st_dev in in_memory:
            raise ValueError(
                f"{shard.name} is on tmpfs, so it is in memory already, and a copy could miss a "
                "write to it; there is nothing to gain by packing it"
            )
        if status.st_ctime_ns % 10**9 == 0:  # Its file system keeps whole seconds.
            age = max(time.time() - status.st_ctime, 0)
            time.sleep(max(_COARSEST_FILE_TIME - age, 0))


def _memory_devices() -> set[int]:
    mounts = [
        mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "tmpfs"
    ]
    return {os.stat(folder).st_dev for folder in mounts if os.access(folder, os.F_OK)}


def _pieces(cache: RowCache, zones: Zones) -> Iterator[tuple[int, Zones]]:
    """Yields the copy's rows with their offsets, from one pass over the source."""
    source, row_bytes = cache.source, cache.source.row_bytes
    step = min(_CHUNK_BYTES // row_bytes + 1, _MOST_CHUNK_ROWS, len(zones))
    parts = _chunks(range(len(zones)), step)
    sizes = [np.bincount(zones[part], minlength=ZONES) for part in parts]
    offsets = packed.data_offset(len(zones)) + packed.zone_starts(np.sum(sizes, 0)) * row_bytes
    fetcher = Fetcher(source, HOST, LOADING_STAGING, cache.counters)
    chunk = pages.zeros((step, row_bytes))
    for i in progress(range(len(parts)), "packing", len(zones), lambda i: int(sizes[i].sum())):
        own = zones[parts[i]]
        positions = np.empty(len(own), np.int64)
        positions[np.argsort(own, kind="stable")] = np.arange(len(own))
        rows = np.flatnonzero(own != LEFT_OUT)
        fetcher.to_host(rows + parts[i].start, torch.from_numpy(chunk), positions[rows])
        for zone, piece in enumerate(np.split(chunk, sizes[i].cumsum())[:ZONES]):
            if zone != LEFT_OUT and len(piece):
                yield int(offsets[zone]), piece
                offsets[zone] += piece.nbytes


def _chunks(rows: range, step: int) -> list[slice]:
    return [slice(start, min(start + step, rows.stop)) for start in rows[::step]]
