"""Classify authors, who have no features, by those of the papers that they wrote or cited."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch_geometric.nn import SAGEConv

import featstore as fs

RELATIONS = ["paper:written_by:author", "paper:cited_by:author"]
WIDTH, FIELDS = 32, 8


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        convs = {kind: SAGEConv(WIDTH, FIELDS, root_weight=False) for kind in RELATIONS}
        self.convs = torch.nn.ModuleDict(convs)

    def forward(self, batch: fs.MiniBatch) -> torch.Tensor:
        papers = batch.node_features["paper", "feat"]
        x = {"paper": papers, "author": papers.new_empty(len(batch.input_nodes["author"]), 0)}
        x, edge_index, size = batch.sampled_subgraphs[0].to_pyg(x)
        return sum(self.convs[":".join(k)](x[k], edge_index[k], size[k]) for k in edge_index)


def generate(nodes: int) -> tuple[fs.Graph, fs.FeatureStore]:
    """A node's field is its id modulo FIELDS. Authors write in theirs, and half cite in it."""
    edges = {}
    for kind, in_field in zip(RELATIONS, (1.0, 0.5), strict=True):
        authors, papers = torch.randint(nodes // FIELDS * FIELDS, (2, 8 * nodes))
        own_field = papers - papers % FIELDS + authors % FIELDS
        edges[kind] = torch.where(torch.rand(len(papers)) < in_field, own_field, papers), authors
    features = torch.randn(nodes, WIDTH) + F.one_hot(torch.arange(nodes) % FIELDS, WIDTH)
    graph = fs.Graph.from_edges(edges, num_nodes={"paper": nodes, "author": nodes})
    return graph, fs.FeatureStore({("node", "paper", "feat"): features})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=50_000, help="of each type")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    graph, store = generate(args.nodes)

    def loader(authors: torch.Tensor, shuffle: bool) -> fs.DataLoader:
        items = fs.HeteroItemSet({"author": fs.ItemSet((authors, authors % FIELDS))})
        return fs.DataLoader(
            fs.ItemSampler(items, 128, shuffle=shuffle)
            .sample_neighbor(graph, [torch.tensor([10, 5])])  # A fanout for each relation.
            .fetch_feature(store, {"paper": ["feat"]})
            .copy_to(args.device)
        )

    train, test = torch.randperm(args.nodes).split(args.nodes * 9 // 10)
    model = Model().to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    monitor = fs.MemoryMonitor()
    for batch in loader(train, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(batch), batch.labels["author"]).backward()
        optimizer.step()
        monitor.step()
    correct = [model(batch).argmax(1) == batch.labels["author"] for batch in loader(test, False)]
    print(f"test accuracy: {torch.cat(correct).float().mean():.3f}")
    print(monitor.report())


if __name__ == "__main__":
    main()
