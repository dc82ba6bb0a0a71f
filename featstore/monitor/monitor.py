"""The public face of monitoring."""

from __future__ import annotations

import operator
import threading
from typing import TYPE_CHECKING

from featstore.monitor.probe import Probe
from featstore.monitor.ranks import Ranks
from featstore.monitor.records import WorkerStats
from featstore.monitor.table import format_report

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from featstore.monitor.live import LivePage


class MemoryMonitor:
    """Reports where each rank's memory goes, and which rank holds the most.

    It finds this process's features and loaders by itself. Methods marked *collective* must be
    called by every rank of the group, at the same point.

    Args:
        dist_aggregate_batch_interval: every so many steps, `step()` is collective and adds the
            statistics over ranks. With `None` it never communicates.
        group: the ranks to cover. By default all, or this process if there is no process group.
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
        self._ranks = Ranks(group)
        self._probe = Probe(self._ranks)
        self._page: LivePage | None = None

    def step(self) -> dict[str, float]:
        """Count a batch, and return this rank's memory in decimal GB as a flat dict.

        Between very quick steps a reading is reused. That loses no peak of host or CUDA memory.
        """
        probe = self._probe
        probe.steps += 1
        probe.training_thread = threading.get_ident()
        if self._interval is None or probe.steps % self._interval:
            return probe.metrics()
        return self._aggregate(proportional=False)

    def aggregate(self) -> dict[str, float]:
        """Collective. Fresh metrics, each with `_avg`, `_min`, `_max`, `_sum` and `_max_rank`."""
        return self._aggregate(proportional=True)

    def workers(self) -> list[WorkerStats]:
        """Collective. A fresh record of each rank, in the group's order."""
        self._probe.refresh()
        return self._ranks.gather(self._probe.worker())

    def report(self) -> str:
        """Collective. A printable summary of all ranks, the same on each."""
        return format_report(self.workers())

    def reset_peaks(self) -> None:
        """Restart this rank's `peak_*` from now; `lifetime_peak_*` is kept.

        This clears the process's own counters: torch's CUDA peaks and Linux's peak resident size.
        """
        self._probe.reset_peaks()

    def serve(self, port: int = 0, *, stall_seconds: float = 10.0) -> str:
        """Collective. Start the live page on the first rank's loopback, and return its URL.

        Args:
            port: 0 picks a free one.
            stall_seconds: how long a rank may make no progress before it is marked.
        """
        from featstore.monitor.live import LivePage

        if self._page is not None:
            raise RuntimeError(f"this monitor is already serving at {self._page.url}")
        if not 0 <= operator.index(port) <= 65535:
            raise ValueError(f"port must be between 0 and 65535; got {port}")
        if not stall_seconds > 0:
            raise ValueError(f"stall_seconds must be positive; got {stall_seconds}")
        self._page = LivePage(self._probe, self._ranks, int(port), float(stall_seconds))
        return self._page.url

    def close(self) -> None:
        """Leave the live page; on the first rank, stop it. Exiting does the same."""
        if self._page is not None:
            self._page.close()
            self._page = None

    def __enter__(self) -> MemoryMonitor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _aggregate(self, *, proportional: bool) -> dict[str, float]:
        self._probe.refresh(proportional=proportional)
        metrics = self._probe.metrics()
        return metrics | self._ranks.aggregate(metrics)
