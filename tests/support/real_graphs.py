"""Cora, ACM and CollegeMsg as plain tensors. The peers' environments import this too."""

import numpy as np
import torch


def cora_edges(folder):
    return torch.tensor(
        np.loadtxt(folder / "cora-ondisk" / "edges.csv", int, delimiter=",").T.copy()
    )


def acm(folder):
    """Edges by (src, rel, dst), and the number of nodes by type."""
    edges = {}
    for file, kind in [("pa.txt", "author"), ("ps.txt", "subject")]:
        pairs = torch.tensor(np.loadtxt(folder / "acm" / file, int).T.copy())
        edges["paper", f"has_{kind}", kind], edges[kind, f"{kind}_of", "paper"] = (
            pairs,
            pairs.flip(0),
        )
    return edges, {"paper": 4019, "author": 7167, "subject": 60}


def collegemsg(folder):
    """The messages as `[2, n]` edges, and their times in seconds. They are not in order of time."""
    rows = np.loadtxt(folder / "collegemsg" / "CollegeMsg.txt", np.int64)
    columns = torch.tensor(np.random.default_rng(0).permutation(rows).T.copy())
    return columns[:2], columns[2]
