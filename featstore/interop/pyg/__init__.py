"""featstore for PyTorch Geometric. It needs neither pyg-lib nor torch-sparse."""

from featstore.interop.pyg.loader import NeighborLoader
from featstore.interop.pyg.sampler import NeighborSampler
from featstore.interop.pyg.stores import FeatureStore, GraphStore

__all__ = ["FeatureStore", "GraphStore", "NeighborLoader", "NeighborSampler"]
