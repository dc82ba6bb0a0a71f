"""A disk, CPU and GPU feature store for training graph neural networks."""

from featstore.aggregation import Aggregated
from featstore.datasets import open_dataset
from featstore.datasets.pack import pack
from featstore.distributed.communicator import RankLostError
from featstore.distributed.graph import share_graph
from featstore.distributed.partition import split_by_capacity
from featstore.embedding.checkpoint import CheckpointError, checkpoint_files, wholegraph_files
from featstore.embedding.module import Embedding
from featstore.embedding.optimizers import SparseAdagrad, SparseAdam, SparseSGD
from featstore.feature import Feature
from featstore.inference.whole_graph import infer
from featstore.monitor import MemoryMonitor
from featstore.pipeline.loader import DataLoader
from featstore.pipeline.pipe import DistributedItemSampler, ItemSampler
from featstore.runtime.allocator import enable_expandable_segments
from featstore.sampling.graph import Graph
from featstore.sampling.items import HeteroItemSet, ItemSet
from featstore.sampling.links import add_reverse_edges, exclude_seed_edges
from featstore.sampling.minibatch import MiniBatch
from featstore.sampling.subgraph import CSCFormatBase, SampledSubgraph
from featstore.stats import Stats
from featstore.storage.files import RawFile
from featstore.store import FeatureStore

__version__ = "0.3.0"
__all__ = [
    "Aggregated",
    "CSCFormatBase",
    "CheckpointError",
    "DataLoader",
    "DistributedItemSampler",
    "Embedding",
    "Feature",
    "FeatureStore",
    "Graph",
    "HeteroItemSet",
    "ItemSampler",
    "ItemSet",
    "MemoryMonitor",
    "MiniBatch",
    "RankLostError",
    "RawFile",
    "SampledSubgraph",
    "SparseAdagrad",
    "SparseAdam",
    "SparseSGD",
    "Stats",
    "add_reverse_edges",
    "checkpoint_files",
    "enable_expandable_segments",
    "exclude_seed_edges",
    "infer",
    "open_dataset",
    "pack",
    "share_graph",
    "split_by_capacity",
    "wholegraph_files",
]
