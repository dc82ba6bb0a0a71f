"""The features and loaders alive in this process, for monitors to find."""

from __future__ import annotations

import weakref
from typing import Generic, Protocol, TypeVar

from featstore.stats import LoaderStats, Stats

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
