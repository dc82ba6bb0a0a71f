"""Finds the two columns that are the ends of an edge, or asks where the file does not show them."""

from __future__ import annotations

from itertools import combinations

from featstore.datasets.spec import TypeName
from featstore.datasets.tabular.column import (
    DESTINATION_WORDS,
    EDGE_WORDS,
    ID_WORDS,
    LABEL_WORDS,
    SOURCE_WORDS,
    TIME_WORDS,
    Column,
    is_number,
    words_of,
)
from featstore.datasets.tabular.edge_arrays import MOST_UNNAMED
from featstore.datasets.tabular.tabular_file import TabularFile

_FEW = 20
"""Ratings and kinds have no more values than this, and so few rows may be in order by chance."""
_SIDE_WORDS = SOURCE_WORDS | DESTINATION_WORDS


def find_ends(
    file: TabularFile, columns: list[Column], types: tuple[TypeName, TypeName]
) -> list[Column]:
    """Returns the source and the destination: as their names say, or else the first two."""
    usable = [c for c in columns if c.may_hold_ids or c.kind == "empty" or len(columns) == 2]
    named = _named_pairs(usable, SOURCE_WORDS, DESTINATION_WORDS)
    plain = [pair for pair in named if pair[0].words | pair[1].words <= _SIDE_WORDS | ID_WORDS]
    by_type = _named_pairs(usable, words_of(types[0]), words_of(types[1]))
    for pairs in (plain, by_type):
        if len(pairs) == 1:
            return pairs[0]
    if len(columns) == 2:
        return named[0] if len(named) == 1 else columns
    if not columns[0].words and (len(columns) > MOST_UNNAMED or _is_adjacency(columns)):
        cause = f"its {len(columns)} columns may be a matrix, which is read from .npz or .mtx"
        raise file.unclear(cause, {"if rows are edges": ["--edge-columns", 1, 2]})

    candidates = [c for c in usable if c.may_hold_ids and not _describes_edges(c, columns)]
    unnamed = [c for c in candidates[:MOST_UNNAMED] if not c.words & _SIDE_WORDS]
    first, second = columns[:2]
    # These letters often name the ends, but mean other things too. So they only raise a doubt.
    lettered = [pair for pair in _named_pairs(usable, {"u"}, {"v"}) if pair != [first, second]]
    # A pair such as from_bank and to_bank may only describe the ends, which two others then hold.
    if leading := [pair for pair in named if {*pair} == {first, second}]:
        if not any(_are_alike(*pair) for pair in combinations(unnamed, 2)):
            return leading[0]
    elif len(named) == 1 and len(unnamed) < 2:
        return named[0]
    elif candidates[:2] == [first, second] and not _are_one_side(first, second):
        rivals = [c for c in candidates[2:MOST_UNNAMED] if c.kind in (first.kind, second.kind)]
        later = combinations([c for c in unnamed if c not in (first, second)], 2)
        is_doubtful = lettered or any(_casts_doubt(c, first, second, file.is_short) for c in rivals)
        if not is_doubtful and not any(_outdoes(pair, first, second) for pair in later):
            return [first, second]

    others = sorted(map(list, combinations(usable[:MOST_UNNAMED], 2)), key=_promise, reverse=True)
    twins = [[a, b] for a, b in others if a.words and a.words == b.words]
    likeliest = [*twins, *lettered, *named, *others, [first, second]]
    choices = [
        (f"for {a} and {b}", ["--edge-columns", file.argument(a), file.argument(b)])
        for a, b in dict.fromkeys(map(tuple, likeliest))
    ]
    raise file.unclear("it is unclear which columns are the ends of an edge", dict(choices[:6]))


def _promise(pair: list[Column]) -> tuple[float, bool]:
    """Ranks a pair as a suggestion. Where nothing is alike, ends at least repeat."""
    return _likeness(*pair), all(map(_repeats, pair))


def _named_pairs(
    columns: list[Column], source_words: set[str], destination_words: set[str]
) -> list[list[Column]]:
    """Returns the pairs that have a word for each end, and agree in their other words if any do."""
    columns = [column for column in columns if not column.words & (EDGE_WORDS | TIME_WORDS)]
    pairs = [
        [source, destination]
        for source in columns
        # Without a word such as id, start and end may be times.
        if source.words & source_words and source.words != {"start"}
        for destination in columns
        if destination.words & destination_words and destination != source
    ]
    usual = source_words | destination_words | ID_WORDS
    return [pair for pair in pairs if pair[0].words - usual == pair[1].words - usual] or pairs


def _are_one_side(first: Column, second: Column) -> bool:
    """Whether both names are about one end, as src_ip and src_port are."""
    return bool(first.words & second.words & _SIDE_WORDS)


def _describes_edges(column: Column, columns: list[Column]) -> bool:
    """Whether a name is like weight or id. Of twins such as id1 and id2, neither is."""
    known = EDGE_WORDS | TIME_WORDS | LABEL_WORDS | {"id", "index"}
    is_twin = sum(other.words == column.words for other in columns) > 1
    return bool(column.words) and column.words <= known and not is_twin


def _is_adjacency(columns: list[Column]) -> bool:
    return len(columns[0].sample) == len(columns) and all(c.holds_bits for c in columns)


def _casts_doubt(rival: Column, first: Column, second: Column, is_whole_file: bool) -> bool:
    """Whether a later column may be an end in place of one of the first two."""
    if first.words and first.words == second.words != rival.words:  # Such as node1 and node2.
        return False
    if _holds_unix_times(first) != _holds_unix_times(second) and not _has_few_values(rival):
        return True
    if _identifies_rows(first, second) and (
        "id" in rival.words or not _has_few_values(rival) or _are_alike(second, rival)
    ):
        return True
    if "id" in first.words & second.words:
        return "id" in rival.words and not _repeats(first)
    if rival.kind == "text":
        # Names have no range, so the ends of a large graph may show nothing in common.
        own, best = _likeness(first, second), max(_likeness(c, rival) for c in (first, second))
        is_kind = _has_few_values(rival) and not _has_few_values(second)
        return best > own or not (own or is_kind)
    if first.kind == "whole" and _is_sorted(first) and not is_whole_file:
        # The first rows show only the lowest sources, which look like any small numbers. What is
        # left to see is a relation before a far more varied tail, or two alike columns.
        is_relation = 2 * _count(second) < _count(rival) and _span(rival)[0] < _span(second)[1]
        return is_relation or (_are_alike(second, rival) and not _are_alike(first, second))
    own = _likeness(first, second)
    if _has_few_values(first) and not _has_few_values(rival) and _likeness(second, rival) > own:
        return True
    # Ranges differ a little by chance, so another pair has to be clearly more alike.
    return any(_are_alike(c, rival) and _likeness(c, rival) > 1.5 * own for c in (first, second))


def _outdoes(pair: tuple[Column, Column], first: Column, second: Column) -> bool:
    """Whether two later columns look like ends, where the first two do not."""
    if _are_alike(first, second) or any(map(_has_few_values, pair)):
        return False
    has_counter = _identifies_rows(first, second) or _identifies_rows(second, first)
    return _are_alike(*pair) or (has_counter and _likeness(*pair) > 0)


def _identifies_rows(first: Column, second: Column) -> bool:
    """Whether the first column looks like a counter, a clock or a key, more than like a source."""
    # In a path or a ring no source repeats either, but nearly all are destinations too.
    if len(first.values) <= _FEW or _shared(first, second) > 0.9:
        return False
    if first.kind != "whole":
        return not _repeats(first)
    is_beyond = second.kind == "whole" and _span(first)[0] > _span(second)[1]
    return _is_sorted(first) and (is_beyond or not _repeats(first))


def _holds_unix_times(column: Column) -> bool:
    """Whether all values could be seconds from 1970 to a day between 2001 and 2038."""
    low, high = _span(column)
    return low >= 10**9 and high < 2**31


def _are_alike(first: Column, second: Column) -> bool:
    return _likeness(first, second) > 0.5


def _likeness(first: Column, second: Column) -> float:
    """Returns how far two columns draw on the same ids, from 0 to 1.

    Numbers are compared by their ranges, which a sample shows however large the graph is.
    """
    if not first.kind == second.kind == "whole":
        return _shared(first, second)
    lows, highs = zip(_span(first), _span(second), strict=True)
    return max(min(highs) - max(lows) + 1, 0) / (max(highs) - min(lows) + 1)


def _shared(first: Column, second: Column) -> float:
    """Returns the share of their distinct values that two columns have in common."""
    ours, theirs = set(first.values), set(second.values)
    return len(ours & theirs) / max(len(ours | theirs), 1)


def _numbers(column: Column) -> list[float]:
    plain = (value for value in column.values if is_number(value) and not value.isalpha())
    return [float(value) for value in plain] or [0.0]


def _span(column: Column) -> tuple[float, float]:
    numbers = _numbers(column)
    return min(numbers), max(numbers)


def _is_sorted(column: Column) -> bool:
    numbers = _numbers(column)
    return numbers == sorted(numbers)


def _count(column: Column) -> int:
    return len(set(column.values))


def _repeats(column: Column) -> bool:
    return _count(column) < len(column.values)


def _has_few_values(column: Column) -> bool:
    return _count(column) <= min(_FEW, len(column.values) // 2)
