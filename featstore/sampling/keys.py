"""Random keys for the sampling calls that a user's own code makes, which pass none."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from featstore_kernels.random import derive_key

_keys: ContextVar[Iterator[int] | None] = ContextVar("keys", default=None)


@contextlib.contextmanager
def keys_from(*parts: int | str) -> Iterator[None]:
    """Inside the block, this thread's keys depend only on `parts` and on how many came before."""
    token = _keys.set(derive_key(*parts, call) for call in itertools.count())
    try:
        yield
    finally:
        _keys.reset(token)


def next_key() -> int:
    keys = _keys.get()
    return int(torch.randint(2**62, ())) if keys is None else next(keys)
