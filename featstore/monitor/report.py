"""Formats workers' statistics as text, for `report()` and `featstore top`."""

from __future__ import annotations

import html
import itertools
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from featstore.monitor.memory import KINDS
from featstore.monitor.ranks import summarize
from featstore.monitor.records import SOURCES, FeatureUsage, Rates, WorkerStats
from featstore.terminal import aligned, printable

WIDTH = 100
Row = dict[str, str]
"""Cells by heading. A heading that starts with "<" marks text, which aligns left and may wrap."""

_UNKNOWN = "-"
_MOST_FEATURES = 10
_SOURCE_HEADINGS = dict(
    zip(SOURCES, ("from GPU", "from CPU", "read ahead", "from disk"), strict=True)
)
_STUCK = {
    "stalled": "is stalled",
    "waiting": "is waiting for another rank",
}
_GONE = {
    "unresponsive": "has stopped reporting",
    "finished": "finished",
    "failed": "failed",
    "lost": "was lost (killed or cut off)",
    "terminated": "was stopped after another rank's crash",
}
"""The statuses of ranks whose last rates and sizes no longer hold."""


class Report(str):
    """Text that a prompt shows as it is, and a notebook as tables."""

    markup: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.markup


def format_report(workers: Sequence[WorkerStats]) -> Report:
    """Returns tables and notes of at most `WIDTH` columns."""
    live = [worker for worker in workers if worker.status not in _GONE]
    titled = {
        "Ranks": [_rank_row(worker) for worker in workers],
        "Speed": [start | _speed_cells(rates) for start, rates in _periods(live)],
        'Where the requested rows came from ("read ahead": from disk, before they were needed)': [
            start | _source_cells(rates.row_shares)
            for start, rates in _periods(live)
            if rates.row_shares
        ],
        "Features, over all ranks: each one's memory, and its rows' sources since it was made": (
            _feature_rows(live)
        ),
        "GPUs, now": _gpu_rows(live),
        "Memory": _memory_rows(workers),
    }
    tables = {title: rows for title, rows in titled.items() if rows}
    notes = list(map(printable, [*_host_notes(live), *filter(None, map(_status_note, workers))]))
    parts = [f"{title}\n{_columns(rows)}" for title, rows in tables.items()]
    parts.append("\n".join(textwrap.fill(note, WIDTH, subsequent_indent="  ") for note in notes))
    report = Report("\n\n".join(filter(None, parts)))
    report.markup = "".join(itertools.starmap(_html_table, tables.items())) + _tagged("p", notes)
    return report


def _rank_row(worker: WorkerStats) -> Row:
    """Returns a row of "Ranks". Its peak covers the whole run, even after `reset_peaks()`."""
    host = worker.memory["host"]
    return {
        "<rank": str(worker.rank),
        "<host": worker.host,
        "pid": str(worker.pid),
        "<status": worker.status,
        "steps": str(worker.steps),
        "RAM now": _UNKNOWN if worker.status in _GONE else _size(host.current_bytes),
        "peak": _size(host.lifetime_peak_bytes),
        **_moment(host.lifetime_peak_step, host.lifetime_peak_time),
    }


def _periods(workers: Sequence[WorkerStats]) -> Iterator[tuple[Row, Rates]]:
    """Each rank's recent period and its whole run, with the cells that name them."""
    for worker in workers:
        recent, total, rank = worker.recent_rates, worker.total_rates, {"<rank": str(worker.rank)}
        if recent.seconds < total.seconds:
            yield rank | {"<period": f"last {_duration(recent.seconds)}"}, recent
        yield rank | {"<period": f"whole run, {_duration(total.seconds)}"}, total


def _speed_cells(rates: Rates) -> Row:
    waits = sorted(rates.wait_shares.items(), key=lambda wait: -wait[1])
    disk = rates.disk_bytes_per_second
    return {
        "batches/s": _number(rates.batches_per_second, "{:.1f}"),
        "CPU use": _number(rates.cpu_percent, "{:.0f}%"),
        "disk reads": _UNKNOWN if disk is None else f"{_size(disk)}/s",
        "waiting for data": _number(rates.wait_share, "{:.0%}"),
        "<held up by": ", ".join(f"{stage} {share:.0%}" for stage, share in waits if share > 0.005),
    }


def _source_cells(shares: Mapping[str, float]) -> Row:
    return {name: _number(shares.get(key), "{:.1%}") for key, name in _SOURCE_HEADINGS.items()}


def _feature_rows(workers: Sequence[WorkerStats]) -> list[Row]:
    """The largest features, each over all ranks."""
    by_label: dict[str, list[FeatureUsage]] = defaultdict(list)
    for worker in workers:
        for feature in worker.features:
            by_label[feature.label].append(feature)

    def held(label: str, *tiers: str) -> int:
        return sum(copy.memory_bytes[tier] for copy in by_label[label] for tier in tiers)

    largest = sorted(by_label, key=lambda label: -held(label, "gpu", "cpu"))
    rows = [
        {
            "<feature": label,
            "GPU memory": _size(held(label, "gpu")),
            "CPU memory": _size(held(label, "cpu")),
            **_source_cells(_pooled_shares(by_label[label])),
        }
        for label in largest[:_MOST_FEATURES]
    ]
    if others := len(largest) - len(rows):
        rows.append(dict.fromkeys(rows[0], "") | {"<feature": f"and {others} more"})
    return rows


def _pooled_shares(copies: list[FeatureUsage]) -> dict[str, float]:
    total = sum(sum(copy.rows_served.values()) for copy in copies)
    pooled: dict[str, float] = defaultdict(float)
    for copy in copies:
        for source, share in copy.row_shares.items():
            pooled[source] += share * sum(copy.rows_served.values()) / total
    return pooled


def _gpu_rows(workers: Sequence[WorkerStats]) -> list[Row]:
    return [
        {
            "<rank": str(worker.rank),
            "<GPU": gpu.name or _UNKNOWN,
            "<UUID": gpu.uuid[: len("GPU-01234567")],
            "busy": _number(gpu.utilization_percent, "{:.0f}%"),
            "this rank": _size(gpu.process_memory_bytes),
            "used": _size(gpu.memory_used_bytes),
            "total": _size(gpu.memory_total_bytes),
            "alloc retries": _number(worker.alloc_retries, "{}"),
        }
        for worker in workers
        for gpu in worker.gpus
    ]


def _memory_rows(workers: Sequence[WorkerStats]) -> list[Row]:
    all_gauges = (gauge for worker in workers for gauge in worker.memory.values())
    was_reset = any(gauge.lifetime_peak_bytes > gauge.peak_bytes for gauge in all_gauges)
    live = {worker.rank for worker in workers if worker.status not in _GONE}
    rows = []
    for kind, label in KINDS.items():
        gauges = {worker.rank: worker.memory[kind] for worker in workers if kind in worker.memory}
        lifetime_peak = max((gauge.lifetime_peak_bytes for gauge in gauges.values()), default=0)
        if not lifetime_peak:
            continue
        sizes = {rank: float(gauge.current_bytes) for rank, gauge in gauges.items() if rank in live}
        now = summarize(sizes) if sizes else {}
        peak = summarize({rank: gauge.peak_bytes for rank, gauge in gauges.items()})
        if len(workers) == 1:
            cells = {"now": _size(now.get("max")), "peak": _size(peak["max"])}
        else:
            cells = {f"{name} now": _size(now.get(name)) for name in ("avg", "max")}
            cells |= {f"{name} peak": _size(peak[name]) for name in ("min", "max")}
            cells["on rank"] = str(peak["max_rank"])
        highest = gauges[int(peak["max_rank"])]
        cells |= _moment(highest.peak_step, highest.peak_time)
        if was_reset:
            cells["lifetime"] = _size(lifetime_peak)
        rows.append({"<kind": label} | cells)
    return rows


def _moment(step: int | None, seconds: float | None) -> Row:
    return {"at step": _number(step, "{}"), "at time": _clock(seconds)}


def _host_notes(workers: Sequence[WorkerStats]) -> list[str]:
    used: dict[str, int] = defaultdict(int)
    for worker in workers:
        used[worker.host] += worker.host_held_bytes
    capacity = {worker.host: _size(worker.host_capacity_bytes) for worker in workers}
    return [
        f"On {host}, the job holds {_size(size)} of {capacity[host]}, counting shared pages once."
        for host, size in used.items()
    ]


def _status_note(worker: WorkerStats) -> str | None:
    rank, place = f"Rank {worker.rank}", f" at {worker.location}" if worker.location else ""
    if worker.status == "compiling":
        return f"{rank} is compiling kernels with {worker.compiling}."
    if worker.status in _STUCK:
        idle = _duration(worker.idle_seconds)
        return f"{rank} {_STUCK[worker.status]}{place}, with no progress for {idle}."
    if worker.status in _GONE:
        cause = f"{place} with {worker.error.splitlines()[0]}" if worker.error else ""
        heard = f"It was last heard at {_clock(worker.heard_time)}, after step {worker.steps}."
        return f"{rank} {_GONE[worker.status]}{cause.rstrip('.')}. {heard}"
    return None


def _columns(rows: list[Row]) -> str:
    """Aligns the rows under their headings. The widest text wraps until the table fits."""
    headings = list(rows[0])
    right = [number for number, heading in enumerate(headings) if not heading.startswith("<")]
    table = [[heading.removeprefix("<") for heading in headings]]
    table += [list(map(printable, row.values())) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    texts = [number for number in range(len(headings)) if number not in right]
    for _ in range(sum(widths) + 2 * (len(widths) - 1) - WIDTH):
        widths[max(texts, key=widths.__getitem__)] -= 1
    wrapped = (map(textwrap.wrap, row, widths) for row in table)
    return aligned(
        [line for row in wrapped for line in itertools.zip_longest(*row, fillvalue="")], right
    )


def _html_table(title: str, rows: list[Row]) -> str:
    headings = _tagged("th", (heading.removeprefix("<") for heading in rows[0]))
    lines = [headings, *(_tagged("td", row.values()) for row in rows)]
    return f"{_tagged('h4', [title])}<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def _tagged(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


def _number(value: float | None, form: str) -> str:
    return _UNKNOWN if value is None else form.format(value)


def _size(size: float | None) -> str:
    """Three digits, in the decimal unit that suits them."""
    if size is None:
        return _UNKNOWN
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{int(seconds < 1)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _clock(moment: float | None) -> str:
    """The local time, with the date if it is over a day ago."""
    if moment is None:
        return _UNKNOWN
    form = "%H:%M:%S" if time.time() - moment < 24 * 3600 else "%b %d %H:%M"
    return time.strftime(form, time.localtime(moment))
