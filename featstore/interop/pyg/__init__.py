"""featstore for PyTorch Geometric. It needs neither pyg-lib nor torch-sparse."""

from featstore.interop.pyg.link_loader import LinkNeighborLoader
from featstore.interop.pyg.node_loader import NeighborLoader
from featstore.interop.pyg.sampler import NeighborSampler
from featstore.interop.pyg.stores import FeatureStore, GraphStore

__all__ = ["FeatureStore", "GraphStore", "LinkNeighborLoader", "NeighborLoader", "NeighborSampler"]
