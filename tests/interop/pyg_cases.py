"""Loaders with full fanouts. Run as a module in PyG's environment, it saves pyg-lib's batches."""

import itertools
import json
import sys
from pathlib import Path

import torch
from torch_geometric import loader
from torch_geometric.data import Data, HeteroData

from tests.support import real_graphs


def digests(folder, neighbor_loader, link_loader):
    edges = real_graphs.cora_edges(folder)
    cora = Data(
        torch.arange(2708 * 2).view(-1, 2), edges, torch.arange(edges.size(1)), torch.arange(2708)
    )
    acm, (relations, counts) = HeteroData(), real_graphs.acm(folder)
    for kind, count in counts.items():
        acm[kind].x = torch.arange(2 * count).view(-1, 2)
    for kind, pairs in relations.items():
        acm[kind].edge_index = pairs
    by_relation = {kind: [-1, 0 if "subject" in kind else -1] for kind in relations}
    mask, writes = torch.arange(2708) % 9 == 0, ("author", "author_of", "paper")
    loaders = {
        "cora": neighbor_loader(cora, [-1, -1], batch_size=50),
        "cora, a mask": neighbor_loader(cora, [-1] * 3, mask, batch_size=8),
        "cora, disjoint": neighbor_loader(cora, [-1, -1], mask, disjoint=True, batch_size=20),
        "cora, links": link_loader(cora, [-1, -1], None),
        "acm": neighbor_loader(acm, [-1, -1], "paper", batch_size=6),
        "acm, by relation": neighbor_loader(acm, by_relation, ("paper", None), batch_size=30),
        "acm, disjoint": neighbor_loader(acm, [-1, -1], "author", disjoint=True, batch_size=9),
        "acm, links": link_loader(acm, [-1, -1], writes),
    }
    found = {name: list(map(digest, itertools.islice(own, 3))) for name, own in loaders.items()}
    return json.loads(json.dumps(found))


def digest(batch):
    """Everything in a batch, but for the order of a hop's nodes and edges."""

    def names(store):
        trees = store.batch.tolist() if "batch" in store else [0] * len(store.n_id)
        return list(zip(store.n_id.tolist(), trees, strict=True))

    def by_hop(counts, *columns):
        rows = iter(zip(*columns, strict=True))
        return [sorted(itertools.islice(rows, count)) for count in counts]

    found = {}
    for store in batch.stores:
        own = found[str(store._key)] = {"keys": sorted(set(store) - {"num_nodes"})}
        if "n_id" in store:
            values = (store[key].tolist() for key in ("x", "y") if key in store)
            own["nodes"] = by_hop(store.num_sampled_nodes, names(store), *values)
            own["seeds"] = store.n_id[: store.get("batch_size", 0)].tolist()
        if "input_id" in store:
            own["input_id"] = store.input_id.tolist()
        if "edge_index" in store:
            ends = (
                [names(batch[end]) for end in store._key[::2]] if store._key else [names(store)] * 2
            )
            pairs = {
                key: [(ends[0][u], ends[1][v]) for u, v in store[key].T.tolist()]
                for key in ("edge_index", "edge_label_index")
                if key in store
            }
            values = (store[key].tolist() for key in ("e_id", "edge_attr") if key in store)
            own["edges"] = by_hop(store.num_sampled_edges, pairs.pop("edge_index"), *values)
            own |= pairs
    return found


if __name__ == "__main__":
    found = digests(
        Path(sys.argv[1]),
        loader.NeighborLoader,
        lambda *given: loader.LinkNeighborLoader(*given, batch_size=5),
    )
    Path(sys.argv[2]).write_text(json.dumps(found))
