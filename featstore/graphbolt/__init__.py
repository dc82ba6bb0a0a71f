"""GraphBolt's names over featstore: `import featstore.graphbolt as gb`. It needs no DGL."""

from featstore.graphbolt.compaction import unique_and_compact, unique_and_compact_csc_formats
from featstore.graphbolt.data import (
    BuiltinDataset,
    CPUCachedFeature,
    DiskBasedFeature,
    Feature,
    GPUCachedFeature,
    OnDiskDataset,
    OnDiskFeatureData,
    TorchBasedFeature,
    TorchBasedFeatureStore,
    cpu_cached_feature,
    expand_indptr,
    from_dglgraph,
    fused_csc_sampling_graph,
    gpu_cached_feature,
)
from featstore.graphbolt.legacy_dataset import LegacyDataset
from featstore.graphbolt.minibatch import MiniBatch, SampledSubgraph, minibatcher_default
from featstore.graphbolt.minibatch_transformer import MiniBatchTransformer
from featstore.graphbolt.negative_sampler import NegativeSampler
from featstore.graphbolt.stages import (
    CopyTo,
    DataLoader,
    DistributedItemSampler,
    FeatureFetcher,
    InSubgraphSampler,
    ItemSampler,
    LayerNeighborSampler,
    NeighborSampler,
    TemporalLayerNeighborSampler,
    TemporalNeighborSampler,
    UniformNegativeSampler,
    seed,
)
from featstore.graphbolt.subgraph_sampler import SubgraphSampler
from featstore.sampling.attributes import ORIGINAL_EDGE_ID
from featstore.sampling.graph import Graph
from featstore.sampling.items import HeteroItemSet, ItemSet
from featstore.sampling.links import add_reverse_edges, exclude_seed_edges
from featstore.sampling.subgraph import CSCFormatBase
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
    "InSubgraphSampler",
    "ItemSampler",
    "ItemSet",
    "ItemSetDict",
    "LayerNeighborSampler",
    "LegacyDataset",
    "MiniBatch",
    "MiniBatchTransformer",
    "NegativeSampler",
    "NeighborSampler",
    "OnDiskDataset",
    "OnDiskFeatureData",
    "SampledSubgraph",
    "SampledSubgraphImpl",
    "SubgraphSampler",
    "TemporalLayerNeighborSampler",
    "TemporalNeighborSampler",
    "TorchBasedFeature",
    "TorchBasedFeatureStore",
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
    "minibatcher_default",
    "seed",
    "unique_and_compact",
    "unique_and_compact_csc_formats",
]
