"""Runs each page's Python and shell blocks from top to bottom, in a folder of its own.

A block is left out only if the line before it is `<!-- not run: the reason -->`.
"""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import featstore as fs
from tests.datasets import files
from tests.manual.pages import PAGES
from tests.support.processes import ROOT

BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
WITHOUT_A_CARD = {'device="cuda"': 'device="cpu"', 'to("cuda")': 'to("cpu")', '"nccl"': '"gloo"'}
ONE_RANK = """
RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=0 GLOO_SOCKET_IFNAME=lo
"""
SHELL = f"""
python() {{ "{sys.executable}" "$@"; }}
featstore() {{ python -m featstore "$@"; }}
torchrun() {{  # The ranks meet on a free port of the loopback interface.
    python -m torch.distributed.run --local-addr=127.0.0.1 --rdzv-backend=c10d \\
        --rdzv-endpoint=127.0.0.1:0 "$@"
}}
curl() {{ :; }}; unzip() {{ :; }}  # What they would fetch is in the folder already.
"""


def blocks(page):
    text = page.read_text()
    for match in BLOCK.finditer(text):
        is_exempt, language, code = match.groups()
        assert language in ("python", "sh", "text"), f"{page.name} has a block of {language!r}"
        if language != "text" and not is_exempt:
            yield language, "\n" * text.count("\n", 0, match.start(3)) + code


def write_downloads(folder):
    toy = files.toy()
    files.write_ogb_text(folder / "products", toy)
    files.write_ogb_binary(folder / "papers100M-bin", toy)
    files.write(folder / "cora.cites", "35\t1033\n35\t40\n")
    files.write(folder / "cora.content", "35\t0\t1\tTheory\n1033\t1\t0\tRules\n40\t1\t1\tTheory\n")
    files.write(folder / "films.csv", "id,length,genre\n30,1.5,comedy\n10,2.5,drama\n")
    pa, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    ratings = pa.table({"user": ["ann", "bob"], "film": [10, 30], "stars": [4, 5]})
    parquet.write_table(ratings, folder / "ratings.parquet")
    own = files.toy(nodes=2000, edges=6000)  # Large enough for a batch on each of two ranks.
    files.write(folder / "edges.csv", own.edges)
    np.save(folder / "features.npy", own.features)
    np.save(folder / "labels.npy", own.labels)
    (folder / "examples").symlink_to(ROOT / "examples")


def readers_names(folder):
    """What a page may take the reader to have, unless its first block imports for itself."""
    from torch_geometric.data import Data
    from torch_geometric.nn import SAGEConv

    toy = files.toy()
    path = files.write_ondisk(folder / "toy", toy)
    np.save(folder / "feat.npy", toy.features)
    dataset = fs.open_dataset(path)
    pairs, train_ids = torch.from_numpy(toy.edges), torch.arange(30)
    graph = fs.Graph.from_edges(*pairs.T, toy.nodes)
    pipe = fs.ItemSampler(fs.ItemSet(train_ids, "seeds"), 8).sample_neighbor(graph, [2])
    model = torch.nn.Linear(1, 1)
    model.forward = lambda rows, batch: rows.sum()
    return {
        "fs": fs,
        "os": os,
        "torch": torch,
        "dist": dist,
        "rank": 0,
        "path": path,
        "dataset": dataset,
        "graph": graph,
        "src": pairs[:, 0],
        "dst": pairs[:, 1],
        "num_nodes": toy.nodes,
        "pairs": pairs,
        "weights": torch.rand(len(pairs)),
        "store": dataset.feature,
        "ids": train_ids,
        "train_ids": train_ids,
        "labels": train_ids % 3,
        "loader": fs.DataLoader(pipe),
        "sampling_loader": pipe,
        "checkpoint": {},
        "data": Data(edge_index=pairs.T, train_mask=torch.arange(toy.nodes) < 30),
        "model": model,
        "convs": [SAGEConv(4, 4), SAGEConv(4, 3)],
        "logger": SimpleNamespace(log=len),
    }


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder, in a process that `torchrun` might have started alone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "kernels")]))
    for setting in ONE_RANK.split():
        monkeypatch.setenv(*setting.split("="))
    yield tmp_path
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_blocks_run(page, folder):
    python = [code for language, code in blocks(page) if language == "python"]
    is_whole = not python or python[0].lstrip().startswith("import ")
    names = {} if is_whole else readers_names(folder)
    write_downloads(folder)
    for language, code in blocks(page):
        if language == "sh":
            subprocess.run(["bash", "-ec", SHELL + code], check=True, timeout=300)
            continue
        for theirs, ours in {} if torch.cuda.is_available() else WITHOUT_A_CARD.items():
            code = code.replace(theirs, ours)
        exec(compile(code, page, "exec"), names)
    if "monitor" in names:
        names["monitor"].close()
