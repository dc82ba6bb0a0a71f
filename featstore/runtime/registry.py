"""Lists of the living objects that monitors report on, and of those that a fork must reset."""

from __future__ import annotations

import functools
import os
import weakref
from typing import Generic, Protocol, TypeVar

from numba.core.compiler_lock import global_compiler_lock

from featstore.stats import LoaderStats, Stats
from featstore_kernels.threads import spare_forked_children

T = TypeVar("T")


class ReportingFeature(Protocol):
    name: str

    def stats(self) -> Stats: ...


class ReportingLoader(Protocol):
    def stats(self) -> LoaderStats: ...


class Registry(Generic[T]):
    """A weak collection that any thread may list while others add to it."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[T]] = {}

    def add(self, member: T) -> None:
        references, key = self._references, id(member)
        references[key] = weakref.ref(member, lambda _: references.pop(key, None))

    def discard(self, member: T) -> None:
        self._references.pop(id(member), None)

    def alive(self) -> list[T]:
        members = (reference() for reference in self._references.copy().values())
        return [member for member in members if member is not None]


features: Registry[ReportingFeature] = Registry()
loaders: Registry[ReportingLoader] = Registry()


class ForkAware(Protocol):
    def reset_after_fork(self) -> None: ...


@functools.cache
def _fork_aware() -> Registry[ForkAware]:
    members: Registry[ForkAware] = Registry()

    def reset() -> None:
        for member in members.alive():
            member.reset_after_fork()

    os.register_at_fork(after_in_child=reset)
    # A kernel that another thread is compiling must be finished, or the child could compile none.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
    spare_forked_children()
    return members


def reset_in_children(member: ForkAware) -> None:
    """A forked child has none of its parent's threads, and must not wait for their locks."""
    _fork_aware().add(member)


_kept: list[object] = []


def keep_forever(*inherited: object) -> None:
    """For what a forked child has no use for, but must not free."""
    _kept.extend(inherited)
