"""A column of a user's file, and what its name and first values show."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import pyarrow as pa

from featstore.datasets.tabular.cells import is_list, is_string, split_lists, without_commas

Kind = Literal["whole", "real", "time", "list", "text", "empty", "nested"]
SOURCE_WORDS = {"source", "src", "from", "head", "start", "subject"}
DESTINATION_WORDS = {"target", "destination", "dst", "dest", "to", "tail", "end", "object"}
ID_WORDS = {"id", "nid", "node", "vertex", "index", "idx"}
LABEL_WORDS = {"label", "labels", "class", "target", "category"}
TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime"}
EDGE_WORDS = {"edge", "row", "eid", "w", "weight", "rating", "score", "type", "relation", "rel"}
"""These name what an edge has, and so not one of its ends."""

_DIGITS = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_NUMBER = re.compile(rf"[-+\N{{MINUS SIGN}}]?(?:{_DIGITS}|nan|inf(?:inity)?)|true|false", re.I)
_WHOLE = re.compile(r"[-+]?\d+(\.0*|\.\d+e\+\d+)?|true|false", re.I | re.A)
_QUANTITY = re.compile(r"[^\w#@]{0,2}\d[\d.,'\s]*(e[-+]?\d+)?\D{0,3}", re.I)
"""A number, however it is dressed: 1,5 or $3 or 5 kg."""
_LIST = re.compile(r"\[[-+.,\d\seE]*\]|[-+]?\d*\.\d[-+\deE]*( +[-+.\deE]+)+")
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d([T ]\d\d.*)?")
_LOCAL_DATE = re.compile(r"(\d\d?[-/. ]+\w+|[a-z]+ \d\d?)[-/., ]+\d{2}(\d{2})?([T ].*)?", re.I)
_ZEROS = re.compile("0[0-9]+")
_BIT = re.compile(r"[01](\.0*(e\+0+)?)?|true|false", re.I)


def sample_rows(width: int) -> int:
    """Returns how many of a file's first rows are used to judge it."""
    return min(max(20_000 // max(width, 1), 50), 1000)


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_value(text: str) -> bool:
    """Whether a cell has a form that no column's name has: a quantity, a list or a date."""
    return any(form.fullmatch(text) for form in (_NUMBER, _QUANTITY, _LIST, _DATE))


def words_of(name: str | None) -> set[str]:
    """Returns the words of a name: `srcNode_id2` gives src, node and id."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name or "")}


def column_name(name: str | None) -> str | None:
    """Returns the name, or "" if it is one that pandas gives to its index."""
    return "" if re.fullmatch(r"__index_level_0__|Unnamed: 0(\.\d+)*", name or "") else name


@dataclass(frozen=True)
class Column:
    """A column's position in its file, its name if it has one, and its first values as text."""

    index: int
    name: str | None
    """This is None without a header, and "" for the index that pandas saves."""
    sample: Sequence[str] = field(compare=False, repr=False)
    missing: Collection[str] = field(compare=False, repr=False)
    """The cells that mean no value."""
    stored: pa.DataType | None = field(default=None, compare=False)
    """The type that the file declares. Text files declare none."""
    comma: str | None = field(default=None, compare=False)
    """What a comma in a cell means, once that is settled: decimal, thousands or list."""

    @cached_property
    def values(self) -> list[str]:
        """The sample without its missing cells."""
        return [cell for cell in self.sample if cell not in self.missing]

    @cached_property
    def kind(self) -> Kind:
        """What most values are. A few words among numbers are mistakes, and do not make text."""
        stored = getattr(self.stored, "value_type", None) if self.is_coded else self.stored
        if stored is not None and not is_string(stored):
            return self._declared_kind(stored)
        if not self.values:
            return "empty"
        if self.comma == "list" or self._mostly(_LIST):
            return "list"
        if self._mostly(_NUMBER) or (self._mostly(_QUANTITY) and not self.holds_local_dates):
            return "whole" if self._is_whole() else "real"
        return "time" if self._mostly(_DATE) else "text"

    @cached_property
    def holds_names(self) -> bool:
        """Whether, as ids, the values have to be compared as text."""
        if self.stored is not None:
            return self.kind == "text" or self.is_coded or is_string(self.stored)
        return self.has_zeros or not self._mostly(_NUMBER)

    @property
    def has_zeros(self) -> bool:
        """Whether some value has leading zeros, which a number would lose."""
        return any(map(_ZEROS.fullmatch, self.values))

    @cached_property
    def list_length(self) -> int:
        """The number of values in the first list, which all others must have too."""
        first = self.values[0] if self.values else "[1 values]"
        if self.stored is not None and is_list(self.stored):
            return max(int(first.strip("[ values]")), 1)
        return len(split_lists(pa.array([first]))[0])

    @property
    def holds_local_dates(self) -> bool:
        """Whether values look like 01/02/2024, which is two different days in two countries."""
        return self._mostly(_LOCAL_DATE) and not any("," in v and " " not in v for v in self.values)

    @property
    def may_hold_ids(self) -> bool:
        if self.kind == "real":  # Names such as 3B look like quantities, but 1,5 is one.
            return self.holds_names and not any("," in value for value in self.values)
        return self.kind in ("whole", "text")

    @property
    def holds_bytes(self) -> bool:
        return "binary" in str(self.stored)

    @property
    def is_coded(self) -> bool:
        """Whether the file declares the column to be categorical."""
        return isinstance(self.stored, pa.DictionaryType) and is_string(self.stored.value_type)

    @cached_property
    def is_distinct(self) -> bool:
        """Whether few values repeat. A repeated id is an error, and must not hide the ids."""
        count = len(self.sample)
        return len(set(self.sample)) >= 0.9 * count - (count > 4)

    @property
    def holds_bits(self) -> bool:
        return bool(self.values) and all(map(_BIT.fullmatch, self.values))

    @property
    def words(self) -> set[str]:
        return words_of(self.name)

    def __str__(self) -> str:
        return f"column {self.name!r}" if self.name else f"column {self.index + 1}"

    def _declared_kind(self, stored: pa.DataType) -> Kind:
        if is_list(stored):
            item = stored.value_type
            return "nested" if pa.types.is_nested(item) or is_string(item) else "list"
        if pa.types.is_nested(stored):
            return "nested"
        if pa.types.is_timestamp(stored) or pa.types.is_date(stored):
            return "time"
        if pa.types.is_floating(stored) or pa.types.is_decimal(stored):
            return "whole" if self._is_whole() else "real"
        if pa.types.is_primitive(stored) and not pa.types.is_null(stored):
            return "whole"
        return "empty" if pa.types.is_null(stored) else "text"

    def _is_whole(self) -> bool:
        plain = self.values
        if self.comma:
            plain = without_commas(pa.array(plain, pa.string()), self.comma).to_pylist()
        numbers = filter(is_number, plain)
        return any(map(is_number, plain)) and all(
            _WHOLE.fullmatch(n) and (n.isalpha() or float(n).is_integer()) for n in numbers
        )

    def _mostly(self, form: re.Pattern[str]) -> bool:
        needed = (len(self.values) + 1) // 2
        matches = filter(form.fullmatch, self.values)
        return sum(1 for _ in zip(range(needed), matches, strict=False)) == needed
