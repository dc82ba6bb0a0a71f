"""The stage that attaches features to a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from featstore.aggregation import Aggregated, Reduction, check_reduction
from featstore.dtypes import Ids
from featstore.feature import Feature
from featstore.ids import as_integers, flat_ids
from featstore.pipeline.stages import Job, Stage
from featstore.runtime.device import CPU, ReadyGpuIds
from featstore.sampling.minibatch import MiniBatch
from featstore.sampling.subgraph import CSCFormatBase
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
    dtype: torch.dtype | None = None
    aggregate: Reduction | None = None

    name = "fetch_feature"

    def __post_init__(self) -> None:
        if not isinstance(self.store, FeatureStore):
            raise TypeError(f"expected an fs.FeatureStore, not {type(self.store).__name__}")
        if self.aggregate is not None:
            check_reduction(self.aggregate)
            if any(key.type is not None for key in self.keys):
                raise ValueError("aggregate= does not support typed graphs; fetch without it")

    def __call__(self, job: Job) -> None:
        batch = self.minibatch(job)
        job.versions[self] = self._versions()  # Before reading, so that no update slips between.
        for key in self.keys:
            name = key.name if key.type is None else (key.type, key.name)
            if key.domain == "edge":
                rows = [self._read(job, key, ids) for ids in _edge_ids(batch, key)]
                batch.edge_features = batch.edge_features or [{} for _ in rows]
                for features, part in zip(batch.edge_features, rows, strict=True):
                    features[name] = part
            elif self.aggregate is None:
                batch.node_features = batch.node_features or {}
                batch.node_features[name] = self._read(job, key, _node_ids(batch, key))
            else:
                batch.aggregated_features = batch.aggregated_features or {}
                batch.aggregated_features[key.name] = self._aggregate(job, key, self.aggregate)
        vars(batch).pop("blocks", None)

    @property
    def runs_users_code(self) -> bool:
        return not all(_reads_its_tiers(self.store[key]) for key in self.keys)

    def is_stale(self, job: Job) -> bool:
        return job.versions[self] != self._versions()

    def _versions(self) -> list[tuple[int, int]]:
        return list(map(self.store.version, self.keys))

    def _read(self, job: Job, key: FeatureKey, ids: Tensor) -> Tensor:
        feature = self.store[key]
        if _reads_its_tiers(feature):
            return job.finish(feature.read(_marked(job, ids), device=self.device, dtype=self.dtype))
        rows = self.store.read(*key, ids)
        return rows if self.dtype is None else rows.to(self.dtype)

    def _aggregate(self, job: Job, key: FeatureKey, reduce: Reduction) -> Aggregated:
        batch = self.minibatch(job)
        feature, ids = self.store[key], _node_ids(batch, key)
        if not _reads_its_tiers(feature):
            raise TypeError(
                f"aggregate= needs an fs.Feature, but {key.name!r} is read by "
                f"{type(feature).__name__}.read; fetch it in a fetch_feature of its own"
            )
        csc = batch.sampled_subgraphs[0].sampled_csc if batch.sampled_subgraphs else None
        if not isinstance(csc, CSCFormatBase):
            raise ValueError("aggregate= needs a sampled layer; put sample_neighbor before it")
        layer = _marked(job, ids, csc.indptr, csc.indices), csc.indptr, csc.indices
        return job.finish(feature.aggregate(*layer, reduce, device=self.device, dtype=self.dtype))


def _marked(job: Job, ids: Tensor, *edges: Tensor) -> Tensor | ReadyGpuIds:
    is_finished = id(ids) in job.finished and all(id(part) in job.finished for part in edges)
    return ReadyGpuIds(ids) if is_finished else ids


def _reads_its_tiers(feature: object) -> TypeGuard[Feature]:
    """False for a user's own feature, and for a subclass with a `read` of its own."""
    return isinstance(feature, Feature) and type(feature).read is Feature.read


def wanted_ids(batch: MiniBatch, key: FeatureKey) -> Ids:
    """Every id that a batch reads from a feature."""
    given = _edge_ids(batch, key) if key.domain == "edge" else [_node_ids(batch, key)]
    parts = [flat_ids(as_integers(ids, "ids")) for ids in given]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _node_ids(batch: MiniBatch, key: FeatureKey) -> Tensor:
    """With no sampler, the seeds are the nodes."""
    return _of_type(batch.seeds if batch.input_nodes is None else batch.input_nodes, key)


def _edge_ids(batch: MiniBatch, key: FeatureKey) -> list[Tensor]:
    given = [batch.edge_ids(layer) for layer in range(batch.num_layers())]
    return [_of_type(ids, key) for ids in given or [None]]


def _of_type(ids: Any, key: FeatureKey) -> Tensor:
    if ids is None:
        raise ValueError(f"the batch has no {key.domain}s to fetch {key.name!r} for")
    if isinstance(ids, Mapping) != (key.type is not None):
        raise ValueError("give feature keys as a dict by type for a typed batch, else as a list")
    own: Tensor | None = ids if key.type is None else ids.get(key.type)
    return torch.empty(0, dtype=torch.int64) if own is None else own
