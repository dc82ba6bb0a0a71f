"""GraphBolt's names over featstore: `import featstore.graphbolt as gb`. It needs no DGL."""

from featstore.graphbolt.data import (
    BuiltinDataset,
    CPUCachedFeature,
    DiskBasedFeature,
    Feature,
    GPUCachedFeature,
    OnDiskDataset,
    TorchBasedFeature,
    cpu_cached_feature,
    expand_indptr,
    from_dglgraph,
    fused_csc_sampling_graph,
    gpu_cached_feature,
)
from featstore.graphbolt.stages import (
    CopyTo,
    DataLoader,
    DistributedItemSampler,
    FeatureFetcher,
    ItemSampler,
    LayerNeighborSampler,
    MiniBatchTransformer,
    NeighborSampler,
    TemporalLayerNeighborSampler,
    TemporalNeighborSampler,
    UniformNegativeSampler,
    seed,
)
from featstore.sampling.attributes import ORIGINAL_EDGE_ID
from featstore.sampling.graph import Graph
from featstore.sampling.items import HeteroItemSet, ItemSet
from featstore.sampling.links import add_reverse_edges, exclude_seed_edges
from featstore.sampling.minibatch import MiniBatch
from featstore.sampling.subgraph import CSCFormatBase, SampledSubgraph
from featstore.sampling.types import etype_str_to_tuple, etype_tuple_to_str
from featstore.store import FeatureKey, FeatureStore

BasicFeatureStore = FeatureStore
FusedCSCSamplingGraph = Graph
ItemSetDict = HeteroItemSet
SampledSubgraphImpl = SampledSubgraph

__all__ = [
    "ORIGINAL_EDGE_ID",
    "BasicFeatureStore",
    "BuiltinDataset",
    "CPUCachedFeature",
    "CSCFormatBase",
    "CopyTo",
    "DataLoader",
    "DiskBasedFeature",
    "DistributedItemSampler",
    "Feature",
    "FeatureFetcher",
    "FeatureKey",
    "FeatureStore",
    "FusedCSCSamplingGraph",
    "GPUCachedFeature",
    "HeteroItemSet",
    "ItemSampler",
    "ItemSet",
    "ItemSetDict",
    "LayerNeighborSampler",
    "MiniBatch",
    "MiniBatchTransformer",
    "NeighborSampler",
    "OnDiskDataset",
    "SampledSubgraph",
    "SampledSubgraphImpl",
    "TemporalLayerNeighborSampler",
    "TemporalNeighborSampler",
    "TorchBasedFeature",
    "UniformNegativeSampler",
    "add_reverse_edges",
    "cpu_cached_feature",
    "etype_str_to_tuple",
    "etype_tuple_to_str",
    "exclude_seed_edges",
    "expand_indptr",
    "from_dglgraph",
    "fused_csc_sampling_graph",
    "gpu_cached_feature",
    "seed",
]
