"""GraphBolt's arguments that only tune its own machinery. Here they change nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_GRAPH_CACHE = {"num_gpu_cached_edges", "gpu_cache_threshold"}
_SAMPLER = {"overlap_fetch", "asynchronous", *_GRAPH_CACHE}
_WITHOUT_EFFECT = {
    "sample_neighbor": _SAMPLER,
    "sample_layer_neighbor": _SAMPLER,
    "exclude_seed_edges": {"asynchronous"},
    "fetch_feature": {"overlap_fetch"},
    "copy_to": {"non_blocking"},
    "DataLoader": {
        *("persistent_workers", "max_uva_threads", "overlap_feature_fetch", "overlap_graph_fetch"),
        *_GRAPH_CACHE,
    },
}
_ONLY_VALUE = {"cooperative": False, "batch_dependency": 1}
"""Any other value would change the batches."""


def accept(function: str, tuning: Mapping[str, Any]) -> None:
    for name, value in tuning.items():
        if name in _ONLY_VALUE:
            if value != _ONLY_VALUE[name]:
                raise NotImplementedError(f"{function} does not support {name}={value!r}")
        elif name not in _WITHOUT_EFFECT[function]:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
