"""Named features under one pair of budgets."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from featstore.cache.budget import Account, Amount, Budget, parse_amount
from featstore.feature import Feature
from featstore.prefetch import BATCHES_HELD, prefetch
from featstore.runtime.device import HOST, DeviceLike
from featstore.stats import Stats
from featstore.storage.source import SourceLike

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from featstore.distributed.partition import Partition

T = TypeVar("T")


class FeatureKey(NamedTuple):
    domain: str
    type: str | None
    name: str


KeyLike = str | tuple[str, str | None, str]


@runtime_checkable
class FeatureLike(Protocol):
    """GraphBolt's contract. A store needs `read`, and passes other calls on as they come."""

    def read(self, ids: Any = None) -> Tensor: ...


class FeatureStore:
    """Maps `(domain, type_name, feature_name)` to features; "x" means `("node", None, "x")`.

    Args:
        features: sources as `Feature` takes them, features, or any objects with a `read` method.
        cpu_cache, gpu_cache: shared by the features in use. A feature's own budgets cap its share.
        device: for the features that have none.
        writable: for the features that the store opens itself.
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
        self._budget = Budget(
            parse_amount(cpu_cache, "cpu_cache"), parse_amount(gpu_cache, "gpu_cache")
        )
        self.device = None if device is None else torch.device(device)
        self._writable = writable
        self._features: dict[FeatureKey, Any] = {}
        self._changes: dict[tuple[str, str | None, str], int] = {}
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
            feature.join(self._budget)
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
        return list(self._features)

    def read(
        self, domain: str, type_name: str | None, feature_name: str, ids: Any = None
    ) -> Tensor:
        rows: Tensor = self[domain, type_name, feature_name].read(ids)
        return rows

    def update(
        self, domain: str, type_name: str | None, feature_name: str, value: Tensor, ids: Any = None
    ) -> None:
        key = domain, type_name, feature_name
        self[key].update(value, ids)
        self._changes[key] += 1

    def size(self, domain: str, type_name: str | None, feature_name: str) -> torch.Size:
        return torch.Size(self[domain, type_name, feature_name].size())

    def count(self, domain: str, type_name: str | None, feature_name: str) -> int:
        return int(self[domain, type_name, feature_name].count())

    def metadata(self, domain: str, type_name: str | None, feature_name: str) -> Any:
        return self[domain, type_name, feature_name].metadata()

    def version(self, key: KeyLike) -> tuple[int, int]:
        """Changes when the feature is updated or replaced."""
        return getattr(self[key], "version", 0), self._changes[_full(key)]

    def prefetch(
        self,
        batches: Iterable[T],
        ids: Callable[[T], Any],
        keys: Iterable[KeyLike] | None = None,
        lookahead: int = BATCHES_HELD,
    ) -> Iterator[T]:
        """Yields `batches` unchanged, each once the rows that it needs have been read ahead.

        Args:
            batches: any iterable. Other threads advance it, up to `1.25 * lookahead + 8` early.
            ids: gives the ids that will be read for a batch: a tensor, or a dict of them by type.
            keys: the features that will be read. By default all node features.
        """
        if lookahead < 0:
            raise ValueError(f"lookahead must not be negative, but is {lookahead}")
        keys = [key for key in self if key.domain == "node"] if keys is None else keys
        return prefetch(batches, ids, partial(self.accounts, list(map(_full, keys))), lookahead)

    def accounts(self, keys: list[FeatureKey], device: torch.device) -> dict[FeatureKey, Account]:
        """For loaders: the caches behind those of the features that are featstore's own."""
        features = {key: self[key] for key in keys}
        return {k: f.account(device) for k, f in features.items() if isinstance(f, Feature)}

    def stats(self) -> Stats:
        """The sum over all features. Each has its own `stats()` too."""
        return Stats.total(feature.stats() for feature in self._own_features())

    @property
    def miss_rate(self) -> float:
        """The share of requested rows that had to wait for the disk."""
        return self.stats().hit_rates["disk"]

    def to(self, device: DeviceLike) -> FeatureStore:
        """`Feature.to` for each feature. A user's own becomes what its `to` returns, if any."""
        for key, feature in self._features.items():
            if hasattr(feature, "to"):
                self._features[key] = feature.to(device)
        return self

    def pin_memory_(self) -> FeatureStore:
        for feature in self._features.values():
            if hasattr(feature, "pin_memory_"):
                feature.pin_memory_()
        return self

    def resize(self, cpu_cache: Amount | None = None, gpu_cache: Amount | None = None) -> None:
        """Changes the budgets that are given. The caches start afresh."""
        self._budget.resize(cpu_cache, gpu_cache)

    def distribute(
        self,
        group: ProcessGroup,
        partition: Partition | Mapping[Any, Partition] = None,
        read_group_size: int | None = None,
    ) -> None:
        """Collective. Replaces each feature by one with this `group`; see `Feature`.

        They divide `cpu_cache` by their sizes. `partition` is for all of them, or a dict by key.
        """
        from featstore.distributed.communicator import connecting

        own = {key: f for key, f in self._features.items() if type(f) is Feature}
        with connecting(group) as channel:  # Features are paired across ranks by their order.
            channel.agree("distribute", lambda: {"the features": [tuple(key) for key in own]})
        channel.leave()
        default = None if isinstance(partition, Mapping) else partition
        partitions: dict[FeatureKey, Partition] = dict.fromkeys(own, default)
        for key, counts in partition.items() if isinstance(partition, Mapping) else ():
            self[key]
            partitions[_full(key)] = counts
        sizes = {
            feature: feature.shape.numel() * feature.dtype.itemsize for feature in own.values()
        }
        spread: dict[Feature, Feature] = {}
        total = self._budget.most(HOST)
        with contextlib.ExitStack() as undoing:
            for key, feature in own.items():
                if feature not in spread:
                    room = total * sizes[feature] // (sum(sizes.values()) or 1)
                    spread[feature] = feature.reopened(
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
        """Collective, if any feature has a group."""
        for feature in self._own_features():
            feature.sync()

    def flush(self) -> None:
        for feature in self._own_features():
            feature.flush()

    def close(self) -> None:
        self._closing().close()

    def __enter__(self) -> FeatureStore:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._closing().__exit__(*exception)

    def __reduce__(self) -> tuple[Any, ...]:
        budgets = (
            "auto" if size is None else size for size in (self._budget.cpu, self._budget.gpu)
        )
        return FeatureStore, (self._features, *budgets, self.device, self._writable)

    def __repr__(self) -> str:
        return f"FeatureStore({ {tuple(key): value for key, value in self._features.items()} })"

    def _replace(self, key: FeatureKey, feature: FeatureLike | None) -> None:
        previous = self._features.get(key)
        if feature is None:
            del self._features[key]
        else:
            self._features[key] = feature
        self._changes[key] = self._changes.get(key, 0) + 1
        if isinstance(previous, Feature) and previous not in self._own_features():
            previous.leave(self._budget)

    def _closing(self) -> contextlib.ExitStack:
        """One failed flush must not keep the other features from closing."""
        stack = contextlib.ExitStack()
        for feature in self._own_features():
            stack.push(feature)
        return stack

    def _own_features(self) -> list[Feature]:
        return list(dict.fromkeys(f for f in self._features.values() if isinstance(f, Feature)))


def _full(key: KeyLike) -> FeatureKey:
    if type(key) is FeatureKey:
        return key
    if isinstance(key, str):
        return FeatureKey("node", None, key)
    if not (isinstance(key, tuple) and len(key) == 3):
        raise KeyError(f"a key is a name or (domain, type_name, feature_name), not {key!r}")
    return FeatureKey(*key)
