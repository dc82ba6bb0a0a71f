"""Writes sorted rows to a file, through the page cache, as rows need not fill sectors."""

from __future__ import annotations

import time
from mmap import PAGESIZE

import numpy as np

from featstore.dtypes import Ids
from featstore.ids import sorted_distinct
from featstore.storage import page_cache
from featstore.storage.mapping import store_rows
from featstore_kernels import disk

_ROWS_PER_ROUND = 4096
_FEW_RUNS = 16
_PROBES = 8
_MAPPED_BYTES_PER_RUN = 2 * PAGESIZE
_LONG_RUN = 256 << 10


def write_rows(fd: int, data_offset: int, rows: Ids, values_at: int, row_bytes: int) -> int:
    """Writes the distinct `rows` in order. Returns 0 or an errno."""
    # A mapping is from twice as slow to ten times as fast, with the size of the cache's pages.
    seconds_by_mapping = {False: 0.0, True: 0.0}
    for first in range(0, len(rows), _ROWS_PER_ROUND):
        part, part_at = rows[first : first + _ROWS_PER_ROUND], values_at + first * row_bytes
        offsets, runs = data_offset + part * row_bytes, len(part)
        if runs > _FEW_RUNS:
            runs = 1 + int(np.count_nonzero(part[1:] - part[:-1] != 1))
        maps = False
        if runs > _FEW_RUNS:
            _load_pages(fd, offsets, row_bytes)
            is_dense = offsets[-1] - offsets[0] <= runs * _MAPPED_BYTES_PER_RUN
            maps = bool(is_dense) and seconds_by_mapping[True] < seconds_by_mapping[False]
        start = time.perf_counter()
        done = store_rows(fd, offsets, part_at, row_bytes) if maps else 0
        if failure := disk.write_rows(fd, offsets[done:], part_at + done * row_bytes, row_bytes):
            return failure
        seconds_by_mapping[maps] = time.perf_counter() - start
        if runs == 1 and (size := len(part) * row_bytes) >= _LONG_RUN:
            page_cache.start_writing(fd, int(offsets[0]), size)
    return 0


def _load_pages(fd: int, offsets: Ids, row_bytes: int) -> None:
    """Asks at once for the pages that rows fill in part. Each write would wait for its own."""
    probes = offsets[:: len(offsets) // _PROBES].tolist()
    if not all(page_cache.has(fd, offset) for offset in probes):
        ends = np.concatenate([offsets, offsets + row_bytes])
        page_cache.ask_for(fd, sorted_distinct(ends[ends % PAGESIZE != 0] // PAGESIZE))
