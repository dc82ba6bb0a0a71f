"""Named features under one pair of budgets."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor

from featstore.cache.budget import Amount, Budget
from featstore.cache.prefetcher import BATCHES_HELD, Caches, prefetch
from featstore.distributed.communicator import connecting
from featstore.distributed.group_cache import GroupCache
from featstore.distributed.partition import Partition
from featstore.feature import Feature
from featstore.runtime.devices import HOST, DeviceLike, open_device
from featstore.stats import Stats
from featstore.storage.source import SourceLike

T = TypeVar("T")


class FeatureKey(NamedTuple):
    """Names a feature in a store.

    Args:
        domain: "node" or "edge".
        type: The node or edge type, or None in a graph without types.
        name: The feature's name.
    """

    domain: str
    type: str | None
    name: str


KeyLike = str | tuple[str, str | None, str]


@runtime_checkable
class FeatureLike(Protocol):
    """GraphBolt's contract. A store needs `read`, and passes other calls on as they come."""

    def read(self, ids: Any = None) -> Tensor: ...


class FeatureStore:
    """Named features that share one pair of budgets.

    A key is `(domain, type_name, feature_name)`, and a bare "x" means `("node", None, "x")`. The
    store takes `[]`, `in`, `del` and `len` as a dict does, and raises `KeyError` for a missing key.

    Args:
        features: By key, a source as `Feature` takes it, a `Feature`, or any object with a `read`.
        cpu_cache: As for `Feature`. It is divided among the features in use, and a feature's own
            budget caps its part.
        gpu_cache: Likewise.
        device: Where rows come back, for the features that have no device of their own.
        writable: Whether the files that the store opens itself may be updated.

    Raises:
        TypeError: If `features` is not a dict.

    Example:
        >>> store = fs.FeatureStore({"feat": torch.eye(3)}, cpu_cache="1GiB")
        >>> store.read("node", None, "feat", [2])
        tensor([[0., 0., 1.]])
    """

    def __init__(
        self,
        features: Mapping[Any, SourceLike | FeatureLike] | None = None,
        cpu_cache: Amount = "auto",
        gpu_cache: Amount = "auto",
        device: DeviceLike | None = None,
        writable: bool = False,
    ) -> None:
        if not (features is None or isinstance(features, Mapping)):
            given = type(features).__name__
            raise TypeError(f'a store takes a dict, as in {{"feat": source}}, not {given}')
        self._budget = Budget(cpu_cache, gpu_cache)
        self.device = None if device is None else torch.device(device)
        self._writable = writable
        self._features: dict[FeatureKey, Any] = {}
        self._changes: Counter[tuple[str, str | None, str]] = Counter()
        for key, feature in (features or {}).items():
            self[key] = feature

    def __getitem__(self, key: KeyLike) -> Any:
        try:
            return self._features[key if type(key) is tuple else _full(key)]  # type: ignore[index]
        except KeyError:
            known = ", ".join(str(tuple(key)) for key in self._features) or "none"
            raise KeyError(f"no feature {tuple(_full(key))}; the store has {known}") from None

    def __setitem__(self, key: KeyLike, value: SourceLike | FeatureLike) -> None:
        key = _full(key)
        feature = (
            value if isinstance(value, FeatureLike) else Feature(value, writable=self._writable)
        )
        if isinstance(feature, Feature):
            feature.name = key.name if key[:2] == ("node", None) else "/".join(filter(None, key))
            feature.device = feature.device or self.device
            feature._cache.join(self._budget)
        self._replace(key, feature)

    def __delitem__(self, key: KeyLike) -> None:
        self[key]
        self._replace(_full(key), None)

    def __contains__(self, key: KeyLike) -> bool:
        return _full(key) in self._features

    def __iter__(self) -> Iterator[FeatureKey]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._features)

    def keys(self) -> list[FeatureKey]:
        """Return the keys, in the order in which they were added."""
        return list(self._features)

    def read(
        self, domain: str, type_name: str | None, feature_name: str, ids: Any = None
    ) -> Tensor:
        """Read rows of one feature, with the errors of `Feature.read`.

        Args:
            domain: "node" or "edge".
            type_name: The node or edge type, or None.
            feature_name: The feature's name.
            ids: Row numbers. By default, every row.

        Returns:
            The rows, as a new tensor.
        """
        rows: Tensor = self[domain, type_name, feature_name].read(ids)
        return rows

    def update(
        self, domain: str, type_name: str | None, feature_name: str, value: Tensor, ids: Any = None
    ) -> None:
        """Write rows of one feature, with the errors of `Feature.update`.

        Args:
            domain: "node" or "edge".
            type_name: The node or edge type, or None.
            feature_name: The feature's name.
            value: The rows.
            ids: Their numbers. Without them, the feature becomes `value`.
        """
        key = domain, type_name, feature_name
        self[key].update(value, ids)
        self._changes[key] += 1

    def size(self, domain: str, type_name: str | None, feature_name: str) -> torch.Size:
        """Look up a feature's row shape.

        Args:
            domain: "node" or "edge".
            type_name: The node or edge type, or None.
            feature_name: The feature's name.

        Returns:
            The shape of one row.
        """
        return torch.Size(self[domain, type_name, feature_name].size())

    def count(self, domain: str, type_name: str | None, feature_name: str) -> int:
        """Look up a feature's length.

        Args:
            domain: "node" or "edge".
            type_name: The node or edge type, or None.
            feature_name: The feature's name.

        Returns:
            The number of rows.
        """
        return int(self[domain, type_name, feature_name].count())

    def metadata(self, domain: str, type_name: str | None, feature_name: str) -> Any:
        """Look up a feature's metadata.

        Args:
            domain: "node" or "edge".
            type_name: The node or edge type, or None.
            feature_name: The feature's name.

        Returns:
            What its `metadata()` returns.
        """
        return self[domain, type_name, feature_name].metadata()

    def version(self, key: KeyLike) -> tuple[int, int]:
        """Tell whether a feature has changed.

        Args:
            key: The feature's key.

        Returns:
            A value that differs after the feature has been updated or replaced.
        """
        return getattr(self[key], "version", 0), self._changes[_full(key)]

    def prefetch(
        self,
        batches: Iterable[T],
        ids: Callable[[T], Any],
        keys: Iterable[KeyLike] | None = None,
        lookahead: int = BATCHES_HELD,
    ) -> Iterator[T]:
        """Read ahead for the batches of any loader. Other threads advance `batches`.

        Args:
            batches: Any iterable.
            ids: Gives the ids that will be read for a batch: a tensor, or a dict of them by type.
            keys: The features that will be read. By default, all node features.
            lookahead: How many batches to read ahead for. Up to `1.25 * lookahead + 8` are held.

        Returns:
            An iterator over `batches`, which gives each once its rows have been read.

        Raises:
            ValueError: If `lookahead` is negative.

        Example:
            >>> store = fs.FeatureStore({"feat": torch.arange(10.0)})
            >>> for ids in store.prefetch(torch.arange(4).split(2), ids=lambda batch: batch):
            ...     store["feat"].read(ids)
            tensor([0., 1.])
            tensor([2., 3.])
        """
        if lookahead < 0:
            raise ValueError(f"lookahead must not be negative, but is {lookahead}")
        keys = [key for key in self if key.domain == "node"] if keys is None else keys
        return prefetch(batches, ids, partial(self._caches, list(map(_full, keys))), lookahead)

    def stats(self) -> Stats:
        """Return the sum of all features' `stats()`."""
        return Stats.total(feature.stats() for feature in self._own_features())

    @property
    def miss_rate(self) -> float:
        """The part of the requested rows that had to wait for the disk."""
        return self.stats().hit_rates["disk"]

    def to(self, device: DeviceLike) -> FeatureStore:
        """Call `to` on each feature that has it, and keep what that returns.

        Args:
            device: As for `Feature.to`.

        Returns:
            This store.
        """
        for key, feature in self._features.items():
            if hasattr(feature, "to"):
                self._features[key] = feature.to(device)
        return self

    def pin_memory_(self) -> FeatureStore:
        """Return this store, after calling `pin_memory_` on each feature that has it."""
        for feature in self._features.values():
            if hasattr(feature, "pin_memory_"):
                feature.pin_memory_()
        return self

    def resize(self, cpu_cache: Amount | None = None, gpu_cache: Amount | None = None) -> None:
        """Change the budgets. The caches start afresh.

        Args:
            cpu_cache: As for `FeatureStore`. By default it stays as it is.
            gpu_cache: Likewise.

        Raises:
            ValueError: If a budget is not a size.
        """
        self._budget.resize(cpu_cache, gpu_cache)

    def distribute(
        self,
        group: dist.ProcessGroup,
        partition: Partition | Mapping[Any, Partition] = None,
        read_group_size: int | None = None,
    ) -> None:
        """Replace each feature by one that is spread over ranks. Every rank must call it.

        The features divide `cpu_cache` by their sizes.

        Args:
            group: The process group.
            partition: As for `Feature`, for all features; or a dict of those by key.
            read_group_size: As for `Feature`.

        Raises:
            ValueError: If the ranks disagree about the features, or a partition is wrong.
        """
        own = {
            key: feature
            for key, feature in self._features.items()
            if type(feature) is Feature and not isinstance(feature._cache, GroupCache)
        }
        with connecting(group) as ranks:  # Features are paired across ranks by their order.
            ranks.agree("distribute", lambda: {"the features": [tuple(key) for key in own]})
        ranks.leave()
        default = None if isinstance(partition, Mapping) else partition
        partitions: dict[FeatureKey, Partition] = dict.fromkeys(own, default)
        for key, counts in partition.items() if isinstance(partition, Mapping) else ():
            self[key]
            partitions[_full(key)] = counts
        sizes = {feature: feature.nbytes for feature in own.values()}
        spread: dict[Feature, Feature] = {}
        total = self._budget.most(HOST)
        with contextlib.ExitStack() as undoing:
            for key, feature in own.items():
                if feature not in spread:
                    room = total * sizes[feature] // (sum(sizes.values()) or 1)
                    spread[feature] = _reopened(
                        feature,
                        room,
                        group=group,
                        partition=partitions[key],
                        read_group_size=read_group_size,
                    )
                    undoing.push(spread[feature])
            undoing.pop_all()
        for key, feature in own.items():
            self[key] = spread[feature]

    def sync(self) -> None:
        """Call `Feature.sync` on each feature."""
        for feature in self._own_features():
            feature.sync()

    def flush(self) -> None:
        """Call `Feature.flush` on each feature."""
        for feature in self._own_features():
            feature.flush()

    def close(self) -> None:
        """Call `Feature.close` on each feature, even if one of them raises."""
        self._closing().close()

    def __enter__(self) -> FeatureStore:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._closing().__exit__(*exception)

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureStore, (self._features, *self._budget.amounts, self.device, self._writable)

    def __repr__(self) -> str:
        return f"FeatureStore({ {tuple(key): value for key, value in self._features.items()} })"

    def _caches(self, keys: list[FeatureKey], device: torch.device) -> Caches:
        """For prefetchers: the caches of those features that are ours, when rows go to `device`."""
        ours = {key: feature for key in keys if isinstance(feature := self[key], Feature)}
        return {key: (f._cache, open_device(f.device or device)) for key, f in ours.items()}

    def _replace(self, key: FeatureKey, feature: FeatureLike | None) -> None:
        previous: Any = self._features.get(key)
        if feature is None:
            del self._features[key]
        else:
            self._features[key] = feature
        self._changes[key] += 1
        has_left = isinstance(previous, Feature) and previous not in self._own_features()
        if has_left and (cache := previous._cache).budget is self._budget:
            cache.join(cache.own_budget)

    def _closing(self) -> contextlib.ExitStack:
        """One failed flush must not keep the other features from closing."""
        stack = contextlib.ExitStack()
        for feature in self._own_features():
            stack.push(feature)
        return stack

    def _own_features(self) -> list[Feature]:
        return list(dict.fromkeys(f for f in self._features.values() if isinstance(f, Feature)))


def _reopened(feature: Feature, room: int, **options: Any) -> Feature:
    """A new feature on the same source, within `room` bytes and its own budgets."""
    cache = feature._cache
    cache.check_open()
    cpu = room if cache.own_budget.cpu is None else min(room, cache.own_budget.cpu)
    others = cache.own_budget.amounts[1], feature.device, feature._writable, feature.metadata()
    return Feature(cache.source.parts, cpu, *others, **options)


def _full(key: KeyLike) -> FeatureKey:
    if type(key) is FeatureKey:
        return key
    if isinstance(key, str):
        return FeatureKey("node", None, key)
    if not (isinstance(key, tuple) and len(key) == 3):
        raise KeyError(f"a key is a name or (domain, type_name, feature_name), not {key!r}")
    return FeatureKey(*key)
