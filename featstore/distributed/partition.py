"""Which rank owns which rows."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from featstore.distributed.communicator import Communicator

Partition = Sequence[int] | Callable[[int, list[int]], Sequence[int]] | None


def split_by_capacity(num_rows: int, capacities: Sequence[float]) -> list[int]:
    """Split rows among ranks in proportion to their capacities.

    Pass the function itself as `partition`, and it is called with each rank's `cpu_cache` in bytes.

    Args:
        num_rows: The number of rows in the table.
        capacities: One number for each rank of a reader group, in any unit. Zeros are allowed.

    Returns:
        The row count of each rank. The counts add up to `num_rows`.

    Raises:
        ValueError: If a capacity is negative or not finite, or if all are zero.

    Example:
        >>> fs.split_by_capacity(100, [16, 0, 48])
        [25, 0, 75]
    """
    if not (any(capacities) and all(0 <= capacity < math.inf for capacity in capacities)):
        raise ValueError(f"capacities must not be negative or all zero, but are {list(capacities)}")
    sums = list(itertools.accumulate((Fraction(float(c)) for c in capacities), initial=Fraction()))
    bounds = [math.ceil(operator.index(num_rows) * part / sums[-1]) for part in sums]
    return [stop - start for start, stop in itertools.pairwise(bounds)]


@dataclass(frozen=True)
class ReaderGroups:
    """How a table is spread over the ranks, as one rank sees it.

    Each `len(counts)` consecutive ranks are a reader group, which holds the table once.

    Attributes:
        counts: The number of rows that each member of a reader group owns.
    """

    counts: tuple[int, ...]
    rank: int
    world_size: int

    @property
    def group_size(self) -> int:
        return len(self.counts)

    @property
    def bounds(self) -> list[int]:
        """The first row of each member, and then the number of rows."""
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
        """The ranks to which this one passes writes on: the owners of its rows in other groups.

        Only the ranks of the first reader group have any.
        """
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


def agree_on_partition(
    communicator: Communicator,
    num_rows: int,
    partition: Partition,
    group_size: int | None,
    capacity: int,
) -> ReaderGroups:
    """Work out the partition with the other ranks, given this rank's `cpu_cache` as `capacity`.

    Whatever is wrong, and on whichever rank, every rank raises the same error.
    """
    capacities = communicator.gather("partition", capacity)
    counts: list[int] = []

    def settle() -> dict[str, Any]:
        size = communicator.size if group_size is None else operator.index(group_size)
        if size < 1 or communicator.size % size:
            raise ValueError(
                f"read_group_size must divide the {communicator.size} ranks, not be {size}"
            )
        # All reader groups are split alike, so each share must fit the smallest of its owners.
        smallest = [min(capacities[member::size]) for member in range(size)]
        counts.extend(_counts(partition, num_rows, smallest))
        return {"read_group_size": size, "partition": counts}

    communicator.agree("partition", settle)
    return ReaderGroups(tuple(counts), communicator.rank, communicator.size)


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
