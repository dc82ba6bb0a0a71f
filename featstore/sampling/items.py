"""The items that an epoch goes through: seeds, with their labels and anything else."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class ItemSet:
    """Columns of equal length, with a name each.

    Args:
        items: a tensor or array, a tuple of them, or a count `n`, which stands for `range(n)`.
        names: by default "seeds", "labels" and "indexes", as far as there are columns.
    """

    def __init__(self, items: Any, names: str | Sequence[str] | None = None) -> None:
        if isinstance(items, numbers.Integral) or getattr(items, "ndim", None) == 0:
            if items < 0:
                raise ValueError(f"an ItemSet cannot have {items} items")
            items = range(int(items))
        columns = items if isinstance(items, tuple) else (items,)
        self._columns = tuple(c if isinstance(c, range) else _as_tensor(c) for c in columns)
        if names is None:
            names = ("seeds", "labels", "indexes")[: len(columns)]
        self.names = (names,) if isinstance(names, str) else tuple(names)
        if (
            not columns
            or len(set(self.names)) != len(self.names)
            or len(self.names) != len(columns)
        ):
            raise ValueError(f"{len(columns)} columns need a name each, but names is {self.names}")
        lengths = {name: len(c) for name, c in zip(self.names, self._columns, strict=True)}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the columns must be of one length, but have {lengths}")

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: Any) -> Any:
        """A tensor for one column, and a tuple of them for several."""
        if isinstance(index, slice):
            index = torch.from_numpy(np.arange(*index.indices(len(self))))
        index = torch.as_tensor(index)
        if index.is_floating_point() or index.dtype == torch.bool:
            raise TypeError(f"an ItemSet is indexed by integers or a slice, not by {index.dtype}")
        if ((index < -len(self)) | (index >= len(self))).any():
            raise IndexError(f"index out of range for {len(self)} items")
        values = tuple(self.take(index % max(len(self), 1)).values())
        return values if len(values) > 1 else values[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def take(self, positions: Tensor) -> dict[str, Any]:
        """Copies of the columns at valid `positions`, by name."""
        return {
            name: column.start + column.step * positions
            if isinstance(column, range)
            else column[positions]
            for name, column in zip(self.names, self._columns, strict=True)
        }

    def __repr__(self) -> str:
        return f"ItemSet({len(self)} items, names={self.names})"


class HeteroItemSet:
    """An `ItemSet` per node or edge type, one after another. Batches hold dicts by type."""

    def __init__(self, itemsets: Mapping[str, ItemSet]) -> None:
        self.itemsets = dict(itemsets)
        names = {items.names for items in self.itemsets.values()}
        if len(names) != 1:
            raise ValueError(f"the item sets must all have the same names, but have {names}")
        self.names = names.pop()

    def __len__(self) -> int:
        return sum(map(len, self.itemsets.values()))

    def __getitem__(self, index: Any) -> dict[str, Any]:
        positions = ItemSet(len(self))[index]
        return {
            kind: self.itemsets[kind][own if positions.ndim else own[0]]
            for kind, own in self._split(positions.reshape(-1))
        }

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[i] for i in range(len(self)))

    def take(self, positions: Tensor) -> dict[str, Any]:
        typed = {kind: self.itemsets[kind].take(own) for kind, own in self._split(positions)}
        return {name: {kind: typed[kind][name] for kind in typed} for name in self.names}

    def _split(self, positions: Tensor) -> Iterator[tuple[str, Tensor]]:
        start = 0
        for kind, items in self.itemsets.items():
            own = positions[(positions >= start) & (positions < start + len(items))]
            if len(own):
                yield kind, own - start
            start += len(items)

    def __repr__(self) -> str:
        return f"HeteroItemSet({self.itemsets})"


def _as_tensor(column: Any) -> Tensor:
    if isinstance(column, Tensor):
        return column
    array = np.asarray(column)
    is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1  # Torch cannot index those.
    dtype = np.int64 if is_wide_unsigned else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))
