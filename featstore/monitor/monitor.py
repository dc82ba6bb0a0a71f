"""`MemoryMonitor`, through which users reach all of this package."""

from __future__ import annotations

import operator
import os
import sys
import threading

from torch.distributed import ProcessGroup

from featstore.monitor.live import LivePage
from featstore.monitor.probe import ProcessProbe
from featstore.monitor.ranks import RankGroup
from featstore.monitor.records import WorkerStats
from featstore.monitor.report import format_report


class MemoryMonitor:
    """Reports where each rank's memory goes, and which rank holds the most.

    It finds this process's features and loaders by itself. A method that is *collective* must be
    called by every rank of the group, at the same point.

    Args:
        dist_aggregate_batch_interval: Every so many steps, `step` is collective and adds the
            statistics over ranks. With None it never communicates.
        group: The ranks to cover. By default all, or this process if there is no process group.

    Raises:
        ValueError: If the interval is below 1.
        TypeError: If the interval is not an integer, or this rank is not in `group`.

    Example:
        >>> monitor = fs.MemoryMonitor(dist_aggregate_batch_interval=2)
        >>> monitor.step()["memory/current_host_mem"] > 0
        True
        >>> monitor.step()["memory/peak_host_mem_max_rank"]
        0
        >>> [worker.steps for worker in monitor.workers()]
        [2]
    """

    def __init__(
        self, dist_aggregate_batch_interval: int | None = None, group: ProcessGroup | None = None
    ) -> None:
        interval = dist_aggregate_batch_interval
        if interval is not None and operator.index(interval) < 1:
            raise ValueError(
                f"dist_aggregate_batch_interval must be at least 1, or None; got {interval}"
            )
        self._interval = interval
        self._ranks = RankGroup(group)
        self._probe = ProcessProbe(self._ranks)
        self._page: LivePage | None = None

    def step(self) -> dict[str, float]:
        """Counts a batch, and measures this rank's memory.

        Between very quick steps a reading is reused. That loses no peak of host or CUDA memory.

        Returns:
            A new flat dict. It has sizes in decimal GB, under keys such as `memory/peak_host_mem`,
            and hit rates, disk traffic and waiting time, under keys that start with `data/`. Every
            `dist_aggregate_batch_interval` steps, it also has the keys that `aggregate` adds.
        """
        probe = self._probe
        probe.steps += 1
        probe.training_thread = threading.get_ident()
        if self._interval is None or probe.steps % self._interval:
            return probe.metrics()
        return self._aggregate(proportional=False)

    def aggregate(self) -> dict[str, float]:
        """Measures memory afresh, and compares the ranks. It is collective.

        Returns:
            This rank's metrics as from `step`, and each one's `_avg`, `_min`, `_max`, `_sum` and
            `_max_rank` over the ranks. `memory/host_total_mem` is what this host's ranks hold.
        """
        return self._aggregate(proportional=True)

    def workers(self) -> list[WorkerStats]:
        """Gathers a fresh record of each rank. It is collective.

        Returns:
            The records, in the group's order.
        """
        self._probe.refresh()
        return self._ranks.gather(self._probe.worker())

    def report(self) -> str:
        """Summarises all ranks. It is collective.

        Returns:
            Tables to print, which are the same on each rank. A notebook displays them as tables.
        """
        return format_report(self.workers())

    def reset_peaks(self) -> None:
        """Restarts this rank's `peak_*` metrics from now, and keeps `lifetime_peak_*`.

        This clears the process's own counters: torch's CUDA peaks and Linux's peak resident size.
        """
        self._probe.reset_peaks()

    def serve(
        self,
        port: int = 0,
        *,
        stall_seconds: float = 10.0,
        report: str | os.PathLike[str] | None = None,
    ) -> str:
        """Starts the live page on the first rank's loopback interface. It is collective.

        Args:
            port: The page's port. 0 picks a free one.
            stall_seconds: How long a rank may make no progress before the page marks it.
            report: An HTML file on the first rank's host, in which to keep a copy of the page that
                outlasts the job, however it ends. An earlier `run.html` becomes `run.1.html`.

        Returns:
            The page's URL.

        Raises:
            OSError: On every rank, if the port is taken or the report cannot be written.
            RuntimeError: If this monitor is serving already.
            ValueError: If `port` is out of range, or `stall_seconds` is not positive.
        """
        if self._page is not None:
            raise RuntimeError(f"this monitor is already serving at {self._page.url}")
        if not 0 <= operator.index(port) <= 65535:
            raise ValueError(f"port must be between 0 and 65535; got {port}")
        if not stall_seconds > 0:
            raise ValueError(f"stall_seconds must be positive; got {stall_seconds}")
        path = None if report is None else os.path.abspath(report)
        self._page = LivePage(self._probe, self._ranks, int(port), float(stall_seconds), path)
        return self._page.url

    def close(self) -> None:
        """Tells the live page that this rank has ended. Exiting does the same.

        The rank has failed if an exception is under way, and has finished otherwise.
        """
        if self._page is not None:
            self._page.close(sys.exc_info()[1])
            self._page = None

    def __repr__(self) -> str:
        page = f", url={self._page.url!r}" if self._page else ""
        return f"MemoryMonitor(steps={self._probe.steps}{page})"

    def __enter__(self) -> MemoryMonitor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _aggregate(self, *, proportional: bool) -> dict[str, float]:
        self._probe.refresh(proportional=proportional)
        metrics = self._probe.metrics()
        return metrics | self._ranks.aggregate(metrics)
