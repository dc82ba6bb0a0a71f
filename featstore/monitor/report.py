"""Formats workers' statistics as text, for `report()` and `featstore top`."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Iterable, Sequence

from featstore.monitor.memory import GB, KINDS
from featstore.monitor.ranks import summarize
from featstore.monitor.records import TIERS, Traffic, WorkerStats
from featstore.terminal import aligned, printable

_UNKNOWN = "-"


class Report(str):
    """Text that a prompt shows as it is, and a notebook as tables."""

    markup: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.markup


def format_report(workers: Sequence[WorkerStats], *, recent: bool = False) -> Report:
    """Rates cover each worker's whole run, or with `recent` its last few seconds."""
    traffic = [worker.recent if recent else worker.total for worker in workers]
    by_worker = [_worker_row(*pair) for pair in zip(workers, traffic, strict=True)]
    tables = [rows for rows in (by_worker, _gpu_rows(workers), _memory_rows(workers)) if rows]
    lines = list(map(printable, [*_host_lines(workers), *_stuck_lines(workers)]))
    report = Report("\n\n".join(filter(None, [*map(_columns, tables), "\n".join(lines)])))
    report.markup = "".join(map(_html_table, tables)) + _tagged("p", lines)
    return report


def _worker_row(worker: WorkerStats, traffic: Traffic) -> dict[str, str]:
    rows = sum(traffic.rows_served.values())
    hits = (_ratio(traffic.rows_served.get(tier, 0), rows, 100) for tier in TIERS)
    return {
        "<rank": str(worker.rank),
        "<host": worker.host,
        "pid": str(worker.pid),
        "<status": worker.status,
        "steps": str(worker.steps),
        "CPU %": _ratio(worker.cpu_percent, 1),
        "host GB": _gb(worker.memory["host"].current_bytes),
        "peak GB": _gb(worker.memory["host"].peak_bytes),
        "hit % gpu/cpu/disk": "/".join(hits) if rows else _UNKNOWN,
        "read ahead %": _ratio(traffic.rows_read_ahead, rows, 100),
        "disk MB/s": _ratio(traffic.disk_read_bytes, traffic.seconds, 1e-6),
        "<waits for data": _waits(traffic),
    }


def _waits(traffic: Traffic) -> str:
    if not (traffic.batches and traffic.seconds):
        return _UNKNOWN
    # A wait is counted when it ends, so one that began before this span can exceed it.
    seconds = max(traffic.seconds, sum(traffic.wait_seconds.values()))
    shares = {stage: wait / seconds for stage, wait in traffic.wait_seconds.items()}
    stages = ", ".join(f"{stage} {share:.0%}" for stage, share in shares.items() if share >= 0.005)
    return f"{sum(shares.values()):.0%}" + (f" ({stages})" if stages else "")


def _gpu_rows(workers: Sequence[WorkerStats]) -> list[dict[str, str]]:
    return [
        {
            "<rank": str(worker.rank),
            "<GPU": gpu.name or _UNKNOWN,
            "<UUID": gpu.uuid,
            "busy %": _ratio(gpu.utilization_percent, 1),
            "this rank GB": _gb(gpu.process_memory_bytes),
            "used GB": _gb(gpu.memory_used_bytes),
            "total GB": _gb(gpu.memory_total_bytes),
            "alloc retries": _ratio(worker.alloc_retries, 1),
        }
        for worker in workers
        for gpu in worker.gpus
    ]


def _memory_rows(workers: Sequence[WorkerStats]) -> list[dict[str, str]]:
    rows = []
    for kind, label in KINDS.items():
        gauges = {worker.rank: worker.memory[kind] for worker in workers if kind in worker.memory}
        lifetime_peak = max((gauge.lifetime_peak_bytes for gauge in gauges.values()), default=0)
        if not lifetime_peak:
            continue
        now = summarize({rank: gauge.current_bytes for rank, gauge in gauges.items()})
        peak = summarize({rank: gauge.peak_bytes for rank, gauge in gauges.items()})
        rows.append(
            {
                "<memory, GB": label,
                **{f"now {name}": _gb(now[name]) for name in ("avg", "max", "sum")},
                **{f"peak {name}": _gb(peak[name]) for name in ("min", "avg", "max")},
                "on rank": str(peak["max_rank"]),
                "lifetime max": _gb(lifetime_peak),
            }
        )
    return rows


def _host_lines(workers: Sequence[WorkerStats]) -> list[str]:
    used: dict[str, int] = defaultdict(int)
    for worker in workers:
        if worker.status not in ("lost", "exited"):
            used[worker.host] += worker.memory["proportional"].current_bytes
    capacity = {worker.host: worker.host_capacity_bytes for worker in workers}
    return [
        f"{host}: its ranks hold {_gb(size)} of {_gb(capacity[host])} GB, shared pages counted once"
        for host, size in used.items()
    ]


def _stuck_lines(workers: Sequence[WorkerStats]) -> list[str]:
    return [
        f"rank {worker.rank} is {worker.status}: no progress for {worker.idle_seconds:.0f} s"
        + (f", at {worker.location}" if worker.location else "")
        for worker in workers
        if worker.status not in ("running", "exited")
    ]


def _columns(rows: list[dict[str, str]]) -> str:
    """Aligns the rows under their keys, to the right unless a key starts with "<"."""
    headings = [heading.removeprefix("<") for heading in rows[0]]
    right = [number for number, heading in enumerate(rows[0]) if not heading.startswith("<")]
    return aligned([headings, *(list(row.values()) for row in rows)], right)


def _html_table(rows: list[dict[str, str]]) -> str:
    headings = _tagged("th", (heading.removeprefix("<") for heading in rows[0]))
    lines = [headings, *(_tagged("td", row.values()) for row in rows)]
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def _tagged(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


def _gb(size: float | None) -> str:
    return _UNKNOWN if size is None else f"{size / GB:.3f}"


def _ratio(part: float | None, whole: float, scale: float = 1) -> str:
    return _UNKNOWN if part is None or not whole else f"{scale * part / whole:.0f}"
