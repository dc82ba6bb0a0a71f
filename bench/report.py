"""The records of a run, as text and as a JSON file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from bench import ROOT


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        names = list(dict.fromkeys(name for row in self.rows for name in row))
        columns = []
        for name in names:
            values = [row.get(name) for row in self.rows]
            cells = [name, *map(_cell, values)]
            align = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
            columns.append([align(cell, max(map(len, cells))) for cell in cells])
        lines = ("  " + "  ".join(line).rstrip() for line in zip(*columns, strict=True))
        return "\n".join([self.title, *lines])


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    at_least: float | None
    at_most: float | None
    met: bool

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        wanted = ", ".join(f"{k} {bound:g}" for k, bound in bounds.items() if bound is not None)
        return f"{'met   ' if self.met else 'MISSED'}  {self.name}: {_cell(self.value)} ({wanted})"


@dataclass
class Section:
    tables: list[Table] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    seconds: float = 0.0


def default_path(kind: str) -> Path:
    return ROOT / "bench" / "results" / f"{kind}-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}.json"


def save(path: Path, header: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    suites = {name: asdict(section) for name, section in sections.items()}
    path.write_text(json.dumps({**header, "suites": suites}, indent=1) + "\n")


def summarize(path: Path, sections: Mapping[str, Section]) -> int:
    """Print the outcome and return the exit status: a failure counts, a missed target does not."""
    targets = [target for section in sections.values() for target in section.targets]
    failures = [failure for section in sections.values() for failure in section.failures]
    missed = [target for target in targets if not target.met]
    print(f"\n{len(targets) - len(missed)} of {len(targets)} targets met, {len(failures)} failures")
    for target in missed:
        print(target)
    for failure in failures:
        print(f"FAILED  {failure.splitlines()[0]}")
    print(f"Results are in {path}")
    return 1 if failures else 0


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return f"{value:,}" if type(value) is int else str(value)
