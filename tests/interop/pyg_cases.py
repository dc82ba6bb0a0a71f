"""Loaders with full fanouts. Run as a module in PyG's environment, it saves pyg-lib's batches."""

import copy
import itertools
import json
import sys
from functools import partial
from pathlib import Path

import torch
from torch_geometric import loader
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling

from tests.support import real_graphs

WRITES = ("author", "author_of", "paper")


def digests(folder, loader_classes):
    neighbor_loader = loader_classes.NeighborLoader
    link_loader = partial(loader_classes.LinkNeighborLoader, batch_size=5)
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
    mask = torch.arange(2708) % 9 == 0
    loaders = {
        "cora": neighbor_loader(cora, [-1, -1], batch_size=50),
        "cora, a mask": neighbor_loader(cora, [-1] * 3, mask, batch_size=8),
        "cora, disjoint": neighbor_loader(cora, [-1, -1], mask, disjoint=True, batch_size=20),
        "cora, links": link_loader(cora, [-1, -1], None),
        "acm": neighbor_loader(acm, [-1, -1], "paper", batch_size=6),
        "acm, by relation": neighbor_loader(acm, by_relation, ("paper", None), batch_size=30),
        "acm, disjoint": neighbor_loader(acm, [-1, -1], "author", disjoint=True, batch_size=9),
        "acm, links": link_loader(acm, [-1, -1], WRITES),
    }
    found = {name: list(map(digest, itertools.islice(own, 3))) for name, own in loaders.items()}
    for name, own in link_loaders(loader_classes, acm).items():
        found[name] = list(map(digest, itertools.islice(own, 3)))
    for name, own in temporal_loaders(loader_classes, folder, acm).items():
        found[name] = list(map(contents, itertools.islice(own, 3)))
    return json.loads(json.dumps(found))


def link_loaders(classes, acm):
    """Negatives have all their weight on one node, so that both libraries draw the same."""
    links = acm[WRITES].edge_index[:, ::50]
    options = {"edge_label_index": (WRITES, links), "batch_size": 6}
    labels = torch.arange(links.size(1)) % 3
    variants = {
        "labels": {"edge_label": labels},
        "binary": {"edge_label": labels, "neg_sampling": fixed("binary", 1.5, 7167, 4019)},
        "triplet": {"neg_sampling": fixed("triplet", 2, 7167, 4019)},
        "disjoint triplet": {"neg_sampling": fixed("triplet", 1, 7167, 4019), "disjoint": True},
    }
    return {
        f"acm, links, {name}": classes.LinkNeighborLoader(acm, [-1, -1], **options, **own)
        for name, own in variants.items()
    }


def fixed(mode, amount, sources, targets):
    weights = [(torch.arange(count) == 9).float() for count in (sources, targets)]
    return NegativeSampling(mode, amount, *weights)


def temporal_loaders(classes, folder, acm):
    """Both libraries sort by time, and keep the order of ties. So every position must be equal."""
    edges, seconds = real_graphs.collegemsg(folder)
    times = seconds * 10**9 + torch.arange(len(seconds)) % 2
    joined = times.new_full((1900,), times.max()).scatter_reduce(0, edges[0], times, "amin")
    messages = Data(torch.arange(1900).view(-1, 1), edges, torch.arange(len(times)), t=times)
    members = Data(messages.x, edges, t=joined)
    papers, credits = copy.copy(acm), copy.copy(acm)
    papers["paper"].t = torch.arange(4019) * 7 % 20
    for kind in (WRITES, ("paper", "has_author", "author")):
        credits[kind].t = torch.arange(acm[kind].num_edges) * 7 % 20
    written, years = (WRITES, acm[WRITES].edge_index[:, ::50]), credits[WRITES].t[::50]
    nodes, links = (
        partial(own, num_neighbors=[-1, -1], time_attr="t", batch_size=4)
        for own in (classes.NeighborLoader, classes.LinkNeighborLoader)
    )
    at_a_message = {"input_nodes": edges[1], "input_time": times}
    newest = {"num_neighbors": [5, 3], "temporal_strategy": "last"}
    return {
        "messages": nodes(messages, **at_a_message),
        "messages, newest": nodes(messages, **at_a_message, **newest, batch_size=64),
        "messages, links": links(messages, edge_label_time=times - 1, edge_label=seconds),
        "messages, binary": links(
            messages, edge_label_time=times, neg_sampling=fixed("binary", 2, 1900, 1900), **newest
        ),
        "messages, triplet": links(
            messages, edge_label_time=times, neg_sampling=fixed("triplet", 2, 1900, 1900), **newest
        ),
        "members": nodes(members, input_nodes=torch.arange(30, 1900)),
        "members, newest": nodes(members, **at_a_message, **newest),
        "members, links": links(members, edge_label_time=times),
        "papers": nodes(papers, input_nodes="paper"),
        "papers, links": links(papers, edge_label_index=written, edge_label_time=years),
        "credits": nodes(credits, input_nodes=("author", written[1][0]), input_time=years),
        "credits, triplet": links(
            credits,
            edge_label_index=written,
            edge_label_time=years,
            neg_sampling=fixed("triplet", 2, 7167, 4019),
        ),
    }


def contents(batch):
    """Every value of a batch. The edges of a relation with no times are in no fixed order."""
    if any(
        "t" not in own and "t" not in batch[own._key[0]] for own in batch.edge_stores if own._key
    ):
        return digest(batch)
    return {
        str(own._key): {k: torch.as_tensor(v).tolist() for k, v in own.items() if k != "num_nodes"}
        for own in batch.stores
    }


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
        for key in ("input_id", "seed_time", "edge_label", "edge_label_time"):
            if key in store:
                own[key] = store[key].tolist()
        for key in ("src_index", "dst_pos_index", "dst_neg_index"):
            if key in store:
                own[key] = store[key].tolist(), store.n_id[store[key]].tolist()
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
    found = digests(Path(sys.argv[1]), loader)
    Path(sys.argv[2]).write_text(json.dumps(found))
