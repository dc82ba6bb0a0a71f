"""The stage that attaches features to a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstore.device import CPU
from featstore.dtypes import Ids
from featstore.feature import Feature
from featstore.ids import as_integers, flat_ids
from featstore.pipeline.stages import Job, Stage
from featstore.sampling.minibatch import MiniBatch
from featstore.sampling.types import by_type
from featstore.store import FeatureKey, FeatureStore

FeatureNames = Sequence[str] | Mapping[str, Sequence[str]]


def feature_keys(domain: str, names: FeatureNames | None) -> list[FeatureKey]:
    return [
        FeatureKey(domain, kind, name)
        for kind, own in by_type(names or ()).items()
        for name in ([own] if isinstance(own, str) else own)
    ]


@dataclass(eq=False)
class FetchFeature(Stage):
    store: FeatureStore
    keys: list[FeatureKey]
    device: torch.device = CPU
    """Where the pipeline goes, for features with no device of their own."""

    name = "fetch_feature"

    def __post_init__(self) -> None:
        if not isinstance(self.store, FeatureStore):
            raise TypeError(f"expected an fs.FeatureStore, not {type(self.store).__name__}")

    def __call__(self, job: Job) -> None:
        batch = self.minibatch(job)
        job.versions[self] = self._versions()  # Before reading, so that no update slips between.
        for key in self.keys:
            rows = [self._read(key, ids) for ids in _ids(batch, key)]
            if key.domain == "node":
                batch.node_features = batch.node_features or {}
                holders = [batch.node_features]
            else:
                holders = batch.edge_features = batch.edge_features or [{} for _ in rows]
            for holder, part in zip(holders, rows, strict=True):
                holder[key.name if key.type is None else (key.type, key.name)] = part
        vars(batch).pop("blocks", None)

    def is_stale(self, job: Job) -> bool:
        return job.versions[self] != self._versions()

    def _versions(self) -> list[tuple[int, int]]:
        return [self.store.version(key) for key in self.keys]

    def _read(self, key: FeatureKey, ids: Tensor) -> Tensor:
        feature = self.store[key]
        if isinstance(feature, Feature) and type(feature).read is Feature.read:
            return feature.read(ids, device=self.device)
        return self.store.read(*key, ids)


def wanted_ids(batch: MiniBatch, key: FeatureKey) -> Ids:
    """Every id that a batch reads from a feature."""
    parts = [flat_ids(as_integers(ids, "ids")) for ids in _ids(batch, key)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _ids(batch: MiniBatch, key: FeatureKey) -> list[Tensor]:
    """One tensor of nodes, or one of edges per layer. With no sampler, the seeds are the nodes."""
    given: list[Any] = [batch.seeds if batch.input_nodes is None else batch.input_nodes]
    if key.domain == "edge":
        given = [batch.edge_ids(layer) for layer in range(batch.num_layers())]
    if not given or any(ids is None for ids in given):
        raise ValueError(f"the batch has no {key.domain}s to fetch {key.name!r} for")
    if any(isinstance(ids, Mapping) != (key.type is not None) for ids in given):
        raise ValueError("give feature keys as a dict by type for a typed batch, else as a list")
    return [by_type(ids).get(key.type, torch.empty(0, dtype=torch.int64)) for ids in given]
