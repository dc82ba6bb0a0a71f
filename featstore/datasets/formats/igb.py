"""The Illinois Graph Benchmark: a folder for each node type and each relation."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from featstore.datasets.array_files import ArrayFile, edge_array, has_npy_header
from featstore.datasets.lazy_array import (
    ComputedArray,
    DatasetError,
    LazyArray,
    chunk_ranges,
    class_ids,
)
from featstore.datasets.spec import (
    SET_NAMES,
    DatasetSpec,
    FeatureSpec,
    Items,
    TaskSpec,
    TypeName,
    end_types,
)
from featstore.ids import index_dtype

_WIDTH = 1024
_FULL_PAPERS = 269_346_174
# For each file of labels: its classes, and how many papers of the full size have one.
_LABELS = {"node_label_19.npy": (19, 227_130_858), "node_label_2K.npy": (2983, 157_675_969)}


def is_dataset(folder: Path) -> bool:
    return (folder / "paper__cites__paper" / "edge_index.npy").is_file()


def read(folder: Path) -> DatasetSpec:
    paths = sorted(folder.glob("*__*__*/edge_index.npy"))
    typed = len(paths) > 1
    edges: dict[TypeName, LazyArray] = {
        path.parent.name.replace("__", ":"): edge_array(ArrayFile(path), rows_are_edges=True)
        for path in paths
    }
    num_nodes, features = {}, []
    for name in sorted({str(end) for edge_type in edges for end in end_types(edge_type)}):
        table = _array(folder / name / "node_feat.npy", (_WIDTH,))
        node_type = name if typed else None
        num_nodes[node_type] = table.shape[0]
        features.append(FeatureSpec("node", node_type, "feat", table))
    paper = "paper" if typed else None
    tasks = [
        _task(path, paper, num_nodes[paper])
        for name in _LABELS
        if (path := folder / "paper" / name).exists()
    ]
    edges = edges if typed else {None: edges["paper:cites:paper"]}
    real = folder.resolve()
    name = f"igb-{real.parent.name}" if real.name == "processed" else real.name
    return DatasetSpec(name, num_nodes, edges, features, tasks)


def _array(path: Path, row_shape: tuple[int, ...]) -> ArrayFile:
    """Opens a .npy file. In IGB's two largest sizes, these are bare float32 with no header."""
    return ArrayFile(path, raw=None if has_npy_header(path) else (np.float32, row_shape))


def _task(path: Path, paper: TypeName, num_papers: int) -> TaskSpec:
    """Makes IGB's own split: the first 60% of the labelled papers, the next 20%, and the rest."""
    labels = _array(path, ())
    if labels.shape[0] != num_papers:
        raise DatasetError(f"{path}: has {labels.shape[0]:,} labels for {num_papers:,} papers")
    num_classes, labelled = _LABELS[path.name]
    count = labelled if num_papers == _FULL_PAPERS else num_papers
    cuts = [0, int(count * 0.6), int(count * 0.6) + int(count * 0.2), count]

    def items(first: int, stop: int) -> Items:
        dtype, ranges = index_dtype(num_papers), list(chunk_ranges(stop - first, 8))
        seeds = ComputedArray(lambda: (first + np.arange(*r, dtype=dtype) for r in ranges), labels)
        own = labels.map(lambda start, chunk: chunk[max(first - start, 0) : max(stop - start, 0)])
        return [("seeds", seeds), ("labels", class_ids(own))]

    sets = {name: {paper: items(*cuts[i : i + 2])} for i, name in enumerate(SET_NAMES)}
    return TaskSpec({"name": "node_classification", "num_classes": num_classes}, sets)
