"""Small datasets in other people's layouts, and an independent reader of converted ones."""

import gzip
from types import SimpleNamespace

import numpy as np
import yaml

from featstore.datasets.convert import Options, convert
from featstore.datasets.tabular.input_file import InputFile
from featstore.datasets.tabular.raw_files import FileOptions

SETS = ("train_set", "validation_set", "test_set")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray) and path.suffix == ".npy":
        np.save(path, content)
        return path
    if isinstance(content, np.ndarray):
        rows = content.reshape(len(content), -1).tolist()
        content = "".join(",".join(map(str, row)) + "\n" for row in rows)
    data = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def convert_files(out, options=None, sets=None, **given):
    files = {
        name: {None: InputFile.parse(str(value))}
        if name in ("edges", "features", "labels", "node_ids")
        else value
        for name, value in given.items()
    }
    sets = {name: {None: InputFile(path)} for name, path in (sets or {}).items()}
    convert(FileOptions(**files, sets=sets), out, Options(**(options or {})))
    return read_converted(out)


def read_converted(out):
    import pyarrow.parquet as pq

    metadata = yaml.safe_load((out / "metadata.yaml").read_text())
    task = metadata["tasks"][0] if metadata["tasks"] else {}
    ids = out / "node-ids.parquet"
    return SimpleNamespace(
        num_nodes=metadata["graph"]["nodes"][0]["num"],
        edges=np.load(out / metadata["graph"]["edges"][0]["path"]).T.tolist(),
        features={f["name"]: np.load(out / f["path"]).tolist() for f in metadata["feature_data"]},
        ids=pq.read_table(ids)["id"].to_pylist() if ids.exists() else None,
        task={key: value for key, value in task.items() if key not in SETS},
        sets={
            name: {d["name"]: np.load(out / d["path"]).tolist() for d in task[name][0]["data"]}
            for name in SETS
            if name in task
        },
    )


def labels_of(converted):
    pairs = (zip(s["seeds"], s["labels"], strict=True) for s in converted.sets.values())
    return {seed: label for some in pairs for seed, label in some}


def toy(nodes=60, edges=300, width=4):
    """A graph whose features and neighbours both give the label away."""
    rng = np.random.default_rng(0)
    labels = np.arange(nodes) % 3
    source = rng.integers(nodes, size=edges)
    destination = (source + 3 * rng.integers(1, nodes // 3, size=edges)) % nodes
    features = (np.eye(width)[labels] + rng.normal(0, 0.1, (nodes, width))).astype(np.float32)
    splits = np.split(rng.permutation(nodes), [nodes // 2, 3 * nodes // 4])
    pairs = np.stack([source, destination], axis=1)
    return SimpleNamespace(
        nodes=nodes, edges=pairs, features=features, labels=labels, splits=splits
    )


def write_splits(folder, graph):
    for name, ids in zip(("train", "valid", "test"), graph.splits, strict=True):
        write(folder / f"{name}.csv.gz", ids)


def write_ogb_text(folder, graph):
    """The layout of ogbn-products' download."""
    write(folder / "RELEASE_v1.txt", "v1\n")
    for name, content in {
        "edge": graph.edges,
        "node-feat": graph.features,
        "node-label": graph.labels,
        "num-node-list": f"{graph.nodes}\n",
        "num-edge-list": f"{len(graph.edges)}\n",
    }.items():
        write(folder / "raw" / f"{name}.csv.gz", content)
    write_splits(folder / "split" / "sales_ranking", graph)
    return folder


def write_ogb_binary(folder, graph):
    """The layout of ogbn-papers100M's download, in which unlabelled nodes are NaN."""
    (folder / "raw").mkdir(parents=True)
    np.savez_compressed(
        folder / "raw" / "data.npz",
        edge_index=np.ascontiguousarray(graph.edges.T),
        num_nodes_list=[graph.nodes],
        num_edges_list=[len(graph.edges)],
        node_feat=graph.features,
        node_year=2000 + graph.labels[:, None],
    )
    labels = np.full((graph.nodes, 1), np.nan, np.float32)
    labelled = np.concatenate(graph.splits)
    labels[labelled, 0] = graph.labels[labelled]
    np.savez_compressed(folder / "raw" / "node-label.npz", node_label=labels)
    write_splits(folder / "split" / "time", graph)
    return folder


def write_ogb_typed(folder, graph):
    """The layout of ogbn-mag's download. Author i wrote paper 2i."""
    raw = folder / "raw"
    write(raw / "num-node-dict.csv.gz", f"author,paper\n5,{graph.nodes}\n")
    write(raw / "triplet-type-list.csv.gz", "author,writes,paper\npaper,cites,paper\n")
    write(raw / "relations/author___writes___paper/edge.csv.gz", np.arange(5)[:, None] * [1, 2])
    write(raw / "relations/author___writes___paper/edge_reltype.csv.gz", np.arange(5))
    write(raw / "relations/paper___cites___paper/edge.csv.gz", graph.edges)
    write(raw / "node-feat/paper/node-feat.csv.gz", graph.features)
    write(raw / "node-label/paper/node-label.csv.gz", graph.labels)
    write_splits(folder / "split" / "time" / "paper", graph)
    return folder


def write_ondisk(folder, graph, edge_features=False):
    def array(name, content):
        return {"format": "numpy", "path": write(folder / f"{name}.npy", content).name}

    features = [{"domain": "node", "name": "feat", "unit": "m", **array("feat", graph.features)}]
    if edge_features:
        rows = np.arange(len(graph.edges))
        features.append({"domain": "edge", "name": "row", **array("row", rows)})
    task = {"name": "node_classification", "num_classes": 3}
    for name, ids in zip(SETS, graph.splits, strict=True):
        columns = {"seeds": ids, "labels": graph.labels[ids]}
        task[name] = [{"data": [{"name": k, **array(name + k, v)} for k, v in columns.items()]}]
    edges = {"format": "csv", "path": write(folder / "edges.csv", graph.edges).name}
    metadata = {
        "graph": {"nodes": [{"num": graph.nodes}], "edges": [edges]},
        "feature_data": features,
        "tasks": [task],
    }
    write(folder / "metadata.yaml", yaml.safe_dump(metadata))
    return folder


def edges_of(graph, edge_type=None):
    """Sorted (source, destination) pairs."""
    edges = graph.relations[edge_type]
    destinations = np.repeat(np.arange(len(edges.indptr) - 1), np.diff(edges.indptr))
    return sorted(np.column_stack([edges.indices, destinations]).tolist())
