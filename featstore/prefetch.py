"""The lookahead for batches from any iterable. They cannot be drawn twice, so they are held."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from featstore.cache.lookahead import Accounts, Lookahead, Wanted
from featstore.dtypes import Ids
from featstore.ids import as_integers, flat_ids
from featstore.runtime.cuda import callers_device
from featstore.runtime.device import CPU
from featstore.runtime.threads import Replay

T = TypeVar("T")
R = TypeVar("R")
TypedIds = dict[str | None, tuple[Ids, torch.device]]
BATCHES_HELD = 64


def prefetch(
    batches: Iterable[T],
    ids_of: Callable[[T], Any],
    accounts_on: Callable[[torch.device], Accounts],
    ahead: int,
) -> Iterator[T]:
    """See `FeatureStore.prefetch`. The accounts' keys have a node or edge `type`."""

    def future(first: int, digest: Callable[[Wanted], R]) -> Generator[R, None, None]:
        for _, ids in replay.peek_from(first):
            yield digest(partial(_wanted, ids))

    def with_ids() -> Iterator[tuple[T, TypedIds]]:
        for batch in batches:
            yield batch, _flattened(ids_of(batch))
            card.adopt_thread()  # Any thread may ask for the next.

    replay = Replay(with_ids())
    # The first batch's ids tell where rows will be wanted.
    _, first_ids = next(replay.peek_from(0), (None, {}))
    device = next((device for _, device in first_ids.values()), CPU)
    accounts = partial(accounts_on, device)
    lookahead = Lookahead(accounts, ahead, is_training=False)
    is_planned = lookahead.open()
    card = callers_device()
    if not is_planned:
        yield from (batch for batch, _ in replay.take_from(0, lambda number: None))
        return
    lookahead.start(0, future, card)
    try:
        for number, (batch, _) in enumerate(replay.take_from(0, lookahead.wait_for)):
            yield batch
            lookahead.finish(number)
    finally:
        lookahead.stop()


def _flattened(ids: Any) -> TypedIds:
    return {
        kind: (flat_ids(as_integers(own, "ids")), own.device if torch.is_tensor(own) else CPU)
        for kind, own in (ids.items() if isinstance(ids, Mapping) else [(None, ids)])
    }


def _wanted(ids: TypedIds, key: Any) -> Ids:
    found = ids.get(key.type) or ids.get(None)
    return found[0] if found else np.empty(0, np.int64)
