"""A hash table from node ids, which may be names or sparse numbers, to rows."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featstore.datasets.lazy_array import Array
from featstore.datasets.memory_limit import MemoryLimit
from featstore_kernels.compiling import inlined, kernel
from featstore_kernels.intrinsics import address, prefetch
from featstore_kernels.random import random_bits

_PREFETCH_DISTANCE = 8


def id_keys(ids: pa.Array) -> tuple[Array, Array, Array]:
    """Returns an int64 for each id, which is a name's hash, and the names' ends and bytes."""
    if ids.type == pa.int64():
        return ids.to_numpy().copy(), np.empty(0, np.int64), np.empty(0, np.uint8)
    _, offsets, values = ids.buffers()
    dtype = np.int32 if ids.type == pa.string() else np.int64
    ends = np.frombuffer(offsets or bytes(8), dtype)[ids.offset :][: len(ids) + 1].astype(np.int64)
    data = np.frombuffer(values or b"", np.uint8)[ends[0] : ends[-1]].copy()
    _hash(ends := ends - ends[0], data, keys := np.empty(len(ids), np.int64))
    return keys, ends, data


class IdMap:
    """A hash table that numbers ids in the order in which they are added.

    Arrow's own lookups build their table anew on every call, which would make a stream quadratic.
    """

    def __init__(self, kind: pa.DataType, limit: MemoryLimit) -> None:
        self._is_text, self._limit = kind == pa.string(), limit
        self.count = 0
        # A slot is (key, row). A number is its own key. A name's key is its hash, and the name
        # itself is `_bytes[_ends[row] : _ends[row + 1]]`.
        self._slots = np.full((1024, 2), -1, np.int64)
        self._ends, self._bytes = np.zeros(1, np.int64), np.empty(0, np.uint8)

    def rows(self, ids: pa.Array, *, add: bool = False) -> Array:
        """Returns the row of each id. An unknown id gets the next row with `add`, or else -1."""
        keys, ends, data = id_keys(ids)
        if add:
            self._make_room(len(ids), len(data))
        rows = np.empty(len(ids), np.int64)
        known = (self._slots, self._ends, self._bytes)
        self.count = _find(keys, ends, data, *known, self.count, add, rows)
        return rows

    def originals(self) -> pa.Array:
        """Returns the id of each row."""
        if self._is_text:
            buffers = [None, pa.py_buffer(self._ends), pa.py_buffer(self._bytes)]
            return pa.Array.from_buffers(pa.large_string(), self.count, buffers)
        _list_keys(self._slots, keys := np.empty(self.count, np.int64))
        return pa.array(keys)

    def sort(self) -> Array:
        """Renumbers the ids in their own order, and returns the new row of each old one."""
        self._limit.check(24 * self.count + self._bytes.nbytes, f"sorting {self.count:,} ids")
        originals = self.originals()
        order = pc.sort_indices(originals).to_numpy()
        if self._is_text:
            _, ends, data = originals.take(order).buffers()
            self._ends = np.frombuffer(ends, np.int64).copy()
            self._bytes = np.frombuffer(data, np.uint8).copy()
        renumbered = np.full(self.count + 1, -1)  # The last entry keeps empty slots empty.
        renumbered[order] = np.arange(self.count)
        for part in np.array_split(self._slots, 64):
            part[:, 1] = renumbered[part[:, 1]]
        return renumbered[:-1]

    def _make_room(self, ids: int, size: int) -> None:
        count = self.count + ids
        if 4 * count > 3 * len(self._slots):
            length = 1 << (4 * count // 3).bit_length()
            self._reserve(self._slots.nbytes, 16 * length)
            old, self._slots = self._slots, np.full((length, 2), -1, np.int64)
            _rehash(old, self._slots)
        if self._is_text:
            self._bytes = self._at_least(self._bytes, self._ends[self.count] + size)
            self._ends = self._at_least(self._ends, count + 1)

    def _at_least(self, array: Array, length: int) -> Array:
        if length <= len(array):
            return array
        grown = np.empty(length * 3 // 2, array.dtype)
        self._reserve(array.nbytes, grown.nbytes)
        grown[: len(array)] = array
        return grown

    def _reserve(self, old: int, new: int) -> None:
        what = f"mapping more than {self.count:,} ids"
        self._limit.check(new, what)
        self._limit.reserve(new - old, what)


@kernel
def _hash(ends: Array, data: Array, keys: Array) -> None:
    """Hashes each name with FNV-1a."""
    for i in range(len(keys)):
        key = np.uint64(0xCBF29CE484222325)
        for at in range(ends[i], ends[i + 1]):
            key = (key ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
        keys[i] = key


@inlined
def _first_slot(key: int, slots: Array) -> int:
    return int(np.int64(random_bits(key, 1) & np.uint64(len(slots) - 1)))


@inlined
def _slot_ahead(keys: Array, i: int, steps: int, slots: Array) -> int:
    return _first_slot(keys[min(i + steps * _PREFETCH_DISTANCE, len(keys) - 1)], slots)


@kernel
def _find(
    keys: Array,
    ends: Array,
    data: Array,
    slots: Array,
    known_ends: Array,
    known_data: Array,
    count: int,
    add: bool,
    rows: Array,
) -> int:
    """Fills `rows` by linear probing, and returns the new count. For numbers, `ends` is empty."""
    is_text = len(ends) > 0
    for i in range(len(keys)):
        prefetch(address(slots) + _slot_ahead(keys, i, 3, slots) * slots.strides[0])
        if is_text:  # A slot leads to a name's start, and that to its bytes. Each may miss.
            row = max(slots[_slot_ahead(keys, i, 2, slots), 1], 0)
            prefetch(address(known_ends) + row * known_ends.itemsize)
            row = max(slots[_slot_ahead(keys, i, 1, slots), 1], 0)
            prefetch(address(known_data) + known_ends[row])
        slot = _first_slot(keys[i], slots)
        row = slots[slot, 1]
        while row >= 0:
            if slots[slot, 0] == keys[i] and (
                not is_text or _equal(data, ends, i, known_data, known_ends, row)
            ):
                break
            slot = (slot + 1) & (len(slots) - 1)
            row = slots[slot, 1]
        if row < 0 and add:
            row = count
            count += 1
            slots[slot, 0], slots[slot, 1] = keys[i], row
            if is_text:
                known_ends[count] = known_ends[row] + ends[i + 1] - ends[i]
                for k in range(ends[i + 1] - ends[i]):
                    known_data[known_ends[row] + k] = data[ends[i] + k]
        rows[i] = row
    return count


@kernel
def _equal(a: Array, a_ends: Array, i: int, b: Array, b_ends: Array, j: int) -> bool:
    length = a_ends[i + 1] - a_ends[i]
    if length != b_ends[j + 1] - b_ends[j]:
        return False
    differences = 0
    for k in range(length):
        differences += a[a_ends[i] + k] != b[b_ends[j] + k]
    return differences == 0


@kernel
def _rehash(old: Array, slots: Array) -> None:
    for i in range(len(old)):
        if old[i, 1] >= 0:
            slot = _first_slot(old[i, 0], slots)
            while slots[slot, 1] >= 0:
                slot = (slot + 1) & (len(slots) - 1)
            slots[slot, 0], slots[slot, 1] = old[i, 0], old[i, 1]


@kernel
def _list_keys(slots: Array, keys: Array) -> None:
    for i in range(len(slots)):
        if slots[i, 1] >= 0:
            keys[slots[i, 1]] = slots[i, 0]
