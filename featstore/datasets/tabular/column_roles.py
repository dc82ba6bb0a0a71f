"""Decides what each column of a user's file is for, or asks where the file does not show it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from featstore.datasets.lazy_array import DatasetError
from featstore.datasets.spec import SET_NAMES, TypeName
from featstore.datasets.tabular.column import ID_WORDS, LABEL_WORDS, TIME_WORDS, Column
from featstore.datasets.tabular.edge_ends import find_ends
from featstore.datasets.tabular.options import Choices
from featstore.datasets.tabular.tabular_file import ArrayColumns, TabularFile
from featstore.datasets.tabular.text_file import TextFile

SETS_BY_WORD = {
    word: name
    for name, words in zip(
        SET_NAMES, ("train training", "val valid validation dev", "test testing"), strict=True
    )
    for word in words.split()
}
_ACTORS = {"user", "customer", "author", "person"}
_THINGS = {"item", "movie", "film", "product", "book", "paper", "business", "song"}


@dataclass
class ColumnRoles:
    """The columns of one file, by what they are for. Each has one role at most."""

    file: TabularFile
    ids: list[Column] = field(default_factory=list)
    """The two ends of an edge, or the node that a row is about."""
    rivals: list[Column] = field(default_factory=list)
    """Other columns that could be the ids of a table of nodes."""
    relation: Column | None = None
    labels: list[Column] = field(default_factory=list)
    sets: list[Column] = field(default_factory=list)
    """A mask for each set, or one column that names each row's set."""
    numbers: list[Column] = field(default_factory=list)
    categories: list[Column] = field(default_factory=list)
    times: list[Column] = field(default_factory=list)
    """The first is the one that samplers see, if `is_timed`."""
    is_timed: bool = False
    left_out: dict[Column, str] = field(default_factory=dict)
    """The reason for each."""

    def __post_init__(self) -> None:
        if not self.file.columns:
            raise DatasetError(f"{self.file.path}: holds no data")
        ignored = self.named(self.file.options.ignore_columns)
        self.left_out |= dict.fromkeys(ignored, "as asked")

    def named(self, names: Sequence[str | None]) -> list[Column]:
        """Returns the columns that an option names. Others of its names may be in other files."""
        found = (self.file.find(name) for name in names if name is not None)
        return list(dict.fromkeys(filter(None, found)))

    def free(self) -> list[Column]:
        """Returns the columns that have no role yet."""
        taken = {*self.ids, self.relation, *self.labels, *self.sets, *self.left_out}
        taken.update(self.numbers, self.categories, self.times)
        return [column for column in self.file.columns if column not in taken]

    def spoken_for(self) -> list[Column]:
        """Returns the columns that options give to features."""
        options = self.file.options
        return self.named([options.time_column, *options.feature_columns, *options.categorical])

    def id_choices(self) -> Choices:
        """Returns the options that would take a table's ids from elsewhere."""
        choices: dict[str, list[str]] = {
            f"if the ids are in {column}": ["--id-column", self.file.argument(column)]
            for column in self.rivals[:3]
        }
        if self.ids and self.ids[0].kind != "text" and not self.ids[0].words & ID_WORDS:
            choices[f"if {self.ids[0]} holds no ids"] = ["--no-id-column"]
        if isinstance(self.file, TextFile) and self.file.may_be_one_column:
            choices["if each line is one number with a decimal comma"] = ["--delimiter", ";"]
        return choices

    def describe(self) -> list[str]:
        """Returns the lines that tell the user how the columns were taken."""
        if len(self.ids) == 2:
            uses = [f"edges run from {self.ids[0]} to {self.ids[1]}"]
        else:
            uses = [f"ids in {self.ids[0]}" if self.ids else "a row for each node in order"]
        groups = {
            "relations": [self.relation] if self.relation else [],
            "labels": self.labels,
            "sets": self.sets,
            "features": self.numbers,
            "categories": self.categories,
            "times": self.times,
        }
        uses += [f"{what} in {_listed(columns)}" for what, columns in groups.items() if columns]
        lines = ["; ".join(uses)]
        for comma in {column.comma for column in (*self.numbers, *self.labels)} - {None, "list"}:
            lines.append(
                "commas are decimal points" if comma == "decimal" else "commas group digits"
            )
        for reason in dict.fromkeys(self.left_out.values()):
            columns = [column for column, why in self.left_out.items() if why == reason]
            lines.append(f"left out {_listed(columns, 100)}, {reason}")
        return [f"{self.file.path}: {line}" for line in lines]


def _listed(columns: list[Column], most: int = 6) -> str:
    if len(columns) > most:
        return f"{len(columns):,} columns, from {columns[0]} to {columns[-1]}"
    names = [str(column).removeprefix("column ") for column in columns]
    return f"column{'s' * (len(names) > 1)} {', '.join(names)}"


def edge_roles(file: TabularFile, ends: tuple[TypeName, TypeName]) -> ColumnRoles:
    """Gives roles to the columns of a file of edges between nodes of the types `ends`."""
    roles, options = ColumnRoles(file), file.options
    roles.relation = next(iter(roles.named([options.relation_column])), None)
    spoken_for = roles.spoken_for()
    columns = [c for c in roles.free() if c.name != "" and c not in spoken_for]
    if options.edge_columns:
        for name in options.edge_columns:
            if not file.find(name):
                raise file.unclear(f"has no column {name!r}", {})
        roles.ids = roles.named(options.edge_columns)
        if len(roles.ids) < 2:
            raise DatasetError(f"{file.path}: {roles.ids[0]} cannot be both source and destination")
    elif len(columns) < 2:
        raise file.unclear("edges need two columns, a source and a destination", {})
    else:
        roles.ids = find_ends(file, columns, ends)
    _check_for_dicts(roles)
    _assign_values(roles)
    return roles


def _check_for_dicts(roles: ColumnRoles) -> None:
    """Stops at NetworkX's {'weight': 0.5}, which the spaces have cut into columns."""
    rest = roles.free()
    if len(rest) > 1 and rest[0].values and re.fullmatch(r"\{'\w+':", rest[0].values[0]):
        cause = "its edges' values are Python dicts; save it with NetworkX's data=['weight']"
        choices = {"to go without": ["--ignore-columns", *map(roles.file.argument, rest)]}
        raise roles.file.unclear(cause, choices)


def has_two_kinds_of_ends(roles: ColumnRoles) -> bool:
    """Whether the names of the ends, such as user and item, say that their numbers are apart."""
    first, second = (column.words for column in roles.ids)
    is_pair = (first & _ACTORS and second & _THINGS) or (first & _THINGS and second & _ACTORS)
    return bool(is_pair) and not any(column.holds_names for column in roles.ids)


def feature_roles(file: TabularFile, wants_labels: bool, needs_labels: bool) -> ColumnRoles:
    """Gives roles to the columns of a file of node features, which may have labels too."""
    roles = ColumnRoles(file)
    roles.labels = _named_labels(roles, wants_labels)
    roles.sets = _set_columns(roles)
    _assign_ids(roles, is_array=isinstance(file, ArrayColumns))
    free = roles.free()
    # Without a header, a last column of text can only be meant as the label, as in Cora.
    is_unnamed_text = len(free) > 1 and free[-1].name is None and free[-1].kind == "text"
    if not roles.labels and free and (needs_labels or is_unnamed_text):
        roles.labels = [c for c in free[-1:] if needs_labels or c not in roles.spoken_for()]
    if not wants_labels:
        roles.left_out |= dict.fromkeys(roles.labels, "as the labels come from another file")
        roles.labels = []
    roles.labels = list(map(file.with_commas_settled, roles.labels))
    _assign_values(roles)
    if not (roles.numbers or roles.categories or roles.times or roles.labels):
        raise file.unclear("has no columns of features", roles.id_choices() if roles.ids else {})
    return roles


def label_roles(file: TabularFile) -> ColumnRoles:
    """Gives roles to the columns of a file of labels."""
    roles = ColumnRoles(file)
    roles.labels = _named_labels(roles, wants_labels=True)
    roles.sets = _set_columns(roles)
    is_array, others = isinstance(file, ArrayColumns), len(roles.free()) + len(roles.labels) - 1
    _assign_ids(roles, is_array=False, is_certain=others == 1 and not is_array)
    _assign_time(roles, by_name=False)
    if not roles.labels:
        roles.labels = [c for c in roles.free() if c.name != "" and (c.name or c.values)]
        if not roles.labels:
            raise file.unclear("has no column of labels", {})
        if not all(column.holds_bits for column in roles.labels):
            _check_one_label(file, roles.labels)
    roles.labels = list(map(file.with_commas_settled, roles.labels))
    roles.left_out |= dict.fromkeys(roles.free(), "as this file gives only labels")
    return roles


def listed_ids(file: TabularFile) -> ColumnRoles:
    """Picks the column to read from a file that only lists nodes, or masks them."""
    roles = ColumnRoles(file)
    _assign_ids(roles, is_array=False, is_certain=True)
    roles.ids = roles.ids or file.columns[:1]
    others = [column for column in file.columns if column.name != ""]
    # pandas saves a series behind an index that counts its rows.
    index = roles.ids[0]
    counts_rows = index.name == "" and list(index.sample) == list(
        map(str, range(len(index.sample)))
    )
    if counts_rows and len(others) == 1 and not others[0].words & LABEL_WORDS:
        roles.ids = others
    return roles


def is_mask(column: Column) -> bool:
    """Whether a column is a mask. More than two zeros and ones cannot be ids, as they repeat."""
    return column.holds_bits and (len(column.values) > 2 or column.values[0].isalpha())


def _assign_ids(roles: ColumnRoles, *, is_array: bool, is_certain: bool = False) -> None:
    """Picks the column that says which node a row is about. The join with the edges checks it."""
    said, spoken_for = roles.file.options.id_column, roles.spoken_for()
    free = [column for column in roles.free() if column not in spoken_for]
    if said is False or len(roles.file.columns) < 2 or not free or (is_array and not said):
        return
    if isinstance(said, str) and (found := roles.named([said])):
        roles.ids, roles.labels = found, [c for c in roles.labels if c not in found]
        return
    first = free[0]
    distinct = [column for column in free if column.may_hold_ids and column.is_distinct]
    # A name such as id or node says the most, unless it is one of a series such as node2.
    plain = [c for c in free if c.words and c.words <= ID_WORDS and c.kind != "list"]
    plain = [c for c in plain if c is first or not re.search(r"\d", c.name or "")]
    worded = [column for column in distinct if "id" in column.words]
    may_lead = first in distinct or first.name == "" or "id" in first.words or is_certain or said
    if plain:
        roles.ids = plain[:1]
    elif may_lead and (first.kind != "whole" or not worded):
        roles.ids = [first]
    else:  # Beside a name such as paper_id, leading numbers may only count the rows.
        roles.ids = worded[:1]
    is_named = bool(plain or worded)
    rivals = [c for c in distinct if not is_named or c.words & ID_WORDS or c.holds_names]
    roles.rivals = [column for column in rivals if column not in roles.ids]


def _named_labels(roles: ColumnRoles, wants_labels: bool) -> list[Column]:
    """Returns the columns that an option, or else their own names, make labels."""
    file = roles.file
    if said := roles.named(file.options.label_column):
        return said
    chosen = roles.named(file.options.feature_columns)
    free = [column for column in roles.free() if column not in chosen]
    words = LABEL_WORDS | {"id", "name", "node"}
    named = [c for c in free if c.words & LABEL_WORDS and c.words <= words]
    # A category is as often a feature, so it is the label only for want of any other.
    categories = [column for column in named if column.words & LABEL_WORDS == {"category"}]
    named = [column for column in named if column not in categories]
    # Beside x, y is a coordinate.
    if not named and not any(column.name == "x" and column.kind != "list" for column in free):
        named = [column for column in free if column.name == "y"]
    if not named and wants_labels:
        named = categories
    _check_one_label(file, named)
    for column in named:
        if column.kind == "text" and len(set(column.values)) == len(column.values) >= 20:
            choices = {
                "if they are classes": ["--label-column", file.argument(column)],
                "if not": ["--ignore-columns", file.argument(column)],
            }
            raise file.unclear(f"no two of the first values in {column} are equal", choices)
    return named


def _check_one_label(file: TabularFile, columns: list[Column]) -> None:
    """Asks which is the label, unless the columns are a series such as label0, label1."""
    if len({frozenset(column.words) for column in columns}) > 1:
        choices = {f"for {c}": ["--label-column", file.argument(c)] for c in columns[:4]}
        raise file.unclear("it is unclear which column holds the labels", choices)


def _set_columns(roles: ColumnRoles) -> list[Column]:
    """Returns the masks, such as train_mask, or else a column whose values name the sets."""
    spoken_for = roles.spoken_for()
    free = [column for column in roles.free() if column.name and column not in spoken_for]
    flags = [column for column in free if set_of_mask(column) and column.holds_bits]
    masks = flags if _form_a_split(flags, free) else [c for c in flags if "mask" in c.words]
    naming = [c for c in free if c.values and all(v.lower() in SETS_BY_WORD for v in c.values)]
    return masks or naming


def _form_a_split(flags: list[Column], columns: list[Column]) -> bool:
    """Whether columns such as is_train and is_test are sets, and not features with those names."""
    if not {SET_NAMES[0], SET_NAMES[2]} <= set(map(set_of_mask, flags)):
        return False
    rows = zip(*(column.sample for column in flags), strict=True)
    sets_per_row = {sum(cell.lower().startswith(("1", "t")) for cell in row) for row in rows}
    # In a bag of words, two rare words never meet either, but they leave most rows out.
    are_words = all(len(column.words) == 1 for column in flags)
    is_bag = are_words and any(column.holds_bits for column in columns if column not in flags)
    return sets_per_row == {1} if is_bag else sets_per_row <= {0, 1}


def set_of_mask(column: Column) -> str | None:
    """Returns the set that a name such as train_mask or is_test stands for."""
    words = column.words - {"mask", "is", "in", "set"}
    return SETS_BY_WORD.get(words.pop()) if len(words) == 1 else None


def _assign_time(roles: ColumnRoles, by_name: bool) -> None:
    """Picks the time of each row: the column that is named for it, or the only one of times."""
    times = roles.named([roles.file.options.time_column])
    if not times and by_name:
        said = roles.named([*roles.file.options.categorical])
        chosen = roles.named(roles.file.options.feature_columns) or roles.free()
        times = [
            column
            for column in roles.free()
            if column in chosen and column not in said
            if _is_full_of_times(column, roles.file) or (len(roles.ids) == 2 and _is_clock(column))
        ]
    if len(times) == 1:
        roles.times, roles.is_timed = times, True


def _is_full_of_times(column: Column, file: TabularFile) -> bool:
    has_gaps = len(column.values) < len(column.sample) and file.options.fill is None
    return column.kind == "time" and not has_gaps


def _is_clock(column: Column) -> bool:
    return column.kind == "whole" and bool(column.words) and column.words <= TIME_WORDS


def _assign_values(roles: ColumnRoles) -> None:
    """Makes each column that is left a feature, or says why it is none."""
    file = roles.file
    _assign_time(roles, by_name=True)
    chosen, categorical = map(roles.named, (file.options.feature_columns, file.options.categorical))
    free = roles.free()
    for column in [c for c in chosen if c in free] + [c for c in free if c not in chosen]:
        if column in categorical:
            roles.categories.append(column)
        elif chosen and column not in chosen:
            roles.left_out[column] = "as --feature-columns names others"
        elif column.name == "":
            roles.left_out[column] = "as it is the index that pandas saves"
        elif column.kind == "nested":
            roles.left_out[column] = "as the cells are neither numbers nor lists of them"
        elif column.kind == "empty" and not chosen:
            roles.left_out[column] = "as the first rows are empty; see --feature-columns"
        elif column.kind == "time" and not (chosen or _is_full_of_times(column, file)):
            roles.left_out[column] = "as some times are missing; see --fill"
        elif column.kind == "time":
            roles.times.append(column)
        elif column.kind != "text" and not column.is_coded:
            roles.numbers.append(file.with_commas_settled(column))
        elif column.holds_local_dates and not chosen:
            roles.left_out[column] = "as dates are read only as ISO 8601, such as 2024-01-31"
        elif chosen or column.is_coded or _repeats(column, file):
            roles.categories.append(column)
        else:
            roles.left_out[column] = "as text is no feature; see --categorical"


def _repeats(column: Column, file: TabularFile) -> bool:
    """Whether text looks like a few categories. A sorted file may show only the first."""
    count, distinct = len(column.values), len(set(column.values))
    least = 2 if file.is_short else 1
    return not column.holds_bytes and least <= distinct <= max(count // 2, min(count - 1, 20))
