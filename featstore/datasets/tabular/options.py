"""What a user can say about a file, and the error that asks them to."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from featstore.datasets.lazy_array import DatasetError

Choices = Mapping[str, Sequence[object]]
"""For each way to read a file, such as "if it is a header", the arguments that choose it."""
_ABOUT_LINES = {"header", "delimiter", "encoding", "skip_lines", "no_footer"}
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N")


class UnclearError(DatasetError):
    """A file does not settle how it is to be read. The message names the options that would."""

    def __init__(self, message: str, first_rows: Sequence[Sequence[str]] = ()) -> None:
        super().__init__(message)
        self.first_rows = first_rows

    def with_choices(self, choices: Choices, scope: Sequence[str] = ()) -> UnclearError:
        """Returns the error with more options, which are quoted so that a shell reads them back."""
        advice = (
            f"{condition}, say {shlex.join(map(str, [*scope, *words]))}"
            for condition, words in choices.items()
        )
        return UnclearError("; ".join([str(self), *advice]), self.first_rows)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of `featstore convert` that say how to read a file, under the same names."""

    header: bool | None = None
    delimiter: str | None = None
    comma: str | None = None
    encoding: str | None = None
    skip_lines: Sequence[int] = ()
    no_footer: bool = False
    transposed: bool = False
    missing: Sequence[str] = ()
    fill: float | None = None
    allow_rounding: bool = False
    string_ids: bool = False
    edge_columns: Sequence[str] | None = None
    relation_column: str | None = None
    id_column: str | bool | None = None
    label_column: Sequence[str] = ()
    time_column: str | None = None
    feature_columns: Sequence[str] = ()
    ignore_columns: Sequence[str] = ()
    categorical: Sequence[str] = ()
    for_file: Mapping[Path, Mapping[str, Any]] = field(default_factory=dict)
    """The options that follow each `--for FILE`."""
    scope: Path | None = None
    """The file as `--for` names it, if a conversion has others too."""
    advises: bool = True
    """Whether errors suggest options. A dataset's own files take none."""

    @property
    def missing_words(self) -> tuple[str, ...]:
        return (*_MISSING, *self.missing)

    def for_table(self, paths: Sequence[Path]) -> ReadOptions:
        """Adds what `--for` says of a table. Options about lines stay with their own part."""
        values = {each.name: getattr(self, each.name) for each in fields(ReadOptions)}
        for path in paths:
            said = self.for_file.get(path, {})
            values |= _added(values, said, said.keys() - (_ABOUT_LINES if paths[1:] else set()))
        return ReadOptions(**values)

    def for_part(self, path: Path) -> ReadOptions:
        said = self.for_file.get(path, {})
        return replace(self, scope=path, **_added(vars(self), said, said.keys() & _ABOUT_LINES))

    def unclear(
        self, cause: str, choices: Choices, first_rows: Sequence[Sequence[str]]
    ) -> UnclearError:
        """Returns an error that ends with options for this file."""
        path = f"./{self.scope}" if str(self.scope).startswith("-") else str(self.scope)
        scope = ["--for", path] if self.scope else []
        return UnclearError(cause, first_rows).with_choices(choices if self.advises else {}, scope)


def _added(old: Mapping[str, Any], said: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Returns the new value of some options. A list of lines, cells or columns grows."""
    return {
        name: [*old[name], *said[name]]
        if isinstance(said[name], list) and name != "edge_columns"
        else said[name]
        for name in names
    }
