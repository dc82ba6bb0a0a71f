"""Divides one budget among several tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_STEPS = 32


class Claim(NamedTuple):
    need: int
    """Bytes beyond which the table gains nothing."""
    cost: Callable[[int], float] | None
    """What a batch costs with so many bytes, if that has been measured."""


def divide(total: int, claims: Sequence[Claim]) -> list[int]:
    """Each claim's bytes. Measured claims get the division with the least total cost."""
    shares = [claim.need for claim in claims]
    if sum(shares) <= total:
        return shares
    # Tiny tables are held whole: slots would cost more than they save.
    tiny = total // (_STEPS * len(claims))
    large = [i for i, claim in enumerate(claims) if claim.need > tiny]
    wanted = sum(shares[i] for i in large)
    left = total - (sum(shares) - wanted)
    for i in large:
        shares[i] = left * claims[i].need // wanted
    measured = [i for i in large if claims[i].cost is not None]
    if len(measured) > 1:
        pooled = sum(shares[i] for i in measured)
        for i, share in zip(
            measured, _cheapest(pooled, [claims[i] for i in measured]), strict=True
        ):
            shares[i] = share
    return shares


def _cheapest(total: int, claims: Sequence[Claim]) -> list[int]:
    """A knapsack over equal steps. Costs have cliffs, at which a greedy choice would stop short."""
    best: list[tuple[float, list[int]]] = [(0.0, [])] * (_STEPS + 1)
    for claim in claims:
        assert claim.cost is not None
        sizes = [min(total * steps // _STEPS, claim.need) for steps in range(_STEPS + 1)]
        costs = [claim.cost(size) for size in sizes]
        best = [
            min(
                (best[steps - own][0] + costs[own], [*best[steps - own][1], sizes[own]])
                for own in range(steps + 1)
            )
            for steps in range(_STEPS + 1)
        ]
    shares = best[-1][1]
    for i in np.argsort([claim.need - share for claim, share in zip(claims, shares, strict=True)]):
        shares[i] = min(shares[i] + total - sum(shares), claims[i].need)  # Leave nothing unused.
    return shares
