"""The lookahead for batches from any iterable. They cannot be drawn twice, so they are held."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from featstore.background import Replay
from featstore.cache.lookahead import Lookahead
from featstore.device import CPU
from featstore.dtypes import Ids
from featstore.feature import Feature
from featstore.ids import as_integers, flat_ids

T = TypeVar("T")
R = TypeVar("R")
BATCHES_HELD = 64


def prefetch(
    batches: Iterable[T],
    ids_of: Callable[[T], Any],
    features: Sequence[tuple[str | None, Feature]],
    ahead: int,
) -> Iterator[T]:
    """`features` come with their node or edge types. See `FeatureStore.prefetch`."""
    if ahead < 0:
        raise ValueError(f"lookahead must not be negative, but is {ahead}")
    device = CPU

    def with_ids(batch: T) -> tuple[T, list[Ids]]:
        nonlocal device
        ids = ids_of(batch)
        typed = [ids.get(kind, ()) if isinstance(ids, Mapping) else ids for kind, _ in features]
        device = next((part.device for part in typed if isinstance(part, torch.Tensor)), device)
        return batch, [flat_ids(as_integers(part, "ids")) for part in typed]

    def future(first: int, digest: Callable[[list[Ids]], R]) -> Generator[R, None, None]:
        return (digest(ids) for _, ids in replay.peek_from(first))

    replay = Replay(map(with_ids, batches))
    next(replay.peek_from(0), None)  # The first batch's ids tell where rows will be wanted.
    lookahead = Lookahead([feature.account(device) for _, feature in features], ahead, True)
    if not lookahead.open():
        yield from (batch for batch, _ in replay.take_from(0))
        return
    lookahead.start(0, future)
    try:
        taken = replay.take_from(0)
        for number in itertools.count():
            lookahead.wait_for(number)
            if not (pair := next(taken, None)):
                return
            yield pair[0]
            lookahead.finish(number)
    finally:
        lookahead.stop()
