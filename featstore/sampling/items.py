"""The items that an epoch goes through: seeds, with their labels and anything else."""

from __future__ import annotations

import itertools
import numbers
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.ids import as_integers
from featstore.sampling.types import Kind, as_given, by_type

Positions = Ids | range | int
"""Checked positions of items. If it is a range, it has a step of one and is not empty."""
_ITERATED_AT_ONCE, _SUMMED_AT_ONCE = 1024, 1 << 20
_TRANSPOSE = "pairs need the shape (n, 2), so transpose seeds of shape (2, n)"


class ItemSet:
    """The items of an epoch, such as seed nodes and their labels, as named columns.

    Each name becomes an attribute of the batches. Indexing gives copies: a tensor for one column,
    and a tuple of tensors for several.

    Args:
        items: A tensor or array, a tuple of them of equal length, or a count `n` for `range(n)`.
        names: A name for each column. By default "seeds", "labels" and "indexes", in that order.

    Raises:
        ValueError: If the columns differ in length, each does not have a name of its own, or the
            count is negative.

    Example:
        >>> items = fs.ItemSet((torch.tensor([7, 8, 9]), torch.tensor([0, 1, 0])))
        >>> items
        ItemSet(3 items, names=('seeds', 'labels'))
        >>> items[:2]
        (tensor([7, 8]), tensor([0, 1]))
    """

    def __init__(self, items: Any, names: str | Sequence[str] | None = None) -> None:
        if isinstance(items, numbers.Integral) or getattr(items, "ndim", None) == 0:
            if items < 0:
                raise ValueError(f"an ItemSet cannot have {items} items")
            items = range(int(items))
        columns = items if isinstance(items, tuple) else (items,)
        if names is None:
            names = ("seeds", "labels", "indexes")[: len(columns)]
        self.names = (names,) if isinstance(names, str) else tuple(names)
        if (
            not columns
            or len(set(self.names)) != len(self.names)
            or len(self.names) != len(columns)
        ):
            raise ValueError(f"{len(columns)} columns need a name each, but names is {self.names}")
        self._columns = dict(zip(self.names, map(_as_column, columns), strict=True))
        lengths = {name: len(column) for name, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            advice = f"; {_TRANSPOSE}" if _may_be_transposed(self._columns.get("seeds")) else ""
            raise ValueError(f"the columns must be of one length, but have {lengths}{advice}")
        self._count = lengths[self.names[0]]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        """A tensor for one column, and a tuple of them for several."""
        return _as_item(self.take(_positions(index, self._count)))

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _ITERATED_AT_ONCE):
            part = self[start : start + _ITERATED_AT_ONCE]
            yield from zip(*part, strict=True) if len(self.names) > 1 else part

    def take(self, positions: Positions) -> dict[str, Any]:
        """Copy some items, as a batch does. Unlike indexing, this does not check the positions.

        Args:
            positions: An int64 array, a range with a step of one, or one position.

        Returns:
            A tensor for each column, by name.
        """
        index = torch.from_numpy(positions) if isinstance(positions, np.ndarray) else positions
        return {name: _taken(column, index) for name, column in self._columns.items()}

    @property
    def _items(self) -> Any:
        """The columns, or the count of a plain range. GraphBolt's own scripts use this name."""
        columns = tuple(self._columns.values())
        if len(columns) == 1 and isinstance(columns[0], range) and columns[0] == range(len(self)):
            return len(self)
        return tuple(own if isinstance(own, Tensor) else torch.tensor(own) for own in columns)

    @_items.setter
    def _items(self, items: Any) -> None:
        replacement = ItemSet(items, self.names)
        if len(replacement) != len(self):  # Samplers and typed sets have counted them.
            raise ValueError(
                f"the set has {len(self)} items, not {len(replacement)}; build another"
            )
        self._columns = replacement._columns

    def __repr__(self) -> str:
        return f"ItemSet({len(self)} items, names={self.names})"


class HeteroItemSet:
    """An `ItemSet` for each node or edge type, one after another. Batches hold dicts by type.

    Args:
        itemsets: The item sets, by node type or by edge type ("src:rel:dst").

    Raises:
        ValueError: If there are none, or their columns' names differ.

    Example:
        >>> items = fs.HeteroItemSet({"user": fs.ItemSet(2), "item": fs.ItemSet(3)})
        >>> len(items), items[1:4]
        (5, {'user': tensor([1]), 'item': tensor([0, 1])})
    """

    def __init__(self, itemsets: Mapping[str, ItemSet]) -> None:
        self.itemsets = dict(itemsets)
        names = {items.names for items in self.itemsets.values()}
        if len(names) != 1:
            raise ValueError(f"the item sets must all have the same names, but have {names}")
        self.names = names.pop()
        self._starts = [0, *itertools.accumulate(map(len, self.itemsets.values()))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> dict[str, Any]:
        typed = self._take_by_type(_positions(index, len(self)))
        return {kind: _as_item(columns) for kind, columns in typed.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return ({kind: item} for kind, items in self.itemsets.items() for item in items)

    def take(self, positions: Positions) -> dict[str, Any]:
        """Copy some items, as a batch does. Unlike indexing, this does not check the positions.

        Args:
            positions: An int64 array, a range with a step of one, or one position.

        Returns:
            For each column's name, a dict of tensors by type. Types with no item are left out.
        """
        typed = self._take_by_type(positions)
        return {name: {kind: typed[kind][name] for kind in typed} for name in self.names}

    def _take_by_type(self, positions: Positions) -> dict[str, dict[str, Any]]:
        typed = {}
        for (kind, items), start in zip(self.itemsets.items(), self._starts, strict=False):
            own: Positions
            if isinstance(positions, int):
                if 0 <= positions - start < len(items):
                    return {kind: items.take(positions - start)}
                continue
            if isinstance(positions, range):
                own = range(
                    max(positions.start - start, 0), min(positions.stop - start, len(items))
                )
            else:
                own = positions.ravel() - start
                own = own.compress(own.view(np.uint64) < len(items))  # Negative ones become huge.
            if len(own):
                typed[kind] = items.take(own)
        return typed

    @property
    def _itemsets(self) -> dict[str, ItemSet]:
        """GraphBolt's own scripts use this name."""
        return self.itemsets

    def __repr__(self) -> str:
        return f"HeteroItemSet({self.itemsets})"


def join_types(sets: Mapping[Kind, ItemSet]) -> ItemSet | HeteroItemSet:
    given = as_given(sets)
    return HeteroItemSet(given) if isinstance(given, dict) else given


def as_items(columns: Mapping[str, Any]) -> Any:
    """The result of `take`, in the form that indexing the set gives."""
    first = next(iter(columns.values()))
    if not isinstance(first, dict):
        return _as_item(dict(columns))
    return {kind: _as_item({name: own[kind] for name, own in columns.items()}) for kind in first}


def refuse_transposed_pairs(items: ItemSet | HeteroItemSet) -> None:
    """Raises for seeds in PyG's layout, which would pass for two long rows of nodes.

    Two such rows are taken as meant if another column has two entries as well, or if their type
    names a node type for each of their columns.
    """
    for kind, own in _by_type(items).items():
        seeds: Any = own._columns.get("seeds")
        if len(own.names) > 1 or not _may_be_transposed(seeds):
            continue
        if kind is None or len(kind.split(":")) != seeds.shape[1]:
            raise ValueError(
                f"the seeds of {kind or 'the ItemSet'} have shape {tuple(seeds.shape)}; "
                f"{_TRANSPOSE}. If they are two rows of nodes, say so with a second column: "
                'ItemSet((seeds, torch.arange(2)), ("seeds", "indexes"))'
            )


def checksum(items: ItemSet | HeteroItemSet) -> int:
    """A checksum of the seeds and their order, whatever their dtype or device."""
    total = 0
    for seeds in _seeds_in_parts(items):
        total = zlib.crc32(seeds.data, total)
    return total


def unordered_checksum(items: ItemSet | HeteroItemSet) -> int:
    """A checksum of the seeds that is the same for any order of them."""
    total = 0
    for seeds in _seeds_in_parts(items):
        scrambled = seeds.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)  # Plain sums often tie.
        total += int((scrambled ^ (scrambled >> np.uint64(32))).sum())
    return total % 2**64


def _seeds_in_parts(items: ItemSet | HeteroItemSet) -> Iterator[Ids]:
    """Flat copies of the seeds, or of the first column where none has that name."""
    for own in _by_type(items).values():
        column = own._columns["seeds" if "seeds" in own.names else own.names[0]]
        for start in range(0, len(own), _SUMMED_AT_ONCE):
            part = _taken(column, range(start, min(start + _SUMMED_AT_ONCE, len(own))))
            yield part.long().flatten().numpy(force=True)


def _may_be_transposed(seeds: Tensor | range | None) -> bool:
    return isinstance(seeds, Tensor) and seeds.ndim == 2 and len(seeds) == 2 != seeds.shape[1]


def _by_type(items: ItemSet | HeteroItemSet) -> dict[Kind, ItemSet]:
    return by_type(items if isinstance(items, ItemSet) else items.itemsets)


def _as_item(columns: dict[str, Any]) -> Any:
    values = tuple(columns.values())
    return values if len(values) > 1 else values[0]


def _positions(index: Any, count: int) -> Positions:
    """The positions that an index names, checked and with negative ones counted from the end."""
    if isinstance(index, slice):
        run = range(count)[index]
        return run if run.step == 1 and run else np.arange(run.start, run.stop, run.step)
    if type(index) is int and 0 <= index < count:
        return index
    given = as_integers(index, "an ItemSet's index").astype(np.int64)
    if ((given < -count) | (given >= count)).any():
        raise IndexError(f"index out of range for {count} items")
    return given % max(count, 1) if given.ndim else int(given) % count


def _taken(column: Tensor | range, positions: Tensor | range | int) -> Tensor:
    if isinstance(column, range):
        if isinstance(positions, range):
            own = column[positions.start : positions.stop]
            return torch.from_numpy(np.arange(own.start, own.stop, own.step))
        return torch.from_numpy(np.asarray(column.start + column.step * np.asarray(positions)))
    if isinstance(positions, Tensor):
        # `index_select` is quicker, but copies a strided column whole, and lacks unsigned types.
        is_plain = column.is_cpu and column.is_contiguous() and column.dtype.is_signed
        if is_plain and positions.ndim == 1:
            return column.index_select(0, positions)
        return column[positions]
    part = positions if isinstance(positions, int) else slice(positions.start, positions.stop)
    return column[part].clone(memory_format=torch.contiguous_format)


def _as_column(column: Any) -> Tensor | range:
    if isinstance(column, Tensor | range):
        return column
    array = np.asarray(column)
    is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1  # Torch cannot index those.
    dtype = np.int64 if is_wide_unsigned else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))
