"""One rank's figures over a whole run, in a bounded number of points."""

from __future__ import annotations

import itertools
import math
from typing import Any

Record = dict[str, Any]

MOST_POINTS = 600
_EXACT_POINTS = 120
"""The newest points are never merged, as they show what led to a crash."""
_MERGED_POINTS = 240
_CHARTED_MEMORY = ("host", "allocated")


class History:
    """A point for each record at first. Later, an old point stands for a span of records."""

    def __init__(self) -> None:
        self.points: list[Record] = []

    def add(self, now: float, worker: Record) -> None:
        self.points.append(_point(now, worker))
        if len(self.points) > MOST_POINTS:
            old, new = self.points[:-_EXACT_POINTS], self.points[-_EXACT_POINTS:]
            # Spans are powers of two, so a point that is merged again lies inside one new span.
            span = 2 ** math.ceil(math.log2(old[-1]["time_seconds"] / _MERGED_POINTS))
            groups = itertools.groupby(old, lambda point: point["time_seconds"] // span)
            self.points = [*(_merged(list(group)) for _, group in groups), *new]


def _point(now: float, worker: Record) -> Record:
    rates = worker["recent_rates"]
    figures = {name: rates[name] for name in ("disk_bytes_per_second", "wait_share")}
    return {
        "first_seconds": now,
        "time_seconds": now,
        "first_step": worker["steps"],
        "steps": worker["steps"],
        "records": 1,
        "memory": {
            kind: {name: gauge[name] for name in ("current_bytes", "peak_bytes")}
            for kind, gauge in worker["memory"].items()
            if kind in _CHARTED_MEMORY
        },
        "rates": _rounded({name: value for name, value in figures.items() if value is not None}),
        "row_shares": _rounded(rates["row_shares"]),
        "wait_shares": _rounded(rates["wait_shares"]),
    }


def _merged(points: list[Record]) -> Record:
    """Keeps the largest of each size, so that no peak is lost, and the mean of each rate."""
    memory: dict[str, dict[str, int]] = {}
    for point in points:
        for kind, gauge in point["memory"].items():
            largest = memory.get(kind, gauge)
            memory[kind] = {name: max(size, largest[name]) for name, size in gauge.items()}
    return points[-1] | {
        "first_seconds": points[0]["first_seconds"],
        "first_step": points[0]["first_step"],
        "records": sum(point["records"] for point in points),
        "memory": memory,
        "rates": _mean(points, "rates"),
        "wait_shares": _mean(points, "wait_shares"),
        # A time in which no row was requested says nothing about where rows come from.
        "row_shares": _mean([point for point in points if point["row_shares"]], "row_shares"),
    }


def _mean(points: list[Record], field: str) -> dict[str, float]:
    records = sum(point["records"] for point in points)
    mean: dict[str, float] = {}
    for point in points:
        for name, value in point[field].items():
            mean[name] = mean.get(name, 0.0) + value * point["records"] / records
    return _rounded(mean)


def _rounded(figures: dict[str, float]) -> dict[str, float]:
    """Drops digits that no chart shows, which would double the size of the report."""
    return {name: round(value, 4) for name, value in figures.items()}
