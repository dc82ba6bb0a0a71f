"""Which rank owns which rows."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from featstore.distributed.channel import Channel

Partition = Sequence[int] | Callable[[int, list[int]], Sequence[int]] | None


def split_by_capacity(num_rows: int, capacities: Sequence[float]) -> list[int]:
    """Row counts in proportion to `capacities`.

    Given as `partition` itself, it is called with each member's `cpu_cache` in bytes.
    """
    if not (any(capacities) and all(0 <= capacity < math.inf for capacity in capacities)):
        raise ValueError(f"capacities must not be negative or all zero, but are {list(capacities)}")
    sums = list(itertools.accumulate((Fraction(float(c)) for c in capacities), initial=Fraction()))
    bounds = [math.ceil(operator.index(num_rows) * part / sums[-1]) for part in sums]
    return [stop - start for start, stop in itertools.pairwise(bounds)]


@dataclass(frozen=True)
class Layout:
    """Each `len(counts)` consecutive ranks are a reader group, which holds the table once."""

    counts: tuple[int, ...]
    rank: int
    world_size: int

    @property
    def group_size(self) -> int:
        return len(self.counts)

    @property
    def bounds(self) -> list[int]:
        return list(itertools.accumulate(self.counts, initial=0))

    @property
    def member(self) -> int:
        """This rank's place in its reader group."""
        return self.rank % self.group_size

    @property
    def rows(self) -> range:
        """The rows that this rank owns."""
        return range(*self.bounds[self.member : self.member + 2])

    @property
    def readers(self) -> range:
        """The ranks of this rank's reader group."""
        return range(self.rank - self.member, self.rank - self.member + self.group_size)

    @property
    def followers(self) -> range:
        """For a rank of the first reader group, those that own the same rows in the others."""
        stop = self.world_size if self.rank == self.member else 0
        return range(self.rank + self.group_size, stop, self.group_size)

    def owners(self, writable: bool) -> set[int]:
        """The other ranks that this one makes requests of. Writes go to the first reader group."""
        written_to = [*range(self.group_size), *self.followers] if writable else []
        return {*self.readers, *written_to} - {self.rank}

    def askers(self, writable: bool) -> set[int]:
        """The other ranks that make requests of this one."""
        everyone = (replace(self, rank=rank) for rank in range(self.world_size))
        return {other.rank for other in everyone if self.rank in other.owners(writable)}


def agree_on_layout(
    channel: Channel, num_rows: int, partition: Partition, group_size: int | None, capacity: int
) -> Layout:
    """Collective. Whatever is wrong, and on whichever rank, every rank raises the same error."""
    capacities = channel.gather("partition", capacity)
    counts: list[int] = []

    def settle() -> dict[str, Any]:
        size = channel.size if group_size is None else operator.index(group_size)
        if size < 1 or channel.size % size:
            raise ValueError(f"read_group_size must divide the {channel.size} ranks, not be {size}")
        # Every reader group is cut alike, so a place has the room of its smallest rank.
        smallest = [min(capacities[member::size]) for member in range(size)]
        counts.extend(_counts(partition, num_rows, smallest))
        return {"read_group_size": size, "partition": counts}

    channel.agree("partition", settle)
    return Layout(tuple(counts), channel.rank, channel.size)


def _counts(partition: Partition, num_rows: int, capacities: list[int]) -> list[int]:
    if partition is None:
        return split_by_capacity(num_rows, [1] * len(capacities))
    given = partition(num_rows, capacities) if callable(partition) else partition
    try:
        counts = [operator.index(count) for count in given]
    except TypeError:
        raise TypeError(f"partition must be whole numbers of rows, not {given!r}") from None
    if len(counts) != len(capacities):
        raise ValueError(
            f"partition has {len(counts)} entries, but a reader group has {len(capacities)} ranks"
        )
    if min(counts) < 0:
        raise ValueError(f"partition must not have negative counts, but is {counts}")
    if sum(counts) != num_rows:
        raise ValueError(f"partition adds up to {sum(counts)} rows, but the table has {num_rows}")
    return counts
