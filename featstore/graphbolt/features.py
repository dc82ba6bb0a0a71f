"""GraphBolt's stack of feature wrappers. Here it is one feature, with budgets."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from featstore import feature

Features = TypeVar("Features", feature.Feature, Mapping[Any, feature.Feature])


class Feature:
    """The base of a user's own feature. A store needs only its `read`."""

    def read(self, ids: Tensor | None = None) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define read")

    def metadata(self) -> dict[str, Any]:
        return {}


class TorchBasedFeature(feature.Feature):
    def __init__(self, torch_feature: Tensor, metadata: Mapping[str, Any] | None = None) -> None:
        super().__init__(torch_feature, metadata=metadata)


class DiskBasedFeature(feature.Feature):
    def __init__(
        self,
        path: str | os.PathLike[str],
        metadata: Mapping[str, Any] | None = None,
        num_threads: int | None = None,
    ) -> None:
        super().__init__(path, metadata=metadata)

    def read_into_memory(self) -> TorchBasedFeature:
        return TorchBasedFeature(self.read(device=torch.device("cpu")), self.metadata())


def cpu_cached_feature(
    fallback_features: Features,
    max_cache_size_in_bytes: int,
    policy: str | None = None,
    pin_memory: bool = False,
) -> Features:
    """Sets the `cpu_cache` of a feature, or shares it among a dict of them, and returns them."""
    return _with_budget(fallback_features, "cpu_cache", max_cache_size_in_bytes)


def gpu_cached_feature(fallback_features: Features, max_cache_size_in_bytes: int) -> Features:
    """Likewise for `gpu_cache`."""
    return _with_budget(fallback_features, "gpu_cache", max_cache_size_in_bytes)


CPUCachedFeature, GPUCachedFeature = cpu_cached_feature, gpu_cached_feature


def _with_budget(features: Features, tier: str, budget: int) -> Features:
    sizes = {}
    for own in features.values() if isinstance(features, Mapping) else [features]:
        if not isinstance(own, feature.Feature):
            raise TypeError(f"only featstore's features can be cached, not {type(own).__name__}")
        sizes[own] = max(math.prod(own.shape) * own.dtype.itemsize, 1)
    for own, size in sizes.items():
        own.resize(**{tier: int(budget) * size // sum(sizes.values())})
    return features
